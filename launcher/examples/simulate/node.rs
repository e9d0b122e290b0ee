//! One node's ranks, around the real PMI server. It stands in for the proxy's `Node`, which starts
//! processes and so cannot run here, and answers the launcher as that does.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use rankrun_pmi::{ClientId, Event, NodeId, NodeSet, Process, Rank, RankSet, Server, WorldId, WorldInfo};
use rankrun_protocol::message::{BlockId, Down, Milestone, Part, Up};
use rankrun_protocol::query::{Answer, Query};
use rankrun_protocol::report::{Agent, Exit, Failure, FailureKind, Fate, Obstacle, RankStatus, Stage};
use rankrun_protocol::spec::WorldSpec;
use rankrun_protocol::{Instant, Pid};

use crate::costs::Costs;
use crate::program::{Program, Step};

const WORLD: WorldId = WorldId(0);
const STARTS_PER_TURN: usize = 8;

pub struct Node {
    id: NodeId,
    program: Program,
    lacks_program: bool,
    world: Option<Arc<WorldSpec>>,
    server: Server,
    /// By client id.
    ranks: Vec<Running>,
    unstarted: VecDeque<Rank>,
    /// The clients that can go on now, and those that compute until some time.
    runnable: VecDeque<ClientId>,
    computing: VecDeque<(Instant, ClientId)>,
    left: usize,
    departed: RankSet,
    any_initialized: bool,
    suspended: bool,
    ending: bool,
    pub outbox: Vec<Up>,
}

struct Running {
    process: Process,
    step: usize,
    /// What the reply to its request must hold.
    expected: Option<String>,
    stage: Stage,
    exit: Option<Exit>,
}

impl Node {
    pub fn new(id: NodeId, program: Program, lacks_program: bool) -> Self {
        Self {
            id,
            program,
            lacks_program,
            world: None,
            server: Server::new(),
            ranks: Vec::new(),
            unstarted: VecDeque::new(),
            runnable: VecDeque::new(),
            computing: VecDeque::new(),
            left: 0,
            departed: RankSet::new(),
            any_initialized: false,
            suspended: false,
            ending: false,
            outbox: Vec::new(),
        }
    }

    pub fn handle_down(&mut self, message: Down) {
        match message {
            Down::Prepare(world) => self.prepare(world),
            Down::Start(_) => self.start(),
            Down::Release { fence, release } => self.server.handle_release(&fence, &release),
            Down::Blocks(blocks) => {
                blocks.into_iter().for_each(|(block, data)| self.server.handle_block(block.table, block.index, data))
            }
            Down::Departed { ranks, .. } => self.departed.merge(&ranks),
            Down::Dead { world, ranks } => self.server.handle_dead(world, &ranks),
            Down::Suspend(suspend) => self.suspended = suspend,
            Down::Signal(number) => {
                self.start_ranks(usize::MAX);
                self.end_all(number, Agent::User);
            }
            Down::Kill => {
                self.ending = true;
                self.unstarted.clear();
                self.end_all(libc::SIGKILL, Agent::Rankrun);
            }
            Down::Finish { .. } => self.ending = true,
            Down::Query { id, query, .. } => {
                let answer =
                    if query == Query::Status { Answer::Status(self.statuses()) } else { Answer::empty(&query) };
                self.contribute(Part::Answer { id, answer }, true);
            }
            _ => {}
        }
    }

    /// Starts a few ranks, and lets all run until they wait. Returns how long that took the proxy.
    pub fn work(&mut self, now: Instant, costs: &Costs, random: &mut fastrand::Rng) -> Duration {
        if self.suspended {
            return Duration::ZERO;
        }
        let (started, mut requests) = (self.start_ranks(STARTS_PER_TURN), 0);
        while let Some((_, client)) = self.computing.pop_front_if(|(until, _)| *until <= now) {
            self.runnable.push_back(client);
        }
        self.handle_events();
        while let Some(client) = self.runnable.pop_front() {
            requests += self.run(now, client, random);
        }
        self.look_for_stranded();
        costs.rank * started + costs.request * requests
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        let is_busy = !self.unstarted.is_empty() || !self.runnable.is_empty();
        let deadline = if is_busy { Some(Instant::ZERO) } else { self.computing.front().map(|(until, _)| *until) };
        deadline.filter(|_| !self.suspended)
    }

    pub fn is_drained(&self) -> bool {
        self.ending && self.outbox.is_empty()
    }

    pub fn started(&self) -> usize {
        self.ranks.len()
    }

    /// Ends a rank by its own doing. Returns false if it does not run.
    pub fn fail(&mut self, rank: Rank, exit: Exit) -> bool {
        self.client_of(rank).map(|client| self.end(client, exit, Agent::Itself)).is_some()
    }

    /// Has a rank call `MPI_Abort`. Returns false if it does not run.
    pub fn abort(&mut self, rank: Rank, code: i32) -> bool {
        let request = format!("cmd=abort exitcode={code}\n");
        self.client_of(rank).map(|client| self.server.handle_bytes(client, request.as_bytes())).is_some()
    }

    fn prepare(&mut self, world: Arc<WorldSpec>) {
        let missing = Obstacle::Program { name: world.segments[0].program.clone(), errno: libc::ENOENT };
        let obstacles = self.lacks_program.then(|| (missing, NodeSet::one(self.id))).into_iter().collect();
        self.contribute(Part::Ready { world: world.id, obstacles }, true);
        self.world = Some(world).filter(|_| !self.lacks_program);
    }

    fn start(&mut self) {
        let Some(world) = self.world.as_ref().filter(|_| !self.ending) else { return };
        let (name, placement) = (world.name.clone(), world.placement.clone());
        self.unstarted = placement.ranks_on(self.id).iter().collect();
        self.left = self.unstarted.len();
        self.server.add_world(WorldInfo { name, placement, node: self.id, ..WorldInfo::default() });
    }

