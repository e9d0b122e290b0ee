//! How much memory ranks hold. A rank's memory is the resident size of its largest process, in bytes.

use std::collections::BTreeMap;

use rankrun_pmi::Process;
use serde::{Deserialize, Serialize};

use crate::Ranks;

/// A peak is rounded to this many leading bits, which is within 1%, so that ranks of about one size share an entry.
const SIGNIFICANT_BITS: u32 = 7;
/// Small peaks are rounded to this, since the kernel's own counters are no more exact.
const SMALLEST_STEP: u64 = 256 << 10;

/// The most memory that each of some ranks has held at any time.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Peaks(BTreeMap<u64, Ranks>);

impl Peaks {
    /// Zero stands for a rank that never ran, which is left out.
    pub fn insert(&mut self, ranks: &Ranks, bytes: u64) {
        if bytes > 0 && !ranks.is_empty() {
            self.0.entry(rounded(bytes)).or_default().merge(ranks);
        }
    }

    pub fn merge(&mut self, other: &Self) {
        for (bytes, ranks) in other.iter() {
            self.insert(ranks, bytes);
        }
    }

    pub fn of(&self, process: Process) -> Option<u64> {
        self.iter().find(|(_, ranks)| ranks.contains(process)).map(|(bytes, _)| bytes)
    }

    /// The smallest come first.
    pub fn iter(&self) -> impl DoubleEndedIterator<Item = (u64, &Ranks)> {
        self.0.iter().map(|(bytes, ranks)| (*bytes, ranks))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

fn rounded(bytes: u64) -> u64 {
    let step = (1 << (bytes.ilog2() + 1).saturating_sub(SIGNIFICANT_BITS)).max(SMALLEST_STEP);
    (bytes.saturating_add(step / 2) / step).max(1) * step
}

/// The memory of the running ranks at one moment. Its size does not depend on their number.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Reading {
    pub ranks: u32,
    pub total: u64,
    pub smallest: u64,
    pub largest: u64,
    /// `None` if there are no ranks.
    pub largest_rank: Option<Process>,
}

impl Reading {
    pub fn of_rank(process: Process, bytes: u64) -> Self {
        Self { ranks: 1, total: bytes, smallest: bytes, largest: bytes, largest_rank: Some(process) }
    }

    pub fn merge(&mut self, other: Self) {
        if self.ranks == 0 {
            *self = other;
        } else if other.ranks > 0 {
            self.ranks = self.ranks.saturating_add(other.ranks);
            self.total = self.total.saturating_add(other.total);
            self.smallest = self.smallest.min(other.smallest);
            if other.largest > self.largest {
                (self.largest, self.largest_rank) = (other.largest, other.largest_rank);
            }
        }
    }
}

/// What bounds the memory of all the ranks on a host together, in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Limit {
    ControlGroup(u64),
    /// The host's own memory, when no control group allows less.
    Host(u64),
}

#[cfg(test)]
mod tests {
    use rankrun_pmi::{Rank, WorldId};

    use super::*;

    fn rank(rank: u32) -> Process {
        Process { world: WorldId(0), rank: Rank(rank) }
    }

    #[test]
    fn rounding_stays_within_a_percent_however_often_peaks_are_merged() {
        for bytes in (25..64).flat_map(|bit| [1 << bit, (1 << bit) + (1 << bit) / 3, u64::MAX >> (63 - bit)]) {
            assert!(rounded(bytes).abs_diff(bytes) <= bytes / 100, "{bytes}");
            assert_eq!(rounded(rounded(bytes)), rounded(bytes));
        }
        assert_eq!(rounded(1), SMALLEST_STEP);
    }

    #[test]
    fn ranks_of_about_one_size_share_an_entry() {
        let mut peaks = Peaks::default();
        for index in 0..1000 {
            peaks.insert(&Ranks::from_iter([rank(index)]), (1 << 30) + u64::from(index) * 4096);
        }
        assert_eq!(Vec::from_iter(peaks.iter().map(|(bytes, ranks)| (bytes, ranks.len()))), [(1 << 30, 1000)]);
    }

    #[test]
    fn a_node_without_running_ranks_changes_no_reading() {
        let mut reading = Reading::default();
        for other in [Reading::of_rank(rank(0), 5), Reading::default(), Reading::of_rank(rank(1), 9)] {
            reading.merge(other);
        }
        assert_eq!(reading, Reading { ranks: 2, total: 14, smallest: 5, largest: 9, largest_rank: Some(rank(1)) });
    }
}
