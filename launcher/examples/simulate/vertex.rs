//! The launcher or one proxy: its real state machines, joined as in `launcher::run` and `proxy::serve`.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use nix::sys::signal::Signal;
use rankrun_launcher::job::event::Event;
use rankrun_launcher::job::{self, Job};
use rankrun_link::encode;
use rankrun_pmi::NodeId;
use rankrun_protocol::message::{Down, Up};
use rankrun_protocol::query::Answer;
use rankrun_protocol::report::Loss;
use rankrun_protocol::spec::Settings;
use rankrun_protocol::top::Overview;
use rankrun_protocol::{Instant, Problem};
use rankrun_tree::relay::{Action, Relay};

use crate::memory::at_launcher;
use crate::node::Node;
use crate::viewer;

/// Call [`handle`](Self::handle) and [`advance`](Self::advance), then take the [`outputs`](Self::outputs).
pub struct Vertex {
    /// `None` at the launcher.
    me: Option<NodeId>,
    relay: Relay,
    pub role: Role,
    /// For each link that is up, as `Channel` counts it. The parent's is under `None`.
    silences: BTreeMap<Option<NodeId>, Option<Duration>>,
    next_tick: Instant,
    done: bool,
    pub outputs: Vec<Output>,
}

pub enum Role {
    /// It has `overviews` if a viewer watches.
    Launcher {
        job: Box<Job>,
        events: Vec<(Instant, Event)>,
        overviews: Option<Vec<Overview>>,
    },
    Proxy(Box<Node>),
}

/// Proxies pass values, and so share their buffers. The launcher's links carry real bytes.
#[derive(Clone)]
pub enum Packet {
    Down(Box<Down>),
    Up(Box<Up>),
    Encoded(Encoded),
    Heartbeat,
    Closed,
}

/// It is the launcher's memory from the moment that it is sent until it has been read.
#[derive(Clone)]
pub struct Encoded(pub Bytes);

pub enum Input {
    /// From a child, or with `None` from the parent.
    Packet(Option<NodeId>, Packet),
    Arrived(NodeId),
    Unreachable(NodeId, Problem),
    Signal(Signal),
    Time,
}

pub enum Output {
    Connect(NodeId),
    /// To a child, or with `None` to the parent.
    Send(Option<NodeId>, Packet),
    Close(NodeId),
    Stop,
    Exit,
}

impl Drop for Encoded {
    fn drop(&mut self) {
        at_launcher(|| self.0 = Bytes::new());
    }
}

impl Vertex {
    pub fn new(me: Option<NodeId>, settings: Arc<Settings>, role: Role, now: Instant) -> Self {
        let relay = Relay::new(me, settings);
        let (silences, next_tick) =
            (me.map(|_| (None, None)).into_iter().collect(), now + relay.link_timeout().period());
        Self { me, relay, role, silences, next_tick, done: false, outputs: Vec::new() }
    }

    pub fn handle(&mut self, now: Instant, input: Input) {
        match (input, &mut self.role) {
            (Input::Packet(from, packet), _) => self.receive(now, from, packet),
            (Input::Arrived(child), _) => {
                self.silences.insert(Some(child), None);
                self.relay.handle_arrived(child);
            }
            (Input::Unreachable(child, error), _) => self.relay.handle_unreachable(child, error),
            (Input::Signal(signal), Role::Launcher { job, .. }) => job.handle_signal(now, signal),
            (Input::Signal(_) | Input::Time, _) => {}
        }
    }

    /// Does all that is due, short of running ranks.
    pub fn advance(&mut self, now: Instant) {
        self.relay.handle_time(now);
        if now >= self.next_tick {
            self.tick(now);
        }
        self.deliver(now);
        if let Role::Launcher { job, .. } = &mut self.role {
            job.handle_time(now);
            self.deliver(now);
        }
        let has_ranks = matches!(&self.role, Role::Proxy(node) if !node.is_drained());
        if !has_ranks && self.relay.is_drained() && !std::mem::replace(&mut self.done, true) {
            self.conclude(now);
        }
    }

    pub fn next_deadline(&self) -> Instant {
        let own = match &self.role {
            Role::Launcher { job, .. } => job.next_deadline(),
            Role::Proxy(node) => node.next_deadline(),
        };
        [own, self.relay.next_deadline()].into_iter().flatten().fold(self.next_tick, Instant::min)
    }

