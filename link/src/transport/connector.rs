//! The synchronous face of all transports: they run on a thread of their own, and a loop that polls
//! descriptors hears of their peers.

use std::io::{self, Read, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::rc::Rc;
use std::thread::JoinHandle;
use std::time::Duration;

use rankrun_protocol::transport::{Method, Reach};
use tokio::io::{AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::sync::{mpsc, watch};
use tokio::task::{JoinSet, LocalSet};

use super::doze::Alarms;
use super::{ByteStream, Endpoint, Event, Reporter, Stream, Target, Task, Transport, explain};
use crate::daemon::issue_passes;

const QUEUED_EVENTS: usize = 64;
const COPY_BUFFER: usize = 64 * 1024;
/// How much text [`Connector::finish`] keeps of peers that will not stop writing.
const LAST_TEXT_LIMIT: usize = 1 << 20;

enum Order {
    Connect {
        open: Box<dyn FnOnce() -> Rc<dyn Transport> + Send>,
        targets: Vec<Target>,
    },
    /// For the one transport that serves `reach`, which may remember things between orders.
    Reach {
        reach: Reach,
        work: fn(Rc<dyn Transport>, Vec<Target>, Reporter) -> Task,
        targets: Vec<Target>,
    },
    Finish {
        patience: Duration,
        all_heard: bool,
    },
}

/// Reaches hosts in the background. Its descriptor is readable when events wait; then call
/// [`try_next`](Self::try_next) until it returns `None`. Dropping it finishes without patience.
pub struct Connector {
    /// Unbounded, yet no longer than the list of hosts.
    orders: mpsc::UnboundedSender<Order>,
    events: mpsc::Receiver<Event>,
    bell: UnixStream,
    alarms: Alarms,
    thread: Option<JoinHandle<()>>,
}

impl Connector {
    pub fn new() -> io::Result<Self> {
        Self::start(false)
    }

    /// For a proxy, which hands a host that is hard to reach back to the launcher.
    pub fn for_proxy() -> io::Result<Self> {
        Self::start(true)
    }

    fn start(in_proxy: bool) -> io::Result<Self> {
        let (bell, rope) = UnixStream::pair()?;
        bell.set_nonblocking(true)?;
        rope.set_nonblocking(true)?;
        let (orders, order_queue) = mpsc::unbounded_channel();
        let (event_queue, events) = mpsc::channel(QUEUED_EVENTS);
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let alarms = Alarms::default();
        let their_alarms = alarms.clone();
        let thread = std::thread::Builder::new().name("transports".into()).spawn(move || {
            let tasks = LocalSet::new();
            tasks.block_on(&runtime, serve(order_queue, Outbox { events: event_queue, rope }, their_alarms, in_proxy));
            {
                let _context = runtime.enter();
                drop(tasks);
            }
            // QUIC says goodbye from tasks of its own.
            runtime.block_on(tokio::task::yield_now());
            // A name lookup cannot be interrupted, and is not worth waiting for.
            runtime.shutdown_background();
        })?;
        Ok(Self { orders, events, bell, alarms, thread: Some(thread) })
    }

    /// Starts a proxy on each target. Each then arrives or fails, exactly once.
    pub fn connect(&self, reach: &Reach, targets: Vec<Target>) {
        let _ = self.orders.send(Order::Reach { reach: reach.clone(), work: Transport::connect, targets });
    }

    /// The launcher calls this with all new hosts of a job, before it or any proxy connects to one.
    /// If some are for proxies to reach, the hosts get what that takes.
    pub fn expect(&self, reach: &Reach, targets: &mut [Target], through_proxies: bool) {
        if through_proxies && reach.method == Method::Quic {
            issue_passes(targets.iter_mut().map(|target| &mut target.host));
        }
        let _ =
            self.orders.send(Order::Reach { reach: reach.clone(), work: Transport::expect, targets: targets.into() });
    }

    /// As [`connect`](Self::connect), with the transport that `open` makes on the transports' thread.
    pub fn connect_with(&self, open: impl FnOnce() -> Rc<dyn Transport> + Send + 'static, targets: Vec<Target>) {
        // The thread takes orders until it is told to finish, which consumes `self`.
        let _ = self.orders.send(Order::Connect { open: Box::new(open), targets });
    }

    pub fn try_next(&mut self) -> Option<Event> {
        self.events.try_recv().ok().or_else(|| {
            while matches!(self.bell.read(&mut [0; 256]), Ok(1..)) {}
            self.events.try_recv().ok()
        })
    }

    /// Stops this process until someone continues it, and keeps its links meanwhile.
    pub fn stop_process(&self) {
        self.alarms.stop_process();
    }

    /// Gives up the logins under way, and waits at most `patience` for peers to take their last bytes
    /// and leave, so close their endpoints first. Returns the text and failures that were not yet
    /// taken. No child process is left.
    pub fn finish(mut self, patience: Duration) -> Vec<Event> {
        self.stop(patience, false)
    }

    /// As [`finish`](Self::finish), when every peer has said its last word on its link.
    pub fn finish_heard(mut self, patience: Duration) -> Vec<Event> {
        self.stop(patience, true)
    }

    fn stop(&mut self, patience: Duration, all_heard: bool) -> Vec<Event> {
        let Some(thread) = self.thread.take() else { return Vec::new() };
        let _ = self.orders.send(Order::Finish { patience, all_heard });
        let (mut last, mut text) = (Vec::new(), 0);
        while let Some(event) = self.events.blocking_recv() {
            match &event {
                // Dropping its stream sends a latecomer home.
                Event::Arrived { .. } => {}
                Event::Text { .. } if text > LAST_TEXT_LIMIT => {}
                Event::Text { bytes, .. } => {
                    text += bytes.len();
                    last.push(event);
                }
                Event::Failed { .. } => last.push(event),
            }
        }
        // A panic there has been printed already.
        let _ = thread.join();
        last
    }
}

impl AsFd for Connector {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.bell.as_fd()
    }
}

impl AsRawFd for Connector {
    fn as_raw_fd(&self) -> RawFd {
        self.bell.as_raw_fd()
    }
}

impl Drop for Connector {
    fn drop(&mut self) {
        self.stop(Duration::ZERO, false);
    }
}

struct Outbox {
    events: mpsc::Sender<Event>,
    rope: UnixStream,
}

impl Outbox {
    async fn deliver(&self, event: Event<Stream>, tasks: &mut JoinSet<()>) {
        let event = match event {
            Event::Arrived { id, stream: Stream::Descriptors(stream) } => Event::Arrived { id, stream },
            Event::Arrived { id, stream: Stream::Async(stream) } => match socket_pair() {
                Ok((endpoint, socket)) => {
                    tasks.spawn_local(join(stream, socket));
                    Event::Arrived { id, stream: endpoint }
                }
                Err(error) => Event::Failed { id, error: explain::resources(&error) },
            },
            Event::Failed { id, error } => Event::Failed { id, error },
            Event::Text { id, bytes } => Event::Text { id, bytes },
        };
        // The receiver outlives this thread, and a bell that is full rings already.
        let _ = self.events.send(event).await;
        let _ = (&self.rope).write(&[0]);
    }
}

async fn serve(mut orders: mpsc::UnboundedReceiver<Order>, outbox: Outbox, alarms: Alarms, in_proxy: bool) {
    let (events, mut reports) = mpsc::channel(QUEUED_EVENTS);
    let (want, wanted) = watch::channel(());
    let reporter = Reporter { events, wanted, alarms };
    let mut tasks = JoinSet::new();
    let mut opened: Vec<(Reach, Rc<dyn Transport>)> = Vec::new();
    let mut ends_with_links = true;
    let patience = loop {
        tokio::select! {
            order = orders.recv() => match order {
                Some(Order::Connect { open, targets }) => {
                    let transport = open();
                    ends_with_links &= transport.ends_with_its_links();
                    tasks.spawn_local(transport.connect(targets, reporter.clone()));
                }
                Some(Order::Reach { reach, work, targets }) => {
                    let index = opened.iter().position(|(known, _)| *known == reach).unwrap_or_else(|| {
                        opened.push((reach.clone(), super::open_as(&reach, None, in_proxy)));
                        opened.len() - 1
                    });
                    ends_with_links &= opened[index].1.ends_with_its_links();
                    tasks.spawn_local(work(opened[index].1.clone(), targets, reporter.clone()));
                }
                Some(Order::Finish { all_heard: true, .. }) if ends_with_links => break Duration::ZERO,
                Some(Order::Finish { patience, .. }) => break patience,
                None => break Duration::ZERO,
            },
            Some(event) = reports.recv() => outbox.deliver(event, &mut tasks).await,
            Some(_) = tasks.join_next() => {}
        }
    };
    drop((want, opened));
    let last_bytes = async {
        loop {
            tokio::select! {
                biased;
                Some(event) = reports.recv() => outbox.deliver(event, &mut tasks).await,
                task = tasks.join_next() => if task.is_none() && reports.is_empty() { break },
            }
        }
    };
    let _ = tokio::time::timeout(patience, last_bytes).await;
}

/// An endpoint for the synchronous side, and the socket that it talks to.
pub fn socket_pair() -> io::Result<(Endpoint, tokio::net::UnixStream)> {
    let (theirs, ours) = UnixStream::pair()?;
    ours.set_nonblocking(true)?;
    Ok((Endpoint::of_socket(theirs)?, tokio::net::UnixStream::from_std(ours)?))
}

/// Copies both ways until the peer closes. An error on either side counts as its closing.
async fn join(stream: Box<dyn ByteStream>, mut socket: tokio::net::UnixStream) {
    let (from_peer, mut to_peer) = tokio::io::split(stream);
    let (from_user, mut to_user) = socket.split();
    let outward = async {
        let _ = tokio::io::copy_buf(&mut BufReader::with_capacity(COPY_BUFFER, from_user), &mut to_peer).await;
        let _ = to_peer.shutdown().await;
        std::future::pending().await
    };
    let inward = async {
        let (mut from_peer, mut buffer) = (from_peer, Vec::with_capacity(COPY_BUFFER));
        while let Ok(1..) = from_peer.read_buf(&mut buffer).await {
            // Reading goes on when the user has left, or the peer might never get to our last bytes.
            let _ = to_user.write_all(&buffer).await;
            buffer.clear();
        }
    };
    tokio::select! {
        () = outward => {}
        () = inward => {}
    }
}
