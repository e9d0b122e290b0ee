//! The hosts, the links between them and the fake clock. Events happen in the order of their times,
//! and each host does one thing at a time.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use nix::sys::signal::Signal;
use rankrun_launcher::job::Job;
use rankrun_launcher::options::{self, Environment};
use rankrun_link::encode;
use rankrun_link::transport::LOGIN_TIMEOUT;
use rankrun_pmi::{NodeId, Placement, Rank};
use rankrun_protocol::message::{Part, Up};
use rankrun_protocol::spec::Settings;
use rankrun_protocol::{Instant, Problem};

use crate::memory::{self, at_launcher};
use crate::node::Node;
use crate::scenario::{Fault, Record, Scenario};
use crate::vertex::{Encoded, Input, Output, Packet, Role, Vertex};

/// A job that has not ended by this simulated time counts as hung.
const END_OF_TIME: Instant = Instant::at(Duration::from_secs(3 * 3600));
/// A frame's header, and that of the SSH packet around it.
const OVERHEAD: usize = 64;

/// A node, or with `None` the launcher's host.
type Place = Option<NodeId>;

pub struct Cluster<'a> {
    scenario: &'a Scenario,
    settings: Arc<Settings>,
    placement: Placement,
    random: fastrand::Rng,
    hosts: Vec<Host>,
    /// The second part of a key keeps events of one time in the order in which they were planned.
    agenda: BTreeMap<(Instant, u64), Event>,
    planned: u64,
    record: Record,
}

#[derive(Default)]
struct Host {
    /// While its launcher or proxy runs.
    vertex: Option<Vertex>,
    parent: Place,
    children: BTreeMap<NodeId, Login>,
    /// When its processor is free, and its network card.
    busy_until: Instant,
    sending_until: Instant,
    /// When the last packet to its parent arrives, and the last from there. Links keep their order.
    last_arrivals: [Instant; 2],
    wake: Option<Instant>,
    cut: bool,
    stopped: bool,
    /// Events that are held back while the host is stopped or cut off.
    held: VecDeque<Event>,
}

enum Login {
    /// The login has begun. These packets are sent once it is complete.
    UnderWay(Vec<Packet>),
    Done,
}

enum Event {
    Packet { from: Place, to: Place, packet: Packet, bytes: usize },
    Login { parent: Place, child: NodeId, began: Instant },
    Wake(Place),
    Fault(Fault),
}

impl<'a> Cluster<'a> {
    pub fn run(scenario: &'a Scenario) -> Result<Record, options::Error> {
        let mut cluster = Self::new(scenario)?;
        for (time, fault) in scenario.faults.iter() {
            cluster.plan(*time, Event::Fault(fault.clone()));
        }
        cluster.turn(Instant::ZERO, None, Input::Time);
        while let Some(((now, _), event)) = cluster.agenda.pop_first() {
            assert!(now < END_OF_TIME, "the job hangs: {scenario:?}");
            cluster.happen(now, event);
        }
        assert!(cluster.hosts.iter().all(|host| host.vertex.is_none()), "a process is left: {scenario:?}");
        Ok(Record { launcher_memory: memory::take_peak(), ..cluster.record })
    }

    fn new(scenario: &'a Scenario) -> Result<Self, options::Error> {
        memory::take_peak();
        let words = scenario.options.split_whitespace().chain(["./program"]).map(Into::into);
        let plan = at_launcher(|| rankrun_launcher::plan::Plan::of_arguments(words.collect(), Environment::default()))?;
        let (settings, placement) = (Arc::new(plan.settings), plan.world.placement.clone());
        let mut hosts: Vec<_> = std::iter::repeat_with(Host::default).take(plan.nodes.len() + 1).collect();
        hosts[0].vertex = Some(at_launcher(|| {
            let mut job = Box::new(Job::new(settings.clone(), plan.nodes, plan.world, plan.timeout));
            job.watch_memory();
            let overviews = scenario.is_watched.then(Vec::new);
            Vertex::new(None, settings.clone(), Role::Launcher { job, events: Vec::new(), overviews }, Instant::ZERO)
        }));
        let (random, record) =
            (fastrand::Rng::with_seed(scenario.seed), Record { fanout: settings.fanout, ..Record::default() });
        Ok(Self { scenario, settings, placement, random, hosts, agenda: BTreeMap::new(), planned: 0, record })
    }

    fn happen(&mut self, now: Instant, event: Event) {
        match event {
            Event::Packet { from, to, .. } if self.host(from).cut || self.host(to).cut || self.host(to).stopped => {
                self.host(to).held.push_back(event);
            }
            Event::Login { parent, .. } if self.host(parent).stopped => self.host(parent).held.push_back(event),
            Event::Packet { from, to, packet, bytes } => self.receive(now, from, to, packet, bytes),
            Event::Login { parent, child, began } => self.log_in(now, parent, child, began),
            Event::Wake(place) => {
                if self.host(place).wake.take_if(|wake| *wake == now).is_some() {
                    self.turn(now, place, Input::Time);
                }
            }
            Event::Fault(fault) => {
                let struck = self.inject(now, &fault);
                self.record.struck.push(struck);
            }
        }
    }

