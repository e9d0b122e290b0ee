//! Decides when to sample the ranks' stacks without being asked to, and what follows from the samples.
//!
//! A healthy job is never sampled, unless `--hang-after` asks for that or some of its ranks have
//! waited long in a PMI barrier or in `MPI_Finalize`, or have long since finished.

mod hang;

use std::collections::VecDeque;
use std::time::Duration;

use rankrun_pmi::RankSet;
use rankrun_protocol::message::LONG_WAIT;
use rankrun_protocol::report::Chunk;
use rankrun_protocol::stack::{Request, Snapshot};
use rankrun_protocol::{Instant, Ranks};

pub use self::hang::Blindness;
use self::hang::{HangDetector, Judgement};
use super::Diagnosis;
use super::finding::{Finding, Trigger};

/// An MPI job that has printed nothing for this long gets a verdict before a signal ends it.
const SILENCE: Duration = Duration::from_secs(10);
/// At most this many of the ranks in `MPI_Finalize` are asked for their last output.
const MOST_RECALLED: usize = 256;

/// Why stacks are wanted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SampleReason {
    /// `rankrun stacks`.
    Asked,
    /// A second series for `rankrun stacks`, if the first found ranks waiting. A healthy job's calls can take a while too.
    Longer,
    Timeout,
    Signal,
    Finalize,
    Hang,
}

impl SampleReason {
    pub fn request(self) -> Request {
        let (samples, interval, stop_timeout) = match self {
            Self::Asked => (5, 50, 1000),
            Self::Longer => (5, 200, 1000),
            Self::Timeout => (6, 60, 1000),
            Self::Signal => (5, 50, 400),
            // Nobody waits for this verdict, and it is printed unasked, so it takes more time to be sure.
            Self::Finalize => (8, 250, 500),
            Self::Hang => (1, 0, 1000),
        };
        let (interval, stop_timeout) = (Duration::from_millis(interval), Duration::from_millis(stop_timeout));
        // Nodes get two thirds of the time limit, which leaves a third for their answers to reach us.
        Request { samples, interval, stop_timeout, limit: self.limit() * 2 / 3, continues: self == Self::Hang }
    }

    /// How long to wait for a host's answer.
    pub fn limit(self) -> Duration {
        match self {
            Self::Signal => Duration::from_millis(900),
            Self::Timeout => Duration::from_secs(3),
            Self::Asked | Self::Longer | Self::Finalize | Self::Hang => Duration::from_secs(10),
        }
    }
}

#[derive(Debug, PartialEq)]
pub enum Action {
    /// To be answered with [`Watcher::handle_samples`].
    Sample(SampleReason),
    /// Fetch the last output of these ranks, for [`Watcher::handle_recent`].
    Recall(RankSet),
    Tell(Finding),
    /// `--hang-after` cannot see the stacks of these ranks.
    CannotWatch(Ranks, Blindness),
    /// The timeout or the signal that was held back may go ahead.
    Proceed(SampleReason),
    /// End the job: it has hung for this long.
    Hung(Duration),
}

/// Call [`poll`](Self::poll) until it returns `None`, after any other call and at the
/// [`deadline`](Self::deadline).
#[derive(Default)]
pub struct Watcher {
    last_output: Instant,
    paused: bool,
    hang: Option<HangDetector>,
    finalize: Finalize,
    actions: VecDeque<Action>,
}

#[derive(Default)]
enum Finalize {
    #[default]
    Unsuspected,
    SampleAt(Instant),
    Sampling,
    Recalling(Diagnosis),
    Told,
}

impl Watcher {
    /// `now` is when the ranks start.
    pub fn new(hang_after: Option<Duration>, now: Instant) -> Self {
        let hang = hang_after.map(|limit| HangDetector::new(limit, now));
        Self { last_output: now, hang, ..Self::default() }
    }

    pub fn handle_output(&mut self, now: Instant) {
        self.last_output = now;
    }

    /// While the job is suspended or a debugger holds a rank, nothing counts as a hang.
    pub fn pause(&mut self, paused: bool, now: Instant) {
        if std::mem::replace(&mut self.paused, paused) != paused {
            self.last_output = now;
        }
    }

