//! The format of `--events` and of `rankrun stacks --json`, for writing and for reading back.
//!
//! These types repeat the job's own, so that a rename there changes nothing here. Within a version, fields and values
//! may be added, but none may change or go. A reader therefore skips unknown fields, and takes an unknown value as
//! `Unknown`. docs/events.md describes each field.

use serde::{Deserialize, Serialize};

pub use super::launch::Launch;
pub use super::memory::{Memory, Point};

pub const VERSION: u32 = 1;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Line {
    pub version: u32,
    pub time: f64,
    #[serde(flatten)]
    pub event: Event,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "event", rename_all = "snake_case")]
pub enum Event {
    Launched(Launch),
    Waiting {
        hosts: Vec<String>,
    },
    Started {
        world: u32,
        size: u32,
        placement: Vec<Placed>,
    },
    Output {
        world: u32,
        ranks: String,
        stream: Stream,
        continues: bool,
        #[serde(flatten)]
        data: Data,
    },
    HostText {
        host: String,
        #[serde(flatten)]
        data: Data,
    },
    Log {
        host: String,
        text: String,
    },
    Ended(Ending),
    Survived {
        failure: Failure,
    },
    SpawnFailed {
        world: u32,
        rank: u32,
        cause: Cause,
    },
    Forwarded {
        signal: i32,
    },
    Silent {
        host: String,
        seconds: f64,
    },
    Heard {
        host: String,
    },
    Diagnosis {
        occasion: Occasion,
        stacks: Stacks,
    },
    Note {
        host: Option<String>,
        text: String,
    },
    Finding(Box<Finding>),
    Memory(Memory),
    Summary(Box<Summary>),
    Finished {
        status: u8,
        cause: Option<Cause>,
        report: Option<String>,
        ended: Vec<Ending>,
    },
    #[serde(other)]
    Unknown,
}

/// Declares a set of names that JSON writes in snake case, and to which a later release may add.
macro_rules! names {
    ($name:ident: $($value:ident),+) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
        #[serde(rename_all = "snake_case")]
        pub enum $name {
            $($value,)+
            #[serde(other)]
            Unknown,
        }
    };
}

