//! The proxy's one loop, between its parent's link, the tree below it and its own ranks.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use mio::{Events, Poll, Waker};
use nix::sys::signal::Signal;
use rankrun_link::LinkError;
use rankrun_link::transport::Endpoint;
use rankrun_pmi::NodeId;
use rankrun_protocol::Instant;
use rankrun_protocol::message::{Down, Up};
use rankrun_protocol::traffic::Class;
use rankrun_tree::BACKLOG;
use rankrun_tree::Clock;
use rankrun_tree::links::{Delivery, Tree};
use rankrun_tree::logging::{self, Records};
use rankrun_tree::polled_link::PolledLink;
use rankrun_tree::token::Source;
use tracing::debug;

use crate::doctor;
use crate::node::Node;
use crate::ranks::Sender;
use crate::stop_limit::StopLimit;
use crate::sys::reap;
use crate::sys::scratch::Scratch;
use crate::sys::signals::Signals;

/// How long we wait for the parent to close the link after our last message. Leaving at once could
/// lose that message in a transport that runs in this process.
const LINGER: Duration = Duration::from_secs(5);
/// How long a new proxy waits for its first message.
pub const SETUP_TIMEOUT: Duration = Duration::from_secs(600);

struct Proxy {
    me: NodeId,
    poll: Poll,
    signals: Signals,
    parent: PolledLink,
    /// See [`Endpoint::direct`].
    is_direct: bool,
    tree: Tree,
    node: Node,
    records: Option<Records>,
    clock: Clock,
    /// When our last message was queued, and then when it was written.
    done: Option<Instant>,
}

