//! Every MPI library that we claim to start, on several hosts and in every kind of placement.

mod misuse;
mod mpi4py;
mod one_job;
mod retiring;

use crate::support::{Cluster, Finished, Mpi, compile, need};

/// Hosts by their numbers, more options, and who then shares a node with whom.
const PLACEMENTS: [(&str, &[&str], [&str; 4]); 4] = [
    ("0:4", &[], ["0: 0 1 2 3", "1: 0 1 2 3", "2: 0 1 2 3", "3: 0 1 2 3"]),
    ("1:2,2:2", &[], ["0: 0 1", "1: 0 1", "2: 2 3", "3: 2 3"]),
    ("1,2", &[], ["0: 0 2", "1: 1 3", "2: 0 2", "3: 1 3"]),
    // Uneven, and through a tree of three levels.
    ("1,2:2,3", &["--fanout", "1"], ["0: 0", "1: 1 2", "2: 1 2", "3: 3"]),
];

/// The value for `-hosts`, from one such as `1:2,3` that has numbers for names.
pub fn hosts(cluster: &Cluster, numbered: &str) -> String {
    let host = |item: &str| format!("{}{}", cluster.host(item[..1].parse().unwrap()), &item[1..]);
    numbered.split(',').map(host).collect::<Vec<_>>().join(",")
}

/// Sorted, and without UCX's warnings, which come on stdout after a time in brackets.
pub fn lines(job: &Finished) -> Vec<&str> {
    job.sorted_lines().into_iter().filter(|line| !line.starts_with('[')).collect()
}

fn check_placements(program: &str, env: &[(&str, String)]) {
    let Some(cluster) = Cluster::start(3) else { return };
    for (numbered, options, expected) in PLACEMENTS {
        let command = cluster.rankrun(["-n", "4", "-hosts", &hosts(&cluster, numbered)]).args(options).arg(program);
        let job = command.envs(env.iter().cloned()).run().success();
        assert_eq!(lines(&job), expected, "on {numbered}");
        assert!(!job.stderr.contains("rankrun:"), "{}", job.stderr);
    }
    assert_eq!(cluster.temporary_files(), [""; 0]);
}

fn check(library: &str, more: &[(&'static str, &str)]) {
    let Some(mpi) = Mpi::find(library) else { return };
    let mut env = mpi.env();
    env.extend(more.iter().map(|&(name, value)| (name, value.to_owned())));
    check_placements(&mpi.build("neighbours.c", &[]), &env);
}

macro_rules! libraries {
    ($($test:ident: $library:literal $(with $variable:expr)?,)*) => {
        $(#[test]
        fn $test() {
            check($library, &[$($variable)?]);
        })*
    };
}

libraries! {
    mpich_3_2: "mpich-3.2.1",
    mpich_3_4: "mpich-3.4.3",
    mpich_4_0: "mpich",
    mpich_4_1: "mpich-4.1.2",
    mpich_4_2: "mpich-4.2.3",
    mpich_4_2_in_pmi_2: "mpich-4.2.3" with ("MPIR_CVAR_PMI_VERSION", "2"),
    mpich_4_3: "mpich-4.3.2",
    mpich_5_0: "mpich-5.0.2",
    mvapich: "mvapich",
    open_mpi_4: "openmpi",
    open_mpi_4_with_its_own_pmix: "openmpi-4.1.6",
    intel_mpi: "intel",
    open_mpi_5: "openmpi-5",
}

pub fn slurm_client() -> Option<String> {
    need("/usr/include/slurm/pmi2.h", "libpmi2-0-dev")?;
    Some(compile("pmi2_neighbours.c", &["-lpmi2"]))
}

#[test]
fn slurms_libpmi2() {
    let Some(program) = slurm_client() else { return };
    check_placements(&program, &[]);
}
