//! Asks the nodes for their ranks' memory while the job runs, ever more rarely.
//!
//! The launcher keeps the readings, so it still has them when a host runs out of memory and takes its proxy along.

use std::time::Duration;

use rankrun_pmi::{NodeSet, WorldId};
use rankrun_protocol::Instant;
use rankrun_protocol::memory::Reading;
use rankrun_protocol::query::Query;

use super::Job;
use super::queries::Asker;
use crate::analysis::memory::Usage;

/// Even a long job is asked this often, so that its last minute is seen.
const LONGEST_INTERVAL: Duration = Duration::from_secs(30);
/// The interval is at least this long for each rank of a host. A rank is read in less than a hundredth of it.
const INTERVAL_PER_RANK: Duration = Duration::from_millis(4);
const TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct MemoryWatch {
    pub usage: Usage,
    is_on: bool,
    /// `None` before the ranks start, and while an answer is awaited.
    next_reading: Option<Instant>,
}

impl Job {
    /// Call it before the ranks start. Their peaks are gathered in any case.
    pub fn watch_memory(&mut self) {
        self.memory.is_on = true;
    }

    pub(super) fn schedule_memory_reading(&mut self, now: Instant) {
        let Some(world) = self.layout.world(WorldId(0)) else { return };
        let ranks_per_node = world.size() / self.layout.nodes.len().max(1) as u32;
        let interval = self.memory.usage.timeline.step().max(INTERVAL_PER_RANK * ranks_per_node);
        self.memory.next_reading = Some(now + interval.min(LONGEST_INTERVAL));
    }

    pub(super) fn memory_deadline(&self) -> Option<Instant> {
        self.memory.next_reading.filter(|_| self.memory.is_on && self.is_running() && !self.pauses.is_paused())
    }

    pub(super) fn ask_for_memory(&mut self, now: Instant) {
        if self.memory_deadline().is_some_and(|due| due <= now) {
            self.memory.next_reading = None;
            self.ask_for(now, Asker::Memory, Query::Memory, NodeSet::everything(), TIMEOUT);
        }
    }

    /// A reading that lacks some nodes is left out, since it would look like a drop.
    pub(super) fn handle_memory_reading(&mut self, now: Instant, reading: Reading, missing: &NodeSet) {
        if missing.is_empty() && reading.ranks > 0 && self.is_running() {
            self.memory.usage.timeline.push(now.since_start(), reading);
        }
        self.schedule_memory_reading(now);
    }
}
