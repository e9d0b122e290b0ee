//! The life of this node's ranks, from their start to their end.

pub mod oom;
pub mod slurm_signals;
