//! What a job has to tell. The console and `--events` are two renderings of these.

use std::time::Duration;

use bytes::Bytes;
use jiff::Timestamp;
use rankrun_pmi::{NodeId, NodeSet, Process, RankSet, WorldId};
use rankrun_protocol::check::{Gap, Mistake};
use rankrun_protocol::note::HostNote;
pub use rankrun_protocol::report::Loss;
use rankrun_protocol::report::{Chunk, Failure, Fate, FirstCall, Obstacle};
use rankrun_protocol::{Problem, Ranks};

use crate::analysis::finding::Finding;
use crate::analysis::memory::Usage;
use crate::analysis::summary::Summary;
use crate::analysis::watch::Blindness;

#[derive(Clone, Debug, PartialEq)]
pub enum Event {
    /// Always the first event.
    Launched(Launch),
    /// The start is slow, and these nodes have not answered yet.
    WaitingFor(NodeSet),
    /// Every node of the world is ready, and its ranks are being started.
    Started(WorldId),
    Output(Chunk),
    /// Text from a node that is no rank's: its start-up files, or a proxy's stderr or panic.
    HostText {
        node: NodeId,
        text: Bytes,
    },
    /// A tracing record of a proxy, on one line.
    Log {
        node: NodeId,
        record: String,
    },
    Ended(Ended),
    /// A rank died and the job goes on, under `-disable-auto-cleanup`.
    Survived(Failure),
    /// A spawn could not start its world. The asker is told, and the job goes on.
    SpawnFailed {
        asker: Process,
        cause: Cause,
    },
    /// A signal was passed on to the ranks.
    Forwarded {
        signal: i32,
    },
    /// A link has been silent for this long; the job goes on.
    Silent {
        node: NodeId,
        silence: Duration,
    },
    /// A link that was silent has spoken again.
    Heard {
        node: NodeId,
    },
    /// Something that the user should know, though the job goes on.
    Note(Note),
    /// Where the ranks are, told unasked because the job may be hanging.
    Diagnosed(Finding),
    /// A mistake that `--check` has found.
    Found(Box<Mistake>),
    /// What the ranks have used. It comes once they have ended.
    Memory(Usage),
    /// Where the time went, under `--summary` or `--report`.
    Summary(Box<Summary>),
    /// Always the last event.
    Finished(Outcome),
}

/// When and where the launcher started.
#[derive(Clone, Debug, PartialEq)]
pub struct Launch {
    pub at: Timestamp,
    pub host: String,
    pub pid: u32,
    pub slurm_job: Option<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Note {
    Host(NodeId, HostNote),
    /// The world that `asker` wants cannot be planned, for this reason.
    SpawnRefused {
        asker: Process,
        why: String,
    },
    /// The world that `asker` wants needs a node that could not be reached earlier.
    SpawnNeedsLostNode {
        asker: Process,
        node: NodeId,
    },
    /// `--hang-after` cannot tell whether these ranks hang, and so will not end the job.
    Unwatched {
        ranks: Ranks,
        why: Blindness,
    },
    /// This rank has left without `MPI_Finalize`, and no stacks show whether the others wait for it.
    UnverifiedDeparture(Process),
    /// `--check` has not seen all that these ranks did.
    Unchecked {
        ranks: Ranks,
        gap: Gap,
    },
}

/// Ranks that ended alike.
#[derive(Clone, Debug, PartialEq)]
pub struct Ended {
    pub world: WorldId,
    pub ranks: RankSet,
    pub fate: Fate,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Outcome {
    pub status: u8,
    /// What ended the job early. Ranks that merely returned non-zero codes are no cause.
    pub cause: Option<Cause>,
    /// If there is no cause and yet the job failed, the rank whose end decided the status.
    pub first_failure: Option<Box<Failure>>,
    /// Ranks that are in none of these never started, or were on a node that was lost.
    pub ended: Vec<Ended>,
    pub elapsed: Duration,
    pub ended_at: Timestamp,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Cause {
    Unreachable(Vec<(NodeSet, Problem)>),
    NotReady(Vec<(NodeSet, Obstacle)>),
    Rank(Failure),
    /// A rank left, by exit 0 or before `MPI_Init`, while others need it.
    Deserted {
        failure: Failure,
        /// A rank that was seen to wait. `None` if others have called `MPI_Init`, and their stacks cannot be read.
        waiting: Option<Process>,
    },
    /// `below` are the nodes that were reached through this one.
    ProxyLost {
        node: NodeId,
        below: NodeSet,
        how: Loss,
    },
    TimedOut(Duration),
    /// `--hang-after`.
    Hung(Duration),
    /// `--check` has proved that some ranks can never go on.
    Deadlock,
    /// A signal that we passed on killed the ranks, or it came again, or during the start.
    Signalled {
        signal: i32,
        killed_by_us: bool,
    },
    /// The console's reader went away. Ends the job in silence.
    ReaderGone,
    /// These two ranks have loaded MPI libraries that cannot talk to each other.
    MixedLibraries([FirstCall; 2]),
    /// A fault of the launcher's own, such as a full disk under its output.
    Other(Problem),
}

impl Ended {
    pub fn fate_of(all: &[Self], process: Process) -> Option<Fate> {
        let has_it = |ended: &&Self| ended.world == process.world && ended.ranks.contains(process.rank);
        all.iter().find(has_it).map(|ended| ended.fate)
    }
}

impl Cause {
    /// The rank that is to blame, if one is.
    pub fn failure(&self) -> Option<&Failure> {
        match self {
            Self::Rank(failure) | Self::Deserted { failure, .. } => Some(failure),
            _ => None,
        }
    }
}
