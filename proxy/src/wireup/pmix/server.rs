//! The running server of `libpmix`.
//!
//! Its requests become the [`rankrun_pmi::Event`]s that PMI's do, so the rest of the job cannot tell
//! the two apart. The one addition is a [`Message`] between nodes, for data that no fence carried.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::fs;
use std::io::{self, Write};
use std::net::TcpStream;
use std::path::PathBuf;
use std::sync::Arc;

use bytes::Bytes;
use mio::Waker;
use rankrun_pmi::{Event, Fence, NodeId, Process, RangeSet, Rank, Release, WorldId};
use rankrun_protocol::message::{Directed, Down};
use rankrun_protocol::pmix::{Message, Outline};
use rankrun_protocol::{Instant, Pid, Problem};
use tracing::{debug, warn};

use super::collective::{self, Collective};
use super::describe::{Share, Site, name_of, namespace, world_of};
use super::discovery::{self, unusable};
use super::foreign::{self, DataFn, Done, Error, Library, Name, Reply, SpawnedFn, Upcall};
use super::log::Log;
use super::names::Names;
use super::spawn;
use crate::sys::scratch::Scratch;

/// How the server and its clients keep a job's data. Ranks are told this before the server's release is known, and
/// this is the one store that all releases have. The others also take megabytes of shared memory for each world.
pub const STORE: &str = "hash";
/// The room that the server's folder must have. It holds the node's topology, and a few small files for each rank.
const ROOM: u64 = 1 << 20;

pub enum Action {
    Pmi(Event),
    Send(NodeId, Message),
    /// A message of a rank's library, for that rank's stderr.
    Print(Process, Vec<u8>),
}

/// After any `handle_*` call, a wake-up or the deadline, call [`poll`](Self::poll) until it is `None`.
pub struct Server {
    library: Library,
    path: PathBuf,
    site: Site,
    /// Those with ranks here, their parents and children, and those that they have connected to.
    worlds: BTreeMap<WorldId, Outline>,
    retired: RangeSet<WorldId>,
    collectives: Vec<(Fence, Collective)>,
    names: Names,
    log: Log,
    spawning: Vec<(Process, Reply<SpawnedFn>)>,
    /// Our fetches from other nodes, and theirs from us, by our tickets.
    fetching: HashMap<u64, Reply<DataFn>>,
    supplying: HashMap<u64, (NodeId, u64)>,
    tickets: u64,
    upcalls: VecDeque<Upcall>,
    /// This reply waits until the caller has acted on the event, since the rank may exit as soon as it has it.
    finalizing: Option<Reply<Done>>,
    actions: VecDeque<Action>,
}

impl Server {
    /// Starts the `libpmix` that suits `caller`. A process can do this once.
    pub fn start(caller: Pid, site: &Site, scratch: &Scratch, waker: Arc<Waker>) -> Result<Self, Problem> {
        // `libpmix` writes through a mapping, so on a full file system it would kill us with SIGBUS.
        scratch.create_with_room(ROOM).map_err(|error| {
            let folder = site.directory.parent().unwrap_or(&site.directory).display();
            let problem = format!("starts through PMIx, whose server cannot write to {folder}: {error}");
            Problem::new(problem, "Free some space there, or set TMPDIR on that host to a folder that has room.")
        })?;
        let mut found = discovery::find(caller)?;
        found.variables.push(("PMIX_MCA_gds", STORE.into()));
        let library = Library::start(&found.path, &found.needs, &found.variables, site.server_settings(), waker);
        let library = library.map_err(|error| unusable(format!("{} {error}", found.path.display())))?;
        // Ranks map the topology from this file. `libpmix` would also copy it as XML into each world's information,
        // and it never frees the copy that it makes when a rank asks about another world.
        if site.directory.join("hwloc.sm").exists() {
            library.deregister_resources(&["pmix.hwlocxml1", "pmix.hwlocxml2", "pmix.ltopo"]);
        }
        Ok(Self {
            library,
            path: found.path,
            site: site.clone(),
            worlds: BTreeMap::new(),
            retired: RangeSet::new(),
            collectives: Vec::new(),
            names: Names::default(),
            log: Log::default(),
            spawning: Vec::new(),
            fetching: HashMap::new(),
            supplying: HashMap::new(),
            tickets: 0,
            upcalls: VecDeque::new(),
            finalizing: None,
            actions: VecDeque::new(),
        })
    }

    /// Lets this node's ranks of `world` connect.
    pub fn host(&mut self, world: Outline, share: &Share) -> Result<(), Problem> {
        let (id, ranks) = (world.id, world.placement.ranks_on(self.site.node));
        let registered = self.register(world, share).and_then(|()| {
            let mut names = ranks.iter().map(|rank| name_of(&self.site.family, Process { world: id, rank }));
            names.try_for_each(|name| self.library.register_client(&name))
        });
        registered.map_err(|error| unusable(format!("{} {error}", self.path.display())))
    }

