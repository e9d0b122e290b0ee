//! The life of this node's ranks, from their start to their end.

pub mod oom;
mod signals;
pub mod slurm_signals;
mod table;

pub use self::table::{LocalRank, LocalWorld, Ranks, Slot};
