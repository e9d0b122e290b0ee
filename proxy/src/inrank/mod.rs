//! The proxy's side of the library inside a rank: loading it, and the memory that it shares with us.
//!
//! A preload would show in the environment of every wrapper and child, draw a message from the loader in a container,
//! and stop AddressSanitizer. So the library is loaded by one brief `ptrace`, into the very process that has called
//! `MPI_Init`. A process for which that is impossible, or not known to be safe, runs on without the library.

mod call;
mod link_map;
mod load;
mod shared_file;

use std::collections::{BTreeMap, VecDeque};

use rankrun_pmi::{Process, WorldId};
use rankrun_protocol::{Instant, Pid};
use tracing::debug;

pub use self::link_map::LinkMap;
use self::load::{Load, Progress};
use self::shared_file::SharedMemory;
use crate::sys::ptrace::Stop;

pub type Variables = Vec<(&'static str, String)>;

/// What the library is to do in one rank.
#[derive(Debug)]
pub struct Request {
    /// Whether to hook the polls, so that the rank yields while [`InRank::set_yields`] says so.
    pub may_yield: bool,
    /// Variables to remove from the environment.
    pub withdrawn: Variables,
    /// Variables that only Open MPI and libfabric are to see.
    pub supplied: Variables,
}

impl Request {
    pub fn is_empty(&self) -> bool {
        !self.may_yield && self.withdrawn.is_empty() && self.supplied.is_empty()
    }
}

/// The library in each of this node's ranks that has it. Nothing here waits: the loop passes on each stop.
#[derive(Default)]
pub struct InRank {
    loading: BTreeMap<Process, Load>,
    loaded: BTreeMap<Process, SharedMemory>,
    finished: VecDeque<Process>,
    yields: bool,
}

impl InRank {
    /// Begins loading, unless it returns false. The rank must get no PMI reply until [`poll`](Self::poll) names it.
    pub fn load(&mut self, process: Process, pid: Pid, link_map: LinkMap, request: Request, now: Instant) -> bool {
        let Some(load) = Load::new(pid, link_map, request, now) else { return false };
        self.loading.insert(process, load);
        true
    }

    /// Tells every rank whether to yield when it waits.
    pub fn set_yields(&mut self, yields: bool) {
        if std::mem::replace(&mut self.yields, yields) != yields {
            for memory in self.loaded.values() {
                memory.set_yields(yields);
            }
        }
    }

    /// Takes any status from `waitpid`. Returns true for a stop that was ours, which no one else must act on.
    pub fn handle_wait(&mut self, thread: Pid, status: i32, now: Instant) -> bool {
        let traced = self.loading.iter_mut().find(|(_, load)| load.traced_thread() == Some(thread));
        let Some((&process, load)) = traced else { return false };
        let stop = Stop::of(status);
        let progress = stop.map_or(Progress::LeftAlone("it has ended"), |stop| load.handle_stop(stop, now));
        self.record(process, progress);
        stop.is_some()
    }

    /// The next rank that we have finished with, whether or not it has the library now.
    pub fn poll(&mut self, now: Instant) -> Option<Process> {
        let due = self.loading.iter_mut().filter(|(_, load)| load.deadline().is_some_and(|at| at <= now));
        let steps: Vec<_> = due.map(|(&process, load)| (process, load.seek_thread(now))).collect();
        for (process, progress) in steps {
            self.record(process, progress);
        }
        self.finished.pop_front()
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        self.loading.values().filter_map(Load::deadline).min()
    }

    pub fn is_in_use(&self) -> bool {
        !self.loading.is_empty() || !self.loaded.is_empty()
    }

    /// Forgets a world whose ranks have all ended.
    pub fn retire(&mut self, world: WorldId) {
        self.loading.retain(|process, _| process.world != world);
        self.loaded.retain(|process, _| process.world != world);
        self.finished.retain(|process| process.world != world);
    }

    fn record(&mut self, process: Process, progress: Progress) {
        match progress {
            Progress::Pending => return,
            Progress::LeftAlone(reason) => debug!(%process, reason, "left a rank without the library"),
            Progress::Loaded(memory) => {
                memory.set_yields(self.yields);
                self.loaded.insert(process, memory);
            }
        }
        self.loading.remove(&process);
        self.finished.push_back(process);
    }
}