    fn start_ranks(&mut self, most: usize) -> u32 {
        let count = most.min(self.unstarted.len());
        for rank in self.unstarted.drain(..count) {
            let process = Process { world: WORLD, rank };
            self.runnable.push_back(self.server.connect(process));
            self.ranks.push(Running { process, step: 0, expected: None, stage: Stage::Silent, exit: None });
        }
        count as u32
    }

    /// Returns how many requests the rank made. Like `pmi_exchange.c`, it exits with 1 at a wrong reply.
    fn run(&mut self, now: Instant, client: ClientId, random: &mut fastrand::Rng) -> u32 {
        let mut requests = 0;
        while let (rank @ Running { exit: None, .. }, Some(world)) = (&mut self.ranks[client.0], &self.world) {
            let reply = String::from_utf8_lossy(self.server.output(client));
            match rank.expected.take_if(|_| !reply.is_empty()) {
                None if rank.expected.is_some() => break,
                Some(expected) if !reply.contains(&expected) => return self.exit(client, 1, requests),
                _ => self.server.consume(client, usize::MAX),
            }
            rank.step += 1;
            match self.program.step(world, rank.process.rank, rank.step - 1, random) {
                Step::Ask { request, expected } => {
                    (rank.expected, requests) = (Some(expected), requests + 1);
                    self.server.handle_bytes(client, request.as_bytes());
                    self.handle_events();
                }
                Step::Compute(time) => {
                    self.computing.push_back((now + time, client));
                    break;
                }
                Step::Exit => return self.exit(client, 0, requests),
            }
        }
        requests
    }

    fn exit(&mut self, client: ClientId, code: u8, requests: u32) -> u32 {
        self.end(client, Exit::Code(code), Agent::Itself);
        requests
    }

    fn handle_events(&mut self) {
        while let Some(event) = self.server.poll_event() {
            match event {
                Event::Output(client) => self.runnable.push_back(client),
                Event::Init { process, .. } => {
                    self.reach(process, Stage::Initialized);
                    if !std::mem::replace(&mut self.any_initialized, true) {
                        self.outbox.push(Up::Reached(Milestone::Initialized));
                    }
                }
                Event::Finalize { process } => self.reach(process, Stage::Finalized),
                Event::Abort { process, code, message } => {
                    self.report(process, FailureKind::Aborted { code, message });
                    let killed = Exit::Signal { number: libc::SIGKILL, core_dumped: false };
                    self.client_of(process.rank).into_iter().for_each(|it| self.end(it, killed, Agent::Rankrun));
                }
                Event::Fence { fence, data } => self.contribute(Part::Fence { fence, data: vec![data] }, true),
                Event::Fetch { table, block } => self.outbox.push(Up::Fetch(vec![BlockId { table, index: block }])),
                event => panic!("the program gave no cause for {event:?}"),
            }
        }
    }

    fn reach(&mut self, process: Process, stage: Stage) {
        self.client_of(process.rank).into_iter().for_each(|client| self.ranks[client.0].stage = stage);
    }

    fn end_all(&mut self, number: i32, by: Agent) {
        (0..self.ranks.len())
            .for_each(|index| self.end(ClientId(index), Exit::Signal { number, core_dumped: false }, by));
    }

    fn end(&mut self, client: ClientId, exit: Exit, by: Agent) {
        let Running { process, stage, exit: known @ None, .. } = &mut self.ranks[client.0] else { return };
        *known = Some(exit);
        let (process, stage) = (*process, *stage);
        self.server.disconnect(client);
        if by == Agent::Itself && (exit != Exit::Code(0) || stage == Stage::Initialized) {
            self.report(process, FailureKind::Ended { exit, stage });
        }
        self.left -= 1;
        let fates = vec![(Fate { exit, stage, by }, RankSet::one(process.rank))];
        self.contribute(Part::Ended { world: WORLD, fates }, self.left == 0);
    }

    fn report(&mut self, process: Process, kind: FailureKind) {
        let (after, last_output) = (Duration::ZERO, Bytes::new());
        let failure = Failure {
            process,
            pid: Pid::from_raw(1),
            after,
            kind,
            last_output,
            backtrace: None,
            out_of_memory: None,
            host: Box::default(),
        };
        self.outbox.push(Up::Failed(failure));
    }

    fn look_for_stranded(&mut self) {
        if let (false, Some(rank), Some((waiter, _))) =
            (self.ending, self.departed.first(), self.server.waiting().next())
        {
            self.outbox.push(Up::Stranded { waiter, departed: Process { world: WORLD, rank } });
        }
    }

    fn statuses(&self) -> Vec<RankStatus> {
        let status = |&Running { process, stage, exit, .. }: &Running| RankStatus {
            process,
            pid: Pid::from_raw(1),
            stage,
            in_barrier: self.server.waiting().any(|(waiter, _)| waiter == process),
            exit,
            state: 'R',
            cpu: Duration::ZERO,
            resident_bytes: 0,
        };
        self.ranks.iter().map(status).collect()
    }

    /// Only of a rank that runs.
    fn client_of(&self, rank: Rank) -> Option<ClientId> {
        let index = self.ranks.binary_search_by_key(&rank, |running| running.process.rank).ok()?;
        self.ranks[index].exit.is_none().then_some(ClientId(index))
    }

    fn contribute(&mut self, part: Part, last: bool) {
        let nodes = if last { NodeSet::one(self.id) } else { NodeSet::new() };
        self.outbox.push(Up::Part { nodes, part });
    }
}
