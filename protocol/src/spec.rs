//! A job as the launcher describes it to proxies: once, with rank ranges.
//!
//! Paths are `OsString`, because serde refuses a `PathBuf` that is not UTF-8.

use std::ffi::{OsStr, OsString};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use rankrun_pmi::{NodeId, Placement, Rank, RankSet, WorldId};
use serde::{Deserialize, Serialize};

use crate::Dialect;
use crate::binding::BindTo;
use crate::transport::{Host, TransportConfig};

/// Marks a world that a PMIx rank spawned, among its preput keys.
pub const SPAWNED_KEY: &str = "spawned-through-pmix";

/// What holds for the whole job.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Settings {
    pub dialect: Dialect,
    pub transport: TransportConfig,
    /// Children per node of the launch tree.
    pub fanout: u32,
    pub link_timeout: Duration,
    /// Whether a proxy waits for a silent parent without limit, and leaves it to the batch system to end it.
    pub outwaits_parent: bool,
    /// The tracing filter, from `RANKRUN_LOG`.
    pub log: Option<String>,
    pub umask: u32,
    /// The launcher's soft limits, to which the ranks' are raised.
    pub stack_limit: u64,
    pub core_limit: u64,
    /// The soft limit from before the launcher raised its own, for the ranks of proxies that inherited that.
    pub descriptor_limit: u64,
    /// Who reads stdin, in the first world.
    pub stdin: RankSet,
    /// Whose output is wanted; the rest is dropped on its node.
    pub output_from: RankSet,
    /// Whether a rank's stdout is a terminal.
    pub pty: bool,
    /// That terminal's size.
    pub window: Window,
    pub fold: bool,
    /// Whether a rank's stderr is its stdout.
    pub merge_stderr: bool,
    pub protocol: Protocol,
    pub pmi_port: bool,
    /// `MPI_UNIVERSE_SIZE`.
    pub universe_size: Option<u32>,
    pub memory_alloc_kinds: Option<String>,
    /// Whether ranks get `MPIR_CVAR_CH3_INTERFACE_HOSTNAME`.
    pub propagate_hostname: bool,
    /// Whether a rank's death ends the job.
    pub auto_cleanup: bool,
    /// Whether any rank's non-zero exit code ends the job, also outside MPI.
    pub ends_on_error_code: bool,
    pub check: bool,
    /// Whether the ranks' MPI calls are timed, for `--summary` or `--report`.
    pub summary: bool,
    pub crash_stacks: CrashStacks,
    pub tuning: Tuning,
    /// Whether a silent node's ranks are probed for a wait in `MPI_Finalize`.
    pub finalize_probe: bool,
    pub debug: Option<DebugPlan>,
    /// Whether files are sent to a node before its first ranks start.
    pub staging: bool,
    /// `--wrap`, for the first world.
    pub wrappers: Vec<Wrapper>,
    /// `-profile`.
    pub profile: bool,
    pub binding: crate::binding::Request,
}

/// The size of a terminal.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Window {
    pub rows: u16,
    pub columns: u16,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Protocol {
    #[default]
    Auto,
    Pmi,
    Pmix,
}

/// How the stack of a rank that fails is got.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum CrashStacks {
    /// `--no-backtrace`.
    Never,
    /// The rank is traced once a handler of ours has called the proxy, or the rank has aborted.
    WhenCalled,
    /// `--backtrace`: it is traced from `MPI_Init` on.
    Traced,
}

/// What is done to make the MPI library faster.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tuning {
    pub yields: Yield,
    /// Whether the library is spared the parts of its start that can have no effect, such as searching for absent hardware.
    pub shortens_start: bool,
}

/// When a waiting rank gives up the processor.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Yield {
    Never,
    /// While its host has more ranks than CPUs.
    WhenCrowded,
    Always,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum DebugPlan {
    /// `--gdb` and `--gdb-ranks`, for the first world.
    AtMain(RankSet),
    OnCrash,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Wrapper {
    pub ranks: RankSet,
    /// The words that go before the program, with `%r`, `%h` and `%%` still in them.
    pub command: Vec<OsString>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NodeSpec {
    pub id: NodeId,
    pub host: Host,
    /// The launcher starts this node's proxy on its own machine, whatever the job's transport.
    pub local: bool,
    /// The proxy starts with the launcher's environment, not a login's.
    pub inherits_environment: bool,
    /// From a host file or a rank file. It replaces the job's binding here.
    pub binding: Option<Arc<BindTo>>,
}

/// One `MPI_COMM_WORLD`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct WorldSpec {
    pub id: WorldId,
    /// The name of its key-value space, unique across runs.
    pub name: String,
    /// The name of the world that spawned it.
    pub parent: Option<String>,
    /// Under `--check`, the name that the parents have for their intercommunicator with it.
    pub parent_link: Option<u64>,
    pub placement: Placement,
    /// Ranks are numbered through these, and a segment's index is its ranks' `MPI_APPNUM`.
    pub segments: Vec<Segment>,
    /// Keys and values that are there before any rank starts.
    pub preput: Vec<(Bytes, Bytes)>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Segment {
    pub count: u32,
    pub program: OsString,
    pub args: Vec<OsString>,
    /// Absolute. `None` leaves the ranks where the proxy started.
    pub directory: Option<OsString>,
    /// Set over the proxy's own environment, in order.
    pub env: Vec<(OsString, OsString)>,
    /// Set only where the proxy's own environment lacks them.
    pub fallback_env: Vec<(OsString, OsString)>,
    /// Removed first from the environment of a proxy that inherited the launcher's.
    pub withheld: Vec<OsString>,
}

impl Segment {
    /// The value that the launcher passes on, if any.
    pub fn variable(&self, name: &str) -> Option<&OsStr> {
        self.fallback_env.iter().chain(&self.env).rfind(|(own, _)| own == name).map(|(_, value)| value.as_os_str())
    }
}

impl WorldSpec {
    pub fn size(&self) -> u32 {
        self.placement.size()
    }

    pub fn is_spawned_through_pmix(&self) -> bool {
        self.preput.iter().any(|(key, _)| key == SPAWNED_KEY)
    }

    pub fn ranks(&self) -> RankSet {
        RankSet::from_range(0..self.size())
    }

    /// The index of the segment that `rank` belongs to.
    pub fn segment_of(&self, rank: Rank) -> Option<usize> {
        let mut end = 0u32;
        self.segments.iter().position(|segment| {
            end = end.saturating_add(segment.count);
            rank.0 < end
        })
    }
}
