//! Everything that launcher and proxies say to each other. `Down` goes away from the launcher.

use std::ffi::OsString;
use std::sync::Arc;
use std::time::Duration;

use crate::ClientId;
use crate::doctor;
use bytes::Bytes;
use rankrun_pmi::{Fence, NameReply, NameRequest, NodeId, NodeSet, Process, RankSet, Release, Spawn, WorldId};
use serde::{Deserialize, Serialize};

use crate::memory::Peaks;
use crate::note::HostNote;
use crate::query::{Answer, Query, QueryId};
use crate::report::{Chunk, Failure, Fate, Loss, Obstacle};
use crate::spec::{NodeSpec, Settings, WorldSpec};
use crate::traffic::{Class, Message};
use crate::{Problem, debug};

/// A node tells the launcher when ranks have waited this long in a PMI barrier or in `MPI_Finalize`.
pub const LONG_WAIT: Duration = Duration::from_secs(30);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Down {
    /// The first message on every link.
    Setup {
        node: NodeSpec,
        settings: Arc<Settings>,
    },
    /// In place of `Setup`: there is no job, only [`Up::Examined`] to answer.
    Examine(doctor::Step),
    /// Start these nodes' proxies, directly or through each other.
    Adopt(Vec<NodeSpec>),
    /// Check that this world's ranks can start, and answer [`Part::Ready`].
    Prepare(Arc<WorldSpec>),
    FilePiece {
        nodes: NodeSet,
        piece: Piece,
    },
    /// The answer to [`Up::WantsOutline`]. For a world that was spawned through PMIx, it comes unasked before `Start`.
    Outline {
        nodes: NodeSet,
        world: Arc<crate::pmix::Outline>,
    },
    /// Comes before `Start`, if any node has sent [`Up::FabricFound`].
    FabricFound,
    Start(WorldId),
    Release {
        fence: Fence,
        release: Release,
    },
    /// The answer to one [`Up::Fetch`].
    Blocks(Vec<(BlockId, Bytes)>),
    /// These ranks have ended, so a barrier that includes them can never complete.
    Departed {
        world: WorldId,
        ranks: RankSet,
    },
    /// These ranks have died, and the job goes on without them.
    Dead {
        world: WorldId,
        ranks: RankSet,
    },
    /// Every rank of this spawned world has ended, or it could not start. All that is kept for it can be freed.
    Retire(WorldId),
    /// The launcher's stdin; empty at its end.
    Stdin(Bytes),
    Signal(i32),
    /// Stop or resume every rank.
    Suspend(bool),
    /// Pauses or resumes the link timeouts, as while a debugger holds a rank.
    PauseTimeouts(bool),
    /// Each of `nodes` answers with [`Part::Answer`].
    Query {
        id: QueryId,
        nodes: NodeSet,
        query: Query,
    },
    /// Nobody waits for this query any more, so `nodes` stop working on it.
    Cancel {
        id: QueryId,
        nodes: NodeSet,
    },
    To {
        node: NodeId,
        message: Directed,
    },
    /// End every rank now, then finish as after a failure.
    Kill,
    /// Every rank has ended: deliver the last output, clean up, and answer [`Up::Done`].
    Finish {
        success: bool,
    },
}

/// A part of the files of `--stage`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Piece {
    /// A file begins; `source` is its absolute path at the launcher.
    File {
        source: OsString,
        executable: bool,
    },
    Data(Bytes),
    /// All the files have been sent. `origin` is the launcher's working directory.
    End {
        origin: OsString,
    },
}

