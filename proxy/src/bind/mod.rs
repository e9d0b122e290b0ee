//! Which CPUs, memory nodes and GPUs each of a node's ranks gets.
//!
//! [`assign`] decides; whoever starts the ranks applies the result. A job that asks for nothing reads no topology.

#[cfg(test)]
mod fuzz;
mod gpus;
mod hydra;
mod intel;
mod memory;
mod open_mpi;
mod synthetic;
mod sysfs;
mod topology;
mod xml;

use std::ffi::OsString;
use std::fmt;
use std::path::Path;

use rankrun_protocol::binding::{BindTo, IdSet, Kind, Level, Location, Membind, Objects, Request, Shape};

pub use topology::Topology;

/// One rank's share of its node. The default leaves the rank as it would be anyway.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Binding {
    pub cpus: Option<IdSet>,
    pub memory: Option<MemoryPolicy>,
    /// The topology describes another machine, so `cpus` and `memory` are to be shown and not applied.
    pub pretend: bool,
    /// Set over the rank's other variables.
    pub env: Vec<(OsString, OsString)>,
    /// The line that Hydra's `-report-bindings` puts first on the rank's stdout.
    pub hydra_report: Option<String>,
    /// Where the rank may run, if the user has asked to be told.
    pub location: Option<Location>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum MemoryPolicy {
    Local,
    Bind(IdSet),
    Interleave(IdSet),
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("found no {0} among the CPUs that this job may use ({1}); bind to something else")]
    Missing(Kind, IdSet),
    #[error("{}:{} asks for more than the {found} that this job may use; lower the count", .asked.kind, .asked.count)]
    TooFew { asked: Objects, found: usize },
    #[error(
        "{ranks} ranks cannot each have {width} {kind} of their own among CPUs {allowed}; \
         start fewer here, or add :overload-allowed to --bind-to"
    )]
    Overloaded { ranks: usize, width: u32, kind: Kind, allowed: IdSet },
    #[error("cannot bind to {kind} {index}: this job may use {found} there, which count from 0")]
    NoSuchObject { kind: Kind, index: u32, found: usize },
    #[error("I_MPI_PIN_PROCESSOR_EXCLUDE_LIST leaves none of the CPUs that this job may use ({0})")]
    AllExcluded(IdSet),
    #[error("cannot bind to CPU {asked}: this job may use only {allowed}")]
    Cpus { asked: IdSet, allowed: IdSet },
    #[error("cannot bind memory to node {asked}: this job may use only {allowed}")]
    Nodes { asked: IdSet, allowed: IdSet },
    #[error("-gpu-subdevs-per-proc counts the tiles of Intel GPUs, and there are none; use -gpus-per-proc")]
    NoTiles,
    #[error("{variable} does not describe a machine: {reason}; correct it or unset it")]
    Description { variable: &'static str, reason: String },
    #[error("cannot tell which CPUs this job may use, since /proc/self/status does not say")]
    NoMask,
}

/// Hydra sets this variable for bound ranks, and MPICH's shared-memory collectives read it.
const BOUND: &str = "HYDRA_USER_PROVIDED_BINDING";

/// The job's request as it holds for one world on a host that may have a binding of its `own`.
pub fn for_world(job: &Request, own: Option<&BindTo>, is_spawned: bool) -> Request {
    let mut request = job.on_host(own);
    // These were laid out for the first world, and would put spawned ranks on the CPUs of their parents.
    if is_spawned && matches!(request.bind_to, Some(BindTo::Mapped(_) | BindTo::Listed(_) | BindTo::Pinned(_))) {
        request.bind_to = Some(BindTo::None);
    }
    request
}

