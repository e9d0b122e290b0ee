//! The life of this node's ranks, from their start to their end.

mod batch_signals;
mod forwarder;
pub mod memory;
pub mod oom;
pub mod policy;
mod programs;
mod signals;
mod table;

pub use self::forwarder::{Forwarder, Sender};
pub use self::policy::Policy;
pub use self::programs::Programs;
pub use self::table::{LocalRank, LocalWorld, Ranks, Slot};
