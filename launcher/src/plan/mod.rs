//! The job that a command line asks for, with every default, file and variable resolved.

mod access;
mod allocation;
mod binding;
mod describe;
#[cfg(test)]
mod fuzz;
pub mod hostlist;
mod hosts;
mod layers;
mod machine;
mod placement;
mod rankmap;
mod resolve;
mod settings;
mod slots;
mod slurm;
mod spawn;
#[cfg(test)]
mod tests;
mod tuning;

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use rankrun_pmi::RankSet;
use rankrun_protocol::spec::{NodeSpec, Settings, WorldSpec};

pub(crate) use self::access::find_on_path;
pub use self::hosts::Hosts;
pub use self::spawn::Spawner;

/// The most ranks in one world.
pub const MAX_RANKS: u32 = 1 << 24;
/// The most ranks of one world on one machine, so that a slip of the finger is no fork bomb.
pub const MAX_RANKS_PER_NODE: u32 = 1 << 15;

pub struct Plan {
    pub settings: Settings,
    /// The nodes that get a rank of the first world, indexed by their ids.
    pub nodes: Vec<NodeSpec>,
    pub world: WorldSpec,
    pub output: OutputPlan,
    pub timeout: Option<Duration>,
    pub hang_after: Option<Duration>,
    /// `--stage`.
    pub staged: Vec<PathBuf>,
    /// `-nameserver`: host and port.
    pub nameserver: Option<(String, u16)>,
    /// `-pmi_args`: a running program is the first world, in place of a segment to start.
    pub singleton: Option<Singleton>,
    pub dry_run: bool,
    pub verbose: bool,
    pub spawner: Spawner,
    /// Warnings to print before the job starts.
    pub notes: Vec<String>,
}

/// Patterns are as the user typed them; the console checks their codes before the job starts.
#[derive(Clone, Debug, Default)]
pub struct OutputPlan {
    pub prefix: Option<OsString>,
    pub stdout_file: Option<OsString>,
    pub stderr_file: Option<OsString>,
    pub directory: Option<PathBuf>,
    /// `-output-from`. The other ranks' output arrives only if there is a directory to keep it.
    pub shown: Option<RankSet>,
    pub timestamps: bool,
    pub fold: bool,
    pub events: Option<PathBuf>,
    pub all_exit_codes: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Singleton {
    pub port: u16,
    pub pid: u32,
}
