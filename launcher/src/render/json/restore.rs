//! Turns what a file of events holds back into the job's own types, so that the same words can tell of both.

use rankrun_pmi::{Rank, RankSet, WorldId};
use rankrun_protocol::Ranks;
use rankrun_protocol::memory::Peaks;
use rankrun_protocol::stack::{Frame, Source};

use super::record::{self, Memory, Who};

/// A set that a damaged file has garbled is empty.
pub fn ranks_from(world: u32, ranks: &str) -> Ranks {
    Ranks::of(WorldId(world), ranks.parse().unwrap_or_default())
}

/// A list such as `0-3 1:0`.
pub fn ranks_from_typed(typed: &str) -> Ranks {
    let mut ranks = Ranks::default();
    for part in typed.split(' ') {
        let (world, set) = part.split_once(':').unwrap_or(("0", part));
        ranks.merge(&ranks_from(world.parse().unwrap_or_default(), set));
    }
    ranks
}

/// The first world's part of a list such as `0-3 1:0`.
pub fn first_world_from(typed: &str) -> RankSet {
    typed.split(' ').find_map(|part| part.parse().ok()).unwrap_or_default()
}

pub fn rank_from(world: u32, rank: u32) -> Ranks {
    Ranks::of(WorldId(world), RankSet::one(Rank(rank)))
}

pub fn frame_from(frame: &record::Frame) -> Frame {
    Frame {
        function: frame.function.clone(),
        source: frame.file.clone().zip(frame.line).map(|(file, line)| Source { file, line }),
        module: frame.module.clone(),
        address: frame.address.as_ref().and_then(|text| u64::from_str_radix(text.strip_prefix("0x")?, 16).ok()),
        omitted: frame.omitted_callers,
        ..Frame::default()
    }
}

impl Who {
    pub fn ranks(&self) -> Ranks {
        rank_from(self.world, self.rank)
    }
}

impl Memory {
    pub fn peaks(&self) -> Peaks {
        let mut peaks = Peaks::default();
        for peak in &self.peaks {
            peaks.insert(&ranks_from(peak.world, &peak.ranks), peak.bytes);
        }
        peaks
    }
}
