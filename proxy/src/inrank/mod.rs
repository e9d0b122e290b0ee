//! The proxy's side of the library inside a rank: loading it, and the memory that it shares with us.
//!
//! A preload would show in the environment of every wrapper and child, draw a message from the loader in a container,
//! and stop AddressSanitizer. So the library is loaded by one brief `ptrace`, into the very process that has called
//! `MPI_Init`. A process for which that is impossible, or not known to be safe, runs on without the library.

mod call;
mod entry;
mod link_map;
mod load;
mod shared_file;

use std::collections::{BTreeMap, HashSet, VecDeque};
use std::path::PathBuf;

use rankrun_inrank::SocketName;
use rankrun_pmi::{Process, WorldId};
use rankrun_protocol::calls::Unobserved;
use rankrun_protocol::{Instant, Pid};
use tracing::debug;

use self::entry::{Arrival, RunToEntry};
pub use self::link_map::LinkMap;
use self::load::{Load, Progress};
use self::shared_file::SharedMemory;
pub use self::shared_file::SharedRecords;
use crate::sys::proc;
use crate::sys::ptrace::Stop;

pub type Variables = Vec<(&'static str, String)>;

/// What the library is to do in one rank.
#[derive(Debug, Default)]
pub struct Request {
    /// Whether to record its MPI calls.
    pub observes: bool,
    /// Whether to hook the polls, so that the rank yields while [`InRank::set_yields`] says so.
    pub may_yield: bool,
    /// Variables to remove from the environment.
    pub withdrawn: Variables,
    /// Variables that only Open MPI and libfabric are to see.
    pub supplied: Variables,
    /// Where to call before a crash or an abort.
    pub crash_socket: Option<SocketName>,
}

impl Request {
    pub fn is_empty(&self) -> bool {
        !self.observes
            && !self.may_yield
            && self.withdrawn.is_empty()
            && self.supplied.is_empty()
            && self.crash_socket.is_none()
    }
}

/// A rank that we have finished with, whether or not it has the library now.
pub struct Finished {
    pub process: Process,
    pub pid: Pid,
    /// It means nothing unless the request was to observe.
    pub records: Result<SharedRecords, Unobserved>,
}

/// The library in each of this node's ranks that has it. Nothing here waits: the loop passes on each stop.
#[derive(Default)]
pub struct InRank {
    /// Ranks that start under gdb, on their way to their entry points.
    approaching: BTreeMap<Process, (RunToEntry, Request)>,
    /// Those that gdb can have now, with or without the library.
    ready_for_gdb: VecDeque<(Process, Pid)>,
    /// What has come of their loading, until they call `MPI_Init`.
    loaded_early: BTreeMap<Process, Finished>,
    loading: BTreeMap<Process, Load>,
    loaded: BTreeMap<Process, SharedMemory>,
    finished: VecDeque<Finished>,
    yields: bool,
    /// The executables that have sent a request with no MPI library loaded.
    without_mpi: HashSet<(WorldId, PathBuf)>,
}

impl InRank {
    /// What the process has loaded, if an MPI library is among that. Call when it has sent its first request.
    pub fn link_map(&mut self, world: WorldId, pid: Pid) -> Result<LinkMap, Unobserved> {
        // The kernel hides this from those who may not trace the process.
        let program = (world, proc::executable(pid).ok_or(Unobserved::CannotTrace)?);
        if self.without_mpi.contains(&program) {
            return Err(Unobserved::NoSharedMpi);
        }
        let link_map = LinkMap::read(pid).filter(LinkMap::has_mpi);
        if link_map.is_none() {
            proc::Memory::open(pid).map_err(|_| Unobserved::CannotTrace)?;
            self.without_mpi.insert(program);
        }
        link_map.ok_or(Unobserved::NoSharedMpi)
    }

    /// Begins loading, unless it returns false. The rank must get no PMI reply until [`poll`](Self::poll) names it.
    pub fn load(&mut self, process: Process, pid: Pid, link_map: LinkMap, request: Request, now: Instant) -> bool {
        let Some(load) = Load::new(pid, link_map, request, now) else { return false };
        self.loading.insert(process, load);
        true
    }

    /// Begins loading into a rank that is held at its `exec`, unless it returns false.
    /// [`poll_for_gdb`](Self::poll_for_gdb) names the rank when it is stopped and untraced again.
    pub fn load_for_gdb(&mut self, process: Process, pid: Pid, request: Request) -> bool {
        let Some(run) = RunToEntry::begin(pid) else { return false };
        self.approaching.insert(process, (run, request));
        true
    }

    pub fn poll_for_gdb(&mut self) -> Option<(Process, Pid)> {
        self.ready_for_gdb.pop_front()
    }

    /// Call when `pid` has sent its first request. `None` unless it has had the library since its start.
    pub fn take_loaded_early(&mut self, process: Process, pid: Pid) -> Option<Finished> {
        let has_library = || LinkMap::read(pid).is_some_and(|mut map| map.has_our_library());
        self.loaded_early.remove(&process).filter(|early| early.pid == pid && has_library())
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
        let stop = Stop::of(status);
        if let Some((&process, _)) = self.approaching.iter().find(|(_, (run, _))| run.pid == thread) {
            self.approach(process, stop, now);
            return stop.is_some();
        }
        let traced = self.loading.iter_mut().find(|(_, load)| load.traced_thread() == Some(thread));
        let Some((&process, load)) = traced else { return false };
        let progress = stop.map_or(Progress::LeftAlone(Unobserved::Ended), |stop| load.handle_stop(stop, now));
        self.record(process, progress);
        stop.is_some()
    }

    /// Call in each turn of the loop, until it is `None`.
    pub fn poll(&mut self, now: Instant) -> Option<Finished> {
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

    pub fn is_in(&self, process: Process) -> bool {
        self.loaded.contains_key(&process)
    }

    pub fn is_in_use(&self) -> bool {
        !self.loading.is_empty() || !self.loaded.is_empty()
    }

    /// Forgets a world whose ranks have all ended.
    pub fn retire(&mut self, world: WorldId) {
        self.loading.retain(|process, _| process.world != world);
        self.loaded_early.retain(|process, _| process.world != world);
        self.loaded.retain(|process, _| process.world != world);
        self.without_mpi.retain(|(own, _)| *own != world);
        self.finished.retain(|finished| finished.process.world != world);
    }

    fn approach(&mut self, process: Process, stop: Option<Stop>, now: Instant) {
        let Some((mut run, request)) = self.approaching.remove(&process) else { return };
        let load = match stop.map(|stop| run.handle_stop(stop)) {
            Some(Arrival::NotYet) => {
                self.approaching.insert(process, (run, request));
                return;
            }
            Some(Arrival::At(thread)) => Load::at_entry(thread, request, now),
            Some(Arrival::GivenUp) => Err(Unobserved::CannotLoad),
            None => Err(Unobserved::Ended),
        };
        match load {
            Ok((load, progress)) => {
                self.loading.insert(process, load);
                self.record(process, progress);
            }
            Err(Unobserved::Ended) => {}
            Err(reason) => {
                debug!(%process, ?reason, "left a rank without the library");
                self.ready_for_gdb.push_back((process, run.pid));
            }
        }
    }

    fn record(&mut self, process: Process, progress: Progress) {
        let records = match progress {
            Progress::Pending => return,
            Progress::LeftAlone(reason) => {
                debug!(%process, ?reason, "left a rank without the library");
                Err(reason)
            }
            Progress::Loaded(mut memory, installed) => {
                memory.set_yields(self.yields);
                let records = memory.records.take().filter(|_| installed & rankrun_inrank::hooks::CALLS != 0);
                self.loaded.insert(process, memory);
                records.ok_or(Unobserved::CannotHook)
            }
        };
        let Some(load) = self.loading.remove(&process) else { return };
        let finished = Finished { process, pid: load.pid, records };
        if !load.is_for_gdb {
            self.finished.push_back(finished);
        } else if !matches!(finished.records, Err(Unobserved::Ended)) {
            self.ready_for_gdb.push_back((process, load.pid));
            self.loaded_early.insert(process, finished);
        }
    }
}
