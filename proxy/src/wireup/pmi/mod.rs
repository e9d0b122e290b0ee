//! Serves PMI-1 and PMI-2, on a socket that each rank inherits or, with `-pmi-port`, on a TCP port.

mod mpich_files;
mod scheduler;
mod sockets;

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::io;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use mio::Registry;
use rankrun_pmi::{self as wire, ClientId, Fence, NodeId, Process, WorldId, WorldInfo};
use rankrun_protocol::message::{Directed, Down, Up};
use rankrun_protocol::report::Exit;
use rankrun_protocol::spec::{Settings, WorldSpec};
use rankrun_protocol::{Pid, Problem};
use rankrun_tree::token::Source;
use tracing::debug;

use self::sockets::Sockets;
use super::loopback::{Listener, Peer};
use super::topology_file::TopologyFile;
use super::{Connection, Event, Leaders, Output};
use crate::sys::scratch::Scratch;
use crate::sys::spawn::PMI_FD;

/// How often the socket of a rank that has ended is read. A socket holds far less, so this limit only stops a process
/// that outlived its rank and goes on writing.
const LAST_READS: usize = 256;

pub struct Pmi {
    node: NodeId,
    settings: Arc<Settings>,
    scratch: Scratch,
    sockets: Sockets,
    worlds: BTreeMap<WorldId, World>,
    ranks: HashMap<Process, Client>,
    /// The connections to a port that have not said which rank they are.
    unidentified: HashMap<ClientId, Peer>,
    topology_file: Option<TopologyFile>,
    /// How many more ranks may be served in this turn of the loop.
    turns_left: usize,
    /// A client that is served out of turn, and how many more times it is read.
    urgent: Option<(ClientId, usize)>,
    /// The client that was read last. Its replies are written once its events have been acted on.
    unanswered: Option<ClientId>,
    /// Clients that have just been admitted. Their replies too are written after their events.
    admitted: Vec<ClientId>,
    was_active: bool,
    outputs: VecDeque<Output>,
}

struct World {
    spec: Arc<WorldSpec>,
    /// Each world has its own port, because a client names only its rank.
    port: Option<Listener>,
    /// Whether some rank here has sent `init`.
    is_used: bool,
}

struct Client {
    id: ClientId,
    /// The process that sent `init`.
    pid: Option<Pid>,
}

impl Pmi {
    pub fn new(node: NodeId, settings: Arc<Settings>, scratch: Scratch) -> Self {
        Self {
            node,
            settings,
            scratch,
            sockets: Sockets::default(),
            worlds: BTreeMap::new(),
            ranks: HashMap::new(),
            unidentified: HashMap::new(),
            topology_file: None,
            turns_left: 0,
            urgent: None,
            unanswered: None,
            admitted: Vec::new(),
            was_active: false,
            outputs: VecDeque::new(),
        }
    }

    pub fn prepare(&mut self, registry: &Registry, spec: &Arc<WorldSpec>) -> Result<(), Problem> {
        let token = Source::PmiPort.token(spec.id.0 as usize);
        let port = self.settings.pmi_port.then(|| Listener::open(registry, token)).transpose().map_err(|error| {
            let problem = format!("-pmi-port cannot listen on loopback: {error}");
            Problem::new(problem, "Bring the loopback interface up, or leave the option out.")
        })?;
        self.sockets.server.add_world(WorldInfo {
            id: spec.id,
            name: spec.name.clone(),
            parent: spec.parent.clone(),
            node: self.node,
            placement: spec.placement.clone(),
            segments: spec.segments.iter().map(|segment| segment.count).collect(),
            preput: spec.preput.clone(),
            universe_size: self.settings.universe_size,
            memory_alloc_kinds: self.settings.memory_alloc_kinds.clone(),
        });
        self.worlds.insert(spec.id, World { spec: spec.clone(), port, is_used: false });
        Ok(())
    }

