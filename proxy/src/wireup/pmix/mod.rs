//! Serves libraries that start through PMIx, such as Open MPI, by hosting the server of `libpmix`.
//!
//! Loading that library takes ten times as long as a short job, so ranks are given a port of our own. The server
//! starts when the first of them calls, from the `libpmix` that this rank has loaded, and then takes the connections.

mod calls;
mod collective;
mod describe;
mod discovery;
mod foreign;
mod linking;
mod locality;
mod log;
mod names;
mod offer;
mod server;
mod sessions;
mod spawn;

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use mio::{Registry, Waker};
use rankrun_pmi::{self as wire, Fence, NodeId, Process, WorldId};
use rankrun_protocol::message::{Directed, Down, Up};
use rankrun_protocol::pmix::{Message, Outline};
use rankrun_protocol::report::Exit;
use rankrun_protocol::spec::{Settings, WorldSpec};
use rankrun_protocol::{Instant, Problem};

use self::calls::{Call, Calls};
use self::describe::{Share, Site};
pub use self::linking::{Loader, Speaks};
pub use self::offer::Program;
use self::server::{Action, Server};
use self::sessions::Sessions;
use super::environment::{Environment, Variables};
use super::{Event, Leaders, Output};
use crate::sys::scratch::Scratch;

pub(super) struct Pmix {
    node: NodeId,
    settings: Arc<Settings>,
    scratch: Scratch,
    waker: Arc<Waker>,
    /// These two exist from the first world on that is offered PMIx. Without a loopback interface there is no port.
    site: Option<Site>,
    calls: Option<Calls>,
    /// `None` until a rank calls. A process can start `libpmix` only once, so a failure is final.
    server: Option<Result<Server, Problem>>,
    /// The worlds that have ranks here and are offered PMIx.
    worlds: BTreeMap<WorldId, World>,
    /// What the launcher has sent and the server has not been told yet.
    outlines: BTreeMap<WorldId, Outline>,
    /// The calls for which [`Event::Calling`] has not been answered.
    unadmitted: Vec<Call>,
    /// Calls and other nodes' fetches that wait for their world to be registered.
    held_calls: Vec<Call>,
    held_fetches: Vec<Message>,
    sessions: Sessions,
    outputs: VecDeque<Output>,
}

struct World {
    spec: Arc<WorldSpec>,
    share: Share,
    is_started: bool,
    is_called: bool,
    /// The outcome of telling the server about it.
    registration: Option<Result<(), Problem>>,
}

impl Pmix {
    pub fn new(node: NodeId, settings: Arc<Settings>, scratch: Scratch, waker: Arc<Waker>) -> Self {
        Self {
            node,
            settings,
            scratch,
            waker,
            site: None,
            calls: None,
            server: None,
            worlds: BTreeMap::new(),
            outlines: BTreeMap::new(),
            unadmitted: Vec::new(),
            held_calls: Vec::new(),
            held_fetches: Vec::new(),
            sessions: Sessions::default(),
            outputs: VecDeque::new(),
        }
    }

