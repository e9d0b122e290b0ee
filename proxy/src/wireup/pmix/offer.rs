//! Which worlds are offered PMIx, and the variables that make the offer.

use std::ffi::OsString;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::net::SocketAddr;
use std::path::Path;

use rankrun_pmi::{NodeId, Process};
use rankrun_protocol::spec::{Protocol, Settings, WorldSpec};

use super::describe::{Share, Site, namespace};
use super::linking::{Loader, Speaks};
use crate::bind::Binding;
use crate::wireup::environment::{Environment, Variables};
use rankrun_protocol::binding::IdSet;

/// A client takes the variable of the newest wire format that it knows.
const SERVER_URIS: [&str; 5] =
    ["PMIX_SERVER_URI41", "PMIX_SERVER_URI4", "PMIX_SERVER_URI3", "PMIX_SERVER_URI21", "PMIX_SERVER_URI2"];
/// MPICH's names for its choice of protocol.
const MPICH_PROTOCOL: [&str; 3] = ["MPIR_CVAR_PMI_VERSION", "MPIR_PARAM_PMI_VERSION", "MPICH_PMI_VERSION"];
/// Open MPI's shared memory goes in a folder of ours, which is removed however the job ends.
const BACKING: [&str; 3] = [
    "OMPI_MCA_btl_vader_backing_directory",
    "OMPI_MCA_osc_sm_backing_directory",
    "OMPI_MCA_osc_rdma_backing_directory",
];

/// A segment as it will start on this node.
pub struct Program<'a> {
    /// Its place among the world's segments.
    pub segment: usize,
    pub path: &'a Path,
    pub environment: &'a Environment,
    /// By local rank.
    pub bindings: &'a [Binding],
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Need {
    /// The program may be a script or an interpreter, or be linked statically.
    Possible,
    Certain,
}

pub struct Rank<'a> {
    pub process: Process,
    pub local_rank: usize,
    pub world_size: u32,
    pub share: &'a Share,
}

/// `None` if the user forbade PMIx, or if every program is linked to an MPICH that lacks it.
pub fn need(protocol: Protocol, world: &WorldSpec, programs: &[Program<'_>]) -> Option<Need> {
    if protocol == Protocol::Pmix || world.is_spawned_through_pmix() {
        return Some(Need::Certain);
    }
    let need_of = |program: &Program<'_>| {
        let directory = Path::new(world.segments[program.segment].directory.as_deref().unwrap_or_default());
        let loader = Loader::new(program.environment.get("LD_LIBRARY_PATH").unwrap_or_default(), directory);
        match loader.examine(&directory.join(program.path)) {
            Some(Speaks::Pmi) => None,
            Some(Speaks::Pmix(_)) => Some(Need::Certain),
            None => Some(Need::Possible),
        }
    };
    if protocol == Protocol::Pmi { None } else { programs.iter().filter_map(need_of).max() }
}

/// The CPUs that each of the world's ranks on `node` is bound to.
pub fn cpus(node: NodeId, world: &WorldSpec, programs: &[Program<'_>]) -> Vec<Option<IdSet>> {
    let cpus_of = |(local_rank, rank)| {
        let program = programs.iter().find(|program| Some(program.segment) == world.segment_of(rank))?;
        let binding: &Binding = program.bindings.get(local_rank)?;
        binding.cpus.clone().filter(|_| !binding.pretend)
    };
    world.placement.ranks_on(node).iter().enumerate().map(cpus_of).collect()
}

/// Without a `port`, the variables make a PMIx client fail, where it would otherwise run as a job of one.
pub fn variables(
    site: &Site,
    settings: &Settings,
    port: Option<SocketAddr>,
    rank: &Rank<'_>,
    environment: &Environment,
) -> Variables {
    let mut variables: Vec<(&str, OsString)> =
        vec![("PMIX_NAMESPACE", namespace(&site.family, rank.process.world).into())];
    if let Some(port) = port {
        let uri = format!("{}@0.{};tcp4://{port}", site.family, site.node);
        variables.extend(SERVER_URIS.map(|name| (name, uri.clone().into())));
        variables.push(("PMIX_RANK", rank.process.rank.to_string().into()));
        variables.push(("PMIX_HOSTNAME", site.hostname.clone().into()));
        variables.push(("PMIX_GDS_MODULE", super::server::STORE.into()));
    }
    // Without PMI_SIZE beside them, mpi4py warns that these come from the wrong launcher for MPICH.
    if !settings.pmi_port || settings.protocol == Protocol::Pmix {
        let numbers = [
            ("OMPI_COMM_WORLD_RANK", rank.process.rank.0),
            ("OMPI_COMM_WORLD_SIZE", rank.world_size),
            ("OMPI_COMM_WORLD_LOCAL_RANK", rank.local_rank as u32),
            ("OMPI_COMM_WORLD_LOCAL_SIZE", rank.share.node_ranks.len() as u32),
            ("OMPI_COMM_WORLD_NODE_RANK", rank.share.node_ranks.start + rank.local_rank as u32),
        ];
        variables.extend(numbers.map(|(name, number)| (name, number.to_string().into())));
    }
    // MPICH 5 refuses to choose when it sees the variables of both protocols. 1 is the default of earlier releases,
    // and a build that has only PMIx reads it as "whichever there is".
    if MPICH_PROTOCOL.iter().all(|name| environment.get(name).is_none()) {
        variables.push((MPICH_PROTOCOL[0], "1".into()));
    }
    let parameters = open_mpi_parameters(site, rank.share).into_iter();
    variables.extend(parameters.filter(|(name, _)| environment.get(name).is_none()));
    variables.into_iter().map(|(name, value)| (name.into(), value)).collect()
}

/// None of these disturbs an `mpirun` that a rank's script starts.
fn open_mpi_parameters(site: &Site, share: &Share) -> Vec<(&'static str, OsString)> {
    let mut parameters = vec![
        // Open MPI 4 otherwise takes a launcher that it does not know for none.
        ("OMPI_MCA_schizo", "ompi".into()),
        ("OMPI_MCA_mpi_oversubscribe", u8::from(share.is_oversubscribed).to_string().into()),
        ("OMPI_MCA_orte_precondition_transports", job_key(&site.family).into()),
    ];
    if let Some(folder) = &site.shared_memory {
        parameters.extend(BACKING.map(|name| (name, folder.into())));
    }
    parameters
}

/// Omni-Path admits only processes with the same key. The family is random, and the same on all of a job's nodes.
fn job_key(family: &str) -> String {
    let half = |which: u8| {
        let mut hasher = DefaultHasher::new();
        (family, which).hash(&mut hasher);
        hasher.finish()
    };
    format!("{:016x}-{:016x}", half(0), half(1))
}
