//! One node's PMI server, for all its worlds and clients.

mod client;
mod fault;
mod session;
#[cfg(test)]
mod tests;
mod world;

use std::collections::{BTreeMap, HashSet, VecDeque};

use bytes::Bytes;

use self::client::{Client, Wait};
pub use self::fault::Fault;
use self::session::Session;
use self::world::World;
pub use self::world::WorldInfo;
use crate::store::MissingBlock;
use crate::wire::{Header, MAX_LINE, Reply, Version};
use crate::{Fence, NameReply, NameRequest, Process, RankSet, Release, Spawn, WorldId};

/// One connection. Numbers count from 0 and are not used again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ClientId(pub usize);

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Event {
    /// This client's [`Server::output`] has grown, though it has sent nothing new.
    Output(ClientId),
    /// May come more than once. `pid` is what [`Server::set_sender`] was last told.
    Init {
        process: Process,
        pid: Option<u32>,
    },
    /// Its acknowledgement is in the client's output already.
    Finalize {
        process: Process,
    },
    Abort {
        process: Process,
        code: i32,
        message: String,
    },
    /// The client is served no more. A connection to a port that never said which rank it is has no `process`.
    Fault {
        client: ClientId,
        process: Option<Process>,
        fault: Fault,
    },
    /// Answer with [`Server::handle_spawned`].
    Spawn {
        process: Process,
        spawn: Spawn,
    },
    /// Answer with [`Server::handle_name`].
    Name {
        process: Process,
        request: NameRequest,
    },
    /// Comes once. Answer with [`Server::handle_topology_file`].
    WantsTopologyFile,
    /// Every living member on this node has entered. Answer with [`Server::handle_release`].
    /// A node whose members are all dead enters no barrier.
    Fence {
        fence: Fence,
        data: Bytes,
    },
    /// Comes once for each block. Answer with [`Server::handle_block`].
    Fetch {
        table: u32,
        block: u32,
    },
}

/// The caller's contract:
///
/// 1. [`add_world`](Self::add_world), then [`connect`](Self::connect) for each local rank.
/// 2. While [`wants_input`](Self::wants_input), pass what a socket yields to
///    [`handle_bytes`](Self::handle_bytes). Then write [`output`](Self::output) and
///    [`consume`](Self::consume) what was written, until it is empty or the socket is full.
/// 3. After any `handle_*` or `consume`, call [`poll_event`](Self::poll_event) until it is `None`.
///
/// Unknown clients, worlds and fences, and answers that nobody waits for, are ignored.
#[derive(Default)]
pub struct Server {
    clients: BTreeMap<ClientId, Box<Client>>,
    connections: usize,
    shared: Shared,
}

/// All that a request can touch besides its own client.
#[derive(Default)]
struct Shared {
    worlds: BTreeMap<WorldId, World>,
    events: VecDeque<Event>,
    topology_file: TopologyFile,
    fetching: HashSet<MissingBlock>,
    /// A node attribute has been put, so the clients that wait for one must be served again.
    attribute_put: bool,
    requests: u64,
}

#[derive(Default)]
enum TopologyFile {
    #[default]
    Unasked,
    Asked,
    Known(Option<Vec<u8>>),
}

impl Server {
    pub fn new() -> Self {
        Self::default()
    }

    pub fn add_world(&mut self, info: WorldInfo) {
        self.shared.worlds.insert(info.id, World::new(info));
    }

    /// Forgets a world and its clients, and returns those that were still connected.
    pub fn remove_world(&mut self, world: WorldId) -> Vec<ClientId> {
        self.shared.worlds.remove(&world);
        self.clients.extract_if(.., |_, client| client.world == world).map(|(id, _)| id).collect()
    }

    /// A rank's own socket (`PMI_FD`).
    pub fn connect(&mut self, process: Process) -> ClientId {
        self.add(Client::new(process.world, Some(process.rank)))
    }

    /// A connection to a world's port (`PMI_PORT`), which will name its rank (`PMI_ID`).
    pub fn connect_port(&mut self, world: WorldId) -> ClientId {
        self.add(Client::new(world, None))
    }

    pub fn disconnect(&mut self, client: ClientId) {
        self.clients.remove(&client);
    }

    pub fn process(&self, client: ClientId) -> Option<Process> {
        self.client(client)?.process()
    }

    /// Names the process whose bytes come next, as `SO_PASSCRED` gives it. A second MPI program on a rank's socket is
    /// recognised by this.
    pub fn set_sender(&mut self, client: ClientId, pid: u32) {
        if let Some(client) = self.client_mut(client) {
            client.sender = Some(pid);
        }
    }

    pub fn handle_bytes(&mut self, client: ClientId, bytes: &[u8]) {
        self.serve(client, bytes);
    }

    /// This is false while the client has many unread replies or unserved requests, and for good after a fault or an
    /// abort.
    pub fn wants_input(&self, client: ClientId) -> bool {
        self.client(client).is_some_and(Client::wants_input)
    }

    pub fn output(&self, client: ClientId) -> &[u8] {
        self.client(client).map_or(&[], |client| &client.output)
    }

    /// Drops the first `count` bytes of the output. That may make room for more.
    pub fn consume(&mut self, id: ClientId, count: usize) {
        let Some(client) = self.client_mut(id) else { return };
        client.output.drain(..count.min(client.output.len()));
        if !client.input.is_empty() {
            self.resume(id, |_| {});
        }
    }

    pub fn requests_served(&self) -> u64 {
        self.shared.requests
    }

    pub fn poll_event(&mut self) -> Option<Event> {
        self.shared.events.pop_front()
    }

