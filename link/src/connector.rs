//! The synchronous face of all transports: they run on a thread of their own, and a loop that polls
//! descriptors hears of their peers.

use std::io::{self, Read, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::rc::Rc;
use std::thread::JoinHandle;
use std::time::Duration;

use rankrun_protocol::transport::TransportConfig;
use tokio::io::{AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::sync::{mpsc, watch};
use tokio::task::{JoinSet, LocalSet};

use crate::endpoint::Endpoint;
use crate::transport::suspend::WakeSockets;
use crate::transport::{self, ByteStream, Event, Reporter, Stream, Target, Task, Transport, explain};

const QUEUED_EVENTS: usize = 64;
const COPY_BUFFER: usize = 64 * 1024;
/// How much text [`Connector::finish`] keeps of peers that will not stop writing.
const LAST_TEXT_LIMIT: usize = 1 << 20;

enum Command {
    Connect {
        open: Box<dyn FnOnce() -> Rc<dyn Transport> + Send>,
        targets: Vec<Target>,
    },
    /// For the one transport that serves `config`, which may remember things between commands.
    Configured {
        config: TransportConfig,
        work: fn(Rc<dyn Transport>, Vec<Target>, Reporter) -> Task,
        targets: Vec<Target>,
    },
    Finish {
        timeout: Duration,
        is_drained: bool,
    },
}

/// Reaches hosts in the background. Its descriptor is readable when events wait; then call
/// [`try_next`](Self::try_next) until it returns `None`. Dropping it ends the transports at once.
pub struct Connector {
    /// This queue is unbounded, but never longer than the list of hosts.
    commands: mpsc::UnboundedSender<Command>,
    events: mpsc::Receiver<Event>,
    /// Gets a byte for each event.
    wake_rx: UnixStream,
    wake_sockets: WakeSockets,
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
        let (wake_rx, wake_tx) = UnixStream::pair()?;
        wake_rx.set_nonblocking(true)?;
        wake_tx.set_nonblocking(true)?;
        let (commands, command_queue) = mpsc::unbounded_channel();
        let (event_queue, events) = mpsc::channel(QUEUED_EVENTS);
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let wake_sockets = WakeSockets::default();
        let their_alarms = wake_sockets.clone();
        let thread = std::thread::Builder::new().name("transports".into()).spawn(move || {
            let tasks = LocalSet::new();
            tasks.block_on(
                &runtime,
                serve(command_queue, EventSender { events: event_queue, wake_tx }, their_alarms, in_proxy),
            );
            {
                let _context = runtime.enter();
                drop(tasks);
            }
            // QUIC sends its closing packets from tasks of its own, which need one more turn.
            runtime.block_on(tokio::task::yield_now());
        })?;
        Ok(Self { commands, events, wake_rx, wake_sockets, thread: Some(thread) })
    }

    /// Starts a proxy on each target. Each then arrives or fails, exactly once.
    pub fn connect(&self, config: &TransportConfig, targets: Vec<Target>) {
        let _ = self.commands.send(Command::Configured { config: config.clone(), work: Transport::connect, targets });
    }

    /// The launcher calls this with all new hosts of a job, before it or any proxy connects to one.
    /// With `through_proxies`, each host gets the credential that a proxy needs to reach it.
    pub fn expect(&self, config: &TransportConfig, targets: &mut [Target], through_proxies: bool) {
        if through_proxies {
            transport::issue_credentials(config, targets);
        }
        let _ = self.commands.send(Command::Configured {
            config: config.clone(),
            work: Transport::expect,
            targets: targets.into(),
        });
    }

    /// As [`connect`](Self::connect), with the transport that `open` makes on the transports' thread.
    pub fn connect_with(&self, open: impl FnOnce() -> Rc<dyn Transport> + Send + 'static, targets: Vec<Target>) {
        // The thread takes commands until it is told to finish, which consumes `self`.
        let _ = self.commands.send(Command::Connect { open: Box::new(open), targets });
    }

    pub fn try_next(&mut self) -> Option<Event> {
        self.events.try_recv().ok().or_else(|| {
            while matches!(self.wake_rx.read(&mut [0; 256]), Ok(1..)) {}
            self.events.try_recv().ok()
        })
    }

    /// Blocks until there is an event. `None` if the transports' thread has died.
    pub(crate) fn wait_for_next(&mut self) -> Option<Event> {
        self.events.blocking_recv()
    }

    /// Stops this process until someone continues it, and keeps its links meanwhile.
    pub fn stop_process(&self) {
        self.wake_sockets.stop_process();
    }

    /// Gives up the logins under way, and waits at most `timeout` for peers to take their last bytes
    /// and leave, so close their endpoints first. Returns the text and failures that were not yet
    /// taken. No child process is left.
    pub fn finish(mut self, timeout: Duration) -> Vec<Event> {
        self.stop(timeout, false)
    }

    /// As [`finish`](Self::finish), for when every peer has sent its last message.
    pub fn finish_drained(mut self, timeout: Duration) -> Vec<Event> {
        self.stop(timeout, true)
    }

    fn stop(&mut self, timeout: Duration, is_drained: bool) -> Vec<Event> {
        let Some(thread) = self.thread.take() else { return Vec::new() };
        let _ = self.commands.send(Command::Finish { timeout, is_drained });
        let (mut last, mut text) = (Vec::new(), 0);
        while let Some(event) = self.events.blocking_recv() {
            match &event {
                // A peer that arrives this late exits when its stream is dropped.
                Event::Arrived { .. } => {}
                Event::Text { .. } if text > LAST_TEXT_LIMIT => {}
                Event::Text { bytes, .. } => {
                    text += bytes.len();
                    last.push(event);
                }
                Event::Failed { .. } => last.push(event),
            }
        }
        // If the thread has panicked, its message has been printed already.
        let _ = thread.join();
        last
    }
}

impl AsFd for Connector {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.wake_rx.as_fd()
    }
}

