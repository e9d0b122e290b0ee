//! Decides when a command is over, though some ranks may never come back from it.
//!
//! A rank that runs may be blocked in MPI, waiting for one that is stopped. Nothing can tell
//! that from a long computation, so while any rank is stopped the others get a limited time.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use rankrun_pmi::Process;
use rankrun_protocol::Ranks;

use super::inferior::{Activity, Inferior};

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
    held_up: bool,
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
            held_up: false,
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
        self.deadline.filter(|_| !self.held_up)
    }

    pub fn is_over(&mut self, inferiors: &BTreeMap<Process, Inferior>, now: Instant) -> bool {
        let at_work = |inferior: &Inferior| matches!(inferior.activity(), Activity::Starting | Activity::Busy);
        if self.gives_up {
            self.deadline = self.patience(inferiors, now);
        }
        let expired = self.deadline.is_some_and(|deadline| deadline <= now);
        // While a gdb is at work, it is its answer and not the clock that brings us back here.
        self.held_up = inferiors.iter().any(|(&process, inferior)| self.members.contains(process) && at_work(inferior));
        self.abandoned || !self.held_up && (expired || self.still_running(inferiors).is_empty())
    }

    /// Whether it may last for long, so that news should not wait for its end.
    pub fn is_open_ended(&self, inferiors: &BTreeMap<Process, Inferior>) -> bool {
        (!self.gives_up || self.deadline.is_none()) && !self.still_running(inferiors).is_empty()
    }

    pub fn still_running(&self, inferiors: &BTreeMap<Process, Inferior>) -> Ranks {
        let runs = |process: &Process| inferiors.get(process).is_some_and(|it| it.activity() == Activity::Running);
        self.awaited.iter().filter(runs).collect()
    }

    fn patience(&mut self, inferiors: &BTreeMap<Process, Inferior>, now: Instant) -> Option<Instant> {
        let stopped = inferiors.iter().filter(|(_, inferior)| inferior.activity() == Activity::Stopped);
        let (answered, bystanders): (Vec<&Process>, Vec<_>) =
            stopped.map(|(process, _)| process).partition(|&&process| self.awaited.contains(process));
        let progress = answered.len() as u64 + inferiors.values().map(|inferior| inferior.progress).sum::<u64>();
        if progress != self.progress.0 {
            self.progress = (progress, now);
        }
        match (answered.is_empty(), bystanders.is_empty()) {
            (false, _) => Some(self.progress.1 + self.after_stop),
            (true, false) => Some(self.progress.1 + WITH_BYSTANDERS),
            (true, true) => None,
        }
    }
}
