//! What an MPI library needs from its process manager to join the job: PMI or PMIx, and the node's topology.
//!
//! A script may start any library, so a rank is offered both protocols, and its library uses the one that it knows.

mod ch3_address;
pub mod environment;
mod loopback;
mod outer_job;
mod pmi;
pub mod pmix;
pub mod topology_file;

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;

use mio::{Registry, Waker};
use rankrun_pmi::{self as wire, Fence, NodeId, Process, WorldId};
use rankrun_protocol::message::{BlockId, Down, Part, Up};
use rankrun_protocol::report::{Exit, FirstCall, Wire};
use rankrun_protocol::spec::{Settings, WorldSpec};
use rankrun_protocol::{Instant, Pid, Problem};
use rankrun_tree::token::Source;
use tracing::debug;

use self::environment::{Environment, Variables};
use self::pmi::Pmi;
use self::pmix::Pmix;
pub use self::pmix::Program;
use crate::outbox::Outbox;
use crate::sys::proc::Mapping;
use crate::sys::scratch::Scratch;

/// The PMI and PMIx servers of one node.
///
/// For each world, call [`prepare`](Self::prepare), and after its `Start` [`connect`](Self::connect) and
/// [`handle_started`](Self::handle_started) for each rank. After any `schedule_*` call, [`poll`](Self::poll) until it
/// is `None`. A rank gets its reply at the `poll` after its event, so the caller can act on the event first.
pub struct Wireup {
    registry: Registry,
    pmi: Pmi,
    pmix: Pmix,
    worlds: BTreeMap<WorldId, World>,
    /// The process that we started for each rank that has not ended.
    leaders: Leaders,
}

type Leaders = HashMap<Process, Pid>;

struct World {
    /// Whether its ranks might load different MPI libraries. Otherwise the launcher need not hear which they use.
    may_be_mixed: bool,
    /// The local ranks that have begun `MPI_Init` at least once.
    initialized: wire::RankSet,
    /// The protocols that the launcher has heard of.
    reported: Vec<Wire>,
}

/// What a rank did that the rest of the node has to act on.
#[derive(Debug)]
pub enum Event {
    /// The process `pid` has sent its first request, and sleeps until [`Wireup::admit`] lets it be served.
    Calling {
        process: Process,
        pid: Pid,
    },
    /// `pid` is the process that called `MPI_Init`, which under a wrapper script is not the one that we started.
    Initialized {
        process: Process,
        pid: Option<Pid>,
    },
    Finalized(Process),
    Aborted {
        process: Process,
        code: i32,
        message: String,
    },
    /// The rank broke the protocol, or cannot be served. It gets no more replies, and has to be ended.
    Failed {
        process: Process,
        problem: Problem,
    },
    /// The rank's library has sent a message that belongs on the rank's stderr.
    Printed {
        process: Process,
        text: Vec<u8>,
    },
    /// Some PMI requests were served.
    Activity,
}

/// What one of the two servers has to say.
enum Output {
    Event(Event),
    Fence(Fence, bytes::Bytes),
    Send(Up),
}

/// What leads a rank to the servers.
pub struct Connection {
    /// The rank's end of its PMI socket, unless it is to use the port.
    pub socket: Option<OwnedFd>,
    pub variables: Variables,
}

impl Wireup {
    pub fn new(
        node: NodeId,
        settings: &Arc<Settings>,
        registry: Registry,
        waker: Arc<Waker>,
        scratch: &Scratch,
    ) -> Self {
        Self {
            registry,
            pmi: Pmi::new(node, settings.clone(), scratch.clone()),
            pmix: Pmix::new(node, settings.clone(), scratch.clone(), waker),
            worlds: BTreeMap::new(),
            leaders: Leaders::new(),
        }
    }

