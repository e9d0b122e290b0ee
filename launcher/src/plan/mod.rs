//! The job that a command line asks for, with every default, file and variable resolved.

mod access;
mod allocation;
mod binding;
mod describe;
mod environment;
#[cfg(test)]
mod fuzz;
mod hardware;
mod host_lists;
pub mod hostlist;
mod hosts;
mod hydra;
mod intel;
mod login;
mod machine;
mod open_mpi;
mod output;
mod placement;
mod program;
mod rankmap;
mod resolve;
mod settings;
mod slots;
mod slurm;
mod spawn;
#[cfg(test)]
mod tests;
mod tuning;

use std::path::PathBuf;
use std::time::Duration;

use rankrun_protocol::spec::{NodeSpec, Settings, WorldSpec};

pub use self::hosts::Hosts;
pub use self::output::{FileNaming, OutputPlan};
pub use self::spawn::Spawner;
use crate::options::dialect::Reason;

/// The most ranks in one world.
pub const MAX_RANKS: u32 = 1 << 24;
/// The most ranks of one world on one machine, so that a mistyped count does not overwhelm it.
pub const MAX_RANKS_PER_NODE: u32 = 1 << 15;

pub struct Plan {
    pub settings: Settings,
    pub(crate) dialect_reason: Reason,
    /// The placement has taken other hosts to be like this machine.
    pub assumes_hardware: bool,
    /// The nodes that get a rank of the first world, indexed by their ids.
    pub nodes: Vec<NodeSpec>,
    pub world: WorldSpec,
    pub output: OutputPlan,
    pub timeout: Option<Duration>,
    pub hang_after: Option<Duration>,
    /// The files of `--stage`.
    pub staged: Vec<PathBuf>,
    /// The host and port of `-nameserver`.
    pub nameserver: Option<(String, u16)>,
    /// `-pmi_args`: a running program is the first world, in place of a segment to start.
    pub singleton: Option<Singleton>,
    pub dry_run: bool,
    pub verbose: bool,
    pub displays_map: bool,
    pub prints_rank_map: bool,
    pub spawner: Spawner,
    /// Warnings to print before the job starts.
    pub notes: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Singleton {
    pub port: u16,
    pub pid: u32,
}
