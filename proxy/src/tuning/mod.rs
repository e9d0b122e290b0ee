//! The defaults that make an MPI library faster without changing what it computes. `--no-tuning` turns them off.
//!
//! Waiting ranks yield on a crowded host, and the library is spared those parts of its start that can have no effect.
//! Where we cannot be sure of that, or user or site have set the parameter, the rank is left alone.
//!
//! MPICH's barriers inside `MPI_Init` still spin, for a few scheduler ticks each. Open MPI and Intel MPI choose how to
//! wait when they start, so their ranks go on spinning in blocking calls if spawned ranks crowd the host later. The
//! search for CPUs, memory and PCI devices is never shortened, so a program sees the same topology.

mod devices;
mod libfabric;
mod open_mpi;
mod variables;

use std::cell::OnceCell;
use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rankrun_pmi::{Process, WorldId};
use rankrun_protocol::Pid;
use rankrun_protocol::message::Up;
use rankrun_protocol::spec::{Settings, WorldSpec, Yield};
use tracing::debug;

use self::open_mpi::OpenMpi;
use crate::inrank::{LinkMap, Request, Variables};
use crate::outbox::Outbox;
use crate::ranks::Ranks;
use crate::sys::proc;
use crate::wireup::Program;

/// For each world call [`prepare`](Self::prepare), and for each of its ranks [`variables`](Self::variables) as it starts
/// and [`request`](Self::request) when it begins `MPI_Init`.
pub struct Tuning {
    settings: Arc<Settings>,
    cpus: OnceCell<usize>,
    has_checked_devices: bool,
    /// Some host of the job may have a network that needs the search.
    job_has_fabric: bool,
    worlds: BTreeMap<WorldId, World>,
    open_mpi: OpenMpi,
}

struct World {
    spec: Arc<WorldSpec>,
    /// Whether its ranks yield from their start.
    yields: bool,
    /// By segment.
    variables: HashMap<usize, Variables>,
    /// Whether an executable may spawn ranks, and so make the host crowded later.
    may_spawn: HashMap<PathBuf, bool>,
}

impl Tuning {
    pub fn new(settings: Arc<Settings>) -> Self {
        Self {
            settings,
            cpus: OnceCell::new(),
            has_checked_devices: false,
            job_has_fabric: false,
            worlds: BTreeMap::new(),
            open_mpi: OpenMpi::default(),
        }
    }

    /// Call before the world is reported ready, so that the launcher hears of a device before it starts the world.
    pub fn prepare(&mut self, spec: &Arc<WorldSpec>, programs: &[Program<'_>], ranks: &Ranks, outbox: &mut Outbox) {
        let shortens_start = self.settings.tuning.shortens_start;
        if shortens_start && (spec.placement.nodes().len() > 1 || spec.parent.is_some()) {
            self.check_devices(outbox);
        }
        let yields = self.yields(ranks.unfinished() + spec.placement.ranks_on(outbox.node()).len());
        let mut by_segment = HashMap::new();
        for program in programs.iter().filter(|_| yields || shortens_start) {
            let directory = Path::new(spec.segments[program.segment].directory.as_deref().unwrap_or_default());
            let linked = variables::Program::new(program.path, directory, program.environment);
            let mut variables = if yields { linked.yielding() } else { Variables::new() };
            // A tool in front of the program may bring threads of its own.
            if shortens_start && self.settings.wrappers.is_empty() {
                variables.extend(linked.without_ucx_grace());
            }
            debug!(world = %spec.id, yields, ?variables, "tuned");
            by_segment.insert(program.segment, variables);
        }
        let world = World { spec: spec.clone(), yields, variables: by_segment, may_spawn: HashMap::new() };
        self.worlds.insert(spec.id, world);
    }

    /// The launcher says that another host has such a device.
    pub fn handle_fabric_found(&mut self) {
        self.job_has_fabric = true;
    }

    /// Whether the world's ranks yield from their start. They must then share a session: Linux may schedule each session
    /// as a group (`sched_autogroup_enabled`), and a yield only favours others of the same group.
    pub fn starts_yielding(&self, world: WorldId) -> bool {
        self.worlds.get(&world).is_some_and(|world| world.yields)
    }

    /// What the rank is to start with.
    pub fn variables(&self, process: Process) -> Variables {
        let of_segment = |world: &World| world.variables.get(&world.spec.segment_of(process.rank)?).cloned();
        self.worlds.get(&process.world).and_then(of_segment).unwrap_or_default()
    }

    /// Whether the library inside a rank may be needed.
    pub fn is_on(&self) -> bool {
        self.settings.tuning.yields != Yield::Never || self.settings.tuning.shortens_start
    }

    /// What that library is to do in the process `pid`, which has sent its first request.
    pub fn request(
        &mut self,
        process: Process,
        pid: Pid,
        link_map: &mut LinkMap,
        ranks: &Ranks,
        outbox: &mut Outbox,
    ) -> Request {
        // Open MPI yields by itself, when it is told at its start that the host is oversubscribed.
        let may_yield = !OpenMpi::is_in(link_map) && self.may_yield(process.world, pid, link_map, ranks);
        let supplied = if self.settings.tuning.shortens_start { self.exclusions(pid, link_map, outbox) } else { None };
        let (withdrawn, supplied) = (self.variables(process), supplied.unwrap_or_default());
        Request { may_yield, withdrawn, supplied, ..Request::default() }
    }

    /// Forgets a world whose ranks have all ended.
    pub fn retire(&mut self, world: WorldId) {
        self.worlds.remove(&world);
    }

    /// The variables that keep the process's library from searching for a network that no host has.
    fn exclusions(&mut self, pid: Pid, link_map: &mut LinkMap, outbox: &mut Outbox) -> Option<Variables> {
        self.check_devices(outbox);
        if self.job_has_fabric {
            None
        } else if OpenMpi::is_in(link_map) {
            self.open_mpi.exclusions(pid, link_map)
        } else {
            Some(vec![libfabric::exclusion(pid, link_map)?])
        }
    }

    fn check_devices(&mut self, outbox: &mut Outbox) {
        if !std::mem::replace(&mut self.has_checked_devices, true) && devices::may_have_fabric(Path::new("/")) {
            self.job_has_fabric = true;
            outbox.push(Up::FabricFound);
        }
    }

    /// A rank can be given the library only in `MPI_Init`, so one that may crowd its host later gets it too.
    fn may_yield(&mut self, world: WorldId, pid: Pid, link_map: &mut LinkMap, ranks: &Ranks) -> bool {
        if self.yields(ranks.unfinished()) {
            return true;
        }
        let world = self.worlds.get_mut(&world).filter(|_| self.settings.tuning.yields == Yield::WhenCrowded);
        let Some((world, executable)) = world.zip(proc::executable(pid)) else { return false };
        *world.may_spawn.entry(executable).or_insert_with(|| link_map.mentions_spawn())
    }

    /// Whether ranks are to yield while this many run here.
    ///
    /// The standard library counts the CPUs of our affinity mask, up to the control group's quota.
    pub fn yields(&self, ranks: usize) -> bool {
        let cpus = || *self.cpus.get_or_init(|| std::thread::available_parallelism().map_or(usize::MAX, usize::from));
        match self.settings.tuning.yields {
            Yield::Never => false,
            Yield::WhenCrowded => ranks > 1 && ranks > cpus(),
            Yield::Always => true,
        }
    }
}
