//! This node's use of [`Stacks`], which costs nothing until a job asks for a stack.

use std::collections::HashMap;

use nix::unistd::Pid;
use rankrun_pmi::Process;
use rankrun_protocol::Instant;
use rankrun_protocol::message::{LONG_WAIT, Milestone, Part, Up};
use rankrun_protocol::query::{Answer, QueryId};
use rankrun_protocol::report::{FailureKind, Stage};
use rankrun_protocol::spec::DebugPlan;
use rankrun_protocol::stack::{Backtrace, Hidden, Request, Samples, Sight, Snapshot};

use super::Node;
use crate::inspect::finalize::{Finalizing, Schedule};
use crate::inspect::{Event, OnCrash, Stacks, tripwire};
use crate::ranks::Slot;

#[derive(Default)]
pub struct Inspection {
    pub stacks: Option<Stacks>,
    /// Calls of `MPI_Abort`, reported once the caller's stack has been read.
    aborts: HashMap<Process, FailureKind>,
    /// When PMI will have been quiet for [`LONG_WAIT`].
    quiet_at: Option<Instant>,
    any_initialized: bool,
    finalizing: Finalizing,
    checks: Schedule,
    /// The rank that the last check found. By the next it will have waited for [`LONG_WAIT`].
    found: Option<Slot>,
}

impl Inspection {
    pub fn next_deadline(&self) -> Option<Instant> {
        let stacks = self.stacks.as_ref().and_then(Stacks::deadline);
        [stacks, self.quiet_at, self.checks.due()].into_iter().flatten().min()
    }

    pub fn handle_output(&mut self, now: Instant) {
        self.checks.handle_output(now);
    }

    pub fn handle_pmi_traffic(&mut self, now: Instant) {
        self.quiet_at = Some(now + LONG_WAIT);
    }
}

impl Node {
    fn stacks(&mut self) -> Result<&mut Stacks, Hidden> {
        let problem = |error| Hidden::Failed { problem: format!("cannot start a thread to read it: {error}") };
        let stacks =
            self.inspection.stacks.take().map_or_else(|| Stacks::new(self.waker.clone()), Ok).map_err(problem)?;
        Ok(self.inspection.stacks.insert(stacks))
    }

    pub(super) fn sample_stacks(&mut self, now: Instant, id: QueryId, request: Request) {
        let started = self.ranks.iter().filter(|(_, rank)| rank.leader.is_some());
        let targets: Vec<_> =
            started.map(|(slot, rank)| (rank.process, rank.is_running().then(|| self.pid_of(slot)))).collect();
        match self.stacks() {
            Ok(stacks) => stacks.sample(id.0, request, targets, now),
            Err(hidden) => {
                let sights =
                    [(Sight::Hidden(hidden), targets.into_iter().map(|(process, _)| process).collect())].into();
                self.answer_stacks(id, Samples(vec![Snapshot { sights, ..Snapshot::default() }]));
            }
        }
    }

    fn answer_stacks(&mut self, id: QueryId, mut stacks: Samples) {
        if let Some(last) = stacks.0.last_mut() {
            let ranks = self.ranks.iter().map(|(slot, rank)| crate::evidence::Subject {
                process: rank.process,
                pid: rank.pid().filter(|_| rank.is_running()),
                output: self.output.recent(slot).collect(),
            });
            last.evidence = crate::evidence::gather(self.spec.id, ranks);
        }
        self.contribute(Part::Answer { id, answer: Answer::Stacks(stacks) }, true);
    }

    /// A rank has sent PMI `init`, which has not been answered yet.
    pub(super) fn follow(&mut self, slot: Slot) {
        if !std::mem::replace(&mut self.inspection.any_initialized, true) {
            self.outbox.push(Up::Reached(Milestone::Initialized));
        }
        if self.inspection.checks.due().is_none() {
            self.inspection.checks = Schedule::after(self.ranks[slot].started);
        }
        let (process, pid) = (self.ranks[slot].process, self.pid_of(slot));
        self.watch_for_crash(process, pid);
        let socket = self.wireup.pmi_socket(process).filter(|_| self.settings.backtrace);
        socket.into_iter().for_each(|socket| tripwire::lay(socket, pid));
        self.debugging.debuggers.initialized(process, pid);
    }

