//! The job that a command line asks for, with every default, file and variable resolved.

pub mod hostlist;

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use rankrun_pmi::RankSet;
use rankrun_proxy::spec::{NodeSpec, Settings, WorldSpec};

pub struct Plan {
    pub settings: Settings,
    /// The nodes that get a rank of the first world, indexed by their ids.
    pub nodes: Vec<NodeSpec>,
    pub world: WorldSpec,
    pub output: OutputPlan,
    pub timeout: Option<Duration>,
    pub hang_after: Option<Duration>,
    pub debug: Option<DebugPlan>,
    /// `--stage`.
    pub staged: Vec<PathBuf>,
    /// `-nameserver`: host and port.
    pub nameserver: Option<(String, u16)>,
    /// `-pmi_args`: a running program is the first world, in place of a segment to start.
    pub singleton: Option<Singleton>,
    pub profile: bool,
    pub dry_run: bool,
}

/// Patterns are as the user typed them; the console checks their codes before the job starts.
#[derive(Clone, Debug, Default)]
pub struct OutputPlan {
    pub prefix: Option<OsString>,
    pub stdout_file: Option<OsString>,
    pub stderr_file: Option<OsString>,
    pub directory: Option<PathBuf>,
    pub timestamps: bool,
    pub fold: bool,
    pub events: Option<PathBuf>,
    pub all_exit_codes: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum DebugPlan {
    /// `--gdb` and `--gdb-ranks`.
    AtMain(RankSet),
    OnCrash,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Singleton {
    pub port: u16,
    pub pid: u32,
}
