//! PyPI's mpi4py through a link named `mpiexec`, on one host and on three.

use crate::support::{Cluster, Mpi, python, source};

fn check(library: &str) {
    let (Some(cluster), Some(mpi), Some(python)) = (Cluster::start(3), Mpi::find(library), python()) else { return };
    let (mpiexec, pool) = (cluster.link("mpiexec"), source("pool.py"));
    let others = format!("{},{}", cluster.host(2), cluster.host(3));
    for (hosts, workers) in [("localhost:3", "localhost,localhost"), (&cluster.hosts(), &others)] {
        let run = |args: &[&str]| {
            let job = cluster.command(&mpiexec).args(["-hosts", hosts]).args(args).envs(mpi.python_env());
            // MPICH over UCX hangs in these spawns, under Hydra too.
            let job = job.env("MPIR_CVAR_CH4_NETMOD", "ofi").run().success();
            assert!(!job.stderr.contains("rankrun:"), "{job}");
            job.stdout
        };
        let expected = format!("sum 285\nworkers on {workers}\n");
        assert_eq!(run(&["-usize", "3", "-n", "1", &python, &pool]), expected);
        assert_eq!(run(&["-n", "3", &python, "-m", "mpi4py.futures", &pool]), expected);
        assert_eq!(run(&["-n", "1", &python, &source("spawns.py")]), format!("children on {workers}\n"));
    }
    cluster.assert_nothing_left();
}

#[test]
fn pools_and_spawn_on_mpich() {
    check("mpich-5.0.2");
}

#[test]
fn pools_and_spawn_on_open_mpi() {
    check("openmpi-5");
}

#[test]
fn a_script_that_started_alone_gets_its_pool() {
    let (Some(mpi), Some(python)) = (Mpi::find("mpich-5.0.2"), python()) else { return };
    let sandbox = crate::support::Sandbox::new();
    sandbox.link("mpiexec");
    let job = sandbox.command(python).arg(source("pool.py")).envs(mpi.python_env()).env("MPIEXEC_UNIVERSE_SIZE", "3");
    let workers = job.run().success().stdout_has("sum 285\n").stdout.matches(',').count() + 1;
    assert_eq!(workers, 2);
    sandbox.assert_nothing_left();
}
