//! What proxies tell the launcher about ranks: their output, their ends, and why they cannot start.

use std::ffi::OsString;
use std::time::Duration;

use bytes::Bytes;
use rankrun_pmi::{Process, RankSet, WorldId};
use serde::{Deserialize, Serialize};

use crate::stacks::snapshot::Backtrace;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Stream {
    Stdout,
    Stderr,
}

/// A rank's output, unlabelled. It ends with a newline unless the line passed 64 KB, the rank
/// paused in it, or the stream ended there.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Chunk {
    pub world: WorldId,
    /// One rank, unless `--fold` merged equal lines.
    pub ranks: RankSet,
    pub stream: Stream,
    /// The first bytes finish or extend a line that an earlier chunk began.
    pub continues: bool,
    pub data: Bytes,
}

/// How a process ended, as `wait` tells it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Exit {
    Code(u8),
    Signal { number: i32, core_dumped: bool },
}

/// How far a rank has come in PMI.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Stage {
    /// It has not spoken: it is no MPI program, or has not reached `MPI_Init`.
    Silent,
    Initialized,
    Finalized,
}

/// What became of a rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Fate {
    pub exit: Exit,
    pub stage: Stage,
    pub by: Agent,
}

/// Who brought a rank's end about.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Agent {
    Itself,
    /// A signal that the user sent and we passed on.
    User,
    /// Our clean-up.
    Rankrun,
}

/// One rank's failure, in the detail that a report needs.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Failure {
    pub process: Process,
    pub pid: u32,
    /// Since the rank started.
    pub after: Duration,
    pub kind: FailureKind,
    /// The end of what it wrote to either stream.
    pub last_output: Bytes,
    /// Under `--backtrace`.
    pub backtrace: Option<Backtrace>,
    /// Looked for after a SIGKILL.
    pub out_of_memory: Option<OutOfMemory>,
}

/// What a node shows of the out-of-memory killer.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum OutOfMemory {
    /// The kernel's log names the rank, in these words.
    Logged(String),
    /// The rank's control group has had this many kills in its life. The limit is in bytes.
    Counted { kills: u64, limit: Option<u64> },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum FailureKind {
    Ended {
        exit: Exit,
        stage: Stage,
    },
    /// `MPI_Abort`.
    Aborted {
        code: i32,
        message: String,
    },
    /// What it sent on its PMI socket makes no sense; the text quotes it.
    BadPmi {
        problem: String,
        remedy: String,
    },
    /// The program passed the checks, and `exec` refused it all the same.
    NotStarted(Obstacle),
}

/// Failures that weigh alike when the job's cause is chosen.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum FailureClass {
    Signal,
    /// An exit that ends the job.
    FatalExit,
    OtherExit,
    Other,
}

impl FailureClass {
    /// How many of each class travel in detail. One would do for the cause; a few more name the
    /// ranks that die while the job goes on.
    pub const DETAILED: u32 = 8;
}

impl Failure {
    /// Whether its last words are MPICH's complaint about the descriptor in `PMI_FD`.
    pub fn lost_its_pmi_socket(&self) -> bool {
        matches!(self.kind, FailureKind::Ended { stage: Stage::Silent, .. })
            && memchr::memmem::find(&self.last_output, b"write_line failure").is_some()
    }
}

impl FailureKind {
    pub fn class(&self) -> FailureClass {
        match self {
            Self::Ended { exit: Exit::Signal { .. }, .. } => FailureClass::Signal,
            Self::Ended { exit: Exit::Code(1..), stage: Stage::Initialized } => FailureClass::FatalExit,
            Self::Ended { .. } => FailureClass::OtherExit,
            _ => FailureClass::Other,
        }
    }
}

/// Why a node cannot start its ranks.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Obstacle {
    Directory { path: OsString, errno: i32 },
    Program { name: OsString, errno: i32 },
    Other { problem: String, remedy: String },
}

/// A question that each node answers for its own ranks.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RankStatus {
    pub process: Process,
    /// The process that spoke PMI, or until then the one that we started.
    pub pid: u32,
    pub stage: Stage,
    /// It waits in a PMI barrier.
    pub in_barrier: bool,
    pub exit: Option<Exit>,
    /// The letter in `/proc/PID/stat`.
    pub state: char,
    pub cpu: Duration,
    pub resident_bytes: u64,
}

/// How a link to a proxy ended before its time.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Loss {
    Closed,
    Silent(Duration),
    /// What arrived was not our protocol.
    Garbled(String),
}
