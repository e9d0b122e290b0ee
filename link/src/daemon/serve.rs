//! The daemon itself: checks each caller, starts a proxy for it, and carries that proxy's link.

use std::cell::{Cell, RefCell};
use std::fs::File;
use std::io;
use std::net::IpAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::Stdio;
use std::rc::Rc;
use std::time::{Instant, SystemTime};

use nix::unistd::{dup2_stderr, dup2_stdin, dup2_stdout};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::Notify;
use tokio::task::{JoinSet, LocalSet};

use super::manage::{Order, halves};
use super::pass::Spent;
use super::store::{Owner, Store, StoreError};
use super::wire::{Reply, Request, Status};
use crate::build_id;
use crate::transport::quic::{Call, Contact, Key, Line, Listener, PublicKey, message, own_addresses};
use crate::transport::{Endpoint, FROM_DAEMON, PEER_FLAG, own_binary};

#[derive(Debug, thiserror::Error)]
pub enum ServeError {
    #[error(transparent)]
    Store(#[from] StoreError),
    #[error("cannot listen: {0}")]
    Listen(io::Error),
    #[error("cannot run the daemon: {0}")]
    Io(#[from] io::Error),
}

pub(super) struct Daemon {
    key: PublicKey,
    user: PublicKey,
    started: Instant,
    jobs: Cell<u32>,
    spent: RefCell<Spent>,
    stop: Notify,
}

/// Runs in the foreground until it is stopped. `ready` is told the port.
pub fn serve_from_files(store: &Store, interface: Option<&str>, ready: impl FnOnce(u16)) -> Result<(), ServeError> {
    let (key, user) = (store.key_or_new(Owner::Daemon)?, store.public_key_or_new(Owner::User)?);
    let port = store.served_port();
    block_on(async {
        let (listener, _) = listen(&key, interface, Some((port, port)))?;
        let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
        ready(port);
        // The first process of a container is not ended by a signal that it does not handle.
        tokio::select! {
            () = Daemon::new(&key, user).run(listener) => {}
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
        Ok(())
    })?
}

/// Runs for `daemon start`, which is on stdin and stdout. The key lives in memory only. The daemon
/// lets go of the login once it is told that it has been reached and recorded, and else ends with it.
pub fn serve_attended() -> Result<(), ServeError> {
    nix::unistd::setsid().map_err(io::Error::from)?;
    let login = Endpoint::new(io::stdin().as_fd().try_clone_to_owned()?, io::stdout().as_fd().try_clone_to_owned()?);
    block_on(async {
        let (mut from_login, mut to_login) = halves(login)?;
        let Order { user, interface, ports } = message::receive(&mut from_login, message::LIMIT).await?;
        let key = Key::generate();
        let (listener, addresses) = listen(&key, interface.as_deref(), ports)?;
        let names = login_address().into_iter().chain(addresses).map(|address| address.to_string()).collect();
        message::send(&mut to_login, &Contact { names, port: listener.port(), key: key.public() }).await?;
        let mut running = std::pin::pin!(Daemon::new(&key, user).run(listener));
        tokio::select! {
            () = &mut running => return Ok(()),
            stay = message::receive::<()>(&mut from_login, 0) => if stay.is_err() { return Ok(()) },
        }
        drop((from_login, to_login));
        let null = File::options().read(true).write(true).open("/dev/null")?;
        dup2_stdin(&null).and(dup2_stdout(&null)).and(dup2_stderr(&null)).map_err(io::Error::from)?;
        running.await;
        Ok(())
    })?
}

pub(super) fn block_on<T>(future: impl Future<Output = T>) -> io::Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let output = LocalSet::new().block_on(&runtime, future);
    // QUIC says goodbye from tasks of its own.
    runtime.block_on(tokio::task::yield_now());
    runtime.shutdown_background();
    Ok(output)
}

fn listen(
    key: &Key,
    interface: Option<&str>,
    ports: Option<(u16, u16)>,
) -> Result<(Listener<Request>, Vec<IpAddr>), ServeError> {
    let addresses = own_addresses(interface).map_err(ServeError::Listen)?;
    let only = interface.and(addresses.first().copied());
    Ok((Listener::bind(key, only, ports).map_err(ServeError::Listen)?, addresses))
}

/// The address by which SSH reached this host, which the launcher is therefore likely to reach too.
fn login_address() -> Option<IpAddr> {
    std::env::var("SSH_CONNECTION").ok()?.split(' ').nth(2)?.parse().ok()
}

impl Daemon {
    pub fn new(key: &Key, user: PublicKey) -> Rc<Self> {
        let (jobs, spent, stop) = Default::default();
        Rc::new(Self { key: key.public(), user, started: Instant::now(), jobs, spent, stop })
    }

    pub async fn run(self: Rc<Self>, mut listener: Listener<Request>) {
        let mut calls = JoinSet::new();
        loop {
            tokio::select! {
                biased;
                () = self.stop.notified() => break,
                Some(_) = calls.join_next() => {}
                call = listener.accept() => drop(calls.spawn_local(self.clone().answer(call))),
            }
        }
        drop(listener);
        calls.join_all().await;
    }

    async fn answer(self: Rc<Self>, Call { line, key, message: request }: Call<Request>) {
        let admitted = match &request {
            Request::Start { permit: Some(permit), .. } => {
                self.spent.borrow_mut().redeem(permit, self.user, self.key, SystemTime::now())
            }
            _ => key == self.user,
        };
        tracing::debug!(peer = %line.peer(), ?request, admitted);
        let reply = match request {
            _ if !admitted => Reply::Stranger,
            Request::Start { build, .. } if build == build_id() => match spawn_proxy() {
                Ok((keeper, socket)) => return self.attend(line, keeper, socket).await,
                Err(error) => Reply::Failed(error.to_string()),
            },
            Request::Start { .. } | Request::Status => Reply::Status(self.status()),
            Request::Stop => {
                self.stop.notify_one();
                Reply::Status(self.status())
            }
        };
        line.dismiss(&reply).await;
    }

    async fn attend(&self, mut line: Line, mut keeper: tokio::process::Child, socket: tokio::net::UnixStream) {
        let stderr = keeper.stderr.take().expect("stderr is piped");
        let carry = async {
            // If this fails, so does the carrying, and the proxy leaves.
            let _ = line.send(&Reply::Started).await;
            line.carry(socket, stderr, async |_| {}).await;
        };
        let count = async {
            self.jobs.update(|jobs| jobs + 1);
            let _ = keeper.wait().await;
            self.jobs.update(|jobs| jobs - 1);
        };
        tokio::join!(carry, count);
    }

    fn status(&self) -> Status {
        Status {
            version: env!("CARGO_PKG_VERSION").into(),
            build: build_id().into(),
            pid: std::process::id(),
            jobs: self.jobs.get(),
            uptime_seconds: self.started.elapsed().as_secs(),
        }
    }
}

/// The proxy needs no watching: however the daemon ends, the link closes and the proxy cleans up.
fn spawn_proxy() -> io::Result<(tokio::process::Child, tokio::net::UnixStream)> {
    let (ours, theirs) = UnixStream::pair()?;
    ours.set_nonblocking(true)?;
    let mut command = tokio::process::Command::new(own_binary());
    command.args([PEER_FLAG, FROM_DAEMON]).stdin(OwnedFd::from(theirs)).stdout(Stdio::null()).stderr(Stdio::piped());
    Ok((command.spawn()?, ours.try_into()?))
}
