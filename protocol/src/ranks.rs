//! A set of ranks that spans a job's worlds.

use std::collections::BTreeMap;
use std::fmt;

use rankrun_pmi::{Process, RankSet, WorldId};
use serde::{Deserialize, Serialize};

/// Ranks of any of a job's worlds.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Ranks(BTreeMap<WorldId, RankSet>);

impl Ranks {
    pub fn of(world: WorldId, ranks: RankSet) -> Self {
        if ranks.is_empty() { Self::default() } else { Self(BTreeMap::from([(world, ranks)])) }
    }

    pub fn union<'a>(sets: impl IntoIterator<Item = &'a Self>) -> Self {
        let mut union = Self::default();
        for set in sets {
            union.merge(set);
        }
        union
    }

    pub fn insert(&mut self, process: Process) {
        self.0.entry(process.world).or_default().insert(process.rank);
    }

    pub fn merge(&mut self, other: &Self) {
        for (world, ranks) in other.worlds() {
            self.0.entry(world).or_default().merge(ranks);
        }
    }

    pub fn without(&self, other: &Self) -> Self {
        let mut rest = Self::default();
        for (world, ranks) in self.worlds() {
            let theirs = other.0.get(&world);
            rest.merge(&Self::of(world, theirs.map_or_else(|| ranks.clone(), |theirs| ranks.difference(theirs))));
        }
        rest
    }

    pub fn intersection(&self, other: &Self) -> Self {
        self.without(&self.without(other))
    }

    pub fn contains(&self, process: Process) -> bool {
        self.0.get(&process.world).is_some_and(|ranks| ranks.contains(process.rank))
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    pub fn len(&self) -> usize {
        self.0.values().map(RankSet::len).sum()
    }

    pub fn worlds(&self) -> impl Iterator<Item = (WorldId, &RankSet)> {
        self.0.iter().map(|(world, ranks)| (*world, ranks))
    }

    pub fn iter(&self) -> impl Iterator<Item = Process> + '_ {
        self.worlds().flat_map(|(world, ranks)| ranks.iter().map(move |rank| Process { world, rank }))
    }
}

impl FromIterator<Process> for Ranks {
    fn from_iter<I: IntoIterator<Item = Process>>(processes: I) -> Self {
        let mut ranks = Self::default();
        for process in processes {
            ranks.insert(process);
        }
        ranks
    }
}

impl fmt::Display for Ranks {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let parts = self.worlds().map(|(world, ranks)| match world {
            WorldId(0) => ranks.to_string(),
            _ => format!("{ranks} of spawned world {world}"),
        });
        f.pad(&parts.collect::<Vec<_>>().join(" and "))
    }
}
