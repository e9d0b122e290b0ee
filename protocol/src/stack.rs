//! Stacks as they travel to the launcher: equal ones once, under their ranks.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use rankrun_pmi::Process;
use serde::{Deserialize, Serialize};

use crate::Ranks;
use crate::evidence::Evidence;

/// Asks each node for a series of snapshots of its ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Request {
    pub samples: u8,
    /// From the end of one sample to the start of the next.
    pub interval: Duration,
    /// How long a sample waits for a thread to stop.
    pub patience: Duration,
    /// After this long a node answers with the samples that it has, if it has any.
    pub limit: Duration,
}

/// The answer to a [`Request`], oldest snapshot first.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Samples(pub Vec<Snapshot>);

impl Samples {
    /// Adds another node's answer to the same request.
    pub fn merge(&mut self, other: Self) {
        if self.0.len() < other.0.len() {
            self.0.resize_with(other.0.len(), Snapshot::default);
        }
        for (ours, theirs) in self.0.iter_mut().zip(other.0) {
            for (sight, ranks) in theirs.sights {
                ours.sights.entry(sight).or_default().merge(&ranks);
            }
            ours.advanced.merge(&theirs.advanced);
            ours.evidence.merge(theirs.evidence);
        }
    }
}

/// Where ranks were at one moment.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Snapshot {
    pub sights: BTreeMap<Sight, Ranks>,
    /// Ranks that got on since their previous sample, though they may be in the same MPI call:
    /// it has returned, their callers' variables have changed, or another of their threads is computing.
    pub advanced: Ranks,
    /// A node adds this to the last snapshot of its answer.
    pub evidence: Evidence,
}

impl Snapshot {
    pub fn add(&mut self, process: Process, sight: Sight) {
        self.sights.entry(sight).or_default().insert(process);
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Sight {
    Stack(Stack),
    Hidden(Hidden),
    Ended,
}

/// Why a living rank has no stack to show.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Hidden {
    /// The kernel refused ptrace. `yama` is its `ptrace_scope`, where that explains it.
    Forbidden {
        yama: Option<u8>,
    },
    /// A program of this name is attached already.
    Traced {
        by: String,
    },
    /// The process's stack is valgrind's own.
    Valgrind,
    /// It did not stop in time, as when it waits for a file server.
    Unresponsive,
    /// Its node's answer did not come in time. The launcher adds this.
    Unanswered,
    Failed {
        problem: String,
    },
}

/// The program's part of a stack. Frames within MPI and the C library are left out, since they
/// differ between ranks that are doing the same thing.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Stack {
    /// Outermost first.
    pub frames: Vec<Frame>,
    /// The library function that the last frame called, such as `MPI_Recv` or `sleep`.
    pub call: Option<String>,
    pub activity: Activity,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Activity {
    Mpi,
    Running,
    Sleeping,
    /// In an uninterruptible wait, usually for a file.
    Disk,
    /// By a signal such as SIGSTOP.
    Stopped,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Frame {
    pub function: Option<String>,
    pub source: Option<Source>,
    /// The name of the program or library, without its directory.
    pub module: String,
    /// The address within the module, for a frame that has no source line.
    pub address: Option<u64>,
    pub part: Part,
    /// How many of the frames that led to this one were left out of a very deep stack.
    pub omitted: u32,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Source {
    /// Without its directory.
    pub file: String,
    pub line: u32,
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.file, self.line)
    }
}

/// Whose code a frame is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Part {
    /// The user's, and any library that is neither of the others.
    #[default]
    Program,
    Mpi,
    /// The C library and the languages' own.
    Runtime,
}

/// What `--backtrace` learnt about a rank that failed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Backtrace {
    Taken(Crash),
    /// The rank could not be followed.
    Hidden(Hidden),
    /// It was let go for a debugger.
    LetGo,
    /// It ended before `MPI_Init` or after it was let go at `MPI_Finalize`, or of a signal that is no crash.
    Missed,
}

/// The thread that ended its process.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Crash {
    /// Innermost first. Signal handlers that ran after the fault are left out.
    pub frames: Vec<Frame>,
    /// The signal that began it; `None` if the thread called `exit` with a non-zero code, or aborted in MPI.
    pub signal: Option<i32>,
    /// The memory that it failed to reach.
    pub address: Option<u64>,
    pub stack_overflow: bool,
    /// The thread's id, unless it is the main one.
    pub thread: Option<u32>,
}

#[cfg(test)]
mod tests {
    use rankrun_pmi::{Rank, WorldId};

    use super::*;

    #[test]
    fn equal_sights_of_two_nodes_merge_sample_by_sample() {
        let node = |rank, sights: &[Sight]| {
            let snapshot = |sight: &Sight| {
                let mut snapshot = Snapshot::default();
                snapshot.add(Process { world: WorldId(0), rank: Rank(rank) }, sight.clone());
                snapshot
            };
            let sent = postcard::to_stdvec(&Samples(sights.iter().map(snapshot).collect())).unwrap();
            postcard::from_bytes::<Samples>(&sent).unwrap()
        };
        let valgrind = Sight::Hidden(Hidden::Valgrind);
        let mut merged = Samples::default();
        merged.merge(node(0, &[valgrind.clone(), valgrind.clone()]));
        merged.merge(node(1, &[valgrind, Sight::Ended]));
        let sets = |snapshot: &Snapshot| snapshot.sights.values().map(Ranks::to_string).collect::<Vec<_>>();
        assert_eq!(merged.0.iter().map(sets).collect::<Vec<_>>(), [vec!["0-1"], vec!["0", "1"]]);
    }
}