    /// Some ranks have waited for [`LONG_WAIT`], perhaps in `MPI_Finalize`.
    pub fn handle_long_wait(&mut self, now: Instant) {
        if let Finalize::Unsuspected = self.finalize {
            self.finalize = Finalize::SampleAt(now);
        }
    }

    /// The time limit is reached. [`Action::Proceed`] follows.
    pub fn hold_timeout(&mut self) {
        self.actions.push_back(Action::Sample(SampleReason::Timeout));
    }

    /// The user wants an MPI job to end. If this returns true, wait for [`Action::Proceed`].
    pub fn hold_signal(&mut self, now: Instant) -> bool {
        let hold = !self.paused && now - self.last_output >= SILENCE;
        if hold {
            self.actions.push_back(Action::Sample(SampleReason::Signal));
        }
        hold
    }

    pub fn handle_samples(&mut self, reason: SampleReason, mut snapshots: Vec<Snapshot>, now: Instant) {
        let diagnose = || Diagnosis::new(&snapshots);
        match reason {
            SampleReason::Timeout | SampleReason::Signal => {
                let silence = Duration::from_secs((now - self.last_output).as_secs());
                let trigger =
                    if reason == SampleReason::Timeout { Trigger::Timeout } else { Trigger::Signal { silence } };
                self.actions
                    .extend([Action::Tell(Finding { trigger, diagnosis: diagnose() }), Action::Proceed(reason)]);
            }
            SampleReason::Finalize => self.judge_finalize(diagnose(), now),
            SampleReason::Hang => self.judge_hang(snapshots.pop().unwrap_or_default(), now),
            SampleReason::Asked | SampleReason::Longer => {}
        }
    }

    pub fn handle_recent(&mut self, output: &[Chunk]) {
        if let Finalize::Recalling(diagnosis) = std::mem::replace(&mut self.finalize, Finalize::Told) {
            self.actions.push_back(Action::Tell(Finding::in_finalize(diagnosis, output)));
        }
    }

    fn judge_finalize(&mut self, diagnosis: Diagnosis, now: Instant) {
        let finished = Ranks::union([&diagnosis.in_finalize(), &diagnosis.ended()]);
        self.finalize = if finished.is_empty() {
            Finalize::Unsuspected
        } else if diagnosis.looks_stuck() && !self.paused {
            self.actions
                .push_back(Action::Recall(finished.iter().map(|process| process.rank).take(MOST_RECALLED).collect()));
            Finalize::Recalling(diagnosis)
        } else {
            // The others may be writing results, and may yet come to wait for those that have finished.
            Finalize::SampleAt(now + LONG_WAIT)
        };
    }

    fn judge_hang(&mut self, snapshot: Snapshot, now: Instant) {
        let Some(hang) = &mut self.hang else { return };
        match hang.judge(snapshot, self.last_output, now) {
            Some(Judgement::Hung(snapshots)) => {
                let finding = Finding { trigger: Trigger::Hang, diagnosis: Diagnosis::new(&snapshots) };
                self.actions.extend([Action::Tell(finding), Action::Hung(hang.limit)]);
                self.hang = None;
            }
            Some(Judgement::CannotTell(ranks, why)) => self.actions.push_back(Action::CannotWatch(ranks, why)),
            None => {}
        }
    }

    fn next_hang_sample(&self) -> Option<Instant> {
        self.hang.as_ref().filter(|_| !self.paused)?.next_sample(self.last_output)
    }

    fn next_finalize_sample(&self) -> Option<Instant> {
        if let (Finalize::SampleAt(time), false) = (&self.finalize, self.paused) { Some(*time) } else { None }
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.next_hang_sample().into_iter().chain(self.next_finalize_sample()).min()
    }

    pub fn poll(&mut self, now: Instant) -> Option<Action> {
        if self.next_hang_sample().is_some_and(|time| time <= now)
            && let Some(hang) = &mut self.hang
        {
            hang.begin_sample();
            self.actions.push_back(Action::Sample(SampleReason::Hang));
        }
        if self.next_finalize_sample().is_some_and(|time| time <= now) {
            self.finalize = Finalize::Sampling;
            self.actions.push_back(Action::Sample(SampleReason::Finalize));
        }
        self.actions.pop_front()
    }
}

#[cfg(test)]
mod tests;
