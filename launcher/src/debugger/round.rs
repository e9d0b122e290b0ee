//! Decides when a command is over, though some ranks may never come back from it.
//!
//! A rank that runs may be blocked in MPI, waiting for one that is stopped. Nothing can tell
//! that from a long computation, so while any rank is stopped the others get a limited time.

use std::time::Duration;

use rankrun_protocol::{Instant, Ranks};

use super::engine::Engine;
use super::inferior::Activity;

/// How long the others have after a rank's stop, on a terminal and in a script.
const AFTER_STOP: Duration = Duration::from_secs(1);
const AFTER_STOP_IN_SCRIPT: Duration = Duration::from_secs(2);
/// How long they have when the only stopped ranks are those that the command left alone.
const WITH_BYSTANDERS: Duration = Duration::from_secs(5);

pub struct Round {
    /// Ranks whose gdbs are to be done when the round is over.
    pub members: Ranks,
    /// Ranks that are to be stopped when the round is over.
    awaited: Ranks,
    gives_up: bool,
    after_stop: Duration,
    deadline: Option<Instant>,
    /// The sum of the ranks' stops and other progress, and when it last changed.
    progress: (u64, Instant),
    awaits_gdb: bool,
    interrupted: bool,
    abandoned: bool,
}

impl Round {
    /// A round that is over as soon as no member's gdb is at work.
    pub fn new(members: Ranks, interactive: bool, now: Instant) -> Self {
        Self {
            members,
            awaited: Ranks::default(),
            gives_up: false,
            after_stop: if interactive { AFTER_STOP } else { AFTER_STOP_IN_SCRIPT },
            deadline: None,
            progress: (0, now),
            awaits_gdb: false,
            interrupted: false,
            abandoned: false,
        }
    }

    pub fn await_stops(&mut self, awaited: Ranks, gives_up: bool) {
        (self.awaited, self.gives_up) = (awaited, gives_up);
    }

    pub fn limit(&mut self, deadline: Option<Instant>) {
        self.deadline = deadline;
    }

    pub fn interrupt(&mut self, abandon: bool) {
        self.abandoned = abandon || self.interrupted;
        self.interrupted = true;
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.deadline.filter(|_| !self.awaits_gdb)
    }

    pub fn is_over(&mut self, engine: &Engine, now: Instant) -> bool {
        if self.gives_up {
            self.deadline = self.give_up_at(engine, now);
        }
        let expired = self.deadline.is_some_and(|deadline| deadline <= now);
        // While a gdb is working, the round cannot end, so it has no deadline and waits for that answer.
        self.awaits_gdb = !engine.ranks_where(&self.members, Activity::is_working).is_empty();
        self.abandoned || !self.awaits_gdb && (expired || self.still_running(engine).is_empty())
    }

    /// Whether it may last for long, so that news should not wait for its end.
    pub fn is_open_ended(&self, engine: &Engine) -> bool {
        (!self.gives_up || self.deadline.is_none()) && !self.still_running(engine).is_empty()
    }

    pub fn still_running(&self, engine: &Engine) -> Ranks {
        engine.ranks_where(&self.awaited, |activity| activity == Activity::Running)
    }

    /// When to stop waiting for the ranks that still run. With no rank stopped, none of them can be waiting for us.
    fn give_up_at(&mut self, engine: &Engine, now: Instant) -> Option<Instant> {
        let stopped = engine.ranks_where(&engine.all_attached(), |activity| activity == Activity::Stopped);
        let answered = stopped.len() - stopped.without(&self.awaited).len();
        let progress = answered as u64 + engine.progress();
        if progress != self.progress.0 {
            self.progress = (progress, now);
        }
        if answered > 0 {
            Some(self.progress.1 + self.after_stop)
        } else if !stopped.is_empty() {
            Some(self.progress.1 + WITH_BYSTANDERS)
        } else {
            None
        }
    }
}
