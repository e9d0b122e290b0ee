//! What proxies tell the launcher about ranks: their output, their ends, and why they cannot start.

use std::ffi::OsString;
use std::time::Duration;

use bytes::Bytes;
use rankrun_pmi::{Process, Rank, RankSet, WorldId};
use serde::{Deserialize, Serialize};

use crate::Pid;
use crate::Problem;
use crate::evidence::HostState;
use crate::stack::{Backtrace, Part};
use crate::symbol::mpi_call;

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

impl Exit {
    /// The signal that killed the process, or that a shell's code of 128+N says killed its child.
    pub fn signal_behind(self) -> Option<i32> {
        match self {
            Self::Signal { number, .. } => Some(number),
            Self::Code(code @ 129..=159) => Some(i32::from(code) - 128),
            Self::Code(_) => None,
        }
    }
}

/// How far a rank has come in PMI.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Stage {
    /// It has not spoken: it is no MPI program, or has not reached `MPI_Init`.
    NoMpi,
    Initialized,
    Finalized,
}

/// The protocol through which an MPI library starts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Wire {
    Pmi,
    Pmix,
}

/// A rank's first `MPI_Init`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FirstCall {
    pub process: Process,
    pub wire: Wire,
    /// The path of its MPI library, unless that is linked statically.
    pub library: Option<OsString>,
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
    #[serde(with = "crate::pid")]
    pub pid: Pid,
    /// Since the rank started.
    pub after: Duration,
    pub kind: FailureKind,
    /// The end of what it wrote to either stream.
    pub last_output: Bytes,
    /// `None` unless the rank was traced, or was to be.
    pub backtrace: Option<Backtrace>,
    /// Looked for after a SIGKILL.
    pub out_of_memory: Option<OutOfMemory>,
    /// In bytes, or 0 if it is not known.
    pub peak_memory: u64,
    pub host: Box<HostState>,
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
    /// Its MPI program ended under a wrapper, without `MPI_Finalize`, and the kernel does not tell how.
    Vanished,
    /// `MPI_Abort`.
    Aborted {
        code: i32,
        message: String,
    },
    /// What it sent on its PMI socket makes no sense; the text quotes it.
    BadPmi(Problem),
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
    /// Stands in for the details until they arrive from the rank's node. Its pid is 0.
    pub fn without_details(process: Process, kind: FailureKind) -> Self {
        let (after, last_output) = (Duration::ZERO, Bytes::new());
        Self {
            process,
            pid: Pid::from_raw(0),
            after,
            kind,
            last_output,
            backtrace: None,
            out_of_memory: None,
            peak_memory: 0,
            host: Box::default(),
        }
    }

    /// As [`Exit::signal_behind`], unless the code is one that MPI chose.
    pub fn signal(&self) -> Option<i32> {
        let FailureKind::Ended { exit, .. } = self.kind else { return None };
        let is_mpis = matches!(exit, Exit::Code(_)) && (self.tells_of_abort() || self.failed_call().is_some());
        exit.signal_behind().filter(|_| !is_mpis)
    }

    /// Whether MPICH has said that the program called `MPI_Abort`.
    pub fn tells_of_abort(&self) -> bool {
        memchr::memmem::find(&self.last_output, b"application called MPI_Abort(").is_some()
    }

    /// The code of that call, of which an exit status keeps only the lowest byte.
    pub fn told_abort_code(&self) -> Option<i32> {
        let text = String::from_utf8_lossy(&self.last_output);
        let (_, arguments) = text.rsplit_once("application called MPI_Abort(")?;
        arguments.split_once(')')?.0.rsplit_once(", ")?.1.parse().ok()
    }

    /// The call in which MPICH or Open MPI has said that it found a fatal error.
    pub fn failed_call(&self) -> Option<String> {
        let message = if let FailureKind::Aborted { message, .. } = &self.kind { message.as_str() } else { "" };
        let text = String::from_utf8_lossy(&self.last_output) + message;
        let (_, rest) =
            ["Fatal error in ", "*** An error occurred in "].iter().find_map(|words| text.rsplit_once(words))?;
        mpi_call(rest.split(|c: char| !c.is_ascii_alphanumeric() && c != '_').next()?, Part::Mpi, false)
    }

    /// Whether its last words are MPICH's complaint about the descriptor in `PMI_FD`.
    pub fn lost_its_pmi_socket(&self) -> bool {
        matches!(self.kind, FailureKind::Ended { stage: Stage::NoMpi, .. })
            && memchr::memmem::find(&self.last_output, b"write_line failure").is_some()
    }
}

impl FailureKind {
    pub fn class(&self) -> FailureClass {
        match self {
            Self::Ended { exit: Exit::Signal { .. }, .. } => FailureClass::Signal,
            Self::Ended { exit: Exit::Code(1..), stage: Stage::Initialized } => FailureClass::FatalExit,
            Self::Ended { .. } | Self::Vanished => FailureClass::OtherExit,
            _ => FailureClass::Other,
        }
    }
}

/// Why a node cannot start its ranks.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Obstacle {
    Directory { path: OsString, errno: i32 },
    Program { name: OsString, errno: i32 },
    Other(Problem),
}

/// A question that each node answers for its own ranks.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RankStatus {
    pub process: Process,
    /// The process that spoke PMI, or until then the one that we started.
    #[serde(with = "crate::pid")]
    pub pid: Pid,
    pub stage: Stage,
    /// It waits in a PMI barrier.
    pub in_barrier: bool,
    pub exit: Option<Exit>,
    /// The letter in `/proc/PID/stat`.
    pub state: char,
    /// This and the memory are summed over all of the rank's processes.
    pub cpu: Duration,
    pub resident_bytes: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct RankPid {
    pub rank: Rank,
    #[serde(with = "crate::pid")]
    pub pid: Pid,
}

/// How a link to a proxy ended before its time.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Loss {
    Closed,
    Silent(Duration),
    /// What arrived was not our protocol.
    Garbled(String),
}
