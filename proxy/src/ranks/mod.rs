//! The life of this node's ranks, from their start to their end.

mod forwarder;
pub mod memory;
pub mod oom;
pub mod policy;
mod programs;
mod signals;
mod slurm_signals;
mod table;

pub use self::forwarder::{Forwarder, Sender};
pub use self::policy::Policy;
pub use self::programs::Programs;
pub use self::table::{LocalRank, LocalWorld, Ranks, Slot};