impl AsRawFd for Connector {
    fn as_raw_fd(&self) -> RawFd {
        self.wake_rx.as_raw_fd()
    }
}

impl Drop for Connector {
    fn drop(&mut self) {
        self.stop(Duration::ZERO, false);
    }
}

struct EventSender {
    events: mpsc::Sender<Event>,
    wake_tx: UnixStream,
}

impl EventSender {
    async fn deliver(&self, event: Event<Stream>, tasks: &mut JoinSet<()>) {
        let event = match event {
            Event::Arrived { id, stream: Stream::Descriptors(stream) } => Event::Arrived { id, stream },
            Event::Arrived { id, stream: Stream::Async(stream) } => match Endpoint::pair() {
                Ok((endpoint, socket)) => {
                    tasks.spawn_local(join(stream, socket));
                    Event::Arrived { id, stream: endpoint }
                }
                Err(error) => Event::Failed { id, error: explain::resources(&error) },
            },
            Event::Failed { id, error } => Event::Failed { id, error },
            Event::Text { id, bytes } => Event::Text { id, bytes },
        };
        // The send cannot fail, since the receiver outlives this thread. If the socket is full, it is readable already.
        let _ = self.events.send(event).await;
        let _ = (&self.wake_tx).write(&[0]);
    }
}

async fn serve(
    mut commands: mpsc::UnboundedReceiver<Command>,
    sender: EventSender,
    wake_sockets: WakeSockets,
    in_proxy: bool,
) {
    let (events, mut reports) = mpsc::channel(QUEUED_EVENTS);
    let (running, finished) = watch::channel(());
    let reporter = Reporter { events, finished, wake_sockets };
    let mut tasks = JoinSet::new();
    let mut opened: Vec<(TransportConfig, Rc<dyn Transport>)> = Vec::new();
    let mut ends_with_links = true;
    let timeout = loop {
        tokio::select! {
            command = commands.recv() => match command {
                Some(Command::Connect { open, targets }) => {
                    let transport = open();
                    ends_with_links &= transport.ends_with_its_links();
                    tasks.spawn_local(transport.connect(targets, reporter.clone()));
                }
                Some(Command::Configured { config, work, targets }) => {
                    let index = opened.iter().position(|(known, _)| *known == config).unwrap_or_else(|| {
                        opened.push((config.clone(), transport::open_from(&config, None, in_proxy)));
                        opened.len() - 1
                    });
                    ends_with_links &= opened[index].1.ends_with_its_links();
                    tasks.spawn_local(work(opened[index].1.clone(), targets, reporter.clone()));
                }
                Some(Command::Finish { is_drained: true, .. }) if ends_with_links => break Duration::ZERO,
                Some(Command::Finish { timeout, .. }) => break timeout,
                None => break Duration::ZERO,
            },
            Some(event) = reports.recv() => sender.deliver(event, &mut tasks).await,
            Some(_) = tasks.join_next() => {}
        }
    };
    drop((running, opened));
    let last_bytes = async {
        loop {
            tokio::select! {
                biased;
                Some(event) = reports.recv() => sender.deliver(event, &mut tasks).await,
                task = tasks.join_next() => if task.is_none() && reports.is_empty() { break },
            }
        }
    };
    let _ = tokio::time::timeout(timeout, last_bytes).await;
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
            // We keep reading after our side has closed. Otherwise the peer could block before it reads our last bytes.
            let _ = to_user.write_all(&buffer).await;
            buffer.clear();
        }
    };
    tokio::select! {
        () = outward => {}
        () = inward => {}
    }
}
