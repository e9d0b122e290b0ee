//! The environment of a PMIx rank, beyond what `libpmix` itself sets.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};

use rankrun_pmi::Rank;

use super::Site;

pub type Variables = Vec<(OsString, OsString)>;

/// MPICH 5 refuses to choose when it sees the variables of both protocols.
const MPICH_PROTOCOL: (&str, &str) = ("MPIR_CVAR_PMI_VERSION", "x");
/// Without these, Open MPI 4 takes any launcher that it does not know for none.
const LAUNCHED: [(&str, &str); 2] = [("OMPI_MCA_schizo", "ompi"), ("OMPI_MCA_ess", "pmi")];
const OVERSUBSCRIBED: &str = "OMPI_MCA_mpi_oversubscribe";
/// Shared memory in a folder of ours goes however the job ends.
const BACKING: [&str; 3] = [
    "OMPI_MCA_btl_vader_backing_directory",
    "OMPI_MCA_osc_sm_backing_directory",
    "OMPI_MCA_osc_rdma_backing_directory",
];

impl Site {
    /// Mostly what Open MPI's own launcher sets, and its library or its users' scripts read.
    pub(super) fn environment(&self, size: u32, rank: Rank, local_rank: usize, local_size: usize) -> Variables {
        let numbers = [
            ("OMPI_COMM_WORLD_RANK", rank.0),
            ("OMPI_COMM_WORLD_SIZE", size),
            ("OMPI_COMM_WORLD_LOCAL_RANK", local_rank as u32),
            ("OMPI_COMM_WORLD_LOCAL_SIZE", local_size as u32),
            ("OMPI_COMM_WORLD_NODE_RANK", self.earlier_ranks + local_rank as u32),
            ("OMPI_UNIVERSE_SIZE", self.universe_size.unwrap_or(size)),
            (OVERSUBSCRIBED, self.traits.oversubscribed.into()),
        ];
        let numbers = numbers.map(|(name, number)| (name, number.to_string().into()));
        let protocol = if self.traits.speaks_pmi { (MPICH_PROTOCOL.0, "1") } else { MPICH_PROTOCOL };
        let constants = LAUNCHED.into_iter().chain([protocol]).map(|(name, value)| (name, value.into()));
        let backing = self.shared_memory.iter().flat_map(|folder| BACKING.map(|name| (name, folder.into())));
        numbers.into_iter().chain(constants).chain(backing).map(|(name, value)| (name.into(), value)).collect()
    }
}

/// If the launcher is itself a PMIx rank, removes what would lead our ranks into its job.
pub fn forget_outer_job(variables: &mut BTreeMap<OsString, OsString>, is_spawned: bool) {
    const SERVER: [&str; 9] = [
        "NAMESPACE",
        "RANK",
        "HOSTNAME",
        "VERSION",
        "SERVER_",
        "SYSTEM_TMPDIR",
        "DSTORE_",
        "GDS_MODULE",
        "SECURITY_MODE",
    ];
    if !["PMIX_NAMESPACE", "OMPI_COMM_WORLD_RANK"].iter().any(|name| variables.contains_key(OsStr::new(name))) {
        return;
    }
    variables.retain(|name, value| {
        let pair @ (name, _) = (name.to_str().unwrap_or_default(), value.to_str().unwrap_or_default());
        let is_outer = name.strip_prefix("PMIX_").is_some_and(|rest| SERVER.iter().any(|it| rest.starts_with(it)))
            || name.starts_with("OMPI_COMM_WORLD_")
            || ["OMPI_UNIVERSE_SIZE", OVERSUBSCRIBED].iter().chain(&BACKING).any(|own| *own == name)
            || (name == "OMPI_PARENT_PORT" && !is_spawned)
            || LAUNCHED.contains(&pair)
            || pair == MPICH_PROTOCOL;
        !is_outer
    });
}
