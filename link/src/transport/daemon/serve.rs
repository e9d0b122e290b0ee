//! The daemon itself: checks each caller, starts a proxy for it, and carries that proxy's link.

use std::cell::{Cell, RefCell};
use std::fs::File;
use std::io;
use std::net::IpAddr;
use std::os::fd::AsFd;
use std::rc::Rc;
use std::time::{Duration, SystemTime};

use nix::unistd::{dup2_stderr, dup2_stdin, dup2_stdout};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::Notify;
use tokio::task::{JoinSet, LocalSet};
use tokio::time::{Instant, sleep_until};

use super::permit::UsedPermits;
use super::proxies::{Proxies, Proxy};
use super::store::{Owner, Store, StoreError};
use super::wire::{Reply, Request, Setup, Status};
use crate::build_id::build_id;
use crate::endpoint::Endpoint;
use crate::os_error::reason;
use crate::transport::secure::{Call, Connection, Contact, Key, Listener, PublicKey, message, own_addresses};

/// The next proxy is started this long after a job's end, so that it takes no processor from a launcher
/// on the same host that is still finishing. A job that comes sooner starts its own.
const PREPARE_DELAY: Duration = Duration::from_millis(20);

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
    used_permits: RefCell<UsedPermits>,
    proxies: Proxies,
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
        let (mut from_login, mut to_login) = login.into_async()?;
        let Setup { user, interface, ports } = message::receive(&mut from_login, message::LIMIT).await?;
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

pub(crate) fn block_on<T>(future: impl Future<Output = T>) -> io::Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let output = LocalSet::new().block_on(&runtime, future);
    // QUIC sends its closing packets from tasks of its own, which need one more turn.
    runtime.block_on(tokio::task::yield_now());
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
        let (jobs, used_permits, proxies, stop) = Default::default();
        Rc::new(Self { key: key.public(), user, started: Instant::now(), jobs, used_permits, proxies, stop })
    }

    pub async fn run(self: Rc<Self>, mut listener: Listener<Request>) {
        let mut calls = JoinSet::new();
        let mut prepare_at = Some(Instant::now());
        loop {
            tokio::select! {
                biased;
                () = self.stop.notified() => break,
                Some(_) = calls.join_next() => prepare_at = Some(Instant::now() + PREPARE_DELAY),
                call = listener.accept() => {
                    calls.spawn_local(self.clone().answer(call));
                }
                () = sleep_until(prepare_at.unwrap_or(self.started)), if prepare_at.is_some() => {
                    prepare_at = None;
                    self.proxies.prepare();
                }
            }
        }
        drop(listener);
        self.proxies.end_idle();
        calls.join_all().await;
    }

    async fn answer(self: Rc<Self>, Call { connection, key, message: request }: Call<Request>) {
        let admitted = match &request {
            Request::Start { permit: Some(permit), .. } => {
                self.used_permits.borrow_mut().redeem(permit, self.user, self.key, SystemTime::now())
            }
            _ => key == self.user,
        };
        tracing::debug!(peer = %connection.peer(), ?request, admitted);
        let reply = match request {
            _ if !admitted => Reply::Unauthorized,
            Request::Start { build, .. } if build == build_id() => match self.proxies.take() {
                Ok(proxy) => return self.run_job(connection, proxy).await,
                Err(error) => Reply::Failed(reason(&error)),
            },
            Request::Start { .. } | Request::Status => Reply::Status(self.status()),
            Request::Stop => {
                self.stop.notify_one();
                Reply::Status(self.status())
            }
        };
        connection.send_last(&reply).await;
    }

    async fn run_job(&self, mut connection: Connection, Proxy { mut keeper, link }: Proxy) {
        let stderr = keeper.stderr.take().expect("stderr is piped");
        let forward = async {
            // If this fails, so does the forwarding, and the proxy leaves.
            let _ = connection.send(&Reply::Started).await;
            connection.forward(link, stderr, async |_| {}).await;
        };
        let count = async {
            self.jobs.update(|jobs| jobs + 1);
            let _ = keeper.wait().await;
            self.jobs.update(|jobs| jobs - 1);
        };
        tokio::join!(forward, count);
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
