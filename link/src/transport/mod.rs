//! Ways to reach a host. A transport takes hosts and yields authenticated byte streams as the peers
//! arrive; adding one is a file that implements [`Transport`], and a variant of [`Method`].

mod arrive;
mod callback;
mod command;
mod connector;
mod doze;
pub(crate) mod explain;
#[cfg(test)]
mod fuzz;
mod greeting;
mod local;
pub(crate) mod pace;
mod process;
pub(crate) mod quic;
mod search;
mod self_copy;
mod ssh;
mod transcript;

use std::future::Future;
use std::os::fd::OwnedFd;
use std::pin::Pin;
use std::rc::Rc;
use std::time::Duration;

use rankrun_protocol::Problem;
use rankrun_protocol::transport::{Host, Method, Reach};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;

pub(crate) use arrive::FROM_DAEMON;
pub use arrive::{ArriveError, arrive, errand};
pub use callback::depart;
pub use connector::Connector;
pub(crate) use local::own_binary;
pub use self_copy::is_copy;

use self::callback::{CallBack, Srun, Starter};
use crate::daemon::{Daemons, Store};

/// The first argument of the command that starts the far end of a link.
pub const PEER_FLAG: &str = "--rankrun-proxy";

/// How long a login may stay unanswered.
pub const LOGIN_LIMIT: Duration = Duration::from_secs(60);

/// How long the launcher waits for a host to take its call. TCP has tried five times by then.
pub(crate) const DIAL_PATIENCE: Duration = Duration::from_secs(20);
/// How long a proxy waits for a child's host to take its call. It is short because a firewall may stand
/// between nodes, and the launcher takes the child that its parent cannot reach.
pub(crate) const PARENT_PATIENCE: Duration = Duration::from_secs(3);

/// Transports run on one thread of their own, so their futures need not be `Send`.
pub type Task = Pin<Box<dyn Future<Output = ()>>>;

pub trait Transport {
    /// Reaches every target, and tells `reporter` of each as it arrives or fails, exactly once.
    /// The task may run for as long as the streams live, but stops waiting for further peers at
    /// [`Reporter::finishing`]. It may be dropped after that, and must then leave no process behind.
    fn connect(self: Rc<Self>, targets: Vec<Target>, reporter: Reporter) -> Task;

    /// Tells the launcher's transport of all the hosts that it or the proxies below it will be asked
    /// to connect to, for a transport that must start them all at once.
    fn expect(self: Rc<Self>, _targets: Vec<Target>, _reporter: Reporter) -> Task {
        Box::pin(async {})
    }

    /// Whether nothing is left to wait for after a peer's last word on its link: its text comes in
    /// order with the link, and no process of ours has to end.
    fn ends_with_its_links(&self) -> bool {
        false
    }
}

/// The transport that `reach` asks for. Its peers are proxies, unless they are given an `errand`:
/// a plain word, which they learn from [`errand`].
pub fn open(reach: &Reach, errand: Option<&'static str>) -> Rc<dyn Transport> {
    open_as(reach, errand, false)
}

/// `in_proxy` if the launcher stands ready to take the hosts that this transport fails on.
fn open_as(reach: &Reach, errand: Option<&'static str>, in_proxy: bool) -> Rc<dyn Transport> {
    let peer = search::Peer { copy_self: reach.copy_self, hybrid_hosts: reach.hybrid_hosts, errand };
    let call_back = |starter| Rc::new(CallBack::new(starter, reach.hybrid_hosts, reach.listen.clone()));
    match &reach.method {
        Method::Local => Rc::new(local::Local { errand }),
        Method::Command { program, args, form } => {
            let mut command = command::Command::new(program.clone(), args.clone(), *form, peer);
            command.switchboard = errand.is_none().then(|| callback::LazySwitchboard::new(reach.listen.clone()));
            Rc::new(command)
        }
        Method::Quic if errand.is_none() => Rc::new(Daemons::new(Store::from_environment())),
        Method::Slurm { program, args, name_nodes } if errand.is_none() => {
            call_back(Starter::Slurm(Srun { program: program.clone(), args: args.clone(), name_nodes: *name_nodes }))
        }
        Method::Manual if errand.is_none() => call_back(Starter::Manual),
        // The three above only start proxies, so an errand goes by SSH.
        Method::Ssh | Method::Quic | Method::Slurm { .. } | Method::Manual => ssh::open(peer, in_proxy),
    }
}

/// A task that runs `serve` for all targets side by side.
pub fn for_each_target<F>(targets: Vec<Target>, serve: impl Fn(Target) -> F + 'static) -> Task
where
    F: Future<Output = ()> + 'static,
{
    Box::pin(async move {
        let mut tasks = JoinSet::new();
        for target in targets {
            tasks.spawn_local(serve(target));
        }
        tasks.join_all().await;
    })
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Target {
    /// The caller's number for this peer, which events repeat.
    pub id: u32,
    pub host: Host,
}

pub trait ByteStream: AsyncRead + AsyncWrite + Unpin {}
impl<T: AsyncRead + AsyncWrite + Unpin> ByteStream for T {}

/// The descriptors that a link is read from and written to. They may be copies of one socket.
#[derive(Debug)]
pub struct Endpoint {
    pub read: OwnedFd,
    pub write: OwnedFd,
    /// Whether what is written has reached the peer, so that the writer may exit at once. Otherwise
    /// something carries it there, and might lose it.
    pub direct: bool,
}

impl Endpoint {
    pub fn new(read: impl Into<OwnedFd>, write: impl Into<OwnedFd>) -> Self {
        Self { read: read.into(), write: write.into(), direct: false }
    }

    pub fn of_socket(socket: impl Into<OwnedFd>) -> std::io::Result<Self> {
        let socket = socket.into();
        Ok(Self::new(socket.try_clone()?, socket))
    }
}

/// A stream to a peer that runs this very build and is ready for its first frame.
pub enum Stream {
    Descriptors(Endpoint),
    /// Joined to a socket pair on the transports' thread, so that its user needs no runtime.
    Async(Box<dyn ByteStream>),
}

#[derive(Debug)]
pub enum Event<S = Endpoint> {
    Arrived {
        id: u32,
        stream: S,
    },
    Failed {
        id: u32,
        error: Problem,
    },
    /// Bytes for the user from outside the link: start-up files' text, or the peer's stderr.
    Text {
        id: u32,
        bytes: Vec<u8>,
    },
}

/// Where a transport tells of its peers.
#[derive(Clone)]
pub struct Reporter {
    events: mpsc::Sender<Event<Stream>>,
    /// Never changes: its sender is dropped when the process is done with its links.
    wanted: watch::Receiver<()>,
    alarms: doze::Alarms,
}

impl Reporter {
    pub async fn report(&self, event: Event<Stream>) {
        // The receiver only goes when the process has no more use for links.
        let _ = self.events.send(event).await;
    }

    /// Returns once the process wants no more peers, and only waits for the last bytes of those it has.
    pub async fn finishing(&self) {
        let _ = self.wanted.clone().changed().await;
    }

    /// Runs one target's `login`, unless the process is finishing, and reports it if it fails.
    pub async fn attempt<T>(&self, id: u32, login: impl Future<Output = Result<T, Problem>>) -> Option<T> {
        let result = tokio::select! {
            biased;
            () = self.finishing() => return None,
            result = login => result,
        };
        match result {
            Ok(value) => Some(value),
            Err(error) => {
                tracing::debug!(id, %error, "login failed");
                self.report(Event::Failed { id, error }).await;
                None
            }
        }
    }
}
