//! Measures the ranks' memory from outside. Nothing is read from `/proc` for a rank that is over before it is asked.

use nix::sys::resource::{UsageWho, getrusage};
use rankrun_protocol::memory::{Limit, Reading};
use tracing::debug;

use super::table::{LocalRank, Ranks};
use crate::sys::proc::cgroup::MemoryGroup;
use crate::sys::proc::{self, Status};

/// How much the proxy may grow between a rank's `exec` and our look at our own size.
const OWN_GROWTH: u64 = 1 << 20;

/// Call it when the rank has started.
pub fn handle_start(rank: &mut LocalRank) {
    let own_peak = getrusage(UsageWho::RUSAGE_SELF).map_or(0, |usage| usage.max_rss().unsigned_abs() << 10);
    rank.inherited_peak = own_peak + OWN_GROWTH;
}

/// `peak` is what `wait` has told of one of the rank's processes, and of the children that it had waited for.
pub fn handle_exit(rank: &mut LocalRank, peak: u64) {
    if peak > rank.inherited_peak || rank.peak_memory == 0 {
        rank.peak_memory = rank.peak_memory.max(peak);
    }
}

/// A wrapper that is killed takes its program's peak with it, so call this before signalling the ranks.
pub fn read_wrapped_programs(ranks: &mut Ranks) {
    for slot in ranks.running() {
        let rank = &mut ranks[slot];
        if rank.program.is_some() && rank.program != rank.leader {
            resident_bytes(rank);
        }
    }
}

/// `wait` hides a peak that is below our own, so this is the last chance to learn that of a small program.
pub fn read_peak(rank: &mut LocalRank) {
    resident_bytes(rank);
}

pub fn read(ranks: &mut Ranks) -> Reading {
    let mut reading = Reading::default();
    for slot in ranks.running() {
        if let Some(bytes) = resident_bytes(&mut ranks[slot]) {
            reading.merge(Reading::of_rank(ranks[slot].process, bytes));
        }
    }
    debug!(?reading, "read the ranks' memory");
    reading
}

/// This also brings the rank's peak up to date.
fn resident_bytes(rank: &mut LocalRank) -> Option<u64> {
    let of_process = |pid| {
        let status = Status::of(pid)?;
        Some((status.bytes("VmRSS")?, status.bytes("VmHWM")?))
    };
    let (resident, peak) = match rank.program.and_then(of_process) {
        Some(of_program) => of_program,
        None => proc::family(rank.leader?).filter_map(of_process).max()?,
    };
    rank.peak_memory = rank.peak_memory.max(peak);
    Some(resident)
}

pub fn limit() -> Option<Limit> {
    let of_host = proc::total_memory()?;
    match MemoryGroup::own().and_then(|group| group.limit()) {
        Some(of_group) if of_group < of_host => Some(Limit::ControlGroup(of_group)),
        _ => Some(Limit::Host(of_host)),
    }
}
