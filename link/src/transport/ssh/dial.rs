//! The TCP connection under built-in SSH: paced for each server, and free of 40 ms stalls.

use std::cell::RefCell;
use std::collections::HashMap;
use std::io;
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::Obstacle;
use crate::transport::explain::{self, Refusal};
use crate::transport::pace::timeout;

/// By default sshd starts to drop connections when ten have not yet logged in.
const LOGINS_PER_SERVER: usize = 8;

#[derive(Clone, PartialEq, Eq)]
pub struct Route {
    pub name: String,
    pub port: u16,
    /// The value of `AddressFamily`.
    pub family: String,
}

pub struct Dialler {
    /// How long an address may take to answer.
    patience: Duration,
    servers: RefCell<HashMap<SocketAddr, Arc<Semaphore>>>,
}

pub struct Call {
    pub socket: TcpStream,
    pub address: SocketAddr,
    /// To be held until the login is over.
    pub turn: Option<OwnedSemaphorePermit>,
}

impl Dialler {
    pub fn new(patience: Duration) -> Self {
        Self { patience, servers: RefCell::default() }
    }

    pub async fn dial(&self, route: &Route) -> Result<Call, Obstacle> {
        let wanted = |address: &SocketAddr| route.family != if address.is_ipv4() { "inet6" } else { "inet" };
        let addresses = tokio::net::lookup_host((route.name.as_str(), route.port)).await;
        let mut failure = Refusal::UnknownName.into();
        for address in addresses.into_iter().flatten().filter(wanted) {
            let fresh = || Arc::new(Semaphore::new(LOGINS_PER_SERVER));
            let server = self.servers.borrow_mut().entry(address).or_insert_with(fresh).clone();
            let turn = server.acquire_owned().await.ok();
            let connected = timeout(self.patience, TcpStream::connect(address)).await;
            failure = match connected.unwrap_or_else(|late| Err(late.into())) {
                Ok(socket) => return Ok(Call { socket, address, turn }),
                Err(error) => match error.raw_os_error() {
                    Some(libc::ECONNRESET) => return Err(Obstacle::Busy),
                    Some(libc::ECONNREFUSED) => Refusal::NoServer.into(),
                    Some(libc::EMFILE | libc::ENFILE) => explain::resources(&error),
                    _ => Refusal::Unreachable.into(),
                },
            };
        }
        Err(Obstacle::Final(failure))
    }
}

/// A socket that never makes either side wait for a delayed acknowledgement. `TCP_NODELAY` ends our
/// waiting. sshd leaves Nagle's algorithm on, so it waits for ours unless `TCP_QUICKACK` is set, and
/// the kernel keeps clearing that.
pub struct Prompt {
    socket: TcpStream,
    /// Set once the server has sent its version line.
    greeted: Arc<AtomicBool>,
}

impl Prompt {
    pub fn new(socket: TcpStream, keep_alive: bool, greeted: Arc<AtomicBool>) -> Self {
        // These fail only on a connection that is broken, which the first read reports.
        let _ = socket.set_nodelay(true);
        let _ = socket2::SockRef::from(&socket).set_keepalive(keep_alive);
        Self { socket, greeted }
    }
}

impl AsyncRead for Prompt {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        ready!(Pin::new(&mut self.socket).poll_read(cx, buffer))?;
        let _ = self.socket.set_quickack(true);
        if !self.greeted.load(Ordering::Relaxed) && memchr::memmem::find(buffer.filled(), b"SSH-").is_some() {
            self.greeted.store(true, Ordering::Relaxed);
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Prompt {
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