    /// Takes every status that `waitpid` returns.
    pub(super) fn show_to_tracer(&mut self, now: Instant, pid: Pid, status: i32) {
        let sender = || Some(self.ranks.iter().find(|(_, rank)| rank.program == Some(pid))?.1.process);
        if let Some(process) = tripwire::is_tripped(status).then(sender).flatten() {
            self.serve_out_of_turn(now, process);
        }
        self.inspection.stacks.iter_mut().for_each(|stacks| stacks.handle_wait(pid.as_raw(), status, now));
    }

    pub(super) fn watch_for_crash(&mut self, process: Process, pid: Pid) {
        let hands_over = self.settings.debug == Some(DebugPlan::OnCrash);
        let is_debugged = self.is_debugged(process);
        match (self.settings.backtrace || hands_over).then(|| self.stacks()) {
            Some(Ok(stacks)) if is_debugged => stacks.leave_to_debugger(process),
            Some(Ok(stacks)) => stacks.follow(process, pid, if hands_over { OnCrash::HandOver } else { OnCrash::Die }),
            _ => {}
        }
    }

    /// A rank has sent PMI `finalize`, which has not been answered yet. One that may check for leaks is let go.
    pub(super) fn unfollow(&mut self, now: Instant, slot: Slot) {
        let pid = self.pid_of(slot);
        self.inspection.stacks.iter_mut().for_each(|stacks| stacks.handle_finalize(pid, now));
    }

    /// Ends a rank that called `MPI_Abort`, under `--backtrace` after reading where it did.
    pub(super) fn handle_abort(&mut self, now: Instant, process: Process, kind: FailureKind) {
        let pid = self.ranks.find(process).map(|slot| self.pid_of(slot));
        match self.inspection.stacks.as_mut().zip(pid).is_some_and(|(stacks, pid)| stacks.examine(pid)) {
            true => drop(self.inspection.aborts.entry(process).or_insert(kind)),
            false => self.condemn(now, process, kind),
        }
    }

    pub(super) fn report_abort(&mut self, now: Instant, process: Process) {
        if let Some(kind) = self.inspection.aborts.remove(&process) {
            self.condemn(now, process, kind);
        }
    }

    /// `None` without `--backtrace`.
    pub(super) fn backtrace_of(&mut self, process: Process) -> Option<Backtrace> {
        let taken = self.inspection.stacks.as_mut().and_then(|stacks| stacks.take_backtrace(process));
        taken.or(self.settings.backtrace.then_some(Backtrace::Missed))
    }

    fn check_finalize(&mut self, now: Instant) {
        self.inspection.checks = Schedule::default();
        let found = self.inspection.found.take();
        let in_mpi = self.ranks.iter().filter(|(_, rank)| rank.is_running() && rank.stage == Stage::Initialized);
        let in_mpi: Vec<_> = in_mpi.map(|(slot, _)| (slot, self.pid_of(slot))).collect();
        if in_mpi.iter().any(|&(slot, _)| Some(slot) == found) {
            return self.outbox.push(Up::Reached(Milestone::LongWait));
        }
        // In some libraries `MPI_Finalize` waits for nobody, and then those who are left behind count.
        let found = in_mpi.iter().find_map(|&(slot, pid)| {
            let world = self.ranks.world(self.ranks[slot].process.world)?;
            (!world.departed.is_empty() || self.inspection.finalizing.has_entered(pid)).then_some(slot)
        });
        self.inspection.found = found;
        if !in_mpi.is_empty() {
            self.inspection.checks = if found.is_some() { Schedule::at(now + LONG_WAIT) } else { Schedule::after(now) };
        }
    }

    pub(super) fn inspect(&mut self, now: Instant) {
        if self.inspection.quiet_at.take_if(|at| *at <= now).is_some()
            && self.wireup.waiting().any(|(_, fence)| !fence.is_pmix())
        {
            self.outbox.push(Up::Reached(Milestone::LongWait));
        }
        if self.inspection.checks.due().is_some_and(|due| due <= now) {
            self.check_finalize(now);
        }
        while let Some(event) = self.inspection.stacks.as_mut().and_then(|stacks| stacks.poll(now)) {
            match event {
                Event::Sampled { id, samples } => self.answer_stacks(QueryId(id), samples),
                Event::Unfollowed(process) => self.report_abort(now, process),
                Event::LetGo { pid } => self.handle_let_go(pid),
                Event::HandedOver { process, pid, thread, signal } => {
                    self.handle_handed_over(process, pid, thread, signal)
                }
            }
        }
    }
}