    /// One turn of a host's loop. The links come first, so that others act while it starts ranks.
    fn turn(&mut self, now: Instant, place: Place, input: Input) {
        let costs = self.scenario.costs;
        let host = &mut self.hosts[index(place)];
        let (Some(vertex), false) = (&mut host.vertex, host.stopped) else { return };
        let now = now.max(host.busy_until);
        let step = || {
            vertex.handle(now, input);
            vertex.advance(now);
        };
        let taken = costs.time(|| if place.is_none() { at_launcher(step) } else { step() });
        host.busy_until = now + taken;
        self.record.launcher_cpu += if place.is_none() { taken } else { Duration::ZERO };
        self.act(place);

        let host = &mut self.hosts[index(place)];
        if let Some(vertex) = &mut host.vertex
            && let Role::Proxy(node) = &mut vertex.role
        {
            let now = host.busy_until + node.work(host.busy_until, &costs, &mut self.random);
            host.busy_until = now + costs.time(|| vertex.advance(now));
            self.act(place);
        }

        let host = self.host(place);
        let Some(deadline) = host.vertex.as_ref().map(|vertex| vertex.next_deadline().max(host.busy_until)) else {
            return;
        };
        if host.wake.is_none_or(|wake| deadline < wake) {
            host.wake = Some(deadline);
            self.plan(deadline, Event::Wake(place));
        }
    }

    fn act(&mut self, place: Place) {
        let Some(vertex) = &mut self.host(place).vertex else { return };
        // The buffer stays where it is, since its memory may be counted as the launcher's.
        let outputs: Vec<_> = vertex.outputs.drain(..).collect();
        for output in outputs {
            match output {
                Output::Connect(child) => self.connect(place, child),
                Output::Send(None, packet) => self.send_up(place, packet),
                Output::Send(Some(child), packet) => match self.host(place).children.get_mut(&child) {
                    Some(Login::UnderWay(waiting)) => waiting.push(packet),
                    Some(Login::Done) => self.send(place, Some(child), packet),
                    None => {}
                },
                Output::Close(child) => self.close(place, child),
                Output::Stop => self.host(place).stopped = true,
                Output::Exit => return self.exit(place),
            }
        }
    }

    fn connect(&mut self, parent: Place, child: NodeId) {
        let (costs, host) = (self.scenario.costs, self.host(parent));
        host.children.insert(child, Login::UnderWay(Vec::new()));
        host.busy_until += costs.login_cpu;
        let began = host.busy_until;
        let takes = self.vary(costs.login);
        self.plan(began + takes, Event::Login { parent, child, began });
    }

    fn log_in(&mut self, now: Instant, parent: Place, child: NodeId, began: Instant) {
        let scenario = self.scenario;
        let is_cut = self.host(parent).cut || self.host(Some(child)).cut;
        let Some(login) = self.host(parent).children.get_mut(&child) else { return };
        let is_refused = scenario.down.contains(child) || (parent.is_some() && scenario.refuse_proxies.contains(child));
        if is_cut && now < began + LOGIN_TIMEOUT {
            return self.plan(now + Duration::from_secs(1), Event::Login { parent, child, began });
        } else if is_cut || is_refused {
            let problem = if is_cut { "no answer" } else { "refused" };
            let error = || Problem::new(problem, "");
            return self.turn(
                now,
                parent,
                Input::Unreachable(child, if parent.is_none() { at_launcher(error) } else { error() }),
            );
        }
        let Login::UnderWay(waiting) = std::mem::replace(login, Login::Done) else { return };
        let node = Box::new(Node::new(child, scenario.program, scenario.lack_program.contains(child)));
        let vertex = Vertex::new(Some(child), self.settings.clone(), Role::Proxy(node), now);
        let host = self.host(Some(child));
        assert!(host.vertex.replace(vertex).is_none(), "node {child} has two proxies");
        host.parent = parent;
        self.record.launcher_links += usize::from(parent.is_none());
        let host = self.host(parent);
        host.busy_until = host.busy_until.max(now);
        for packet in waiting {
            self.send(parent, Some(child), packet);
        }
        self.turn(now, parent, Input::Arrived(child));
        self.turn(now, Some(child), Input::Time);
    }

    fn send_up(&mut self, from: Place, packet: Packet) {
        match (self.host(from).parent, packet) {
            (None, Packet::Up(message)) => {
                let bytes = at_launcher(|| Encoded(encode(&message)));
                if let Up::Part { part: Part::Answer { .. }, .. } = *message {
                    self.record.answers.add(OVERHEAD + bytes.0.len());
                }
                self.send(from, None, Packet::Encoded(bytes));
            }
            (parent, packet) => self.send(from, parent, packet),
        }
    }

