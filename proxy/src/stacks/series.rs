//! One request for stacks, from its first sample to its answer.

use std::collections::HashMap;
use std::time::Duration;

use rankrun_pmi::Process;

use super::procfs::{self, Tid};
use super::read::Taken;
use super::snapshot::{Hidden, Request, Samples, Snapshot};
use super::trace::Tracer;
use super::trace::capture::Capture;
use crate::Time;

const MOST_SAMPLES: u8 = 16;
const MOST_THREADS: usize = 256;
const LONGEST_WAIT: Duration = Duration::from_secs(10);

/// A rank of this node, and its process unless it has ended.
pub type Target = (Process, Option<u32>);

pub struct Series {
    pub id: u32,
    request: Request,
    targets: Vec<Target>,
    /// Samples that have not been begun.
    remaining: u8,
    /// When the sample in hand is given up, or else when the next begins.
    due: Time,
    ranks: Vec<Taken>,
    /// Threads of the sample in hand that have yet to stop, with their index in `ranks`.
    awaited: HashMap<Tid, usize>,
    in_hand: bool,
    samples: Samples,
}

impl Series {
    pub fn new(id: u32, request: Request, targets: Vec<Target>, now: Time) -> Self {
        let request = Request {
            samples: request.samples.clamp(1, MOST_SAMPLES),
            interval: request.interval.min(LONGEST_WAIT),
            patience: request.patience.min(LONGEST_WAIT),
        };
        let (ranks, awaited, samples) = Default::default();
        Self { id, request, targets, remaining: request.samples, due: now, ranks, awaited, in_hand: false, samples }
    }

    pub fn deadline(&self) -> Option<Time> {
        (self.in_hand || self.remaining > 0).then_some(self.due)
    }

    /// Begins a sample if one is due.
    pub fn begin(&mut self, tracer: &mut Tracer, now: Time) {
        if self.in_hand || self.remaining == 0 || now < self.due {
            return;
        }
        self.remaining -= 1;
        (self.in_hand, self.due) = (true, now + self.request.patience);
        for &(process, pid) in &self.targets {
            let mut taken = Taken { process, pid: pid.unwrap_or_default() as Tid, threads: Ok(Vec::new()) };
            let threads = pid.map(|_| procfs::threads(taken.pid)).unwrap_or_default();
            for tid in threads.into_iter().take(MOST_THREADS) {
                match tracer.sample(taken.pid, tid) {
                    Ok(()) => drop(self.awaited.insert(tid, self.ranks.len())),
                    Err(hidden) => taken.threads = Err(hidden),
                }
            }
            self.ranks.push(taken);
        }
    }

    pub fn handle_capture(&mut self, tid: Tid, capture: Option<Capture>) {
        if let Some(index) = self.awaited.remove(&tid)
            && let Ok(threads) = &mut self.ranks[index].threads
        {
            threads.extend(capture);
        }
    }

    /// The sample in hand, once it is whole or overdue.
    pub fn finish(&mut self, now: Time) -> Option<Vec<Taken>> {
        if !self.in_hand || (!self.awaited.is_empty() && now < self.due) {
            return None;
        }
        for (tid, index) in self.awaited.drain() {
            if tid == self.ranks[index].pid {
                self.ranks[index].threads = Err(Hidden::Unresponsive);
            }
        }
        for Taken { pid, threads, .. } in &mut self.ranks {
            threads.iter_mut().for_each(|threads| threads.sort_by_key(|thread| (thread.tid != *pid, thread.tid)));
        }
        (self.in_hand, self.due) = (false, now + self.request.interval);
        Some(std::mem::take(&mut self.ranks))
    }

    /// Returns the answer with its last snapshot.
    pub fn handle_snapshot(&mut self, snapshot: Snapshot) -> Option<Samples> {
        self.samples.0.push(snapshot);
        (self.samples.0.len() == self.request.samples.into()).then(|| std::mem::take(&mut self.samples))
    }
}
