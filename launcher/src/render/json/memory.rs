//! The `memory` event: each rank's peak, and the course of the job's memory.

use serde::{Deserialize, Serialize};

use crate::analysis::memory::Usage;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Memory {
    pub peaks: Vec<Peak>,
    pub timeline: Vec<Point>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Peak {
    pub world: u32,
    pub ranks: String,
    pub bytes: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Point {
    pub time: f64,
    pub count: u32,
    pub total: u64,
    pub smallest: u64,
    pub largest: u64,
    /// These two name the largest rank.
    pub world: u32,
    pub rank: u32,
}

pub fn usage(usage: &Usage) -> Memory {
    let mut memory = Memory { peaks: Vec::new(), timeline: Vec::new() };
    for (bytes, ranks) in usage.peaks.iter() {
        let peak =
            |(world, ranks): (rankrun_pmi::WorldId, _)| Peak { world: world.0, ranks: format!("{ranks}"), bytes };
        memory.peaks.extend(ranks.worlds().map(peak));
    }
    for (time, reading) in usage.timeline.points() {
        let Some(largest_rank) = reading.largest_rank else { continue };
        memory.timeline.push(Point {
            time: time.as_millis() as f64 / 1e3,
            count: reading.ranks,
            total: reading.total,
            smallest: reading.smallest,
            largest: reading.largest,
            world: largest_rank.world.0,
            rank: largest_rank.rank.0,
        });
    }
    memory
}
