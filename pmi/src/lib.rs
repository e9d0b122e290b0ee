//! PMI-1.1, 1.2 and 2: the codecs, one node's server as a state machine, and the key-value store.
//!
//! Nothing here knows a socket, a process or a clock.

mod ids;
mod placement;
mod set;

pub use ids::{NodeId, Process, Rank, WorldId};
pub use placement::{Block, Placement};
pub use set::{Index, NodeSet, ParseSetError, RangeSet, RankSet};