/// The bindings of this machine's `count` ranks, by local rank. `env` is what the ranks get over our own environment.
pub fn assign(request: &Request, env: &[(OsString, OsString)], count: usize) -> Result<Vec<Binding>, Error> {
    let bind_to = request.bind_to.clone().or(request.map_by.clone().map(BindTo::Objects)).unwrap_or(BindTo::None);
    if bind_to == BindTo::None && request.membind == Membind::None && request.gpus.is_none() && !request.report {
        return Ok(vec![Binding::default(); count]);
    }
    let variable = |name: &str| variable(env, name);
    let wants_devices = request.gpus.is_some()
        || matches!(bind_to, BindTo::Objects(Objects { kind: Kind::Device(..) | Kind::Pci(_), .. }));
    let (topology, pretend) = load(&variable, wants_devices)?;

    let all_cpus = match &bind_to {
        BindTo::None => vec![None; count],
        BindTo::RoundRobin => hydra::round_robin(&topology, count),
        BindTo::User(entries) => hydra::listed(&topology, entries, count)?,
        BindTo::Objects(objects) => hydra::by_objects(&topology, objects, request.map_by.as_ref(), count)?,
        BindTo::Mapped(mapping) => open_mpi::mapped(&topology, mapping, count)?,
        BindTo::Listed(entries) => open_mpi::listed(&topology, entries, count)?,
        BindTo::Pinned(pinning) => intel::pinned(&topology, pinning, count)?,
    };
    let gpus = request.gpus.map(|each| gpus::Shares::new(each, &topology, &variable)).transpose()?;
    let mut bindings = Vec::new();
    for (local, cpus) in all_cpus.into_iter().enumerate() {
        let mut env = gpus.as_ref().map(|gpus| gpus.of(local)).unwrap_or_default();
        if matches!(bind_to, BindTo::RoundRobin | BindTo::User(_) | BindTo::Objects(_)) {
            env.push((BOUND.into(), "1".into()));
        }
        let reported = cpus.as_ref().filter(|_| request.report_as_hydra);
        bindings.push(Binding {
            memory: memory::policy(&topology, &request.membind, cpus.as_ref())?,
            hydra_report: reported.map(|cpus| hydra::report(&topology, local, cpus)),
            location: request.report.then(|| topology.locate(cpus.as_ref())),
            cpus,
            pretend,
            env,
        });
    }
    Ok(bindings)
}

/// What a job may use of this machine. `env` is as for [`assign`].
pub fn shape(env: &[(OsString, OsString)]) -> Result<Shape, Error> {
    let (topology, _) = load(&|name| variable(env, name), false)?;
    let levels = [Level::Socket, Level::Numa, Level::Core, Level::Thread].into_iter().chain((1..=3).map(Level::Cache));
    Ok(Shape(levels.map(|level| (level, topology.level(level).len() as u32)).collect()))
}

fn variable(env: &[(OsString, OsString)], name: &str) -> Option<OsString> {
    let given = env.iter().rfind(|(own, _)| own == name).map(|(_, value)| value.clone());
    given.or_else(|| std::env::var_os(name))
}

/// The part of this machine that we may use.
pub fn this_machine() -> Option<Topology> {
    Some(sysfs::read(Path::new("/sys"), &sysfs::inherited().ok()?.0, false))
}

/// The topology, and whether it is another machine's. hwloc's variables mean what they mean to hwloc.
fn load(variable: &impl Fn(&str) -> Option<OsString>, devices: bool) -> Result<(Topology, bool), Error> {
    let given = |name| variable(name).filter(|value| !value.is_empty());
    let blame = |variable| move |reason| Error::Description { variable, reason };
    let (mut topology, described) = if let Some(text) = given("HWLOC_SYNTHETIC") {
        (synthetic::read(&text.to_string_lossy()).map_err(blame("HWLOC_SYNTHETIC"))?, true)
    } else if let Some(path) = given("HWLOC_XMLFILE") {
        (xml::read_file(path.as_ref()).map_err(blame("HWLOC_XMLFILE"))?, true)
    } else {
        (sysfs::read(Path::new("/sys"), &sysfs::inherited()?.0, devices), false)
    };
    topology.visible_gpus = gpus::visible(&topology, variable);
    let pretend = described && given("HWLOC_THISSYSTEM").is_none_or(|value| value == "0");
    if !pretend {
        let (cpus, nodes) = sysfs::inherited()?;
        topology.restrict(&cpus, nodes.as_ref());
    }
    Ok((topology, pretend))
}

/// As `--dry-run` shows it. Empty for a rank that is not bound.
impl fmt::Display for Binding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let cpus = self.cpus.iter().map(|cpus| format!("CPUs {cpus}"));
        let memory = self.memory.iter().map(|policy| match policy {
            MemoryPolicy::Local => "local memory".to_owned(),
            MemoryPolicy::Bind(nodes) => format!("memory on {nodes}"),
            MemoryPolicy::Interleave(nodes) => format!("memory interleaved over {nodes}"),
        });
        let variables = self.env.iter().filter(|(name, _)| name != BOUND);
        let variables = variables.map(|(name, value)| format!("{}={}", name.display(), value.display()));
        f.write_str(&cpus.chain(memory).chain(variables).collect::<Vec<_>>().join("; "))
    }
}

#[cfg(test)]
mod tests;
