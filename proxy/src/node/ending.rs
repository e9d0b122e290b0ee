//! Connects the ending policy with the processes, and with the other parts of the node.

use nix::sys::signal::Signal;
use rankrun_pmi::Process;
use rankrun_protocol::message::Up;
use rankrun_protocol::note::HostNote;
use rankrun_protocol::report::{Exit, Failure, FailureKind};
use rankrun_protocol::{Instant, Pid};
use tracing::debug;

use super::Node;
use crate::ranks::policy::{Action, Report};
use crate::ranks::{Sender, Slot, memory, oom};
use crate::sys::proc::Stat;
use crate::sys::reap;

impl Node {
    pub fn handle_signal(&mut self, now: Instant, signal: Signal, sender: Sender) {
        if !self.forwarder.accept(now, signal, sender) {
            return;
        }
        debug!(%signal, "passing on");
        self.wireup.adopt_temporary_files();
        memory::read_wrapped_programs(&mut self.ranks);
        // A batch system may have sent it to the ranks too, so it explains their ends from now on.
        self.record_signal(signal);
        let is_starting = self.starter.is_starting();
        if is_starting || !self.debugging.defer_signal(now, signal) {
            self.forwarder.queue(now, signal, is_starting);
        }
    }

    pub(super) fn forward_signals(&mut self, now: Instant) {
        for signal in self.forwarder.take_due(now, self.starter.is_starting()) {
            self.record_signal(signal);
            if !self.debugging.defer_signal(now, signal) {
                self.signal_all(signal);
            }
        }
    }

    fn record_signal(&mut self, signal: Signal) {
        for (slot, _) in self.ranks.iter().filter(|(_, rank)| rank.is_running() && !rank.ignores(signal)) {
            self.policy.handle_signal(slot, signal as i32);
        }
    }

    pub(super) fn suspend(&mut self, suspend: bool) {
        self.starter.set_suspended(suspend);
        // SIGSTOP is used because the kernel discards SIGTSTP for a process group whose parent is in another session.
        self.signal_all(if suspend { Signal::SIGSTOP } else { Signal::SIGCONT });
    }

    /// `program` has sent PMI `init`, which has not been answered yet.
    pub(super) fn begin_program(&mut self, now: Instant, slot: Slot, program: Option<Pid>) {
        self.policy.handle_init(&mut self.ranks, slot, program);
        if let Some(program) = program.filter(|&program| Some(program) != self.ranks[slot].leader) {
            let has_spare_descriptor = self.starter.has_spare_descriptors(self.ranks.count());
            self.programs.watch(now, &self.registry, slot, program, has_spare_descriptor);
        }
        self.apply_policy(now);
    }

    pub(super) fn finalize_program(&mut self, slot: Slot) {
        if self.calls.is_on() {
            memory::read_peak(&mut self.ranks[slot]);
        }
        self.policy.handle_finalize(&mut self.ranks, slot);
        self.programs.forget(slot);
    }

    pub fn reap(&mut self, now: Instant) {
        while let Some((pid, status, peak)) = reap::poll_child_with_peak() {
            if self.inrank.handle_wait(pid, status, now) || self.debugging.debuggers.handle_wait(pid, status) {
                continue;
            }
            self.show_to_tracer(now, pid, status);
            let Some(exit) = reap::exit_of(status) else { continue };
            self.debugging.debuggers.reaped(pid, exit);
            if let Some(slot) = self.ranks.take_child(pid) {
                memory::handle_exit(&mut self.ranks[slot], peak);
                self.handle_exit(now, slot, exit);
            } else if let Some(slot) = self.programs.slot_of(pid) {
                // We were tracing it, or had become its parent.
                memory::handle_exit(&mut self.ranks[slot], peak);
                self.handle_program_exit(now, slot, Some(exit));
            } else {
                self.wireup.handle_child_exit(pid, exit);
            }
        }
    }

    pub(super) fn check_programs(&mut self, now: Instant) {
        for slot in self.programs.take_due(now) {
            self.check_program(now, slot);
        }
    }

    fn check_program(&mut self, now: Instant, slot: Slot) {
        if let Some(ended) = self.programs.check(slot) {
            self.handle_program_exit(now, slot, ended.exit);
        }
    }

    fn handle_program_exit(&mut self, now: Instant, slot: Slot, exit: Option<Exit>) {
        let program = self.ranks[slot].program;
        self.programs.forget(slot);
        self.read_last_requests(now, slot, exit.unwrap_or(Exit::Code(0)));
        // The wrapper's next MPI program may have begun already.
        if self.ranks[slot].program == program {
            self.policy.handle_program_exit(now, &self.ranks, slot, exit);
            self.apply_policy(now);
        }
    }

    fn handle_exit(&mut self, now: Instant, slot: Slot, exit: Exit) {
        self.read_last_requests(now, slot, exit);
        let is_our_child = |pid| Stat::of(pid).is_some_and(|stat| stat.parent == Pid::this());
        if let Some(program) = self.ranks[slot].program.filter(|&program| Some(program) != self.ranks[slot].leader)
            && self.policy.outlives_wrapper(slot, exit)
            && is_our_child(program)
        {
            self.programs.forget(slot);
            self.ranks.await_child(program, slot);
            return;
        }
        self.check_program(now, slot);
        self.policy.handle_exit(now, &mut self.ranks, slot, exit);
        self.apply_policy(now);
    }

