//! One rank's line in the table of `rankrun top`, and the table's order.

use std::cmp::Reverse;

use rankrun_pmi::{Index, NodeId, Process, RangeSet};
use serde::{Deserialize, Serialize};

use crate::stack::{Activity, Frame, NoStack, Stack};

/// A part of some time, in ten-thousandths. The use of CPUs can be more than [`Share::ALL`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Share(pub u32);

impl Share {
    pub const ALL: Self = Self(10_000);

    pub const fn percent(percent: u8) -> Self {
        Self(percent as u32 * 100)
    }

    pub fn of(part: u64, whole: u64) -> Self {
        let share = u128::from(part) * u128::from(Self::ALL.0) / u128::from(whole.max(1));
        Self(share.try_into().unwrap_or(u32::MAX))
    }

    /// Rounded, and at most 100.
    pub fn as_percent(self) -> u8 {
        ((self.min(Self::ALL).0 + 50) / 100) as u8
    }

    pub fn as_fraction(self) -> f64 {
        f64::from(self.0) / f64::from(Self::ALL.0)
    }
}

/// A CPU as the kernel numbers it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Cpu(pub u32);

pub type Cpus = RangeSet<Cpu>;

impl Index for Cpu {
    fn from_index(index: u32) -> Self {
        Self(index)
    }

    fn index(self) -> u32 {
        self.0
    }
}

/// A place in the program at which time is spent.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Site {
    pub in_mpi: bool,
    /// The MPI function, or the library function in which the thread sleeps.
    pub call: Option<String>,
    /// The program's innermost frame.
    pub frame: Option<Frame>,
}

impl Site {
    /// Time in `sin` or `memcpy` counts for the function that called it.
    pub fn of(stack: &Stack) -> Self {
        let in_mpi = stack.activity == Activity::Mpi;
        let mut frame = stack.frames.first().map(|frame| Frame { omitted: 0, ..frame.clone() });
        if let Some(frame) = frame.as_mut().filter(|frame| !in_mpi || frame.function.is_some()) {
            frame.address = None;
        }
        let is_computing = stack.activity == Activity::Running && frame.is_some();
        Self { in_mpi, call: stack.call.clone().filter(|_| !is_computing), frame }
    }

    /// Adds up the weights of equal sites, and puts the heaviest first. The lines at which one function computes
    /// become one site, which has the heaviest of those lines.
    pub fn hottest(mut sites: Vec<(Self, u64)>) -> Vec<(Self, u64)> {
        let absorb = |is_same: bool, weight: u64, kept: &mut u64| {
            if is_same {
                *kept = kept.saturating_add(weight);
            }
            is_same
        };
        sites.sort();
        sites.dedup_by(|next, kept| absorb(next.0 == kept.0, next.1, &mut kept.1));
        sites.sort_by(|a, b| (a.0.identity(), Reverse(a.1)).cmp(&(b.0.identity(), Reverse(b.1))));
        sites.dedup_by(|next, kept| absorb(next.0.identity() == kept.0.identity(), next.1, &mut kept.1));
        sites.sort_by_key(|(_, weight)| Reverse(*weight));
        sites
    }

    /// The call, or else the function, or else the file that has no symbols.
    pub fn name(&self) -> Option<&str> {
        let function = || self.frame.as_ref().map(|frame| frame.function.as_deref().unwrap_or(&frame.module));
        self.call.as_deref().or(self.in_mpi.then_some("MPI")).or_else(function)
    }

    fn identity(&self) -> impl Ord + '_ {
        let is_call = self.in_mpi || self.call.is_some();
        let frame = self.frame.as_ref().map(|frame| {
            let source = frame.source.as_ref().map(|source| (&source.file, is_call.then_some(source.line)));
            (&frame.function, &frame.module, frame.address, source)
        });
        (self.in_mpi, &self.call, frame)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum State {
    /// It has not been sampled yet.
    #[default]
    Unknown,
    InMpi,
    Running,
    Sleeping,
    Disk,
    /// By a signal or a debugger.
    Stopped,
    Hidden(NoStack),
    /// It is past `MPI_Finalize`, where it is not sampled.
    Finalized,
    Ended,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Row {
    pub process: Process,
    pub node: NodeId,
    /// Its index among all ranks on its node.
    pub place: u32,
    pub state: State,
    pub samples: u32,
    pub in_mpi: Option<Share>,
    /// Where its latest sample found it.
    pub now: Option<Site>,
    /// Where it spends most of its time outside MPI.
    pub work: Option<Site>,
    pub resident_bytes: u64,
    /// In bytes a second, if its memory keeps growing.
    pub growth: Option<u64>,
    pub threads: u32,
    /// The processor time that its threads get together.
    pub cpu: Share,
    /// How long its worst-off thread is ready to run, and has to wait for a CPU.
    pub queued: Share,
    /// The CPUs on which it may run.
    pub cpus: Cpus,
}

impl Row {
    /// A rank of which nothing is known yet.
    pub fn new(process: Process, node: NodeId, place: u32) -> Self {
        let (state, samples, in_mpi, now, work, resident_bytes, growth, threads, cpu, queued, cpus) =
            Default::default();
        Self {
            process,
            node,
            place,
            state,
            samples,
            in_mpi,
            now,
            work,
            resident_bytes,
            growth,
            threads,
            cpu,
            queued,
            cpus,
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Column {
    Rank,
    Host,
    State,
    #[default]
    Mpi,
    Memory,
    Threads,
    Cpu,
    Cpus,
    Function,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Sort {
    pub column: Column,
    pub descending: bool,
}

/// A row's place in the table, the smallest first. No two rows have the same.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct SortKey {
    /// Rows without a value come last in both directions.
    is_missing: bool,
    value: Vec<u8>,
    process: Process,
}

impl Sort {
    pub fn key(self, row: &Row) -> SortKey {
        let number = |number: u64| Some(number.to_be_bytes().to_vec());
        let value = match self.column {
            Column::Rank => number(u64::from(row.process.world.0) << 32 | u64::from(row.process.rank.0)),
            Column::Host => number(row.node.0.into()),
            Column::State => number(row.state.order()),
            Column::Mpi => row.in_mpi.and_then(|share| number(share.as_percent().into())),
            Column::Memory => number(row.resident_bytes),
            Column::Threads => number(row.threads.into()),
            Column::Cpu => number(row.cpu.0.into()),
            Column::Cpus => row.cpus.first().and_then(|cpu| number(cpu.0.into())),
            // The final zero keeps a name apart from a longer one that begins with it, also when it is inverted.
            Column::Function => row.now.as_ref().and_then(Site::name).map(|name| [name.as_bytes(), &[0]].concat()),
        };
        let is_missing = value.is_none();
        let mut value = value.unwrap_or_default();
        if self.descending {
            value.iter_mut().for_each(|byte| *byte = !*byte);
        }
        SortKey { is_missing, value, process: row.process }
    }
}

impl State {
    /// The states that are likelier to hold a job up come first.
    fn order(&self) -> u64 {
        match self {
            Self::Stopped => 0,
            Self::Disk => 1,
            Self::Sleeping => 2,
            Self::Running => 3,
            Self::InMpi => 4,
            Self::Hidden(_) => 5,
            Self::Unknown => 6,
            Self::Finalized => 7,
            Self::Ended => 8,
        }
    }
}