/// A message for one node.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Directed {
    /// The name of the new world, unless it could not be started.
    Spawned {
        asker: Process,
        world: Option<String>,
    },
    Named {
        asker: Process,
        reply: NameReply,
    },
    /// Asks for the details of a rank's end, which are sent unasked only for the first few failures.
    Describe(Process),
    Pmix(crate::pmix::Message),
    Debug(ClientId, debug::Request),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Up {
    /// A share of something that merges on its way up. `nodes` have given all of theirs.
    Part {
        nodes: NodeSet,
        part: Part,
    },
    Output(Chunk),
    /// Only the first few of each kind are passed on; all show in [`Part::Ended`].
    Failed(Failure),
    /// The answer to [`Directed::Describe`].
    Described(Failure),
    /// A rank's MPI program has ended unfinalized, though not by failing, and its wrapper has yet to end.
    ProgramLeft {
        process: Process,
        fate: Fate,
    },
    /// `waiter` is in a barrier with `departed`.
    Stranded {
        waiter: Process,
        departed: Process,
    },
    Reached(Milestone),
    /// The sender may have an RDMA adapter or the like, so no rank of the job is spared the search for one.
    FabricFound,
    Fetch(Vec<BlockId>),
    /// A rank of this world has called for PMIx, whose clients ask for more than a `WorldSpec` holds.
    WantsOutline(WorldId),
    /// This node needs the files of `--stage` before it can answer [`Down::Prepare`].
    WantsFiles(NodeId),
    /// Comes once for each protocol that a world's ranks on a node begin with, if they might differ.
    FirstCall(crate::report::FirstCall),
    /// The node cannot serve its ranks, and does not know which of them is affected.
    Unserved {
        node: NodeId,
        problem: crate::Problem,
    },
    Spawn {
        asker: Process,
        request: Spawn,
    },
    Name {
        asker: Process,
        request: NameRequest,
    },
    /// A message from one node to another. It goes up to the root, which sends it down.
    To {
        node: NodeId,
        message: Directed,
    },
    /// The sender could not log in to the first of these, so the launcher is to reach them all.
    HandBack(NodeSet),
    /// The launcher itself could not reach `node`, nor so the nodes `below` it.
    Unreachable {
        node: NodeId,
        below: NodeSet,
        error: Problem,
    },
    Lost {
        node: NodeId,
        below: NodeSet,
        how: Loss,
    },
    Silent {
        node: NodeId,
        silence: Duration,
    },
    Heard {
        node: NodeId,
    },
    Text {
        node: NodeId,
        text: Bytes,
    },
    Log {
        node: NodeId,
        record: String,
    },
    Note {
        node: NodeId,
        note: HostNote,
    },
    Debug(debug::News),
    Examined(doctor::Answer),
    /// For `-profile`: how many PMI requests a node served.
    PmiRequests(u64),
    /// The last message on a link. It follows the output of the whole subtree.
    Done,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Part {
    Ready { world: WorldId, obstacles: Vec<(Obstacle, NodeSet)> },
    Fence { fence: Fence, data: Vec<Bytes> },
    Ended { world: WorldId, fates: Vec<(Fate, RankSet)>, peaks: Peaks },
    Answer { id: QueryId, answer: Answer },
}

/// A point that a node's ranks have reached, which the watch for hangs needs to know of.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Milestone {
    /// The first of them has begun `MPI_Init`.
    Initialized,
    /// One of them has begun a second MPI program.
    SecondProgram,
    /// Some have been in a barrier for [`LONG_WAIT`].
    LongWait,
    /// One of them has crashed or aborted, and its failure will be reported when its stack has been read.
    ReadingCrash,
}

/// A piece of a fence's data that was too large to broadcast.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct BlockId {
    pub table: u32,
    pub index: u32,
}

impl Down {
    pub fn class(&self) -> Class {
        match self {
            Self::Stdin(_) => Class::Input,
            Self::FilePiece { .. } => Class::Bulk,
            _ => Class::Control,
        }
    }
}

impl Message for Down {}

impl Message for Up {
    fn payload(&mut self) -> Option<&mut Bytes> {
        match self {
            Self::Output(chunk) => Some(&mut chunk.data),
            _ => None,
        }
    }
}

impl Up {
    pub fn class(&self) -> Class {
        match self {
            Self::Output(_) | Self::Done => Class::Output,
            Self::Text { .. } | Self::Log { .. } => Class::Log,
            _ => Class::Control,
        }
    }
}
