//! Finds out whether each rank's MPI calls have returned between samples.
//!
//! A loop may be in the same call at every sample, with the same variables on its stack. Only a hardware breakpoint
//! at the call's return address tells that from a hang. The kernel's performance counters set one without stopping or
//! tracing the thread, but Debian, Ubuntu and most containers forbid them. There the tracer sets it.

use std::collections::HashMap;

use rankrun_pmi::Process;
use rankrun_protocol::{Pid, Ranks};

use crate::inspect::reader::Sampled;
use crate::inspect::reader::message::{CallKind, MpiCall, RankStack};
use crate::inspect::tracer::{Tracer, Watch};
use crate::sys::perf_breakpoint::PerfBreakpoint;

/// Samples are numbered from 1, so that each request can count from its own previous one.
#[derive(Default)]
pub struct Progress {
    latest_sample: u64,
    /// Only ranks that the latest sample found in MPI.
    ranks: HashMap<Process, RankProgress>,
    /// Processes that a debugger has asked for since the current sample began.
    released: Vec<Pid>,
}

struct RankProgress {
    pid: Pid,
    calls: Vec<WatchedCall>,
    /// The last sample that showed progress.
    advanced: u64,
    /// The last sample that could not rule progress out.
    unverified: u64,
}

struct WatchedCall {
    call: MpiCall,
    /// Without this, the tracer watches the call if anything does.
    perf: Option<PerfBreakpoint>,
}

impl Progress {
    pub fn latest_sample(&self) -> u64 {
        self.latest_sample
    }

    pub fn begin_sample(&mut self) {
        self.released.clear();
    }

    pub fn observe(&mut self, sample: &[Sampled<Option<RankStack>>], tracer: &mut Tracer) {
        self.latest_sample += 1;
        let mut earlier = std::mem::take(&mut self.ranks);
        for &Sampled { process, pid, ref result } in sample {
            let Ok(Some(stack)) = result else { continue };
            if stack.calls.is_empty() {
                continue;
            }
            let known = earlier.remove(&process).filter(|rank| rank.pid == pid);
            let mut rank = known.unwrap_or(RankProgress { pid, calls: Vec::new(), advanced: 0, unverified: 0 });
            if self.released.contains(&pid) {
                rank.unverified = self.latest_sample;
            } else {
                rank.observe(stack, self.latest_sample, tracer);
            }
            self.ranks.insert(process, rank);
        }
        for rank in earlier.values_mut() {
            rank.release(tracer);
        }
    }

    /// The ranks in MPI that have advanced since that sample, and those of which we cannot tell.
    pub fn since(&self, sample: u64) -> (Ranks, Ranks) {
        let ranks_where = |last: fn(&RankProgress) -> u64| {
            self.ranks.iter().filter(|(_, rank)| last(rank) > sample).map(|(process, _)| *process).collect()
        };
        (ranks_where(|rank| rank.advanced), ranks_where(|rank| rank.unverified))
    }

    pub fn release(&mut self, pid: Pid, tracer: &mut Tracer) {
        if !self.released.contains(&pid) {
            self.released.push(pid);
        }
        for rank in self.ranks.values_mut().filter(|rank| rank.pid == pid) {
            rank.release(tracer);
        }
    }

    pub fn release_all(&mut self, tracer: &mut Tracer) {
        for (_, mut rank) in self.ranks.drain() {
            rank.release(tracer);
        }
    }
}

impl RankProgress {
    fn observe(&mut self, stack: &RankStack, sample: u64, tracer: &mut Tracer) {
        let mut still_watched = Vec::new();
        for watched in std::mem::take(&mut self.calls) {
            let now = stack.calls.iter().find(|call| call.thread == watched.call.thread);
            match now.map_or(Watch::Returned, |call| watched.compare(call, self.pid, tracer)) {
                Watch::Waiting => {
                    still_watched.push(watched);
                    continue;
                }
                Watch::Returned => self.advanced = sample,
                Watch::Unknown => {}
            }
            tracer.unwatch(self.pid, watched.call.thread);
        }
        self.calls = still_watched;
        for &call in &stack.calls {
            if self.calls.iter().any(|watched| watched.call.thread == call.thread) {
                continue;
            }
            self.unverified = sample;
            if call.kind != CallKind::Polling {
                self.calls.push(WatchedCall::begin(call, self.pid, tracer));
            }
        }
        if stack.computes {
            self.advanced = sample;
        }
    }

    fn release(&mut self, tracer: &mut Tracer) {
        for watched in self.calls.drain(..) {
            tracer.unwatch(self.pid, watched.call.thread);
        }
    }
}

impl WatchedCall {
    fn begin(call: MpiCall, pid: Pid, tracer: &mut Tracer) -> Self {
        let Some(point) = call.returns_to.filter(|_| call.kind == CallKind::Blocking) else {
            return Self { call, perf: None };
        };
        let perf = PerfBreakpoint::set(call.thread, point.address);
        if perf.is_none() {
            tracer.watch_return(pid, call.thread, point);
        }
        Self { call, perf }
    }

    /// `now` is the call that the same thread is in at this sample.
    fn compare(&self, now: &MpiCall, pid: Pid, tracer: &Tracer) -> Watch {
        let then = &self.call;
        if then.kind != now.kind || differ(then.returns_to, now.returns_to) || differ(then.fingerprint, now.fingerprint)
        {
            return Watch::Returned;
        }
        match &self.perf {
            _ if now.kind == CallKind::Finalize => Watch::Waiting,
            Some(breakpoint) if breakpoint.was_hit() => Watch::Returned,
            Some(_) => Watch::Waiting,
            None => tracer.watch_of(pid, now.thread),
        }
    }
}

/// Whether both are known, and not the same.
fn differ<T: PartialEq>(then: Option<T>, now: Option<T>) -> bool {
    then.zip(now).is_some_and(|(then, now)| then != now)
}
