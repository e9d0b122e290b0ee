//! Ways to reach a host. A transport takes hosts and yields authenticated byte streams as the peers
//! arrive; adding one is a file that implements [`Transport`], and a variant of [`Method`].

use std::ffi::OsString;
use std::future::Future;
use std::os::fd::OwnedFd;
use std::pin::Pin;
use std::rc::Rc;

use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::mpsc;

/// The first argument of the command that starts the far end of a link.
pub const PEER_FLAG: &str = "--rankrun-proxy";

/// Transports run on one thread of their own, so their futures need not be `Send`.
pub type Task = Pin<Box<dyn Future<Output = ()>>>;

pub trait Transport {
    /// Reaches every target, and tells `reporter` of each as it arrives or fails, exactly once.
    /// The task may run for as long as the streams live. It is dropped when the process is done
    /// with its links, and must then leave no process behind.
    fn connect(self: Rc<Self>, targets: Vec<Target>, reporter: Reporter) -> Task;
}

/// Which transport to use and how. It travels to proxies, which reach their children the same way.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Reach {
    pub method: Method,
    /// Whether a host that lacks this build may be sent a copy.
    pub copy_self: bool,
    /// The hosts share no paths with us: look for the binary on their `PATH`.
    pub hybrid_hosts: bool,
    /// Where a peer calls back, should it have to.
    pub listen: Listen,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Method {
    /// Every host is a process on this machine.
    Local,
    /// Built-in SSH, or the system's `ssh` where that would not behave alike.
    Ssh,
    /// `PROGRAM ARGS... [user@]host LINE`, with the link on its stdin and stdout.
    Command { program: OsString, args: Vec<OsString>, form: CommandForm },
    /// A daemon that already runs on each host.
    Quic,
    /// One `srun` for all hosts, whose proxies call back.
    Slurm { program: OsString, args: Vec<OsString>, name_nodes: bool },
    /// Print a command for each host, and wait for someone to run them.
    Manual,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum CommandForm {
    /// The remote side joins the words and gives them to a login shell, as `ssh` and `rsh` do.
    Shell,
    /// The words are run as they are, as `pbs_tmrsh` does.
    Words,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Listen {
    /// `-iface`.
    pub interface: Option<String>,
    /// `-localhost`.
    pub name: Option<String>,
    /// The lowest and highest port to try.
    pub ports: Option<(u16, u16)>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Host {
    pub name: String,
    pub user: Option<String>,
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
        error: ConnectError,
    },
    /// Bytes for the user from outside the link: start-up files' text, or the peer's stderr.
    Text {
        id: u32,
        bytes: Vec<u8>,
    },
}

/// Why a host was not reached. It leaves the host's name out, so that equal errors fold.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("{problem}")]
pub struct ConnectError {
    pub problem: String,
    pub remedy: String,
}

/// Where a transport tells of its peers.
#[derive(Clone)]
pub struct Reporter(mpsc::Sender<Event<Stream>>);

impl Reporter {
    pub fn new(events: mpsc::Sender<Event<Stream>>) -> Self {
        Self(events)
    }

    pub async fn report(&self, event: Event<Stream>) {
        // The receiver only goes when the process has no more use for links.
        let _ = self.0.send(event).await;
    }
}