    fn receive(&mut self, now: Instant, from: Option<NodeId>, packet: Packet) {
        self.silences.entry(from).and_modify(|silence| *silence = None);
        let valid = "a message decodes as it was encoded";
        match (from, packet) {
            (None, Packet::Down(message)) => self.send_down(now, *message),
            (None, Packet::Encoded(bytes)) => self.send_down(now, postcard::from_bytes(&bytes.0).expect(valid)),
            (None, Packet::Closed) => self.outputs.push(Output::Exit),
            (Some(child), Packet::Up(message)) => self.relay.handle_up(now, child, *message),
            (Some(child), Packet::Encoded(bytes)) => {
                self.relay.handle_up(now, child, postcard::from_bytes(&bytes.0).expect(valid));
            }
            (Some(child), Packet::Closed) => self.relay.handle_lost(child, Loss::Closed),
            _ => {}
        }
    }

    fn send_down(&mut self, now: Instant, message: Down) {
        if self.relay.link_timeout().observe(&message) {
            for silence in self.silences.values_mut() {
                *silence = None;
            }
            self.next_tick = now;
        }
        self.relay.handle_down(message);
    }

    fn tick(&mut self, now: Instant) {
        let period = self.relay.link_timeout().period();
        self.next_tick = now + period;
        for (&peer, silence) in &mut self.silences {
            let silence = *silence.insert(silence.map_or(Duration::ZERO, |silence| silence + period));
            self.outputs.push(Output::Send(peer, Packet::Heartbeat));
            match peer {
                Some(child) => self.relay.handle_silence(child, silence),
                None => self.outputs.extend(self.relay.link_timeout().has_lost_parent(silence).then_some(Output::Exit)),
            }
        }
    }

    /// Moves messages between the relay and the job or the node until none has more to say.
    fn deliver(&mut self, now: Instant) {
        loop {
            self.poll_role(now);
            let Some(action) = self.relay.poll_action() else { return };
            match (action, &mut self.role) {
                (Action::Connect(nodes), _) => self.outputs.extend(nodes.iter().map(|node| Output::Connect(node.id))),
                (Action::Send { children, message }, _) => {
                    let packet = match self.me {
                        None => Packet::Encoded(Encoded(encode(&message))),
                        Some(_) => Packet::Down(Box::new(message)),
                    };
                    self.outputs.extend(children.into_iter().map(|child| Output::Send(Some(child), packet.clone())));
                }
                (Action::Close(child), _) => {
                    self.silences.remove(&Some(child));
                    self.outputs.push(Output::Close(child));
                }
                (Action::Up(message), Role::Launcher { job, .. }) => job.handle_up(now, message),
                (Action::Up(message), _) => self.outputs.push(Output::Send(None, Packet::Up(Box::new(message)))),
                (Action::Local(message), Role::Proxy(node)) => node.handle_down(now, message),
                (Action::Local(_), _) => unreachable!("the root has no ranks"),
            }
        }
    }

    fn poll_role(&mut self, now: Instant) {
        if let (Role::Proxy(node), Some(me)) = (&mut self.role, self.me) {
            for message in node.outbox.take() {
                self.relay.handle_up(now, me, message);
            }
        }
        while let Role::Launcher { job, events, overviews } = &mut self.role
            && let Some(action) = job.poll_action()
        {
            match action {
                job::Action::Send(message) => self.send_down(now, message),
                job::Action::Emit(event) => {
                    if matches!(event, Event::Started(_)) && overviews.is_some() {
                        viewer::begin(job, now);
                    }
                    events.push((now, event));
                }
                job::Action::Answered { answer: Answer::Top(overview), .. } => {
                    overviews.get_or_insert_default().push(*overview)
                }
                job::Action::Stop => self.outputs.push(Output::Stop),
                action => panic!("the program gave no cause for {action:?}"),
            }
        }
    }

    fn conclude(&mut self, now: Instant) {
        self.relay.handle_time(Instant::MAX);
        self.deliver(now);
        match &mut self.role {
            Role::Launcher { job, .. } => {
                job.conclude(now, jiff::Timestamp::UNIX_EPOCH);
                self.deliver(now);
                self.outputs.push(Output::Exit);
            }
            Role::Proxy(_) => self.outputs.push(Output::Send(None, Packet::Up(Box::new(Up::Done)))),
        }
    }
}
