//! PMI-1.1, 1.2 and 2: the codecs, one node's server as a state machine, and the key-value store.
//!
//! Nothing here knows a socket, a process or a clock. Start at [`Server`].

mod fence;
#[cfg(test)]
mod fuzz;
mod ids;
mod mapping;
mod names;
mod placement;
mod server;
mod set;
mod spawn;
mod store;
mod table;
mod wire;

pub use fence::{Fence, Release, publish};
pub use ids::{NodeId, NodeSet, Process, Rank, RankSet, WorldId};
pub use names::{NameReply, NameRequest, Names};
pub use placement::{Block, Placement};
pub use server::{ClientId, Event, Fault, Server, WorldInfo};
pub use set::{Index, ParseSetError, RangeSet};
pub use spawn::{Program, Spawn};
