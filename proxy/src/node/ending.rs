//! How ranks end: the signals that we pass on, their exits, killing them, and the last output.

use std::collections::HashMap;
use std::time::Duration;

use nix::sys::signal::Signal;
use nix::unistd::Pid;
use rankrun_pmi::{Process, RankSet};
use rankrun_protocol::Instant;
use rankrun_protocol::message::{Part, Up};
use rankrun_protocol::report::{Agent, Exit, Failure, FailureClass, FailureKind, Fate, Stage};
use tracing::debug;

use super::Node;
use crate::ranks::Slot;
use crate::ranks::slurm_signals::Step;
use crate::sys::procfs::Stat;
use crate::sys::reap::{self, UNKILLABLE_AFTER};

/// How long a tool under `--wrap` gets to write its report.
const WRAPPER_GRACE: Duration = Duration::from_secs(5);
/// A batch system signals launcher, keeper and proxy at once, and the ranks should hear it once.
const ECHO: Duration = Duration::from_millis(500);

/// The signals that we have passed on.
pub struct Passed {
    /// When each last came, and whether from the launcher.
    last: HashMap<Signal, (Instant, bool)>,
    /// How many failures of each class have had their last words read past the limit on output.
    heard_out: HashMap<FailureClass, u32>,
    /// Those that wait for the last rank to start, which would otherwise never hear them.
    early: Vec<Signal>,
    step: Option<Step>,
}

impl Default for Passed {
    fn default() -> Self {
        Self { last: HashMap::new(), heard_out: HashMap::new(), early: Vec::new(), step: Step::watch() }
    }
}

pub struct Ending {
    success: bool,
    /// When to kill the ranks that remain, and when to stop waiting even for that.
    kill_at: Option<Instant>,
    give_up_at: Option<Instant>,
    ranks_gone: bool,
}

impl Ending {
    pub fn next_deadline(&self) -> Option<Instant> {
        [self.kill_at, self.give_up_at].into_iter().flatten().min()
    }
}

impl Passed {
    pub fn next_deadline(&self) -> Option<Instant> {
        self.step.as_ref().and_then(Step::next_deadline)
    }

    /// Whether an exit answers a signal of the user's: it is that signal, or follows a request to end.
    fn explains(&self, exit: Exit) -> bool {
        match exit {
            Exit::Signal { number, .. } => self.last.keys().any(|&signal| signal as i32 == number),
            Exit::Code(_) => [Signal::SIGTERM, Signal::SIGQUIT].iter().any(|signal| self.last.contains_key(signal)),
        }
    }
}

impl Node {
    /// A signal that was sent to the proxy itself.
    pub fn handle_own_signal(&mut self, now: Instant, signal: Signal) {
        self.pass_on(now, signal, false);
    }

    pub(super) fn pass_on(&mut self, now: Instant, signal: Signal, from_launcher: bool) {
        let last = self.passed.last.get(&signal);
        if last.is_some_and(|&(then, was_launcher)| now < then + ECHO && !(from_launcher && was_launcher)) {
            return;
        }
        debug!(%signal, "passing on");
        self.wireup.adopt_temporary_files();
        self.passed.last.insert(signal, (now, from_launcher));
        if self.is_starting() {
            self.passed.early.push(signal);
        } else if !self.defer_signal(now, signal) {
            match &mut self.passed.step {
                Some(step) => step.hold(now, signal),
                None => self.signal_all(signal),
            }
        }
    }

    /// Passes on the signals that were held back.
    pub(super) fn pass_on_due(&mut self, now: Instant) {
        if !self.is_starting() {
            for signal in std::mem::take(&mut self.passed.early) {
                if !self.defer_signal(now, signal) {
                    self.signal_all(signal);
                }
            }
        }
        for signal in self.passed.step.as_mut().map_or_else(Vec::new, |step| step.take_due(now)) {
            self.signal_all(signal);
        }
    }

    pub(super) fn suspend(&mut self, suspend: bool) {
        self.suspended = suspend;
        // A group whose parent is in another session ignores SIGTSTP.
        self.signal_all(if suspend { Signal::SIGSTOP } else { Signal::SIGCONT });
    }

    pub fn reap(&mut self, now: Instant) {
        while let Some((pid, status)) = reap::poll_child() {
            self.show_to_tracer(now, pid, status);
            let Some(exit) = reap::exit_of(status) else { continue };
            self.debugging.debuggers.reaped(pid, exit);
            match self.ranks.take_child(pid) {
                Some(slot) => self.handle_exit(now, slot, pid, exit),
                None => self.wireup.handle_child_exit(pid, exit),
            }
        }
    }

    /// Ends a rank that has aborted or broken the protocol: new clients would carry on.
    pub(super) fn condemn(&mut self, now: Instant, process: Process, kind: FailureKind) {
        let Some(slot) = self.ranks.find(process) else { return };
        self.fail(now, slot, kind);
        self.stop(slot);
    }

    pub(super) fn kill(&mut self, now: Instant) {
        debug!("killing the ranks");
        self.wireup.adopt_temporary_files();
        self.unstarted.clear();
        // A rank that is dead already died of something else.
        self.reap(now);
        self.ranks.running().into_iter().for_each(|slot| self.stop(slot));
        self.debugging.debuggers.kill_all(now);
        let (kill_at, give_up_at) = (Some(now + WRAPPER_GRACE), Some(now + WRAPPER_GRACE + UNKILLABLE_AFTER));
        self.ending = Some(Ending { success: false, kill_at, give_up_at, ranks_gone: false });
    }

    pub(super) fn finish(&mut self, now: Instant, success: bool) {
        self.debugging.debuggers.release_all(now);
        self.output.finish(now);
        self.ending.get_or_insert(Ending { success, kill_at: None, give_up_at: None, ranks_gone: true });
    }

