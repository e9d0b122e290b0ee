//! Where a job's time went, for `--summary` and `--report`.
//!
//! Each part of a [`Profile`] is cut back to its limit whenever two are merged, so its size does not grow with the
//! ranks behind it.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::time::Duration;

use rankrun_pmi::{NodeId, Process, RankSet, WorldId};
use serde::{Deserialize, Serialize};

use crate::Ranks;
use crate::calls::{MpiSite, Unobserved};
use crate::stack::Frame;

/// Far more sites are kept than are shown, so that one which is lukewarm on every host still adds up.
const MOST_SITES: usize = 128;
const MOST_BUSIEST: usize = 8;
const MOST_SITES_OF_A_RANK: usize = 32;
const MOST_CELLS: u32 = 1024;
const MOST_PEER_GROUPS: u32 = 64;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Profile {
    /// Of all the observed ranks, in every world.
    pub total: Times,
    /// The longest span of any rank.
    pub longest: Duration,
    /// The sites with the most time.
    pub sites: BTreeMap<MpiSite, SiteTimes>,
    /// The ranks with the most time outside MPI, in that order.
    pub busiest: Vec<RankProfile>,
    /// The first world's ranks, by [`Groups::cells`].
    pub cells: BTreeMap<u32, Times>,
    /// The first world's point-to-point messages, by the [`Groups::peers`] of sender and receiver.
    pub traffic: BTreeMap<(u32, u32), Flow>,
    pub unobserved: BTreeMap<Unobserved, Ranks>,
}

/// Sums over some ranks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Times {
    pub ranks: u32,
    /// A rank's span runs from its first call after `MPI_Init` to the return of `MPI_Finalize`, or to its end.
    pub span: Duration,
    pub in_mpi: Duration,
    /// The least time outside MPI of any of them.
    pub least_busy: Duration,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct SiteTimes {
    /// How many ranks have made the call.
    pub ranks: u32,
    pub calls: u64,
    pub time: Duration,
    /// The most time that one rank spent there.
    pub longest: Duration,
}

/// One rank. If several of its threads call MPI, this is of the one that made the most calls.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RankProfile {
    pub process: Process,
    pub node: NodeId,
    pub span: Duration,
    pub in_mpi: Duration,
    pub sites: Vec<(MpiSite, SiteTimes)>,
    /// Where samples found it most often outside MPI.
    pub busy_in: Option<Frame>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Flow {
    pub messages: u64,
    pub bytes: u64,
}

/// A world's ranks, cut into equal groups of neighbours. In a small world each rank is a group.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Groups {
    world_size: u32,
    /// The ranks in each group.
    pub width: u32,
}

impl Groups {
    pub fn cells(world_size: u32) -> Self {
        Self { world_size, width: world_size.div_ceil(MOST_CELLS).max(1) }
    }

    pub fn peers(world_size: u32) -> Self {
        Self { world_size, width: world_size.div_ceil(MOST_PEER_GROUPS).max(1) }
    }

    pub fn ranks_of(self, group: u32) -> RankSet {
        let start_of = |group: u32| group.saturating_mul(self.width).min(self.world_size);
        RankSet::from_range(start_of(group)..start_of(group.saturating_add(1)))
    }
}

impl Profile {
    /// The profile of one rank. `sent` has what it sent to each of the [`Groups::peers`].
    pub fn of_rank(mut rank: RankProfile, world_size: u32, sent: impl IntoIterator<Item = (u32, Flow)>) -> Self {
        let total = Times { ranks: 1, span: rank.span, in_mpi: rank.in_mpi, least_busy: rank.busy() };
        let mut profile = Self { total, longest: rank.span, ..Self::default() };
        profile.sites.extend(rank.sites.iter().cloned());
        if rank.process.world == WorldId(0) {
            let number = rank.process.rank.0;
            profile.cells.insert(number / Groups::cells(world_size).width, total);
            let sender = number / Groups::peers(world_size).width;
            profile.traffic.extend(sent.into_iter().map(|(receiver, flow)| ((sender, receiver), flow)));
        }
        rank.sites.sort_by_key(|(_, times)| Reverse(times.time));
        rank.sites.truncate(MOST_SITES_OF_A_RANK);
        profile.busiest.push(rank);
        profile
    }

    pub fn merge(&mut self, other: Self) {
        self.total.add(other.total);
        self.longest = self.longest.max(other.longest);
        for (site, times) in other.sites {
            self.sites.entry(site).or_default().add(times);
        }
        if self.sites.len() > MOST_SITES {
            let mut sites = Vec::from_iter(std::mem::take(&mut self.sites));
            sites.sort_by_key(|(_, times)| Reverse(times.time));
            self.sites.extend(sites.into_iter().take(MOST_SITES));
        }
        self.busiest.extend(other.busiest);
        self.busiest.sort_by_key(|rank| (Reverse(rank.busy()), rank.process));
        self.busiest.truncate(MOST_BUSIEST);
        for (cell, times) in other.cells.into_iter().filter(|(cell, _)| *cell < MOST_CELLS) {
            self.cells.entry(cell).or_default().add(times);
        }
        for (pair, flow) in other.traffic.into_iter().filter(|((from, to), _)| *from.max(to) < MOST_PEER_GROUPS) {
            self.traffic.entry(pair).or_default().add(flow);
        }
        for (reason, ranks) in other.unobserved {
            self.unobserved.entry(reason).or_default().merge(&ranks);
        }
    }
}

impl Times {
    /// The time outside MPI.
    pub fn busy(&self) -> Duration {
        self.span.saturating_sub(self.in_mpi)
    }

    fn add(&mut self, other: Self) {
        self.least_busy = match (self.ranks, other.ranks) {
            (0, _) => other.least_busy,
            (_, 0) => self.least_busy,
            _ => self.least_busy.min(other.least_busy),
        };
        self.ranks = self.ranks.saturating_add(other.ranks);
        self.span = self.span.saturating_add(other.span);
        self.in_mpi = self.in_mpi.saturating_add(other.in_mpi);
    }
}

impl SiteTimes {
    /// For other ranks' times at the same site.
    fn add(&mut self, other: Self) {
        self.ranks = self.ranks.saturating_add(other.ranks);
        self.calls = self.calls.saturating_add(other.calls);
        self.time = self.time.saturating_add(other.time);
        self.longest = self.longest.max(other.longest);
    }
}

impl RankProfile {
    /// The time outside MPI.
    pub fn busy(&self) -> Duration {
        self.span.saturating_sub(self.in_mpi)
    }
}

impl Flow {
    pub fn add(&mut self, other: Self) {
        self.messages = self.messages.saturating_add(other.messages);
        self.bytes = self.bytes.saturating_add(other.bytes);
    }
}
