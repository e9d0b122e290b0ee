//! Questions that the launcher asks its nodes, and their answers, which merge on the way up the tree.
//!
//! A new query needs a variant in [`Query`] and one in [`Answer`]. The compiler then asks for the rest: the
//! empty answer, the merge, and the node's reply.

use rankrun_pmi::RankSet;
use serde::{Deserialize, Serialize};

use crate::check::{Question, Reply};
use crate::memory::Reading;
use crate::profile::Profile;
use crate::report::{Chunk, RankPid, RankStatus};
use crate::stack::{Request, Samples};
use crate::top::{Overview, View};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct QueryId(pub u32);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Query {
    /// A node answers this once it has acted on all earlier messages.
    Ping,
    Status,
    Memory,
    /// The process ids of the first world's ranks. A node answers once it has started all of its own.
    Pids,
    /// The last output of these ranks, in every world.
    Recent(RankSet),
    Stacks(Request),
    /// Asked once, as the job ends.
    Profile,
    /// A node answers at once, and samples its ranks for as long as these keep coming.
    Top(View),
    Check(Question),
}

/// Each variant answers the [`Query`] of the same name.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Answer {
    Ping,
    Status(Vec<RankStatus>),
    Memory(Reading),
    Pids(Vec<RankPid>),
    Recent(Vec<Chunk>),
    Stacks(Samples),
    Profile(Box<Profile>),
    Top(Box<Overview>),
    Check(Box<Reply>),
}

impl Answer {
    /// The answer before any node has given its share.
    pub fn empty(query: &Query) -> Self {
        match query {
            Query::Ping => Self::Ping,
            Query::Status => Self::Status(Vec::new()),
            Query::Memory => Self::Memory(Reading::default()),
            Query::Pids => Self::Pids(Vec::new()),
            Query::Recent(_) => Self::Recent(Vec::new()),
            Query::Profile => Self::Profile(Box::default()),
            Query::Check(_) => Self::Check(Box::default()),
            Query::Stacks(_) => Self::Stacks(Samples::default()),
            Query::Top(view) => Self::Top(Box::new(Overview::empty(view))),
        }
    }

    /// Adds another node's share. A share of another kind can only come from a faulty peer, and is dropped.
    pub fn merge(&mut self, share: Self) {
        match (self, share) {
            (Self::Status(ours), Self::Status(theirs)) => ours.extend(theirs),
            (Self::Memory(ours), Self::Memory(theirs)) => ours.merge(theirs),
            (Self::Pids(ours), Self::Pids(theirs)) => ours.extend(theirs),
            (Self::Recent(ours), Self::Recent(theirs)) => ours.extend(theirs),
            (Self::Profile(ours), Self::Profile(theirs)) => ours.merge(*theirs),
            (Self::Stacks(ours), Self::Stacks(theirs)) => ours.merge(theirs),
            (Self::Top(ours), Self::Top(theirs)) => ours.merge(*theirs),
            (Self::Check(ours), Self::Check(theirs)) => ours.merge(*theirs),
            (Self::Ping | Self::Status(_) | Self::Memory(_) | Self::Pids(_) | Self::Recent(_), _) => {}
            (Self::Profile(_) | Self::Stacks(_) | Self::Top(_) | Self::Check(_), _) => {}
        }
    }
}
