//! Connects the [`Inspector`](crate::inspect::Inspector) and the debuggers to the node's other parts.

use rankrun_pmi::Process;
use rankrun_protocol::debug::{News, Reply};
use rankrun_protocol::message::{Part, Up};
use rankrun_protocol::query::{Answer, QueryId};
use rankrun_protocol::report::{FailureKind, Stage};
use rankrun_protocol::stack::Samples;
use rankrun_protocol::{Instant, Pid};

use super::Node;
use crate::inspect::{Event, stop_on_pmi_write};
use crate::ranks::Slot;

impl Node {
    /// A rank has sent PMI `init`, which has not been answered yet.
    pub(super) fn follow(&mut self, slot: Slot) {
        let (process, pid) = (self.ranks[slot].process, self.pid_of(slot));
        let socket = self.wireup.pmi_socket(process);
        self.inspection.handle_init(&self.ranks[slot], socket, &mut self.outbox);
        self.watch_for_crash(process, pid);
        self.debugging.debuggers.initialized(process, pid);
    }

    /// Takes every status that `waitpid` returns.
    pub(super) fn show_to_tracer(&mut self, now: Instant, pid: Pid, status: i32) {
        let sender = || Some(self.ranks.iter().find(|(_, rank)| rank.program == Some(pid))?.1.process);
        if stop_on_pmi_write::has_stopped(status)
            && let Some(process) = sender()
        {
            self.serve_out_of_turn(now, process);
        }
        self.inspection.handle_wait(pid, status, now);
    }

    pub(super) fn watch_for_crash(&mut self, process: Process, pid: Pid) {
        self.inspection.follow(process, pid, self.debugging.has(process));
    }

    /// Attaches to the ranks that are about to crash or abort, and only then lets them go on.
    pub(super) fn serve_crash_calls(&mut self, now: Instant) {
        for (slot, connection) in self.inspection.take_crash_calls(&self.ranks) {
            let process = self.ranks[slot].process;
            if !self.policy.is_ending() {
                if !self.debugging.has(process) {
                    self.inspection.follow_briefly(process, self.pid_of(slot), now);
                }
                self.serve_out_of_turn(now, process);
            }
            drop(connection);
        }
    }

    pub(super) fn unfollow(&mut self, now: Instant, slot: Slot) {
        self.inspection.handle_finalize(self.pid_of(slot), now);
    }

    pub(super) fn handle_abort(&mut self, now: Instant, process: Process, kind: FailureKind) {
        let Some(slot) = self.ranks.find(process) else { return };
        if self.debugging.debuggers.handle_abort(now, process) {
            return self.inspection.delay_abort(process, kind);
        }
        if self.inrank.is_in(process) && !self.debugging.has(process) {
            self.inspection.follow_briefly(process, self.pid_of(slot), now);
        }
        if let Some(kind) = self.inspection.handle_abort(&self.ranks[slot], kind, now) {
            self.fail_rank(now, process, kind);
        }
    }

    pub(super) fn report_abort(&mut self, now: Instant, process: Process) {
        if let Some(kind) = self.inspection.take_abort(process) {
            self.fail_rank(now, process, kind);
        }
    }

    fn answer_stacks(&mut self, id: QueryId, mut stacks: Samples) {
        if let Some(last) = stacks.0.last_mut() {
            let ranks = self.ranks.iter().map(|(slot, rank)| crate::evidence::Subject {
                process: rank.process,
                pid: rank.pid().filter(|_| rank.is_running()),
                output: self.output.recent(slot).collect(),
            });
            last.evidence = crate::evidence::gather(self.outbox.node(), ranks);
        }
        self.outbox.contribute(Part::Answer { id, answer: Answer::Stacks(stacks) }, true);
    }

    pub(super) fn serve_debuggers(&mut self, now: Instant) {
        self.debugging.debuggers.advance(now, &self.registry);
        while let Some(news) = self.debugging.debuggers.poll_news() {
            if let News::Reply { process, reply: Reply::Closed { .. }, .. } = news
                && let Some(slot) = self.ranks.find(process)
                && (self.ranks[slot].stage, self.ranks[slot].exit) == (Stage::Initialized, None)
                && !self.policy.is_ending()
            {
                self.watch_for_crash(process, self.pid_of(slot));
            }
            self.outbox.push(Up::Debug(news));
        }
        for signal in self.debugging.take_deferred() {
            self.signal_all(signal);
        }
    }

    pub(super) fn inspect(&mut self, now: Instant) {
        if let Some(process) = self.calls.rank_to_sample(now)
            && let Some(slot) = self.ranks.find(process)
            && self.ranks[slot].stage == Stage::Initialized
            && !(self.policy.is_ending() || self.debugging.has(process))
        {
            self.inspection.spot_check(process, self.pid_of(slot));
        }
        self.inspection.work(
            &self.ranks,
            || self.wireup.waiting().any(|(_, fence)| !fence.is_pmix()),
            &mut self.outbox,
            now,
        );
        while let Some(event) = self.inspection.poll() {
            match event {
                Event::Sampled { id, samples } => self.answer_stacks(id, samples),
                Event::Spotted { process, site } => self.calls.handle_sample(process, site),
                Event::Aborted { process, kind } => self.fail_rank(now, process, kind),
                Event::Released { pid } => self.debugging.handle_released(pid, &self.ranks),
                Event::HandedOver { process, pid, thread, cause } => {
                    self.debugging.handle_handed_over(process, pid, thread, cause);
                }
                Event::Script { pid, thread, script } => self.debugging.debuggers.handle_script(pid, thread, script),
            }
        }
        for process in self.inspection.aborts_under_debugger() {
            if !self.debugging.debuggers.delays_abort(process) {
                self.report_abort(now, process);
            }
        }
    }
}