    pub fn connect(&mut self, registry: &Registry, process: Process) -> io::Result<Connection> {
        let (world, rank) = (&self.worlds[&process.world], process.rank.to_string());
        let (socket, variables) = match &world.port {
            Some(port) => (None, vec![("PMI_PORT", port.address.to_string()), ("PMI_ID", rank)]),
            None => {
                let (id, socket) = self.sockets.open(registry, process)?;
                self.ranks.insert(process, Client { id, pid: None });
                let size = world.spec.size().to_string();
                (Some(socket), vec![("PMI_FD", PMI_FD.to_string()), ("PMI_RANK", rank), ("PMI_SIZE", size)])
            }
        };
        let variables = variables.into_iter().map(|(name, value)| (name.into(), value.into())).collect();
        Ok(Connection { socket, variables })
    }

    pub fn handle_down(&mut self, message: &Down) {
        let server = &mut self.sockets.server;
        match message {
            Down::Release { fence, release } => server.handle_release(fence, release),
            Down::Blocks(blocks) => {
                for (block, data) in blocks {
                    server.handle_block(block.table, block.index, data.clone());
                }
            }
            Down::Dead { world, ranks } => server.handle_dead(*world, ranks),
            Down::To { message: Directed::Spawned { asker, world }, .. } => {
                server.handle_spawned(*asker, world.as_deref());
            }
            Down::To { message: Directed::Named { asker, reply }, .. } => server.handle_name(*asker, reply),
            _ => {}
        }
    }

    pub fn handle_ready(&mut self, client: ClientId, hung_up: bool) {
        self.sockets.handle_ready(client, hung_up);
    }

    /// Takes the connections that wait at a world's port.
    pub fn accept(&mut self, registry: &Registry, world: WorldId) {
        let Some(port) = self.worlds.get(&world).and_then(|world| world.port.as_ref()) else { return };
        loop {
            match port.accept() {
                Ok(Some((stream, peer))) => {
                    let _ = stream.set_nodelay(true);
                    let client = self.sockets.server.connect_port(world);
                    if self.sockets.add(registry, client, stream.into()).is_ok() {
                        self.unidentified.insert(client, peer);
                    }
                }
                Ok(None) => return,
                Err(error) => {
                    let problem = format!("the PMI port cannot admit a connection: {error}");
                    let problem = Problem::new(problem, "Leave -pmi-port out.");
                    self.outputs.push_back(Output::Send(Up::Unserved { node: self.node, problem }));
                    return;
                }
            }
        }
    }

    pub fn admit(&mut self, process: Process) {
        if let Some(client) = self.ranks.get(&process)
            && self.sockets.set_held(client.id, false)
        {
            self.outputs.push_back(Output::Event(Event::Initialized { process, pid: client.pid }));
            self.admitted.push(client.id);
        }
    }

    pub fn handle_child_exit(&mut self, child: Pid, exit: Exit) {
        if let Some(file) = &mut self.topology_file
            && file.handle_child_exit(child)
        {
            debug!(?exit, "scanned the hardware");
            let path = (exit == Exit::Code(0)).then(|| file.path());
            self.sockets.server.handle_topology_file(path.as_ref().map(String::as_bytes));
        }
    }

    pub fn schedule_turn(&mut self) {
        self.turns_left = self.sockets.served_per_turn();
    }

    pub fn schedule_request(&mut self, process: Process) {
        self.schedule_reads(process, 1, false);
    }

    pub fn schedule_last_requests(&mut self, process: Process) {
        self.schedule_reads(process, LAST_READS, true);
    }

    pub fn poll(&mut self, registry: &Registry, leaders: &Leaders) -> Option<Output> {
        loop {
            if let Some(output) = self.outputs.pop_front() {
                return Some(output);
            } else if let Some(event) = self.sockets.server.poll_event() {
                self.handle_event(registry, leaders, event);
            } else if let Some(client) = self.unanswered.take().or_else(|| self.admitted.pop()) {
                self.sockets.write(registry, client);
            } else if self.read_next() {
                self.was_active = true;
            } else if std::mem::take(&mut self.was_active) {
                return Some(Output::Event(Event::Activity));
            } else {
                return None;
            }
        }
    }

    pub fn has_work(&self) -> bool {
        self.sockets.has_work()
    }

    pub fn waiting(&self) -> impl Iterator<Item = (Process, &Fence)> {
        self.sockets.server.waiting()
    }

