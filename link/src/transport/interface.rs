//! What a transport is given, and what it reports.

use std::pin::Pin;
use std::rc::Rc;

use rankrun_protocol::Problem;
use rankrun_protocol::transport::Host;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;

use super::suspend::WakeSockets;
use crate::endpoint::Endpoint;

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

    /// Whether nothing is left to wait for after a peer's last message. That holds if its text comes in
    /// order with the link, and no process of ours has to end.
    fn ends_with_its_links(&self) -> bool {
        false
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
    pub(crate) events: mpsc::Sender<Event<Stream>>,
    /// No value is ever sent. The sender is dropped when the process is done with its links.
    pub(crate) finished: watch::Receiver<()>,
    pub(crate) wake_sockets: WakeSockets,
}

impl Reporter {
    pub async fn report(&self, event: Event<Stream>) {
        // The receiver only goes when the process has no more use for links.
        let _ = self.events.send(event).await;
    }

    /// Returns once the process wants no more peers, and only waits for the last bytes of those it has.
    pub async fn finishing(&self) {
        let _ = self.finished.clone().changed().await;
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