    /// Returns whether the world is offered PMIx.
    pub fn prepare(
        &mut self,
        registry: &Registry,
        spec: &Arc<WorldSpec>,
        programs: &[Program<'_>],
        yields: bool,
    ) -> Result<bool, Problem> {
        let Some(need) = offer::need(self.settings.protocol, spec, programs) else { return Ok(false) };
        let site = self.site.get_or_insert_with(|| Site::new(self.node, spec, &self.settings, &self.scratch));
        if self.calls.is_none() {
            match Calls::listen(registry, &site.family) {
                Ok(calls) => self.calls = Some(calls),
                Err(error) if need == offer::Need::Certain => {
                    let problem = format!("PMIx cannot listen on loopback: {error}");
                    return Err(Problem::new(problem, "Bring the loopback interface up: ip link set lo up."));
                }
                Err(_) => {}
            }
        }
        let mut share =
            Share::new(offer::cpus(self.node, spec, programs), self.worlds.values().map(|world| &world.share));
        share.is_oversubscribed |= yields;
        let world = World { spec: spec.clone(), share, is_started: false, is_called: false, registration: None };
        self.worlds.insert(spec.id, world);
        Ok(true)
    }

    pub fn variables(&self, process: Process, local_rank: usize, environment: &Environment) -> Variables {
        let (Some(site), Some(world)) = (&self.site, self.worlds.get(&process.world)) else { return Vec::new() };
        let port = self.calls.as_ref().map(Calls::address);
        let rank = offer::Rank { process, local_rank, world_size: world.spec.size(), share: &world.share };
        offer::variables(site, &self.settings, port, &rank, environment)
    }

    pub fn handle_down(&mut self, now: Instant, message: &Down) {
        match message {
            Down::Outline { world, .. } => {
                self.outlines.insert(world.id, Outline::clone(world));
                self.register_worlds();
            }
            // This cannot wait for a call, since a parent here may ask about its children as soon as it hears of them.
            Down::Start(id) => {
                self.worlds.entry(*id).and_modify(|world| world.is_started = true);
                self.register_worlds();
            }
            Down::To { message: Directed::Pmix(fetch @ Message::Fetch { .. }), .. } => {
                self.held_fetches.push(fetch.clone());
                self.register_worlds();
            }
            _ => {
                if let Some(Ok(server)) = &mut self.server {
                    server.handle_down(now, message);
                }
            }
        }
    }

    pub fn handle_ready(&mut self, registry: &Registry, index: usize, leaders: &Leaders) {
        let Some(calls) = &mut self.calls else { return };
        match calls.handle_ready(registry, index, leaders) {
            Ok(Some(call @ Call { process, pid: Some(pid), .. })) => {
                self.outputs.push_back(Output::Event(Event::Calling { process, pid }));
                self.unadmitted.push(call);
            }
            Ok(Some(call)) => self.handle_call(call),
            Ok(None) => {}
            Err(error) => {
                let problem = format!("the PMIx port cannot admit a connection: {error}");
                let remedy = "It needs a free descriptor (ulimit -Hn), and /proc/net/tcp to see which user calls.";
                let problem = Problem::new(problem, remedy);
                self.outputs.push_back(Output::Send(Up::Unserved { node: self.node, problem }));
            }
        }
    }

    pub fn admit(&mut self, process: Process) {
        while let Some(index) = self.unadmitted.iter().position(|call| call.process == process) {
            let call = self.unadmitted.remove(index);
            self.handle_call(call);
        }
    }

    pub fn handle_exit(&mut self, process: Process, exit: Exit) {
        if let Some(world) = self.worlds.get_mut(&process.world) {
            world.share.running = world.share.running.saturating_sub(1);
        }
        self.sessions.handle_exit(process, exit);
    }

    pub fn poll(&mut self, now: Instant) -> Option<Output> {
        if let Some(output) = self.outputs.pop_front() {
            return Some(output);
        }
        let server = self.server.as_mut()?.as_mut().ok()?;
        while let Some(action) = server.poll(now) {
            let output = match action {
                Action::Pmi(wire::Event::Init { process, .. }) => {
                    Some(Output::Event(Event::Initialized { process, pid: self.sessions.handle_connected(process) }))
                }
                Action::Pmi(event) => {
                    if let wire::Event::Finalize { process } = event {
                        self.sessions.remove(process);
                    }
                    Output::of(event)
                }
                Action::Print(process, text) => Some(Output::Event(Event::Printed { process, text })),
                Action::Send(node, message) => Some(Output::Send(Up::To { node, message: Directed::Pmix(message) })),
            };
            if output.is_some() {
                return output;
            }
        }
        // The sessions are judged only after the server has said all that it knows.
        let (process, problem) = self.sessions.poll(now, server)?;
        Some(Output::failure(process, problem))
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        let server = self.server.as_ref()?.as_ref().ok()?;
        server.next_deadline().into_iter().chain(self.sessions.next_deadline()).min()
    }

    pub fn is_used_by(&self, world: WorldId) -> bool {
        self.worlds.get(&world).is_some_and(|world| world.is_called)
    }

    pub fn waiting(&self) -> impl Iterator<Item = (Process, &Fence)> {
        self.server.iter().flatten().flat_map(Server::waiting)
    }

    pub fn retire(&mut self, id: WorldId) {
        self.worlds.remove(&id);
        self.outlines.remove(&id);
        self.unadmitted.retain(|call| call.process.world != id);
        self.held_calls.retain(|call| call.process.world != id);
        self.sessions.retire(id);
        if let Some(Ok(server)) = &mut self.server {
            server.retire(id);
        }
        self.register_worlds();
    }

    fn handle_call(&mut self, call: Call) {
        let (Some(site), Some(world)) = (&self.site, self.worlds.get_mut(&call.process.world)) else { return };
        if !std::mem::replace(&mut world.is_called, true) && world.registration.is_none() {
            // All that an outline adds to what we know is the other hosts' names and the spawning rank.
            if world.spec.placement.nodes().len() == 1 && !world.spec.is_spawned_through_pmix() {
                self.outlines.insert(world.spec.id, Outline::new(&world.spec, None, |_| String::new()));
            } else if !self.outlines.contains_key(&world.spec.id) {
                self.outputs.push_back(Output::Send(Up::WantsOutline(world.spec.id)));
            }
        }
        if self.server.is_none() {
            self.server = Some(Server::start(call.pid.unwrap_or(call.leader), site, &self.scratch, self.waker.clone()));
        }
        self.held_calls.push(call);
        self.register_worlds();
    }

    /// Tells the server of each world that can be described by now, and passes on what waited for that.
    fn register_worlds(&mut self) {
        let server = match &mut self.server {
            None => return,
            Some(Ok(server)) => server,
            Some(Err(problem)) => {
                for call in self.held_calls.drain(..) {
                    self.outputs.push_back(Output::failure(call.process, problem.clone()));
                    self.sessions.keep_waiting(call);
                }
                return;
            }
        };
        for (id, outline) in std::mem::take(&mut self.outlines) {
            match self.worlds.get_mut(&id) {
                None => server.introduce(outline),
                Some(world) if world.registration.is_some() => {}
                Some(world) if world.is_started => world.registration = Some(server.host(outline, &world.share)),
                Some(_) => {
                    self.outlines.insert(id, outline);
                }
            }
        }
        let is_pending = |id| self.worlds.get(&id).is_some_and(|world: &World| world.registration.is_none());
        let is_ready =
            |fetch: &mut Message| !matches!(fetch, Message::Fetch { process, .. } if is_pending(process.world));
        for fetch in self.held_fetches.extract_if(.., is_ready) {
            server.handle_message(fetch);
        }
        for call in self.held_calls.extract_if(.., |call| !is_pending(call.process.world)) {
            if let Some(Some(Err(problem))) = self.worlds.get(&call.process.world).map(|world| &world.registration) {
                self.outputs.push_back(Output::failure(call.process, problem.clone()));
                self.sessions.keep_waiting(call);
            } else {
                self.sessions.handle_call(call);
            }
        }
    }
}