/// Why the loop ends before the job has.
#[derive(Debug, thiserror::Error)]
enum Abandoned {
    #[error(transparent)]
    Link(#[from] LinkError),
    #[error("the parent is silent")]
    Silent,
    #[error("the keeper has died")]
    Orphaned,
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// Serves one job. The status is 0 unless the keeper should clean up after us.
pub fn serve(
    endpoint: Endpoint,
    scratch: Scratch,
    stdin: Option<OwnedFd>,
    stop_limit: Option<&StopLimit>,
) -> io::Result<u8> {
    reap::adopt_orphans()?;
    let mut poll = Poll::new()?;
    let mut events = Events::with_capacity(1024);
    let mut parent = PolledLink::new(Source::Parent.token(0));
    let (is_direct, shared) = (endpoint.direct, endpoint.shared.clone());
    parent.attach(poll.registry(), endpoint)?;
    let signals = Signals::new(&[Signal::SIGCHLD, Signal::SIGHUP], poll.registry(), Source::Signals.token(0))?;
    let waker = Arc::new(Waker::new(poll.registry(), Source::Waker.token(0))?);

    let mut messages = first_messages(&mut poll, &mut events, &mut parent)?;
    if let Some(Down::Examine(_)) = messages.first() {
        return answer_doctor(messages, &mut poll, &mut events, parent);
    }
    let Some(Down::Setup { node: spec, settings }) = messages.first().cloned() else { return Ok(0) };
    let records = settings.log.as_ref().and_then(|filter| logging::start(filter, waker.clone()).ok());
    debug!(pid = std::process::id(), node = %spec.id, "proxy started");
    let mut proxy = Proxy {
        me: spec.id,
        tree: Tree::new(Some(spec.id), settings.clone(), poll.registry().try_clone()?, None),
        node: Node::new(spec, settings, poll.registry().try_clone()?, waker, scratch.clone(), stdin, shared)?,
        poll,
        signals,
        parent,
        is_direct,
        records,
        clock: Clock::start(),
        done: None,
    };
    // Signals that came while we waited for the setup will not wake the loop, so they are checked once now.
    let result = proxy.handle_signals(Instant::ZERO).and_then(|()| proxy.run(&mut events, &mut messages, stop_limit));
    let done = proxy.done.is_some();
    if !done {
        proxy.node.abandon();
        proxy.tree.close(Instant::ZERO);
        reap::kill_descendants(&[]);
        scratch.remove();
    }
    drop(proxy);
    rankrun_link::transport::depart();
    match result {
        _ if done => Ok(0),
        Err(Abandoned::Io(error)) => Err(error),
        Err(Abandoned::Link(error @ (LinkError::Frame(_) | LinkError::Message(_)))) => Err(io::Error::other(error)),
        _ => Ok(1),
    }
}

/// Answers the steps of `rankrun doctor`, one at a time, until the link closes.
fn answer_doctor(
    mut messages: Vec<Down>,
    poll: &mut Poll,
    events: &mut Events,
    mut parent: PolledLink,
) -> io::Result<u8> {
    let mut doctor = doctor::Doctor::default();
    while let Some(Down::Examine(step)) = messages.first() {
        parent.link.send(Class::Control, Up::Examined(doctor.answer(step)));
        while parent.write(poll.registry()).is_ok() && !parent.link.channel.is_flushed() {
            rankrun_tree::wait(poll, events, SETUP_TIMEOUT)?;
        }
        messages = first_messages(poll, events, &mut parent)?;
    }
    drop(parent);
    rankrun_link::transport::depart();
    Ok(0)
}

/// Empty if the link closes first, as when the job has failed elsewhere.
fn first_messages(poll: &mut Poll, events: &mut Events, parent: &mut PolledLink) -> io::Result<Vec<Down>> {
    let (mut messages, start) = (Vec::new(), std::time::Instant::now());
    loop {
        parent.handle_ready();
        if parent.read(&mut messages).is_err() || start.elapsed() > SETUP_TIMEOUT {
            return Ok(Vec::new());
        }
        if !messages.is_empty() {
            return Ok(messages);
        }
        if !parent.is_readable() {
            rankrun_tree::wait(poll, events, SETUP_TIMEOUT)?;
        }
    }
}

impl Proxy {
    fn run(
        &mut self,
        events: &mut Events,
        messages: &mut Vec<Down>,
        stop_limit: Option<&StopLimit>,
    ) -> Result<(), Abandoned> {
        loop {
            let now = self.clock.now();
            self.parent.read(messages)?;
            for message in messages.drain(..) {
                let mut tolerance = self.tree.relay.link_timeout();
                if tolerance.observe(&message) || matches!(message, Down::Setup { .. }) {
                    self.parent.link.channel.forget_silence();
                    if let Some(limit) = stop_limit {
                        limit.set(tolerance.given_up_after());
                    }
                }
                self.tree.send_down(now, message);
            }
            if let Some(period) = self.tree.read(now) {
                self.tick(period)?;
            }
            self.deliver(now);
            // The links come first, so that others act on our messages while we start ranks.
            self.write()?;
            self.node.work(now, self.room(Class::Output));
            self.deliver(now);
            self.conclude(now);
            self.write()?;
            let is_delivered = self.is_direct && self.parent.link.channel.is_flushed();
            if self.done.is_some_and(|done| is_delivered || now > done + LINGER) {
                return Ok(());
            }

            let timeout = self.next_deadline() - self.clock.now();
            rankrun_tree::wait(&mut self.poll, events, timeout)?;
            self.dispatch(events)?;
        }
    }

    fn tick(&mut self, period: Duration) -> Result<(), Abandoned> {
        let (relay, channel) = (&self.tree.relay, &mut self.parent.link.channel);
        // A heartbeat would wake a launcher that is stopped.
        let silence = if relay.is_suspended() { channel.tick_quietly(period) } else { channel.tick(period) };
        if relay.link_timeout().has_lost_parent(silence) { Err(Abandoned::Silent) } else { Ok(()) }
    }

    fn dispatch(&mut self, events: &Events) -> Result<(), Abandoned> {
        let now = self.clock.now();
        for event in events {
            match Source::of(event.token()) {
                (Source::Signals, _) => self.handle_signals(now)?,
                (Source::Parent, _) => self.parent.handle_ready(),
                (source @ (Source::Child | Source::Connector), index) => self.tree.handle_ready(now, source, index),
                (source, index) => self.node.handle_ready(source, index, event),
            }
        }
        Ok(())
    }

    fn handle_signals(&mut self, now: Instant) -> Result<(), Abandoned> {
        for signal in self.signals.take() {
            match signal {
                Signal::SIGCHLD => self.node.reap(now),
                Signal::SIGHUP => return Err(Abandoned::Orphaned),
                _ => self.node.handle_signal(now, signal, Sender::Local),
            }
        }
        Ok(())
    }

    /// Moves messages between relay, node and parent until none has more to say.
    fn deliver(&mut self, now: Instant) {
        loop {
            for message in self.node.take_messages() {
                self.tree.relay.handle_up(now, self.me, message);
            }
            match self.tree.poll() {
                Some(Delivery::Local(message)) => self.node.handle_down(now, message),
                // Nothing can slow a host's start-up files down, so their text is dropped when too much of it waits.
                Some(Delivery::Up(Up::Text { .. })) if self.parent.link.channel.backlog(Class::Log) > 16 * BACKLOG => {}
                Some(Delivery::Up(message)) => self.send(message),
                None => return,
            }
        }
    }

    fn conclude(&mut self, now: Instant) {
        if self.done.is_none() && self.node.is_drained() && self.tree.relay.is_drained() {
            self.tree.close(now);
            self.tree.relay.handle_time(Instant::MAX);
            self.node.clean_up();
            self.deliver(now);
            self.send_records();
            self.send(Up::Done);
            self.done = Some(now);
        }
        if self.done.is_some() && !self.parent.link.channel.is_flushed() {
            self.done = Some(now);
        }
    }

    fn write(&mut self) -> Result<(), LinkError> {
        self.send_records();
        self.parent.write(self.poll.registry())?;
        for class in [Class::Output, Class::Log] {
            if self.room(class) > 0 {
                self.tree.release(class);
            }
        }
        self.tree.write();
        if self.node.input_backlog().max(self.tree.backlog(Class::Input)) < BACKLOG {
            self.parent.link.channel.release(Class::Input);
        }
        if self.tree.backlog(Class::Bulk) < BACKLOG {
            self.parent.link.channel.release(Class::Bulk);
        }
        self.parent.write(self.poll.registry())
    }

    fn next_deadline(&self) -> Instant {
        if self.parent.is_readable() {
            return Instant::ZERO;
        }
        let node = self.node.next_deadline(self.room(Class::Output) > 0);
        node.unwrap_or(Instant::MAX).min(self.tree.next_deadline())
    }

    fn send_records(&mut self) {
        if let (Some(records), true) = (&self.records, self.room(Class::Log) > 0) {
            for record in records.take() {
                self.parent.link.send(Class::Log, Up::Log { node: self.me, record });
            }
        }
    }

    fn send(&mut self, message: Up) {
        self.parent.link.send(message.class(), message);
    }

    /// How much more of `class` may be queued for the parent.
    fn room(&self, class: Class) -> usize {
        BACKLOG.saturating_sub(self.parent.link.channel.backlog(class))
    }
}