    /// `programs` are the segments of `world` that have ranks here. With `yields`, Open MPI is told to yield.
    pub fn prepare(&mut self, world: &Arc<WorldSpec>, programs: &[Program<'_>], yields: bool) -> Result<(), Problem> {
        self.pmi.prepare(&self.registry, world)?;
        let offers_pmix = self.pmix.prepare(&self.registry, world, programs, yields)?;
        let may_be_mixed = world.parent.is_some() || (world.size() > 1 && (offers_pmix || world.segments.len() > 1));
        self.worlds.insert(world.id, World { may_be_mixed, initialized: wire::RankSet::new(), reported: Vec::new() });
        Ok(())
    }

    /// For a rank that is about to start with `environment`.
    pub fn connect(
        &mut self,
        process: Process,
        local_rank: usize,
        environment: &Environment,
    ) -> io::Result<Connection> {
        let mut connection = self.pmi.connect(&self.registry, process)?;
        connection.variables.extend(self.pmix.variables(process, local_rank, environment));
        Ok(connection)
    }

    pub fn handle_started(&mut self, process: Process, leader: Pid) {
        self.leaders.insert(process, leader);
    }

    /// Answers [`Event::Calling`].
    pub fn admit(&mut self, process: Process) {
        self.pmi.admit(process);
        self.pmix.admit(process);
    }

    /// Both servers hear every message, and each takes the answers that it waits for.
    pub fn handle_down(&mut self, now: Instant, message: &Down) {
        self.pmi.handle_down(message);
        self.pmix.handle_down(now, message);
        if let Down::Retire(world) = message {
            self.retire(*world);
        }
    }

    pub fn handle_ready(&mut self, source: Source, index: usize, hung_up: bool) {
        match source {
            Source::Pmi => self.pmi.handle_ready(wire::ClientId(index), hung_up),
            Source::PmiPort => self.pmi.accept(&self.registry, WorldId(index as u32)),
            Source::Pmix => self.pmix.handle_ready(&self.registry, index, &self.leaders),
            _ => {}
        }
    }

    /// For each child of the proxy that has ended and is no rank.
    pub fn handle_child_exit(&mut self, child: Pid, exit: Exit) {
        self.pmi.handle_child_exit(child, exit);
    }

    /// Has [`poll`](Self::poll) serve as many ranks as one turn of the loop should.
    pub fn schedule_turn(&mut self) {
        self.pmi.schedule_turn();
    }

    /// Has [`poll`](Self::poll) serve one request of this rank out of turn.
    pub fn schedule_request(&mut self, process: Process) {
        self.pmi.schedule_request(process);
    }

    /// Has [`poll`](Self::poll) read what a rank sent before it ended, since that may be an abort or a finalize.
    pub fn schedule_last_requests(&mut self, process: Process, exit: Exit) {
        self.pmi.schedule_last_requests(process);
        self.pmix.handle_exit(process, exit);
    }

    pub fn poll(&mut self, now: Instant, outbox: &mut Outbox) -> Option<Event> {
        loop {
            let (wire, output) = match self.pmix.poll(now) {
                Some(output) => (Wire::Pmix, output),
                None => (Wire::Pmi, self.pmi.poll(&self.registry, &self.leaders)?),
            };
            match output {
                Output::Event(event) => {
                    if let Event::Initialized { process, pid } = event {
                        self.report_first_call(process, pid, wire, outbox);
                    }
                    return Some(event);
                }
                Output::Fence(fence, data) => {
                    debug!(?fence, bytes = data.len(), "entered a fence");
                    outbox.contribute(Part::Fence { fence, data: vec![data] }, true);
                }
                Output::Send(message) => outbox.push(message),
            }
        }
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        if self.pmi.has_work() { Some(Instant::ZERO) } else { self.pmix.next_deadline() }
    }

    /// The ranks that are in a barrier. `libpmix` tells of one only when all its members on this node have entered.
    pub fn waiting(&self) -> impl Iterator<Item = (Process, &Fence)> {
        self.pmi.waiting().chain(self.pmix.waiting())
    }

    /// Whether some rank of `world` on this node has started through PMIx.
    pub fn uses_pmix(&self, world: WorldId) -> bool {
        self.pmix.is_used_by(world)
    }

    /// Our end of a rank's PMI connection.
    pub fn pmi_socket(&self, process: Process) -> Option<BorrowedFd<'_>> {
        self.pmi.socket(process)
    }

    pub fn pmi_requests_served(&self) -> u64 {
        self.pmi.requests_served()
    }

    /// Call before signalling the ranks, so that files which only they know of are removed if they die.
    pub fn adopt_temporary_files(&self) {
        self.pmi.adopt_temporary_files();
    }

    /// Forgets a world whose ranks have all ended.
    fn retire(&mut self, world: WorldId) {
        self.pmi.retire(world);
        self.pmix.retire(world);
        self.worlds.remove(&world);
        self.leaders.retain(|process, _| process.world != world);
    }

    /// Only a rank's first `MPI_Init` counts, because a script may run programs of different libraries in turn.
    fn report_first_call(&mut self, process: Process, pid: Option<Pid>, wire: Wire, outbox: &mut Outbox) {
        let Some(world) = self.worlds.get_mut(&process.world) else { return };
        let is_first = !world.initialized.contains(process.rank);
        world.initialized.insert(process.rank);
        if world.may_be_mixed && is_first && !world.reported.contains(&wire) {
            world.reported.push(wire);
            let mappings = pid.and_then(|pid| Mapping::all(pid).ok()).unwrap_or_default();
            let is_mpi = |mapping: &&Mapping| ["libmpi.", "libmpich."].iter().any(|it| mapping.name().starts_with(it));
            let library = mappings.iter().find(is_mpi).map(|mapping| mapping.path.clone().into());
            outbox.push(Up::FirstCall(FirstCall { process, wire, library }));
        }
    }
}

impl Output {
    /// Both servers state their ranks' requests as PMI's events. `None` for those that only the PMI server handles.
    fn of(event: wire::Event) -> Option<Self> {
        Some(match event {
            wire::Event::Finalize { process } => Self::Event(Event::Finalized(process)),
            wire::Event::Abort { process, code, message } => Self::Event(Event::Aborted { process, code, message }),
            wire::Event::Spawn { process, spawn } => Self::Send(Up::Spawn { asker: process, request: spawn }),
            wire::Event::Name { process, request } => Self::Send(Up::Name { asker: process, request }),
            wire::Event::Fence { fence, data } => Self::Fence(fence, data),
            wire::Event::Fetch { table, block } => Self::Send(Up::Fetch(vec![BlockId { table, index: block }])),
            _ => return None,
        })
    }

    fn failure(process: Process, problem: Problem) -> Self {
        Self::Event(Event::Failed { process, problem })
    }
}
