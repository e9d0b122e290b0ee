//! The first half of a sample: stopping and copying each rank's threads in turn.

use std::collections::{HashMap, VecDeque};
use std::time::Duration;

use rankrun_pmi::Process;
use rankrun_protocol::stack::NoStack;
use rankrun_protocol::{Instant, Pid};

use crate::inspect::capture::Capture;
use crate::inspect::reader::Sampled;
use crate::inspect::tracer::Tracer;
use crate::ranks::{LocalRank, Ranks};
use crate::sys::proc;

const MOST_THREADS: usize = 256;

pub struct Round {
    /// Ranks whose turn has not come.
    waiting: VecDeque<Target>,
    taken: Vec<Sampled<Vec<Capture>>>,
    /// Threads that have yet to stop, each with its rank's index in `taken`.
    awaited: HashMap<Pid, usize>,
    stop_timeout: Duration,
    give_up_at: Instant,
}

pub struct Target {
    pub process: Process,
    pub pid: Pid,
    pub is_running: bool,
}

/// The ranks that have been started.
pub fn targets(ranks: &Ranks) -> impl Iterator<Item = Target> {
    let target =
        |rank: &LocalRank| Some(Target { process: rank.process, pid: rank.pid()?, is_running: rank.is_running() });
    ranks.iter().filter_map(move |(_, rank)| target(rank))
}

impl Round {
    pub fn new(ranks: &Ranks, stop_timeout: Duration) -> Self {
        let (taken, awaited, give_up_at) = Default::default();
        Self { waiting: targets(ranks).collect(), taken, awaited, stop_timeout, give_up_at }
    }

    /// Interrupts one more rank, so that no rank's pause grows with the number of its neighbours. Returns all the
    /// captures, once they are there or overdue.
    pub fn advance(&mut self, tracer: &mut Tracer, now: Instant) -> Option<Vec<Sampled<Vec<Capture>>>> {
        if let Some(Target { process, pid, is_running }) = self.waiting.pop_front() {
            let mut result = Ok(Vec::new());
            if is_running {
                for thread in proc::threads(pid).into_iter().take(MOST_THREADS) {
                    match tracer.sample(pid, thread) {
                        Ok(()) => _ = self.awaited.insert(thread, self.taken.len()),
                        Err(reason) => result = Err(NoStack::CannotTrace(reason)),
                    }
                }
            }
            self.taken.push(Sampled { process, pid, result });
            self.give_up_at = now + self.stop_timeout;
        }
        if !self.waiting.is_empty() || now < self.deadline() {
            return None;
        }
        for Sampled { pid, result, .. } in &mut self.taken {
            if self.awaited.contains_key(pid) {
                *result = Err(NoStack::Unresponsive);
            } else if let Ok(captures) = result {
                captures.sort_by_key(|capture| (capture.thread != *pid, capture.thread));
            }
        }
        Some(std::mem::take(&mut self.taken))
    }

    pub fn handle_capture(&mut self, thread: Pid, capture: Option<Capture>) {
        if let Some(index) = self.awaited.remove(&thread)
            && let Ok(captures) = &mut self.taken[index].result
        {
            captures.extend(capture);
        }
    }

    pub fn deadline(&self) -> Instant {
        if self.waiting.is_empty() && !self.awaited.is_empty() { self.give_up_at } else { Instant::ZERO }
    }
}