    fn send(&mut self, from: Place, to: Place, packet: Packet) {
        let length = match &packet {
            Packet::Down(message) => postcard::experimental::serialized_size(message),
            Packet::Up(message) => postcard::experimental::serialized_size(message),
            Packet::Encoded(bytes) => Ok(bytes.0.len()),
            Packet::Heartbeat | Packet::Closed => Ok(0),
        };
        let (costs, bytes) = (self.scenario.costs, OVERHEAD + length.expect("every message can be encoded"));
        if from.is_none() || to.is_none() {
            self.record.launcher_traffic[usize::from(from.is_none())].add(bytes);
        }
        let (latency, host) = (self.vary(costs.latency), self.host(from));
        host.busy_until += costs.message;
        host.sending_until = host.sending_until.max(host.busy_until) + costs.transfer(bytes);
        let (earliest, is_up) = (host.sending_until + latency, from.is_some() && host.parent == to);
        let last = &mut self.host(if is_up { from } else { to }).last_arrivals[usize::from(is_up)];
        *last = earliest.max(*last);
        let arrival = *last;
        self.plan(arrival, Event::Packet { from, to, packet, bytes });
    }

    fn receive(&mut self, now: Instant, from: Place, to: Place, packet: Packet, bytes: usize) {
        let (costs, host) = (self.scenario.costs, self.host(to));
        let is_down = to.is_some() && host.parent == from;
        if is_down || from.is_some_and(|child| host.children.contains_key(&child)) {
            host.busy_until = host.busy_until.max(now) + costs.message + costs.transfer(bytes);
            self.turn(now, to, Input::Packet(from.filter(|_| !is_down), packet));
        }
    }

    fn close(&mut self, parent: Place, child: NodeId) {
        if let Some(Login::Done) = self.host(parent).children.remove(&child) {
            self.send(parent, Some(child), Packet::Closed);
        }
    }

    /// The keeper sees to it that the ranks go with their proxy, and the kernel closes its links.
    fn exit(&mut self, place: Place) {
        let children: Vec<_> = self.host(place).children.keys().copied().collect();
        for child in children {
            self.close(place, child);
        }
        if place.is_some() {
            self.send_up(place, Packet::Closed);
        }
        let host = &mut self.hosts[index(place)];
        self.record.all_gone = self.record.all_gone.max(host.busy_until);
        match host.vertex.take().map(|vertex| vertex.role) {
            Some(Role::Launcher { events, overviews, .. }) => {
                (self.record.events, self.record.overviews) = (events, overviews.unwrap_or_default())
            }
            Some(Role::Proxy(node)) => self.record.ranks_started += node.started(),
            None => {}
        }
    }

    /// Returns whether the fault found its victim.
    fn inject(&mut self, now: Instant, fault: &Fault) -> bool {
        match *fault {
            Fault::Kill(place) if self.host(place).vertex.is_some() => {
                let host = self.host(place);
                host.busy_until = host.busy_until.max(now);
                self.exit(place);
            }
            Fault::Kill(_) => return false,
            Fault::Cut(node) => self.host(Some(node)).cut = true,
            Fault::Mend(node) => {
                self.host(Some(node)).cut = false;
                self.thaw(now);
            }
            Fault::Signal(Signal::SIGCONT) => {
                self.host(None).stopped = false;
                self.turn(now, None, Input::Signal(Signal::SIGCONT));
                self.thaw(now);
            }
            Fault::Signal(signal) if self.host(None).vertex.is_some() => self.turn(now, None, Input::Signal(signal)),
            Fault::Signal(_) => return false,
            Fault::End(rank, exit) => return self.harm(now, rank, |node| node.fail(now, rank, exit)),
            Fault::Abort(rank, code) => return self.harm(now, rank, |node| node.abort(rank, code)),
        }
        true
    }

    fn harm(&mut self, now: Instant, rank: Rank, harm: impl FnOnce(&mut Node) -> bool) -> bool {
        let place = Some(self.placement.node_of(rank).expect("the victim is a rank of the job"));
        let Some(Vertex { role: Role::Proxy(node), .. }) = &mut self.host(place).vertex else { return false };
        let struck = harm(node);
        self.turn(now, place, Input::Time);
        struck
    }

    fn thaw(&mut self, now: Instant) {
        let held: Vec<_> = self.hosts.iter_mut().flat_map(|host| std::mem::take(&mut host.held)).collect();
        for event in held {
            self.happen(now, event);
        }
    }

    fn plan(&mut self, time: Instant, event: Event) {
        self.planned += 1;
        self.agenda.insert((time, self.planned), event);
    }

    fn vary(&mut self, least: Duration) -> Duration {
        least.mul_f64(1.0 + self.random.f64())
    }

    fn host(&mut self, place: Place) -> &mut Host {
        &mut self.hosts[index(place)]
    }
}

fn index(place: Place) -> usize {
    place.map_or(0, |node| node.0 as usize + 1)
}
