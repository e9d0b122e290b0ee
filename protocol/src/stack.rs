//! Stacks as they travel to the launcher: equal ones once, under their ranks.

mod calls;
mod fatal;
mod paths;

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use rankrun_pmi::Process;
use serde::{Deserialize, Serialize};

pub use self::calls::{CallSite, MpiEntry, call_site, mpi_entry};
pub use self::fatal::Fatal;
pub use self::paths::shorten_paths;
use crate::evidence::Evidence;
pub use crate::symbol::Part;
use crate::{Pid, Ranks};

/// Asks each node for a series of snapshots of its ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Request {
    pub samples: u8,
    /// From the end of one sample to the start of the next.
    pub interval: Duration,
    /// How long a sample waits for a thread to stop.
    pub stop_timeout: Duration,
    /// After this long a node answers with the samples that it has. If it has none, it waits a third longer.
    pub limit: Duration,
    /// Progress is counted from the previous request that had this set, and the ranks' calls stay watched until the next.
    pub continues: bool,
}

/// The answer to a [`Request`], oldest snapshot first.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Samples(pub Vec<Snapshot>);

impl Samples {
    /// Cuts the paths of source files down to what tells them apart. Call it once every node's answer is in.
    pub fn shorten_paths(&mut self) {
        let mut all: Vec<Vec<_>> =
            self.0.iter_mut().map(|it| std::mem::take(&mut it.samples).into_iter().collect()).collect();
        let mut frames = Vec::new();
        for (sample, _) in all.iter_mut().flatten() {
            if let RankSample::Stack(stack) = sample {
                frames.extend(&mut stack.frames);
                frames.extend(stack.locked_threads.iter_mut().flat_map(|thread| &mut thread.frames));
            }
        }
        shorten_paths(frames);
        for (snapshot, samples) in self.0.iter_mut().zip(all) {
            snapshot.samples = samples.into_iter().collect();
        }
    }

    /// Adds another node's answer to the same request.
    pub fn merge(&mut self, other: Self) {
        if self.0.len() < other.0.len() {
            self.0.resize_with(other.0.len(), Snapshot::default);
        }
        for (ours, theirs) in self.0.iter_mut().zip(other.0) {
            for (sample, ranks) in theirs.samples {
                ours.samples.entry(sample).or_default().merge(&ranks);
            }
            ours.advanced.merge(&theirs.advanced);
            ours.evidence.merge(theirs.evidence);
            ours.unverified.merge(&theirs.unverified);
        }
    }
}

/// Where ranks were at one moment.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Snapshot {
    pub samples: BTreeMap<RankSample, Ranks>,
    /// Ranks in MPI that have made progress since the previous sample, though they may be in the same call again:
    /// it has returned, its callers' variables have changed, or another of their threads is computing.
    pub advanced: Ranks,
    /// Ranks in MPI that may have done so unseen: they poll, or no breakpoint has watched their call all that time.
    pub unverified: Ranks,
    /// A node adds this to the last snapshot of its answer.
    pub evidence: Evidence,
}

impl Snapshot {
    pub fn add(&mut self, process: Process, sample: RankSample) {
        self.samples.entry(sample).or_default().insert(process);
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum RankSample {
    Stack(Stack),
    NoStack(NoStack),
    Ended,
}

/// Why a living rank has no stack to show.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum NoStack {
    CannotTrace(CannotTrace),
    /// The process's stack is valgrind's own.
    Valgrind,
    /// It did not stop in time, as when it waits for a file server.
    Unresponsive,
    /// Its node's answer did not come in time. The launcher adds this.
    Unanswered,
    Unreadable(ReadFailure),
}

/// Why neither we nor a debugger can attach to a process.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum CannotTrace {
    /// The kernel refuses `ptrace`. `yama` is its `ptrace_scope`, if it has one.
    Forbidden { yama: Option<u8> },
    /// This program is attached already.
    Traced { by: String },
}

/// What went wrong with the process that reads symbols and memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum ReadFailure {
    NotStarted,
    /// It crashed, or ran out of memory.
    Died,
    TimedOut,
    /// The rank's memory could not be opened, with this `errno`.
    Os(i32),
}

/// The program's part of a stack. Frames within MPI and the C library are left out, since they
/// differ between ranks that are doing the same thing.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Stack {
    /// Innermost first.
    pub frames: Vec<Frame>,
    /// The library function that the innermost frame called, such as `MPI_Recv` or `sleep`.
    pub call: Option<String>,
    pub activity: Activity,
    /// Where the rank's other threads wait for locks. Empty while any of its threads computes.
    pub locked_threads: Vec<Stack>,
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
    /// A node's samples have the whole path, until [`shorten_paths`] cuts it.
    pub file: String,
    pub line: u32,
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.file, self.line)
    }
}

/// How long a crashed rank is kept from dying while its symbols are read.
pub const CRASH_READING_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(20);

/// What was learnt by tracing a rank that failed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Backtrace {
    Taken(Crash),
    /// The rank could not be followed.
    NoStack(NoStack),
    /// It was let go for a debugger.
    LetGo,
    /// It ended before `MPI_Init` or after it was let go at `MPI_Finalize`, or of a signal that is no crash.
    Missed,
}

/// The thread that ended its process.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Crash {
    /// Innermost first. Signal handlers that ran after the fault are left out.
    pub frames: Vec<Frame>,
    /// The signal that began it; `None` if the thread called `exit` with a non-zero code, or aborted in MPI.
    pub signal: Option<i32>,
    /// The memory that it failed to reach.
    pub address: Option<u64>,
    pub stack_overflow: bool,
    /// The thread's id, unless it is the main one.
    #[serde(with = "crate::pid::optional")]
    pub thread: Option<Pid>,
}

/// Whether a followed rank's stack is taken when this signal is about to kill it.
pub fn is_crash_signal(signal: i32) -> bool {
    use nix::libc::{SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGSEGV, SIGSYS, SIGTRAP};
    [SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGABRT, SIGTRAP, SIGSYS].contains(&signal)
}

#[cfg(test)]
mod tests {
    use rankrun_pmi::{Rank, WorldId};

    use super::*;

    #[test]
    fn equal_samples_of_two_nodes_merge_sample_by_sample() {
        let node = |rank, samples: &[RankSample]| {
            let snapshot = |sample: &RankSample| {
                let mut snapshot = Snapshot::default();
                snapshot.add(Process { world: WorldId(0), rank: Rank(rank) }, sample.clone());
                snapshot
            };
            let sent = postcard::to_stdvec(&Samples(samples.iter().map(snapshot).collect())).unwrap();
            postcard::from_bytes::<Samples>(&sent).unwrap()
        };
        let valgrind = RankSample::NoStack(NoStack::Valgrind);
        let mut merged = Samples::default();
        merged.merge(node(0, &[valgrind.clone(), valgrind.clone()]));
        merged.merge(node(1, &[valgrind, RankSample::Ended]));
        let sets = |snapshot: &Snapshot| snapshot.samples.values().map(Ranks::to_string).collect::<Vec<_>>();
        assert_eq!(merged.0.iter().map(sets).collect::<Vec<_>>(), [vec!["0-1"], vec!["0", "1"]]);
    }
}