    pub fn handle_release(&mut self, fence: &Fence, release: &Release) {
        let world = fence.members.first().and_then(|(world, _)| self.shared.worlds.get_mut(world));
        for waiter in world.map(|world| world.release(fence, release)).unwrap_or_default() {
            self.resume(waiter.client, |client| {
                if waiter.tag.is_none() {
                    client.wait = None;
                }
                let reply = Reply::ok(&mut client.output, &waiter.header);
                // A server that offers PMI-1.2 must put a tag in every reply to a barrier.
                if waiter.header.version == Version::One {
                    reply.text("tag", waiter.tag.unwrap_or(0));
                }
            });
        }
    }

    pub fn handle_block(&mut self, table: u32, block: u32, data: Bytes) {
        let missing = MissingBlock { table, block };
        if self.shared.fetching.remove(&missing) {
            for world in self.shared.worlds.values_mut() {
                world.store.add_block(missing, &data);
            }
            self.retry(|wait| matches!(wait, Wait::Block(block) if *block == missing));
        }
    }

    /// The path of this node's hwloc XML file, if there is one.
    pub fn handle_topology_file(&mut self, path: Option<&[u8]>) {
        // PMI-1 cannot carry a space.
        let path = path.filter(|path| !path.iter().any(|byte| b" ;\\".contains(byte)));
        self.shared.topology_file = TopologyFile::Known(path.map(<[u8]>::to_vec));
        self.retry(|wait| matches!(wait, Wait::TopologyFile));
    }

    /// `world` is the name of the new world once its ranks are started, or `None` if that failed.
    pub fn handle_spawned(&mut self, process: Process, world: Option<&str>) {
        self.answer(process, |output, header| match (world, header.version) {
            (None, _) => Reply::failed(output, header, "spawn_failed"),
            (Some(_), Version::One) => Reply::ok(output, header).end(),
            (Some(name), Version::Two) => Reply::ok(output, header).text("jobid", name).end(),
        });
    }

    pub fn handle_name(&mut self, process: Process, reply: &NameReply) {
        let fits = |port: &[u8]| (1..=MAX_LINE).contains(&port.len()) && !port.contains(&b'\n');
        self.answer(process, |output, header| match (reply, header.version) {
            (NameReply::Done, _) => Reply::ok(output, header).end(),
            (NameReply::Found(port), Version::One) if fits(port) => Reply::ok(output, header).bytes("port", port).end(),
            // MPICH reads `port`, and Slurm `value`.
            (NameReply::Found(port), Version::Two) if fits(port) => {
                Reply::ok(output, header).text("found", "TRUE").bytes("port", port).bytes("value", port);
            }
            _ => Reply::failed(output, header, "name_taken_or_not_found"),
        });
    }

    /// For a job that outlives its ranks: lists them in `PMI_dead_processes`, and stops barriers
    /// from waiting for them.
    pub fn handle_dead(&mut self, world: WorldId, ranks: &RankSet) {
        if let Some(world) = self.shared.worlds.get_mut(&world) {
            world.handle_dead(ranks, &mut self.shared.events);
        }
    }

    /// The local processes that are in a barrier, whether or not it is complete on this node.
    pub fn waiting(&self) -> impl Iterator<Item = (Process, &Fence)> {
        self.shared.worlds.values().flat_map(World::waiting)
    }

    fn add(&mut self, client: Client) -> ClientId {
        let id = ClientId(self.connections);
        self.connections += 1;
        self.clients.insert(id, Box::new(client));
        id
    }

    fn client(&self, id: ClientId) -> Option<&Client> {
        self.clients.get(&id).map(Box::as_ref)
    }

    fn client_mut(&mut self, id: ClientId) -> Option<&mut Client> {
        self.clients.get_mut(&id).map(Box::as_mut)
    }

    fn find(&self, wanted: impl Fn(&Client, &Wait) -> bool) -> Vec<ClientId> {
        let is_wanted = |client: &Client| client.wait.as_ref().is_some_and(|wait| wanted(client, wait));
        self.clients.iter().filter(|(_, client)| is_wanted(client)).map(|(&id, _)| id).collect()
    }

    fn serve(&mut self, id: ClientId, bytes: &[u8]) {
        let Some(client) = self.clients.get_mut(&id) else { return };
        Session { id, client, shared: &mut self.shared }.serve(bytes);
        if std::mem::take(&mut self.shared.attribute_put) {
            self.retry(|wait| matches!(wait, Wait::NodeAttribute));
        }
    }

    /// Changes a client, serves what it has sent meanwhile, and announces any new output.
    fn resume(&mut self, id: ClientId, change: impl FnOnce(&mut Client)) {
        let Some(client) = self.client_mut(id) else { return };
        let before = client.output.len();
        change(client);
        self.serve(id, &[]);
        if self.output(id).len() > before {
            self.shared.events.push_back(Event::Output(id));
        }
    }

    /// Serves the postponed requests whose wait `is_over`.
    fn retry(&mut self, is_over: impl Fn(&Wait) -> bool) {
        for id in self.find(|_, wait| is_over(wait)) {
            self.resume(id, |client| client.wait = None);
        }
    }

    fn answer(&mut self, process: Process, write: impl FnOnce(&mut Vec<u8>, &Header<'_>)) {
        let asking = self.find(|client, wait| client.process() == Some(process) && matches!(wait, Wait::Answer(_)));
        let Some(&id) = asking.first() else { return };
        self.resume(id, |client| {
            if let Some(Wait::Answer(header)) = client.wait.take() {
                write(&mut client.output, &header);
            }
        });
    }
}
