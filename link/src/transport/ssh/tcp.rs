//! The TCP connection under built-in SSH: paced for each server, and free of 40 ms stalls.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::io;
use std::net::SocketAddr;
use std::pin::Pin;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::error::LoginError;
use crate::transport::explain::{self, SshFailure};
use crate::transport::resolve::resolve;
use crate::transport::timeouts::timeout;

/// By default sshd starts to drop connections when ten have not yet logged in.
const LOGINS_PER_SERVER: usize = 8;

#[derive(Clone, PartialEq, Eq)]
pub struct Route {
    pub name: String,
    pub port: u16,
    /// The value of `AddressFamily`.
    pub family: String,
}

pub struct TcpDialer {
    /// How long an address may take to answer.
    time_limit: Duration,
    servers: RefCell<HashMap<SocketAddr, Rc<Server>>>,
}

pub struct Call {
    pub socket: TcpStream,
    pub address: SocketAddr,
    pub turn: Turn,
}

/// A place among the logins under way at one server. It is to be held until the login is over.
///
/// The first login goes alone. If it fails, the others would add up to a penalty that locks this machine out.
pub struct Turn {
    server: Rc<Server>,
    _permit: OwnedSemaphorePermit,
}

struct Server {
    turns: Arc<Semaphore>,
    has_let_us_in: Cell<bool>,
}

impl Turn {
    pub fn succeeded(self) {
        if !self.server.has_let_us_in.replace(true) {
            self.server.turns.add_permits(LOGINS_PER_SERVER - 1);
        }
    }

    /// Leaves all later logins at this server to the system's `ssh`.
    pub fn failed(self) {
        self.server.turns.close();
    }
}

impl TcpDialer {
    pub fn new(time_limit: Duration) -> Self {
        Self { time_limit, servers: RefCell::default() }
    }

    pub async fn dial(&self, route: &Route) -> Result<Call, LoginError> {
        let wanted = |address: &SocketAddr| route.family != if address.is_ipv4() { "inet6" } else { "inet" };
        let addresses = resolve(&route.name, route.port).await;
        let mut failure = SshFailure::UnknownName.into();
        for address in addresses.into_iter().filter(wanted) {
            let fresh = || Rc::new(Server { turns: Arc::new(Semaphore::new(1)), has_let_us_in: Cell::new(false) });
            let server = self.servers.borrow_mut().entry(address).or_insert_with(fresh).clone();
            let Ok(permit) = server.turns.clone().acquire_owned().await else {
                return Err(LoginError::NeedsSystemSsh("another login at this server has failed".into()));
            };
            let turn = Turn { server, _permit: permit };
            let connected = timeout(self.time_limit, TcpStream::connect(address)).await;
            failure = match connected.unwrap_or_else(|late| Err(late.into())) {
                Ok(socket) => return Ok(Call { socket, address, turn }),
                Err(error) => match error.raw_os_error() {
                    Some(libc::ECONNRESET) => return Err(LoginError::Busy),
                    Some(libc::ECONNREFUSED) => SshFailure::NoServer.into(),
                    Some(libc::EMFILE | libc::ENFILE) => explain::resources(&error),
                    _ => SshFailure::Unreachable.into(),
                },
            };
        }
        Err(LoginError::Fatal(failure))
    }
}

/// A socket that never makes either side wait for a delayed acknowledgement. `TCP_NODELAY` ends our
/// waiting. sshd leaves Nagle's algorithm on, so it waits for ours unless `TCP_QUICKACK` is set, and
/// the kernel keeps clearing that.
pub struct NoDelayStream {
    socket: TcpStream,
    /// Set once the server has sent its version line.
    greeted: Arc<AtomicBool>,
}

impl NoDelayStream {
    pub fn new(socket: TcpStream, keep_alive: bool, greeted: Arc<AtomicBool>) -> Self {
        // These fail only on a connection that is broken, which the first read reports.
        let _ = socket.set_nodelay(true);
        let _ = socket2::SockRef::from(&socket).set_keepalive(keep_alive);
        Self { socket, greeted }
    }
}

impl AsyncRead for NoDelayStream {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        ready!(Pin::new(&mut self.socket).poll_read(cx, buffer))?;
        let _ = self.socket.set_quickack(true);
        if !self.greeted.load(Ordering::Relaxed) && memchr::memmem::find(buffer.filled(), b"SSH-").is_some() {
            self.greeted.store(true, Ordering::Relaxed);
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for NoDelayStream {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.socket).poll_write(cx, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_shutdown(cx)
    }
}