    /// What a process sent before it ended may be an `abort` or a `finalize`, which changes the meaning of its end.
    fn read_last_requests(&mut self, now: Instant, slot: Slot, exit: Exit) {
        self.serve_last_requests(now, slot, exit);
        self.report_abort(now, self.ranks[slot].process);
    }

    /// Ends a rank that has aborted or broken the protocol.
    pub(super) fn fail_rank(&mut self, now: Instant, process: Process, kind: FailureKind) {
        let Some(slot) = self.ranks.find(process) else { return };
        self.policy.handle_fault(now, &self.ranks, slot, kind);
        self.apply_policy(now);
    }

    pub(super) fn kill(&mut self, now: Instant) {
        debug!("killing the ranks");
        self.wireup.adopt_temporary_files();
        self.starter.cancel();
        // Ranks that have died already are reaped first, so that their deaths are not put down to this kill.
        self.reap(now);
        memory::read_wrapped_programs(&mut self.ranks);
        for process in self.inspection.let_crashes_go(now) {
            if let Some(slot) = self.ranks.find(process) {
                self.policy.handle_crashing(slot);
            }
        }
        self.policy.kill(now, &self.ranks);
        self.apply_policy(now);
        self.debugging.debuggers.kill_all(now);
    }

    pub(super) fn finish(&mut self, now: Instant, success: bool) {
        self.debugging.debuggers.release_all(now);
        self.policy.finish(success);
        self.output.finish(now);
    }

    pub(super) fn advance_ending(&mut self, now: Instant) {
        self.policy.handle_time(now, &self.ranks);
        self.apply_policy(now);
    }

    pub(super) fn apply_policy(&mut self, now: Instant) {
        while let Some(action) = self.policy.poll_action() {
            match action {
                Action::Send(message) => self.outbox.push(message),
                Action::Report(report) => {
                    let failure = self.add_evidence(now, report);
                    self.outbox.push(Up::Failed(failure));
                }
                Action::Describe(report) => {
                    let failure = self.add_evidence(now, report);
                    self.outbox.push(Up::Described(failure));
                }
                Action::Ended { slot, part, last } => {
                    self.programs.forget(slot);
                    self.input.close(slot);
                    self.calls.handle_ended(self.ranks[slot].process);
                    self.debugging.debuggers.ended(self.ranks[slot].process);
                    if last {
                        self.tuning.retire(self.ranks[slot].process.world);
                        self.inrank.retire(self.ranks[slot].process.world);
                    }
                    self.outbox.contribute(part, last);
                }
                Action::Kill(slot) => self.ranks[slot].signal(Signal::SIGKILL),
                Action::AskToEnd(slot) => self.ranks[slot].ask_to_end(),
                Action::KillingOver { survivors } => {
                    for slot in survivors {
                        let (process, pid) = (self.ranks[slot].process, self.pid_of(slot));
                        self.outbox.note(HostNote::Unkillable { process, pid });
                    }
                    self.signal_all(Signal::SIGKILL);
                    self.output.close_all();
                }
            }
        }
    }

    fn add_evidence(&mut self, now: Instant, Report { slot, kind, after }: Report) -> Failure {
        let (process, pid) = (self.ranks[slot].process, self.pid_of(slot));
        let last_output = self.output.last_words(now, slot, &mut self.outbox).into();
        let backtrace = self.inspection.take_backtrace(process);
        let out_of_memory = oom::evidence(pid, &kind);
        Failure {
            process,
            pid,
            after,
            kind,
            last_output,
            out_of_memory,
            peak_memory: self.ranks[slot].peak_memory,
            backtrace,
            host: crate::evidence::host_state(),
        }
    }

    /// The job is ending, and this node has sent all that it will.
    pub fn is_drained(&self) -> bool {
        self.policy.is_over()
            && self.calls.next_deadline().is_none()
            && !self.calls.is_staying()
            && self.output.is_closed()
            && self.debugging.debuggers.is_idle()
            && self.outbox.is_empty()
    }

    /// Removes what the job has left. After a success, a daemon that a rank has detached is left running.
    pub fn clean_up(&mut self) {
        self.inspection.stop();
        self.calls.stop();
        if !self.policy.has_succeeded() {
            reap::kill_descendants(&[]);
        }
        self.staging.clean_up(&mut self.outbox);
        self.scratch.remove();
    }

    /// The launcher is gone, and there is no one to tell.
    pub fn abandon(&mut self) {
        self.wireup.adopt_temporary_files();
        self.inspection.stop();
        self.signal_all(Signal::SIGKILL);
    }

    /// Skips a rank that has ended and holds no pipe of ours, since the id of its group may be another's by now.
    pub(super) fn signal_all(&self, signal: Signal) {
        for (slot, rank) in self.ranks.iter() {
            if rank.is_running() || self.output.is_open(slot) {
                rank.signal(signal);
            }
        }
    }

    pub(super) fn pid_of(&self, slot: Slot) -> Pid {
        self.ranks[slot].pid().unwrap_or(Pid::from_raw(0))
    }
}