    pub(super) fn advance_ending(&mut self, now: Instant) {
        let Some(mut ending) = self.ending.take() else { return };
        if ending.kill_at.take_if(|at| *at <= now).is_some() {
            self.signal_all(Signal::SIGKILL);
        }
        if !ending.ranks_gone && (!self.ranks.any_running() || ending.give_up_at.is_some_and(|at| at <= now)) {
            for slot in self.ranks.running() {
                let (process, pid) = (self.ranks[slot].process, self.pid_of(slot));
                self.note(format!("{process} (pid {pid}) outlives SIGKILL; it may wait for a file server or a device"));
            }
            self.signal_all(Signal::SIGKILL);
            self.output.close_all();
            (ending.ranks_gone, ending.kill_at, ending.give_up_at) = (true, None, None);
        }
        self.ending = Some(ending);
    }

    /// The job is ending, and this node has sent all that it will.
    pub fn is_drained(&self) -> bool {
        self.ending.as_ref().is_some_and(|ending| ending.ranks_gone)
            && self.output.is_closed()
            && self.debugging.debuggers.is_idle()
            && self.outbox.is_empty()
    }

    /// A daemon that a rank detached survives a job that succeeded.
    pub fn clean_up(&mut self) {
        self.inspection.stacks = None;
        if !self.ending.as_ref().is_some_and(|ending| ending.success) {
            reap::kill_descendants(&[]);
        }
        self.staging.clean_up(&mut self.outbox);
        self.scratch.remove();
    }

    /// The launcher is gone, and there is no one to tell.
    pub fn abandon(&mut self) {
        self.wireup.adopt_temporary_files();
        self.inspection.stacks = None;
        self.signal_all(Signal::SIGKILL);
        self.ending = None;
    }

    /// Reports a rank's failure, unless it is ending at our own request.
    pub(super) fn fail(&mut self, now: Instant, slot: Slot, kind: FailureKind) {
        let count = self.passed.heard_out.entry(kind.class()).or_default();
        if self.ranks[slot].condemned || *count >= FailureClass::DETAILED {
            return;
        }
        *count += 1;
        let last_output = self.output.last_words(now, slot, &mut self.outbox).into();
        let rank = &self.ranks[slot];
        let (process, after) = (rank.process, now - rank.started);
        let backtrace = self.backtrace_of(process);
        let out_of_memory = crate::ranks::oom::evidence(self.pid_of(slot), &kind);
        self.outbox.push(Up::Failed(Failure {
            process,
            pid: self.pid_of(slot),
            after,
            kind,
            last_output,
            out_of_memory,
            host: crate::evidence::host_state(),
            backtrace,
        }));
    }

    pub(super) fn record_end(&mut self, slot: Slot, exit: Exit) {
        let fate = Fate { exit, stage: self.ranks[slot].stage, by: self.agent(slot, exit) };
        let Process { world, rank } = self.ranks[slot].process;
        debug!(process = %self.ranks[slot].process, ?fate, "ended");
        let last = self.ranks.end(slot, exit);
        self.input.close(slot);
        self.debugging.debuggers.ended(self.ranks[slot].process);
        self.contribute(Part::Ended { world, fates: vec![(fate, RankSet::one(rank))] }, last);
    }

    fn handle_exit(&mut self, now: Instant, slot: Slot, pid: Pid, exit: Exit) {
        self.serve_last_requests(now, slot, exit);
        self.report_abort(now, self.ranks[slot].process);
        let (stage, by) = (self.ranks[slot].stage, self.agent(slot, exit));
        // A checkpoint signal kills a wrapper script, and leaves the program inside it to us.
        if let Some(program) = self.ranks[slot].program.filter(|&program| program != pid)
            && (by == Agent::User || exit == Exit::Code(0))
            && Stat::of(program).is_some_and(|stat| stat.parent == Pid::this())
        {
            return self.ranks.await_child(program, slot);
        }
        if by == Agent::Itself && (exit != Exit::Code(0) || stage == Stage::Initialized) {
            // Its end is its own even if we had condemned it, so it may yet be the job's cause.
            let condemned = std::mem::take(&mut self.ranks[slot].condemned);
            self.fail(now, slot, FailureKind::Ended { exit, stage });
            self.ranks[slot].condemned = condemned;
        }
        self.record_end(slot, exit);
    }

    fn agent(&self, slot: Slot, exit: Exit) -> Agent {
        let rank = &self.ranks[slot];
        let crashed = matches!(exit, Exit::Signal { number, .. } if ![libc::SIGKILL, libc::SIGTERM].contains(&number));
        match () {
            () if rank.condemned && !crashed => Agent::Rankrun,
            () if self.passed.explains(exit) => Agent::User,
            () => Agent::Itself,
        }
    }

    fn stop(&mut self, slot: Slot) {
        let rank = &mut self.ranks[slot];
        if rank.is_running() && !std::mem::replace(&mut rank.condemned, true) {
            if rank.wrapped { super::wrapped::ask_to_end(rank) } else { rank.signal(Signal::SIGKILL) }
        }
    }

    /// A group that holds no pipe of ours may be long gone, and its number another's.
    pub(super) fn signal_all(&self, signal: Signal) {
        let alive = self.ranks.iter().filter(|(slot, rank)| rank.is_running() || self.output.is_open(*slot));
        alive.for_each(|(_, rank)| rank.signal(signal));
    }

    pub(super) fn pid_of(&self, slot: Slot) -> Pid {
        self.ranks[slot].pid().unwrap_or(Pid::from_raw(0))
    }
}