    pub fn socket(&self, process: Process) -> Option<BorrowedFd<'_>> {
        self.sockets.fd(self.ranks.get(&process)?.id)
    }

    pub fn requests_served(&self) -> u64 {
        self.sockets.server.requests_served()
    }

    pub fn adopt_temporary_files(&self) {
        for pid in self.waiting().filter_map(|(process, _)| self.ranks.get(&process)?.pid) {
            for file in mpich_files::being_set_up(pid) {
                let _ = self.scratch.adopt(&file);
            }
        }
    }

    pub fn retire(&mut self, id: WorldId) {
        let Some(world) = self.worlds.remove(&id) else { return };
        for client in self.sockets.server.remove_world(id) {
            self.sockets.close(client);
            self.unidentified.remove(&client);
        }
        self.ranks.retain(|process, _| process.world != id);
        if world.is_used {
            self.scratch.remove_adopted(&mpich_files::of_world(&world.spec, self.node));
        }
    }

    fn schedule_reads(&mut self, process: Process, reads: usize, hung_up: bool) {
        if let Some(client) = self.ranks.get(&process) {
            self.sockets.handle_ready(client.id, hung_up);
            self.urgent = Some((client.id, reads));
        }
    }

    /// Reads from the client that is to be served next, if there is one.
    fn read_next(&mut self) -> bool {
        let client = if let Some((client, reads)) = self.urgent.take() {
            if self.sockets.read(client) && reads > 1 {
                self.urgent = Some((client, reads - 1));
            }
            client
        } else if self.turns_left > 0
            && let Some(client) = self.sockets.next_in_turn()
        {
            self.turns_left -= 1;
            self.sockets.read(client);
            client
        } else {
            self.turns_left = 0;
            return false;
        };
        self.unanswered = Some(client);
        true
    }

    fn handle_event(&mut self, registry: &Registry, leaders: &Leaders, event: wire::Event) {
        match event {
            wire::Event::Output(client) => self.sockets.write(registry, client),
            wire::Event::Init { process, pid } => {
                let pid = self.identify(process, pid.map(|pid| Pid::from_raw(pid as i32)), leaders);
                self.adopt_shared_memory(process.world);
                let event = match pid.zip(self.ranks.get(&process)) {
                    Some((pid, client)) => {
                        self.sockets.set_held(client.id, true);
                        Event::Calling { process, pid }
                    }
                    None => Event::Initialized { process, pid },
                };
                self.outputs.push_back(Output::Event(event));
            }
            wire::Event::Fault { process: Some(process), fault, .. } => {
                self.outputs.push_back(Output::failure(process, Problem::new(fault.to_string(), fault.remedy())));
            }
            wire::Event::Fault { client, process: None, .. } => {
                self.sockets.close(client);
                self.unidentified.remove(&client);
            }
            wire::Event::WantsTopologyFile => self.scan_hardware(leaders),
            event => self.outputs.extend(Output::of(event)),
        }
    }

    /// Finds the process that sent `init`. A socket pair names the `sender`; a TCP connection has to be looked up.
    fn identify(&mut self, process: Process, sender: Option<Pid>, leaders: &Leaders) -> Option<Pid> {
        let server = &self.sockets.server;
        if let Some((id, peer)) = self.unidentified.extract_if(|id, _| server.process(*id) == Some(process)).last() {
            let pid = leaders.get(&process).and_then(|&leader| peer.holder(leader));
            self.ranks.insert(process, Client { id, pid });
        }
        let client = self.ranks.get_mut(&process)?;
        client.pid = sender.or(client.pid);
        client.pid
    }

    fn adopt_shared_memory(&mut self, world: WorldId) {
        if let Some(world) = self.worlds.get_mut(&world).filter(|world| !world.is_used) {
            world.is_used = true;
            // If this fails, the file of a killed job stays, as it does under any other launcher.
            let _ = self.scratch.adopt(&mpich_files::of_world(&world.spec, self.node));
        }
    }

    /// A lone rank scans the hardware as quickly as we could, so it is told that there is no file.
    fn scan_hardware(&mut self, leaders: &Leaders) {
        if leaders.len() > 1 {
            self.topology_file = self.ranks.values().filter_map(|client| client.pid).find_map(TopologyFile::start);
        }
        if self.topology_file.is_none() {
            self.sockets.server.handle_topology_file(None);
        }
    }
}
