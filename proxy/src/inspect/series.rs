//! One request for stacks, from its first sample to its answer.

use std::collections::HashMap;
use std::time::Duration;

use nix::unistd::Pid;
use rankrun_pmi::Process;
use rankrun_protocol::Instant;
use rankrun_protocol::stack::{Hidden, Request, Samples, Snapshot};

use super::read::Taken;
use super::trace::Tracer;
use super::trace::capture::Capture;
use crate::sys::procfs::{self, Tid};

const MOST_SAMPLES: u8 = 16;
const MOST_THREADS: usize = 256;
const LONGEST_WAIT: Duration = Duration::from_secs(60);

/// A rank of this node, and its process unless it has ended.
pub type Target = (Process, Option<Pid>);

pub struct Series {
    pub id: u32,
    request: Request,
    targets: Vec<Target>,
    state: State,
    samples: Samples,
    /// From then on, the samples that there are will do.
    until: Instant,
}

enum State {
    /// The next sample begins then.
    Idle(Instant),
    Taking(Sample),
    /// No rank is stopped meanwhile, since the reader might keep the processor from us.
    Reading {
        next: Instant,
    },
}

#[derive(Default)]
struct Sample {
    ranks: Vec<Taken>,
    /// Threads that have yet to stop, with their index in `ranks`.
    awaited: HashMap<Tid, usize>,
    give_up_at: Instant,
}

impl Series {
    pub fn new(id: u32, request: Request, targets: Vec<Target>, now: Instant) -> Self {
        let request = Request {
            samples: request.samples.clamp(1, MOST_SAMPLES),
            interval: request.interval.min(LONGEST_WAIT),
            patience: request.patience.min(LONGEST_WAIT),
            limit: request.limit.min(LONGEST_WAIT),
        };
        Self { id, request, targets, state: State::Idle(now), samples: Samples::default(), until: now + request.limit }
    }

    /// One series at a time may be, since a thread's capture goes to one.
    pub fn is_taking(&self) -> bool {
        matches!(self.state, State::Taking(_))
    }

    pub fn is_due(&self, now: Instant) -> bool {
        matches!(self.state, State::Idle(at) if at <= now)
    }

    pub fn deadline(&self, may_begin: bool) -> Option<Instant> {
        let step = match &self.state {
            State::Idle(at) => may_begin.then_some(*at),
            State::Taking(sample) if sample.ranks.len() < self.targets.len() => Some(Instant::ZERO),
            State::Taking(sample) => Some(sample.give_up_at),
            State::Reading { .. } => None,
        };
        step.into_iter().chain((!self.samples.0.is_empty()).then_some(self.until)).min()
    }

    /// Interrupts one more rank. The loop lets it go before the next, so that a rank's pause does not
    /// grow with the number of its neighbours.
    pub fn take_next(&mut self, tracer: &mut Tracer, now: Instant) {
        if self.is_due(now) {
            self.state = State::Taking(Sample::default());
        }
        let State::Taking(sample) = &mut self.state else { return };
        let Some(&(process, pid)) = self.targets.get(sample.ranks.len()) else { return };
        let mut taken = Taken { process, pid: pid.map_or(0, Pid::as_raw), threads: Ok(Vec::new()) };
        let threads = pid.map(|_| procfs::threads(taken.pid)).unwrap_or_default();
        for tid in threads.into_iter().take(MOST_THREADS) {
            match tracer.sample(taken.pid, tid) {
                Ok(()) => drop(sample.awaited.insert(tid, sample.ranks.len())),
                Err(hidden) => taken.threads = Err(hidden),
            }
        }
        sample.ranks.push(taken);
        sample.give_up_at = now + self.request.patience;
    }

    pub fn handle_capture(&mut self, tid: Tid, capture: Option<Capture>) {
        if let State::Taking(sample) = &mut self.state
            && let Some(index) = sample.awaited.remove(&tid)
            && let Ok(threads) = &mut sample.ranks[index].threads
        {
            threads.extend(capture);
        }
    }

    /// The sample in hand, once it is whole or overdue. Answer with [`handle_snapshot`](Self::handle_snapshot).
    pub fn finish_sample(&mut self, now: Instant) -> Option<Vec<Taken>> {
        let State::Taking(sample) = &mut self.state else { return None };
        if sample.ranks.len() < self.targets.len() || (!sample.awaited.is_empty() && now < sample.give_up_at) {
            return None;
        }
        let Sample { mut ranks, awaited, .. } = std::mem::take(sample);
        for (tid, index) in awaited {
            if tid == ranks[index].pid {
                ranks[index].threads = Err(Hidden::Unresponsive);
            }
        }
        for Taken { pid, threads, .. } in &mut ranks {
            threads.iter_mut().for_each(|threads| threads.sort_by_key(|thread| (thread.tid != *pid, thread.tid)));
        }
        self.state = State::Reading { next: now + self.request.interval };
        Some(ranks)
    }

    pub fn handle_snapshot(&mut self, snapshot: Snapshot) {
        if let State::Reading { next } = self.state {
            self.samples.0.push(snapshot);
            self.state = State::Idle(next);
        }
    }

    pub fn is_complete(&self, now: Instant) -> bool {
        let count = self.samples.0.len();
        count == self.request.samples.into() || (count > 0 && self.until <= now)
    }

    pub fn into_samples(self) -> Samples {
        self.samples
    }
}
