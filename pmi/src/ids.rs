//! The numbers that name things in a job, as types that cannot be mixed up.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{Index, RangeSet};

pub type RankSet = RangeSet<Rank>;
pub type NodeSet = RangeSet<NodeId>;

macro_rules! id {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        pub struct $name(pub u32);

        impl Index for $name {
            fn from_index(index: u32) -> Self {
                Self(index)
            }

            fn index(self) -> u32 {
                self.0
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(f)
            }
        }
    };
}

id! {
    /// A rank within its world.
    Rank
}
id! {
    /// A node's place in the job's table of nodes.
    NodeId
}
id! {
    /// One `MPI_COMM_WORLD`: 0 for the command line's, then 1... for spawned ones.
    WorldId
}

/// One process of the job.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Process {
    pub world: WorldId,
    pub rank: Rank,
}

impl fmt::Display for Process {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.world {
            WorldId(0) => write!(f, "rank {}", self.rank),
            world => write!(f, "rank {} of spawned world {world}", self.rank),
        }
    }
}