names!(Severity: Error, Warning);
names!(
    FindingKind: SkippedCollective, DifferentCollectives, DifferentRoots, DifferentOperations, DifferentSignatures,
    PartlyInPlace, EarlierCollective, DifferentGroups, GroupNotSubset, Deadlock, HiddenDeadlock, Unreceived, WrongType,
    SendBufferChanged, BuffersOverlap, EpochLeftOpen, OutsideEpoch, MissingFinalize, LibraryError, ErrorReturned, Leak
);
names!(Stream: Stdout, Stderr);
names!(Stage: NoMpi, Initialized, Finalized);
names!(Agent: Itself, User, Rankrun);
names!(Link: Closed, Silent, Garbled);
names!(OutOfMemory: Logged, Counted);
names!(Occasion: Timeout, Signal, Hang, Finalize);
names!(State: Waiting, Moving, Running, Sleeping, Disk, Stopped, Hidden, Ended);
names!(
    VerdictKind: Progress, Exception, Network, NobodyWaits, OutsideMpi, IndependentCall, MissedCollective,
    DifferentCollectives, SameCollective, AllReceiving, AllSending, PartnerFinished, AllWaiting, Finalizing
);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Placed {
    pub host: String,
    pub ranks: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Data {
    Text(String),
    Base64(String),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Ending {
    pub world: u32,
    pub ranks: String,
    #[serde(flatten)]
    pub status: Status,
    pub stage: Stage,
    pub by: Agent,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Status {
    Code { code: u8 },
    Signal { signal: i32, core_dumped: bool },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Who {
    pub world: u32,
    pub rank: u32,
    pub host: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Failure {
    #[serde(flatten)]
    pub who: Who,
    pub pid: i32,
    pub seconds: f64,
    #[serde(flatten)]
    pub how: How,
    pub last_output: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub out_of_memory: Option<OutOfMemory>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub peak_memory: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub memory_limit: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub caught_signal: Option<i32>,
    /// Outermost first.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stack: Option<Vec<Frame>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "how", rename_all = "snake_case")]
pub enum How {
    Ended {
        #[serde(flatten)]
        status: Status,
        stage: Stage,
    },
    Aborted {
        code: i32,
        message: String,
    },
    BadPmi {
        problem: String,
    },
    Vanished,
    NotStarted {
        problem: String,
    },
    #[serde(other)]
    Unknown,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Cause {
    Unreachable {
        problems: Vec<HostProblem>,
    },
    NotReady {
        problems: Vec<HostProblem>,
    },
    Rank {
        failure: Failure,
    },
    Deserted {
        failure: Failure,
        waiting: Option<Who>,
    },
    HostLost {
        host: String,
        link: Link,
        below: Vec<String>,
    },
    Timeout {
        seconds: f64,
    },
    Hang {
        seconds: f64,
    },
    Signal {
        signal: i32,
    },
    Deadlock,
    ReaderGone,
    Other {
        problem: String,
    },
    #[serde(other)]
    Unknown,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct HostProblem {
    pub hosts: Vec<String>,
    pub problem: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Stacks {
    pub version: u32,
    pub verdict: Verdict,
    pub groups: Vec<Group>,
    /// Only under `--check`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pending: Option<Vec<MpiCall>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Verdict {
    pub kind: VerdictKind,
    pub looks_stuck: bool,
    #[serde(default)]
    pub text: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Group {
    pub world: u32,
    pub ranks: String,
    pub count: usize,
    pub hosts: Vec<String>,
    pub state: State,
    pub call: Option<String>,
    /// Outermost first.
    pub frames: Vec<Frame>,
    pub note: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Frame {
    pub function: Option<String>,
    pub file: Option<String>,
    pub line: Option<u32>,
    #[serde(default)]
    pub module: String,
    pub address: Option<String>,
    pub omitted_callers: u32,
}

/// Shares run from 0 to 1.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Summary {
    /// How many ranks were timed.
    pub ranks: u32,
    pub seconds: f64,
    pub mpi_share: f64,
    pub holdup: Option<Holdup>,
    /// With the most time first.
    pub sites: Vec<SiteTime>,
    /// In order, each for one rank of the first world, or for a few neighbours if it has over 1024.
    pub by_rank: Vec<RankTime>,
    /// Each between two ranks of the first world, or between groups of neighbours if it has over 64.
    pub traffic: Vec<Sent>,
    pub untimed: Vec<Untimed>,
    pub text: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Holdup {
    pub ranks: String,
    pub busiest: Who,
    pub busy_in: Option<Frame>,
    pub wait_seconds: f64,
    pub call: Option<String>,
    pub caller: Option<Frame>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SiteTime {
    pub call: String,
    pub caller: Frame,
    pub ranks: u32,
    pub calls: u64,
    /// The sum over those ranks.
    pub seconds: f64,
    pub longest_seconds: f64,
    /// Of all the ranks' time.
    pub share: f64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RankTime {
    pub ranks: String,
    pub seconds: f64,
    pub mpi_share: f64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Sent {
    pub from: String,
    pub to: String,
    pub messages: u64,
    pub bytes: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Untimed {
    pub ranks: String,
    pub reason: String,
}

/// Sets of ranks are written as a user types them, such as `0-3 1:0`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Finding {
    pub severity: Severity,
    pub kind: FindingKind,
    /// What has leaked, such as `communicator`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub object: Option<String>,
    pub ranks: String,
    pub headline: String,
    pub calls: Vec<MpiCall>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub near_misses: Vec<MpiCall>,
    /// Whether more ranks may have made the mistake.
    pub partial: bool,
    pub advice: String,
    /// All that the console shows.
    pub text: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct MpiCall {
    pub ranks: String,
    pub call: String,
    pub caller: Frame,
    /// Those that matter, in words.
    pub arguments: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub communicator: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub peers: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tag: Option<i32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub count: Option<u64>,
    /// The call in which the ranks wait for this one, which may be itself.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub awaited_in: Option<Wait>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Wait {
    pub call: String,
    pub caller: Frame,
}
