//! This node's use of [`Stacks`], which costs nothing until a job asks for a stack.

use std::collections::HashMap;
use std::time::Duration;

use nix::unistd::Pid;
use rankrun_pmi::Process;

use super::Node;
use super::ranks::Slot;
use crate::Time;
use crate::message::{Answer, Milestone, Part, QueryId, Up};
use crate::report::{FailureKind, Stage};
use crate::spec::DebugPlan;
use crate::stacks::finalize::Finalizing;
use crate::stacks::snapshot::{Backtrace, Hidden, Request, Samples, Sight, Snapshot};
use crate::stacks::{Event, LONG_WAIT, OnCrash, Stacks, tripwire};

/// How often the ranks are checked for having entered `MPI_Finalize`.
const FINALIZE_CHECKS: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Inspection {
    pub stacks: Option<Stacks>,
    /// Calls of `MPI_Abort`, reported once the caller's stack has been read.
    aborts: HashMap<Process, FailureKind>,
    /// When PMI will have been quiet for [`LONG_WAIT`].
    quiet_at: Option<Time>,
    any_initialized: bool,
    finalizing: Finalizing,
    /// When to check for that next, and a rank that will by then have waited for [`LONG_WAIT`].
    check: Option<(Time, Option<Slot>)>,
}

impl Inspection {
    pub fn next_deadline(&self) -> Option<Time> {
        let stacks = self.stacks.as_ref().and_then(Stacks::deadline);
        [stacks, self.quiet_at, self.check.map(|(at, _)| at)].into_iter().flatten().min()
    }

    pub fn handle_pmi_traffic(&mut self, now: Time) {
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

    pub(super) fn sample_stacks(&mut self, now: Time, id: QueryId, request: Request) {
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

    fn answer_stacks(&mut self, id: QueryId, stacks: Samples) {
        self.contribute(Part::Answer { id, answer: Answer { stacks, ..Answer::default() } }, true);
    }

    /// A rank has sent PMI `init`, which has not been answered yet.
    pub(super) fn follow(&mut self, slot: Slot) {
        if !std::mem::replace(&mut self.inspection.any_initialized, true) {
            self.outbox.push(Up::Reached(Milestone::Initialized));
        }
        let first_check = self.ranks[slot].started + FINALIZE_CHECKS;
        self.inspection.check.get_or_insert((first_check, None));
        let (process, pid) = (self.ranks[slot].process, self.pid_of(slot));
        self.watch_for_crash(process, pid);
        let socket = self.ranks[slot].client.filter(|_| self.settings.backtrace).and_then(|client| self.pmi.fd(client));
        socket.into_iter().for_each(|socket| tripwire::lay(socket, pid));
        self.debugging.debuggers.initialized(process, pid);
    }

    /// Takes every status that `waitpid` returns.
    pub(super) fn show_to_tracer(&mut self, now: Time, pid: Pid, status: i32) {
        let sender = || self.ranks.iter().find(|(_, rank)| rank.speaker == Some(pid))?.1.client;
        if let Some(client) = tripwire::is_tripped(status).then(sender).flatten() {
            self.handle_pmi_ready(now, client.0, false);
        }
        self.inspection.stacks.iter_mut().for_each(|stacks| stacks.handle_wait(pid.as_raw(), status, now));
    }

    pub(super) fn watch_for_crash(&mut self, process: Process, pid: u32) {
        let hands_over = self.settings.debug == Some(DebugPlan::OnCrash);
        if (self.settings.backtrace || hands_over)
            && !self.is_debugged(process)
            && let Ok(stacks) = self.stacks()
        {
            stacks.follow(process, pid, if hands_over { OnCrash::HandOver } else { OnCrash::Die });
        }
    }

    /// A rank has sent PMI `finalize`, which has not been answered yet.
    pub(super) fn unfollow(&mut self, now: Time, slot: Slot) {
        // A heap that was damaged earlier often fails in the last calls of `free`.
        if self.settings.debug != Some(DebugPlan::OnCrash) {
            let pid = self.pid_of(slot);
            self.inspection.stacks.iter_mut().for_each(|stacks| stacks.unfollow(pid, now));
        }
    }

    /// Ends a rank that called `MPI_Abort`, under `--backtrace` after reading where it did.
    pub(super) fn handle_abort(&mut self, now: Time, process: Process, kind: FailureKind) {
        let pid = self.ranks.find(process).map(|slot| self.pid_of(slot));
        match self.inspection.stacks.as_mut().zip(pid).is_some_and(|(stacks, pid)| stacks.examine(pid)) {
            true => drop(self.inspection.aborts.entry(process).or_insert(kind)),
            false => self.condemn(now, process, kind),
        }
    }

    pub(super) fn report_abort(&mut self, now: Time, process: Process) {
        if let Some(kind) = self.inspection.aborts.remove(&process) {
            self.condemn(now, process, kind);
        }
    }

    /// `None` without `--backtrace`.
    pub(super) fn backtrace_of(&mut self, process: Process) -> Option<Backtrace> {
        let taken = self.inspection.stacks.as_mut().and_then(|stacks| stacks.take_backtrace(process));
        taken.or(self.settings.backtrace.then_some(Backtrace::Missed))
    }

    fn check_finalize(&mut self, now: Time, found: Option<Slot>) {
        let in_mpi = self.ranks.iter().filter(|(_, rank)| rank.is_running() && rank.stage == Stage::Initialized);
        let in_mpi: Vec<_> = in_mpi.map(|(slot, _)| (slot, self.pid_of(slot))).collect();
        if in_mpi.iter().any(|&(slot, _)| Some(slot) == found) {
            return self.outbox.push(Up::Reached(Milestone::LongWait));
        }
        // In some libraries `MPI_Finalize` waits for nobody, and then those who are left behind count.
        let found = in_mpi.iter().find_map(|&(slot, pid)| {
            let world = self.worlds.get(&self.ranks[slot].process.world)?;
            (!world.departed.is_empty() || self.inspection.finalizing.has_entered(pid)).then_some(slot)
        });
        let pause = if found.is_some() { LONG_WAIT } else { FINALIZE_CHECKS };
        self.inspection.check = (!in_mpi.is_empty()).then_some((now + pause, found));
    }

    pub(super) fn inspect(&mut self, now: Time) {
        if self.inspection.quiet_at.take_if(|at| *at <= now).is_some() && self.pmi.server.waiting().next().is_some() {
            self.outbox.push(Up::Reached(Milestone::LongWait));
        }
        if let Some((_, found)) = self.inspection.check.take_if(|(at, _)| *at <= now) {
            self.check_finalize(now, found);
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
