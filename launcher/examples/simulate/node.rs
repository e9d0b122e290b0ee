//! One node's ranks, around the real PMI server and the real ending policy. It stands in for the proxy's `Node`,
//! which starts processes and so cannot run here.

use std::collections::{HashSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use rankrun_pmi::{ClientId, Event, NodeId, NodeSet, Process, Rank, Server, WorldId, WorldInfo};
use rankrun_protocol::check::Question;
use rankrun_protocol::message::{BlockId, Directed, Down, Milestone, Part, Up};
use rankrun_protocol::query::{Answer, Query, QueryId};
use rankrun_protocol::report::{Exit, Failure, FailureKind, Obstacle, RankStatus, Stage};
use rankrun_protocol::spec::WorldSpec;
use rankrun_protocol::stack::{Activity, RankSample, Samples, Snapshot, Stack};
use rankrun_protocol::{Instant, Pid};
use rankrun_proxy::outbox::Outbox;
use rankrun_proxy::ranks::policy::{self, Action, Report};
use rankrun_proxy::ranks::{Policy, Ranks, Slot};

use crate::costs::Costs;
use crate::program::{OnSignal, Program, Step};
use crate::records::{self, Records};
use crate::viewer;

const WORLD: WorldId = WorldId(0);
const STARTS_PER_TURN: usize = 8;
const KILLED: Exit = Exit::Signal { number: libc::SIGKILL, core_dumped: false };

/// Ranks start in order, so a rank's slot is also the number of its PMI client.
pub struct Node {
    id: NodeId,
    program: Program,
    lacks_program: bool,
    world: Option<Arc<WorldSpec>>,
    server: Server,
    ranks: Ranks,
    policy: Policy,
    /// By slot.
    programs: Vec<Running>,
    unstarted: VecDeque<Slot>,
    /// The ranks that can go on now, and those that compute until some time.
    runnable: VecDeque<Slot>,
    computing: VecDeque<(Instant, Slot)>,
    /// The scripts whose programs have ended, and when they will exit with 0.
    cleaning_up: VecDeque<(Instant, Slot)>,
    any_initialized: bool,
    suspended: bool,
    /// The query of `--check` that is answered when the ranks have ended. The node then stays until it is dismissed.
    awaits_end: Option<QueryId>,
    is_staying: bool,
    pub outbox: Outbox,
}

#[derive(Default)]
struct Running {
    step: usize,
    /// What the reply to its request must hold.
    expected: Option<String>,
    has_ended: bool,
}

impl Node {
    pub fn new(id: NodeId, program: Program, lacks_program: bool) -> Self {
        Self {
            id,
            program,
            lacks_program,
            world: None,
            server: Server::new(),
            ranks: Ranks::default(),
            policy: Policy::default(),
            programs: Vec::new(),
            unstarted: VecDeque::new(),
            runnable: VecDeque::new(),
            computing: VecDeque::new(),
            cleaning_up: VecDeque::new(),
            any_initialized: false,
            suspended: false,
            awaits_end: None,
            is_staying: false,
            outbox: Outbox::new(id),
        }
    }

    pub fn handle_down(&mut self, now: Instant, message: Down) {
        match message {
            Down::Prepare(world) => self.prepare(world),
            Down::Start(_) => self.start(),
            Down::Release { fence, release } => self.server.handle_release(&fence, &release),
            Down::Blocks(blocks) => {
                for (block, data) in blocks {
                    self.server.handle_block(block.table, block.index, data);
                }
            }
            Down::Departed { world, ranks } => self.ranks.add_departed(world, &ranks),
            Down::Dead { world, ranks } => self.server.handle_dead(world, &ranks),
            Down::Suspend(suspend) => self.suspended = suspend,
            Down::Signal(number) => self.signal(now, number),
            Down::Kill => {
                self.unstarted.clear();
                self.policy.kill(now, &self.ranks);
            }
            Down::Finish { success } => self.policy.finish(success),
            Down::To { message: Directed::Describe(process), .. } => self.policy.handle_describe(&self.ranks, process),
            Down::Query { id, query, .. } => {
                let answer = match query {
                    Query::Status => Answer::Status(self.statuses()),
                    Query::Stacks(request) => Answer::Stacks(Samples(vec![self.snapshot(); request.samples.into()])),
                    Query::Top(view) => {
                        let ranks = self.ranks.iter().map(|(_, rank)| rank.process);
                        Answer::Top(Box::new(viewer::overview(&view, self.id, ranks)))
                    }
                    Query::Check(Question::Stay) => {
                        self.awaits_end = Some(id);
                        return self.apply_policy(now);
                    }
                    Query::Check(question) => self.check(&question),
                    _ => Answer::empty(&query),
                };
                self.outbox.contribute(Part::Answer { id, answer }, true);
            }
            _ => {}
        }
        self.apply_policy(now);
    }

    /// Starts a few ranks, and lets all run until they wait. Returns how long that took the proxy.
    pub fn work(&mut self, now: Instant, costs: &Costs, random: &mut fastrand::Rng) -> Duration {
        self.policy.handle_time(now, &self.ranks);
        self.apply_policy(now);
        if self.suspended {
            return Duration::ZERO;
        }
        let (started, mut requests) = (self.start_ranks(now, STARTS_PER_TURN), 0);
        while let Some((_, slot)) = self.computing.pop_front_if(|(until, _)| *until <= now) {
            self.runnable.push_back(slot);
        }
        while let Some((_, slot)) = self.cleaning_up.pop_front_if(|(until, _)| *until <= now) {
            self.end_rank(now, slot, Exit::Code(0));
        }
        self.handle_events(now);
        while let Some(slot) = self.runnable.pop_front() {
            requests += self.run(now, slot, random);
        }
        self.apply_policy(now);
        if !self.policy.is_ending()
            && !self.program.waits_in_library
            && let Some(message) = policy::stranded_in_barrier(&self.ranks, self.server.waiting())
        {
            self.outbox.push(message);
        }
        costs.rank * started + costs.request * requests
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        if self.suspended {
            return self.policy.next_deadline();
        }
        if !self.unstarted.is_empty() || !self.runnable.is_empty() {
            return Some(Instant::ZERO);
        }
        let timers = self.computing.front().into_iter().chain(self.cleaning_up.front());
        timers.map(|(until, _)| *until).chain(self.policy.next_deadline()).min()
    }

    pub fn is_drained(&self) -> bool {
        self.policy.is_over() && !self.is_staying && self.outbox.is_empty()
    }

    pub fn started(&self) -> usize {
        self.programs.len()
    }

    /// Ends a rank's program by its own doing. Returns false if it does not run.
    pub fn fail(&mut self, now: Instant, rank: Rank, exit: Exit) -> bool {
        let Some(slot) = self.running_program(rank) else { return false };
        self.end_program(now, slot, exit);
        true
    }

    /// Has a rank call `MPI_Abort`. Returns false if it does not run.
    pub fn abort(&mut self, rank: Rank, code: i32) -> bool {
        let Some(slot) = self.running_program(rank) else { return false };
        self.server.handle_bytes(ClientId(slot.0), format!("cmd=abort exitcode={code}\n").as_bytes());
        true
    }

    fn prepare(&mut self, world: Arc<WorldSpec>) {
        let (id, mut obstacles) = (world.id, Vec::new());
        if self.lacks_program {
            let missing = Obstacle::Program { name: world.segments[0].program.clone(), errno: libc::ENOENT };
            obstacles.push((missing, NodeSet::one(self.id)));
        } else {
            self.ranks.add_world(world.clone());
            self.world = Some(world);
        }
        self.outbox.contribute(Part::Ready { world: id, obstacles }, true);
    }

    fn start(&mut self) {
        let Some(world) = self.world.as_ref().filter(|_| !self.policy.is_ending()) else { return };
        let (name, placement) = (world.name.clone(), world.placement.clone());
        for (index, rank) in placement.ranks_on(self.id).iter().enumerate() {
            self.unstarted.push_back(self.ranks.add(Process { world: WORLD, rank }, index));
        }
        self.server.add_world(WorldInfo { name, placement, node: self.id, ..WorldInfo::default() });
    }

    fn start_ranks(&mut self, now: Instant, most: usize) -> u32 {
        let count = most.min(self.unstarted.len());
        for slot in self.unstarted.drain(..count) {
            self.server.connect(self.ranks[slot].process);
            self.ranks[slot].leader = Some(pid_of(slot));
            self.ranks[slot].started = now;
            self.ranks.await_child(pid_of(slot), slot);
            self.programs.push(Running::default());
            self.runnable.push_back(slot);
        }
        count as u32
    }

    fn signal(&mut self, now: Instant, number: i32) {
        self.start_ranks(now, usize::MAX);
        for slot in self.ranks.running() {
            if self.program.on_signal != OnSignal::Ignore {
                self.policy.handle_signal(slot, number);
            }
            if self.program.on_signal == OnSignal::Die {
                self.end_rank(now, slot, Exit::Signal { number, core_dumped: false });
            }
        }
    }

    /// Returns how many requests the rank made. Like `pmi_exchange.c`, it exits with 1 at a wrong reply.
    fn run(&mut self, now: Instant, slot: Slot, random: &mut fastrand::Rng) -> u32 {
        let (client, mut requests) = (ClientId(slot.0), 0);
        while let (running @ Running { has_ended: false, .. }, Some(world)) = (&mut self.programs[slot.0], &self.world)
        {
            if let Some(expected) = &running.expected {
                let reply = String::from_utf8_lossy(self.server.output(client));
                if reply.is_empty() {
                    break;
                }
                if !reply.contains(expected) {
                    self.end_program(now, slot, Exit::Code(1));
                    break;
                }
                running.expected = None;
                self.server.consume(client, usize::MAX);
            }
            running.step += 1;
            match self.program.step(world, self.ranks[slot].process.rank, running.step - 1, random) {
                Step::Ask { request, expected } => {
                    running.expected = Some(expected);
                    requests += 1;
                    self.server.handle_bytes(client, request.as_bytes());
                    self.handle_events(now);
                }
                Step::Compute(time) => {
                    self.computing.push_back((now + time, slot));
                    break;
                }
                Step::Skip => {}
                Step::Exit => self.end_program(now, slot, Exit::Code(0)),
            }
        }
        requests
    }

    fn handle_events(&mut self, now: Instant) {
        while let Some(event) = self.server.poll_event() {
            match event {
                Event::Output(client) => self.runnable.push_back(Slot(client.0)),
                Event::Init { process, .. } => {
                    let slot = self.slot_of(process);
                    self.policy.handle_init(&mut self.ranks, slot, Some(pid_of(slot)));
                    if !std::mem::replace(&mut self.any_initialized, true) {
                        self.outbox.push(Up::Reached(Milestone::Initialized));
                    }
                }
                Event::Finalize { process } => {
                    let slot = self.slot_of(process);
                    self.policy.handle_finalize(&mut self.ranks, slot);
                }
                Event::Abort { process, code, message } => {
                    let slot = self.slot_of(process);
                    self.policy.handle_fault(now, &self.ranks, slot, FailureKind::Aborted { code, message });
                    self.apply_policy(now);
                }
                Event::Fence { fence, data } => self.outbox.contribute(Part::Fence { fence, data: vec![data] }, true),
                Event::Fetch { table, block } => self.outbox.push(Up::Fetch(vec![BlockId { table, index: block }])),
                event => panic!("the program gave no cause for {event:?}"),
            }
        }
    }

    fn end_program(&mut self, now: Instant, slot: Slot, exit: Exit) {
        let Some(clean_up) = self.program.script else { return self.end_rank(now, slot, exit) };
        self.programs[slot.0].has_ended = true;
        self.policy.handle_program_exit(now, &self.ranks, slot, Some(exit));
        self.cleaning_up.push_back((now + clean_up, slot));
    }

    fn end_rank(&mut self, now: Instant, slot: Slot, exit: Exit) {
        if self.ranks.take_child(pid_of(slot)).is_some() {
            self.programs[slot.0].has_ended = true;
            self.server.disconnect(ClientId(slot.0));
            self.policy.handle_exit(now, &mut self.ranks, slot, exit);
        }
    }

    fn apply_policy(&mut self, now: Instant) {
        while let Some(action) = self.policy.poll_action() {
            match action {
                Action::Send(message) => self.outbox.push(message),
                Action::Report(report) => self.outbox.push(Up::Failed(self.failure(report))),
                Action::Describe(report) => self.outbox.push(Up::Described(self.failure(report))),
                Action::Ended { part, last, .. } => self.outbox.contribute(part, last),
                Action::Kill(slot) | Action::AskToEnd(slot) => self.end_rank(now, slot, KILLED),
                Action::KillingOver { .. } => {}
            }
        }
        if let Some(id) = self.awaits_end.take_if(|_| self.policy.is_over()) {
            self.is_staying = true;
            self.outbox.contribute(Part::Answer { id, answer: Answer::Check(Box::default()) }, true);
        }
    }

    fn check(&mut self, question: &Question) -> Answer {
        self.is_staying &= *question != Question::Dismiss;
        let (size, usage) = (self.world.as_ref().map_or(0, |world| world.size()), self.program.usage);
        let ranks = self.ranks.iter().filter(|(_, rank)| rank.stage != Stage::NoMpi).map(|(_, rank)| Records {
            process: rank.process,
            size,
            usage,
            has_finalized: rank.stage == Stage::Finalized,
        });
        Answer::Check(Box::new(records::answer(question, &Vec::from_iter(ranks))))
    }

    fn failure(&self, Report { slot, kind, after }: Report) -> Failure {
        Failure { pid: pid_of(slot), after, ..Failure::without_details(self.ranks[slot].process, kind) }
    }

    fn statuses(&self) -> Vec<RankStatus> {
        let waiting: HashSet<_> = self.server.waiting().map(|(waiter, _)| waiter).collect();
        let statuses = self.ranks.iter().map(|(slot, rank)| RankStatus {
            process: rank.process,
            pid: pid_of(slot),
            stage: rank.stage,
            in_barrier: waiting.contains(&rank.process),
            exit: rank.exit,
            state: 'R',
            cpu: Duration::ZERO,
            resident_bytes: 0,
        });
        statuses.collect()
    }

    fn snapshot(&self) -> Snapshot {
        let mut snapshot = Snapshot::default();
        for (running, (_, rank)) in self.programs.iter().zip(self.ranks.iter()) {
            let call = running.expected.as_ref().map(|_| Program::call_at(running.step - 1).into());
            let activity = if call.is_some() { Activity::Mpi } else { Activity::Running };
            let stack = Stack { locked_threads: Vec::new(), frames: Vec::new(), call, activity };
            snapshot.add(rank.process, if running.has_ended { RankSample::Ended } else { RankSample::Stack(stack) });
        }
        snapshot
    }

    fn slot_of(&self, process: Process) -> Slot {
        self.ranks.find(process).expect("the server knows only this node's ranks")
    }

    fn running_program(&self, rank: Rank) -> Option<Slot> {
        let slot = self.ranks.find(Process { world: WORLD, rank })?;
        self.programs.get(slot.0).is_some_and(|running| !running.has_ended).then_some(slot)
    }
}

fn pid_of(slot: Slot) -> Pid {
    Pid::from_raw(slot.0 as i32 + 1)
}