    /// Lets the ranks here ask about a world of other nodes, and meet it in a fence.
    pub fn introduce(&mut self, world: Outline) {
        if let Err(error) = self.register(world, &Share::default()) {
            warn!("libpmix {error}");
        }
    }

    /// Gives `libpmix` the connection of a rank whose world it hosts.
    pub fn hand_over(&self, caller: TcpStream) -> Result<(), Problem> {
        let handed_over = self.library.hand_over(caller);
        handed_over.map_err(|error| unusable(format!("{} takes no connections: {error}", self.path.display())))
    }

    /// What to say of a rank whose connection `libpmix` has closed.
    pub fn refusal(&self) -> Problem {
        Problem::new(
            format!("starts through PMIx, and {} refused its connection", self.path.display()),
            "Leave its PMIX_ variables, user and group as they were. If its PMIx is newer than that one, \
             name a newer libpmix.so.2 in RANKRUN_PMIX_LIBRARY.",
        )
    }

    /// Frees all that is kept for a world whose ranks have ended.
    pub fn retire(&mut self, world: WorldId) {
        self.retired.insert(world);
        let has_member = |(fence, _): &mut (Fence, Collective)| fence.members.iter().any(|(id, _)| *id == world);
        for (_, collective) in self.collectives.extract_if(.., has_member) {
            collective.refuse();
        }
        if self.worlds.remove(&world).is_some() {
            self.library.deregister_world(&namespace(&self.site.family, world));
            let _ = fs::remove_dir_all(self.site.directory_of(world));
        }
    }

    pub fn handle_down(&mut self, now: Instant, message: &Down) {
        match message {
            Down::Release { fence, release } => self.handle_release(fence, release),
            Down::To { message: Directed::Spawned { asker, world }, .. } => {
                self.handle_spawned(*asker, world.as_deref());
            }
            Down::To { message: Directed::Named { asker, reply }, .. } => self.names.handle_reply(now, *asker, reply),
            Down::To { message: Directed::Pmix(message), .. } => self.handle_message(message.clone()),
            _ => {}
        }
    }

    fn handle_release(&mut self, fence: &Fence, release: &Release) {
        let index = self.collectives.iter().position(|(open, _)| open == fence);
        let (Some(index), Release::Whole(parts)) = (index, release) else { return };
        let (_, collective) = self.collectives.remove(index);
        if let Collective::Connect(_) = collective {
            let outlines = parts.iter().filter_map(|part| postcard::from_bytes::<Vec<Outline>>(part).ok());
            for outline in outlines.flatten() {
                self.introduce(outline);
            }
        }
        collective.complete(fence, parts);
    }

    fn handle_spawned(&mut self, asker: Process, world: Option<&str>) {
        let Some(index) = self.spawning.iter().position(|(process, _)| *process == asker) else { return };
        let id = world.and_then(|name| name.rsplit_once('_')?.1.parse().ok());
        self.spawning.remove(index).1.send(id.map(|id| namespace(&self.site.family, WorldId(id))).as_deref());
    }

    pub fn handle_message(&mut self, message: Message) {
        match message {
            Message::Fetch { from, ticket, process } => {
                self.tickets += 1;
                self.supplying.insert(self.tickets, (from, ticket));
                if self.library.request_data(&name_of(&self.site.family, process), self.tickets as usize).is_err() {
                    self.supply(self.tickets, None);
                }
            }
            Message::Data { ticket, data } => {
                if let Some(reply) = self.fetching.remove(&ticket) {
                    reply.send(data.as_deref().map(Vec::from));
                }
            }
        }
    }

    pub fn poll(&mut self, now: Instant) -> Option<Action> {
        if let Some(reply) = self.finalizing.take() {
            reply.send(true);
        }
        self.upcalls.extend(self.library.upcalls());
        while self.actions.is_empty()
            && let Some(upcall) = self.upcalls.pop_front()
        {
            self.handle_upcall(now, upcall);
        }
        let name = |(process, request)| Action::Pmi(Event::Name { process, request });
        self.actions.pop_front().or_else(|| self.names.poll_request(now).map(name))
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        self.names.next_deadline()
    }

    /// `libpmix` tells of a collective only when all its local members have entered.
    pub fn waiting(&self) -> impl Iterator<Item = (Process, &Fence)> {
        self.collectives.iter().flat_map(move |(fence, _)| {
            let local = fence.members.iter().filter_map(move |(world, members)| {
                Some((*world, self.worlds.get(world)?.placement.ranks_on(self.site.node).intersection(members)))
            });
            local.flat_map(move |(world, ranks)| {
                ranks.iter().map(|rank| (Process { world, rank }, fence)).collect::<Vec<_>>()
            })
        })
    }

    fn register(&mut self, world: Outline, share: &Share) -> Result<(), Error> {
        if !self.worlds.contains_key(&world.id) && !self.retired.contains(world.id) {
            // Open MPI keeps its ranks' files there, and says so if it cannot.
            let _ = fs::create_dir(self.site.directory_of(world.id));
            let local_ranks = world.placement.ranks_on(self.site.node).len();
            let information = self.site.job_information(&world, share);
            self.library.register_world(&namespace(&self.site.family, world.id), local_ranks, information)?;
            self.worlds.insert(world.id, world);
        }
        Ok(())
    }

