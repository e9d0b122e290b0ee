//! The variables of the job that our launcher runs in, when a rank of another job or an MPI program started it.
//! They would lead our ranks to that job's servers, or make each a job of one.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};

use super::ch3_address;

// In these lists, a final `*` stands for any ending.

const PMI: &[&str] = &["PMI_FD", "PMI_PORT", "PMI_ID", "PMI_RANK", "PMI_SIZE", "PMI_SPAWNED", "PMI_JOBID"];

/// One of these is set in a rank that was offered PMIx, and in an Open MPI 4 program that started alone.
const SIGNS_OF_PMIX: [&str; 4] =
    ["PMIX_NAMESPACE", "OMPI_COMM_WORLD_RANK", "OMPI_MCA_orte_launch", "ORTE_SCHIZO_DETECTION"];

/// What a PMIx server, Open MPI's launchers, its `MPI_Init` and we ourselves set for one rank.
#[rustfmt::skip]
const PMIX: &[&str] = &[
    "PMIX_NAMESPACE", "PMIX_RANK", "PMIX_ID", "PMIX_HOSTNAME", "PMIX_VERSION", "PMIX_SERVER_*", "PMIX_SYSTEM_TMPDIR",
    "PMIX_DSTORE_*", "PMIX_GDS_MODULE", "PMIX_SECURITY_MODE", "PMIX_BFROP_BUFFER_TYPE",
    "PRTE_LAUNCHED", "ORTE_SCHIZO_DETECTION",
    "OMPI_COMM_WORLD_*", "OMPI_WORLD_*", "OMPI_UNIVERSE_SIZE", "OMPI_APP_CTX_NUM_PROCS", "OMPI_NUM_APP_CTX",
    "OMPI_FIRST_RANKS", "OMPI_ARGV", "OMPI_COMMAND", "OMPI_FILE_LOCATION",
    "OMPI_MCA_ess", "OMPI_MCA_ess_base_*", "OMPI_MCA_pmix", "OMPI_MCA_schizo", "OMPI_MCA_initial_wdir",
    "OMPI_MCA_num_procs", "OMPI_MCA_mpi_oversubscribe",
    "OMPI_MCA_orte_app_num", "OMPI_MCA_orte_bound_at_launch", "OMPI_MCA_orte_ess_*", "OMPI_MCA_orte_hnp_uri",
    "OMPI_MCA_orte_jobfam_session_dir", "OMPI_MCA_orte_launch", "OMPI_MCA_orte_local_daemon_uri",
    "OMPI_MCA_orte_num_nodes", "OMPI_MCA_orte_precondition_transports", "OMPI_MCA_orte_tmpdir_base",
    "OMPI_MCA_orte_top_session_dir",
];

/// `is_spawned` is whether the variables are for a spawned world, whose parent passes its port among them.
pub fn forget(variables: &mut BTreeMap<OsString, OsString>, is_spawned: bool) {
    let has = |name: &str| variables.contains_key(OsStr::new(name));
    let (had_pmix, had_host) = (SIGNS_OF_PMIX.into_iter().any(has), has("PMI_HOSTNAME"));
    variables.retain(|name, value| {
        let (name, value) = (name.to_str().unwrap_or_default(), value.to_str().unwrap_or_default());
        let is_of_pmix = || {
            is_among(name, PMIX)
                || (name.ends_with("_backing_directory") && value.contains("/rankrun-"))
                || (name == "OMPI_PARENT_PORT" && !is_spawned)
                || (name == "MPIR_CVAR_PMI_VERSION" && value != "2")
        };
        !(is_among(name, PMI) || (had_host && name == ch3_address::VARIABLE) || (had_pmix && is_of_pmix()))
    });
}

fn is_among(name: &str, patterns: &[&str]) -> bool {
    patterns.iter().any(|pattern| pattern.strip_suffix('*').map_or(name == *pattern, |start| name.starts_with(start)))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn kept(variables: &[(&str, &str)]) -> Vec<OsString> {
        let mut variables = variables.iter().map(|&(name, value)| (name.into(), value.into())).collect();
        forget(&mut variables, false);
        variables.into_keys().collect()
    }

    #[test]
    fn a_parameter_is_the_users_unless_an_outer_job_shows() {
        let parameters = [("OMPI_MCA_btl", "tcp"), ("OMPI_MCA_ess", "singleton")];
        assert_eq!(kept(&parameters), ["OMPI_MCA_btl", "OMPI_MCA_ess"]);
        assert_eq!(kept(&[parameters[0], parameters[1], ("OMPI_MCA_orte_launch", "1")]), ["OMPI_MCA_btl"]);
    }
}
