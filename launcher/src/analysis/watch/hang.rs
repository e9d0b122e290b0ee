//! `--hang-after`: decides from regular samples whether no MPI call has returned for the whole time.

use std::time::Duration;

use rankrun_protocol::stack::{Activity, CannotTrace, NoStack, RankSample, Snapshot};
use rankrun_protocol::{Instant, Ranks, symbol};
use serde::{Deserialize, Serialize};

/// So many samples are taken in the time, within these bounds on their interval.
const SAMPLES: u32 = 8;
const SHORTEST_INTERVAL: Duration = Duration::from_millis(50);
const LONGEST_INTERVAL: Duration = Duration::from_secs(10);

pub struct HangDetector {
    pub limit: Duration,
    /// `None` while a sample is being taken.
    next_sample: Option<Instant>,
    standstill: Option<Standstill>,
    has_warned: bool,
}

/// Every sample since this one has equalled it, and none has shown progress.
struct Standstill {
    first: Snapshot,
    since: Instant,
    /// From then on, the nodes know that no call has returned.
    verified_since: Instant,
}

pub enum Judgement {
    /// The first and the last sample of the hang.
    Hung(Vec<Snapshot>),
    /// These ranks keep the job from ever being ended. It comes once.
    CannotTell(Ranks, Blindness),
}

/// Why nothing shows whether some ranks hang.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Blindness {
    NoStack(NoStack),
    /// They repeat a call such as `MPI_Test`, which returns whether or not they get anywhere.
    Polling,
    /// No hardware breakpoint could be set where their call returns.
    NoBreakpoint,
}

impl HangDetector {
    pub fn new(limit: Duration, now: Instant) -> Self {
        Self { limit, next_sample: Some(now), standstill: None, has_warned: false }
    }

    /// Output puts a sample off, since it shows that the job is alive.
    pub fn next_sample(&self, last_output: Instant) -> Option<Instant> {
        Some(self.next_sample?.max(last_output + self.interval()))
    }

    pub fn begin_sample(&mut self) {
        self.next_sample = None;
    }

    /// `last_output` also counts the moments at which the job was paused and resumed.
    pub fn judge(&mut self, snapshot: Snapshot, last_output: Instant, now: Instant) -> Option<Judgement> {
        self.next_sample = Some(now + self.interval());
        let earlier = self.standstill.take();
        if !all_wait(&snapshot) {
            return self.warn(untraceable(&snapshot)?);
        }
        let is_unchanged = |earlier: &Standstill| {
            last_output <= earlier.since && earlier.first.samples == snapshot.samples && snapshot.advanced.is_empty()
        };
        let Some(mut standstill) = earlier.filter(is_unchanged) else {
            self.standstill = Some(Standstill { first: snapshot, since: now, verified_since: now });
            return None;
        };
        let mut judgement = None;
        if !snapshot.unverified.is_empty() {
            standstill.verified_since = now;
            if now - standstill.since >= self.limit {
                judgement = self.warn(unverified(&snapshot));
            }
        } else if now - standstill.verified_since >= self.limit {
            return Some(Judgement::Hung(vec![standstill.first, snapshot]));
        }
        self.standstill = Some(standstill);
        judgement
    }

    fn warn(&mut self, (ranks, why): (Ranks, Blindness)) -> Option<Judgement> {
        if std::mem::replace(&mut self.has_warned, true) { None } else { Some(Judgement::CannotTell(ranks, why)) }
    }

    fn interval(&self) -> Duration {
        (self.limit / SAMPLES).clamp(SHORTEST_INTERVAL, LONGEST_INTERVAL)
    }
}

fn all_wait(snapshot: &Snapshot) -> bool {
    let mut living = snapshot.samples.keys().filter(|sample| **sample != RankSample::Ended).peekable();
    living.peek().is_some()
        && living.all(|sample| matches!(sample, RankSample::Stack(stack) if stack.activity == Activity::Mpi))
}

/// Some ranks whose stacks we will never see.
fn untraceable(snapshot: &Snapshot) -> Option<(Ranks, Blindness)> {
    snapshot.samples.iter().find_map(|(sample, ranks)| match sample {
        RankSample::NoStack(why @ (NoStack::CannotTrace(CannotTrace::Forbidden { .. }) | NoStack::Valgrind)) => {
            Some((ranks.clone(), Blindness::NoStack(why.clone())))
        }
        _ => None,
    })
}

fn unverified(snapshot: &Snapshot) -> (Ranks, Blindness) {
    let mut polling = Ranks::default();
    for (sample, ranks) in &snapshot.samples {
        if matches!(sample, RankSample::Stack(stack) if stack.call.as_deref().is_some_and(symbol::is_polling)) {
            polling.merge(ranks);
        }
    }
    if polling.is_empty() {
        (snapshot.unverified.clone(), Blindness::NoBreakpoint)
    } else {
        (polling, Blindness::Polling)
    }
}
