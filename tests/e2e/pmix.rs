//! Programs that start through PMIx. Their placement on several hosts is tested in `clients`.

use crate::clients::hosts;
use crate::dynamic::{Dynamic, check_dynamic_processes, check_nothing_stays_in_shared_memory};
use crate::support::{Cluster, Mpi, Sandbox, compile, python};

const LIBRARIES: [&str; 2] = ["openmpi", "openmpi-5"];

#[test]
fn open_mpi_4_spawns_and_publishes() {
    check_dynamic_processes("openmpi", &[]);
}

#[test]
fn open_mpi_5_spawns_and_publishes() {
    check_dynamic_processes("openmpi-5", &[]);
}

#[test]
fn an_abort_keeps_its_code() {
    for library in LIBRARIES {
        let Some(dynamic) = Dynamic::of(library) else { return };
        let sandbox = Sandbox::new();
        dynamic.job(&sandbox, "-n 2", "abort").run().exits(17).stderr_has("rankrun: ").stderr_has("rank 1 on");
        sandbox.assert_nothing_left();
    }
}

#[test]
fn data_that_no_fence_carried_is_fetched_through_the_tree() {
    let (Some(mpi), Some(cluster)) = (Mpi::find("openmpi-5"), Cluster::start(3)) else { return };
    let job = cluster.rankrun(["--fanout", "1", "-hosts", &hosts(&cluster, "1,2,3"), &mpi.build("neighbours.c", &[])]);
    let job = job.envs(mpi.env()).env("OMPI_MCA_pmix_base_collect_data", "0").env("RANKRUN_LOG", "debug").run();
    assert_eq!(job.success().stderr_has("fetching PMIx data").sorted_lines(), ["0: 0", "1: 1", "2: 2"]);
}

#[test]
fn a_session_makes_a_communicator_across_hosts() {
    let (Some(mpi), Some(cluster)) = (Mpi::find("openmpi-5"), Cluster::start(2)) else { return };
    let job = cluster.rankrun(["-hosts", &cluster.hosts(), &mpi.build("session_group.c", &[])]).envs(mpi.env());
    assert_eq!(job.run().success().stdout, "2\n2\n");
}

#[test]
fn python_needs_the_option_and_is_told_so() {
    let (Some(mpi), Some(python), Some(cluster)) = (Mpi::find("openmpi-5"), python(), Cluster::start(3)) else {
        return;
    };
    let script = "import sys; from mpi4py import MPI; print(MPI.COMM_WORLD.allreduce(1), flush=True); sys.stdin.read()";
    let job = |options: &[&str]| cluster.rankrun(options).args([&python, "-c", script]).envs(mpi.python_env());
    assert_eq!(job(&["--pmi", "pmix", "-hosts", &cluster.hosts()]).run().success().stdout, "3\n3\n3\n");
    job(&["-n", "2"]).start().wait_for_stderr("Add --pmi pmix");
}

#[test]
fn a_program_is_seen_behind_a_tool() {
    let Some(mpi) = Mpi::find("openmpi") else { return };
    let job = Sandbox::new().rankrun(["-n", "2", "nice", "-n", "1", &mpi.build("neighbours.c", &[])]);
    assert_eq!(job.envs(mpi.env()).run().success().sorted_lines(), ["0: 0 1", "1: 0 1"]);
}

#[test]
fn a_rank_that_leaves_before_mpi_init_ends_the_job() {
    let Some(dynamic) = Dynamic::of("openmpi") else { return };
    dynamic.job(&Sandbox::new(), "-n 1 true : -n 1", "wait").run().failure().stderr_has("rank 0");
}

#[test]
fn only_oversubscribed_ranks_are_told_to_yield() {
    let Some(_) = Mpi::find("openmpi") else { return };
    let cpus = std::thread::available_parallelism().unwrap().get();
    for (ranks, expected) in [(1, "0"), (cpus + 1, "1")] {
        let words = ["--pmi", "pmix", "-n", &ranks.to_string(), "printenv", "OMPI_MCA_mpi_oversubscribe"];
        assert_eq!(Sandbox::new().rankrun(words).run().success().sorted_lines(), vec![expected; ranks]);
    }
}

#[test]
fn a_missing_or_old_library_starts_no_rank() {
    let old = compile("old_pmix.c", &["-shared", "-fPIC"]);
    for (library, problem) in [("/missing/libpmix.so.2", "cannot be loaded"), (&old, "is too old (2.2.5)")] {
        let job = Sandbox::new().rankrun(["--pmi", "pmix", "-n", "2", "echo", "ran"]);
        let job = job.env("RANKRUN_PMIX_LIBRARY", library).run().exits(255);
        assert_eq!(job.stderr_has(&format!("{library} {problem}")).stdout, "");
    }
}

#[test]
fn a_killed_job_leaves_no_files() {
    check_nothing_stays_in_shared_memory("openmpi", "_segment");
}