    fn handle_upcall(&mut self, now: Instant, upcall: Upcall) {
        match upcall {
            Upcall::Rank(name, foreign::Request::Log { entries, directives, reply }) => {
                let text = self.log.text_of(entries, &directives);
                match self.process(&name) {
                    Some(process) => self.actions.push_back(Action::Print(process, text)),
                    // The server's own complaints go to our stderr, and so to the console as the host's.
                    None => _ = io::stderr().write_all(&text),
                }
                reply.send(true);
            }
            Upcall::Rank(name, request) => {
                // `libpmix` lets in only the ranks that we registered.
                if let Some(process) = self.process(&name) {
                    self.handle_request(now, process, name, request);
                }
            }
            Upcall::Fence { members, data, reply } => self.enter(&members, "fence", data, Collective::Fence(reply)),
            Upcall::Connect { members, reply } => {
                self.enter(&members, "connect", self.outlines(&members), Collective::Connect(reply));
            }
            Upcall::Disconnect { members, reply } => {
                self.enter(&members, "disconnect", Vec::new(), Collective::Disconnect(reply));
            }
            Upcall::Group { id, is_new, members, directives, reply } => {
                let collective =
                    if is_new { Collective::NewGroup(reply, members.clone()) } else { Collective::EndOfGroup(reply) };
                let kind = format!("group {is_new} {}", id.escape_ascii());
                self.enter(&members, &kind, collective::endpoints(directives), collective);
            }
            Upcall::Fetch(name, reply) => self.fetch(&name, reply),
            Upcall::OwnData { ticket, data } => self.supply(ticket as u64, data),
        }
    }

    fn handle_request(&mut self, now: Instant, process: Process, name: Name, request: foreign::Request) {
        use foreign::Request;
        self.actions.push_back(Action::Pmi(match request {
            Request::Connected => Event::Init { process, pid: None },
            Request::Finalize(reply) => {
                self.finalizing = Some(reply);
                Event::Finalize { process }
            }
            Request::Abort { code, message } => {
                // Open MPI sends this text when the abort has no message.
                let message = if message == b"N/A" { &[][..] } else { &message };
                Event::Abort { process, code, message: String::from_utf8_lossy(message).into() }
            }
            Request::Spawn { directives, apps, reply } => {
                self.spawning.push((process, reply));
                Event::Spawn { process, spawn: spawn::request(apps, &directives) }
            }
            Request::Log { .. } => return,
            Request::Publish { infos, reply } => return self.names.publish(process, infos, reply),
            Request::Unpublish { keys, reply } => return self.names.unpublish(process, keys, reply),
            Request::Lookup { keys, directives, reply } => {
                return self.names.look_up(now, (process, name), keys, &directives, reply);
            }
        }));
    }

    fn enter(&mut self, members: &[Name], kind: &str, data: Vec<u8>, collective: Collective) {
        let fence = collective::fence(&self.site.family, members, kind);
        let is_possible = |fence: &Fence| !fence.members.iter().any(|(world, _)| self.retired.contains(*world));
        let Some(fence) = fence.filter(is_possible) else {
            debug!(kind, "refused a collective with another job, or with a world that has ended");
            return collective.refuse();
        };
        self.collectives.push((fence.clone(), collective));
        self.actions.push_back(Action::Pmi(Event::Fence { fence, data: data.into() }));
    }

    /// Each world that takes part in a connect is described by the node of its lowest member.
    fn outlines(&self, members: &[Name]) -> Vec<u8> {
        let worlds = collective::fence(&self.site.family, members, "").into_iter().flat_map(|fence| fence.members);
        let ours = worlds.filter_map(|(world, ranks)| {
            let outline = self.worlds.get(&world)?;
            (outline.placement.node_of(ranks.first()?)? == self.site.node).then_some(outline)
        });
        postcard::to_stdvec(&ours.collect::<Vec<_>>()).unwrap_or_default()
    }

    fn fetch(&mut self, name: &Name, reply: Reply<DataFn>) {
        let node_of =
            |process: Process| Some((process, self.worlds.get(&process.world)?.placement.node_of(process.rank)?));
        let Some((process, node)) = self.process(name).and_then(node_of) else { return reply.send(None) };
        debug!(%process, %node, "fetching PMIx data");
        self.tickets += 1;
        self.fetching.insert(self.tickets, reply);
        self.actions
            .push_back(Action::Send(node, Message::Fetch { from: self.site.node, ticket: self.tickets, process }));
    }

    fn supply(&mut self, ticket: u64, data: Option<Vec<u8>>) {
        if let Some((node, ticket)) = self.supplying.remove(&ticket) {
            self.actions.push_back(Action::Send(node, Message::Data { ticket, data: data.map(Bytes::from) }));
        }
    }

    fn process(&self, name: &Name) -> Option<Process> {
        Some(Process { world: world_of(&self.site.family, &name.namespace)?, rank: Rank(name.rank?) })
    }
}
