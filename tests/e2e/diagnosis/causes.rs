//! Advice leads to the cause, also where that is the machine and not the program.

use super::{report, started};
use crate::support::{Cluster, Mpi, Running, Sandbox, eventually, python, source};

/// Asks for the stacks of `job` until the answer has `words`, and returns that answer.
fn verdict_with(sandbox: &Sandbox, job: &Running, words: &str) -> String {
    let mut answer = String::new();
    eventually(&format!("the verdict has {words:?}"), || {
        answer = sandbox.rankrun(["stacks", &job.pid().to_string()]).run().success().stdout;
        answer.contains(words)
    });
    answer
}

#[test]
fn a_full_dev_shm_is_named() {
    let Some(cluster) = Cluster::with_namespaces(1) else { return };
    cluster.on(1, "mount").args(["-o", "remount,size=64m", "/dev/shm"]).run().success();
    for (library, state) in [("mpich", "is full"), ("openmpi", "is too small")] {
        let Some(mpi) = Mpi::find(library) else { return };
        let job = cluster.rankrun(["-hosts", "node1", "-n", "2", &mpi.build("causes.c", &[]), "window"]);
        let report = report(&job.envs(mpi.env()).run().failure());
        assert!(report.contains(&format!("/dev/shm on node1 {state}")) && !report.contains("valgrind"), "{report}");
    }
}

#[test]
fn a_firewall_between_hosts_is_named() {
    let Some(mpi) = Mpi::find("openmpi") else { return };
    for (action, fault) in [("drop", "tries to connect to node2"), ("reject", "could not connect to node2")] {
        let Some(cluster) = Cluster::with_namespaces(2) else { return };
        let Some(()) = cluster.firewall(2, &format!("iifname eth0 tcp dport != 22 tcp flags == syn {action}")) else {
            return;
        };
        let job = cluster.rankrun(["-hosts", &cluster.hosts(), &mpi.build("causes.c", &[]), "ping"]);
        let job = started(job.envs(mpi.env()), 2);
        let verdict = verdict_with(&cluster, &job, &format!("Rank 0 on node1 {fault} (10.77.0.3:"));
        assert!(verdict.contains("Look for a firewall") && !verdict.contains("tag"), "{verdict}");
    }
}

#[test]
fn an_address_that_two_hosts_have_is_named_and_the_advice_works() {
    let (Some(cluster), Some(mpi)) = (Cluster::with_namespaces(2), Mpi::find("openmpi")) else { return };
    cluster.add_docker_bridge(1);
    cluster.add_docker_bridge(2);
    let program = mpi.build("causes.c", &[]);
    let job = |options: &[&str]| {
        cluster.rankrun(options).args(["-hosts", &cluster.hosts(), &program, "ping"]).envs(mpi.env())
    };
    let stuck = started(job(&[]), 2);
    let verdict = verdict_with(&cluster, &stuck, "node[1-2] each have the address 172.17.0.1, on docker0");
    drop(stuck);
    let advice = verdict.trim_end_matches(".\n").rsplit_once(" with ").unwrap().1;
    job(&advice.split(' ').collect::<Vec<_>>()).run().success();
}

#[test]
fn a_connection_that_mpich_cannot_make_points_to_the_network() {
    let (Some(cluster), Some(mpi)) = (Cluster::with_namespaces(2), Mpi::find("mpich")) else { return };
    for host in [1, 2] {
        let Some(()) = cluster.firewall(host, "iifname eth0 tcp dport != 22 tcp flags == syn reject") else { return };
    }
    let job = cluster.rankrun(["-hosts", &cluster.hosts(), &mpi.build("causes.c", &[]), "ping"]);
    // UCX would otherwise see that the hosts are one machine, and use shared memory.
    job.envs(mpi.env())
        .env("UCX_TLS", "tcp,self")
        .run()
        .failure()
        .stderr_has("between the hosts: rankrun doctor -hosts node[1-2]");
}

#[test]
fn a_collective_on_a_file_is_a_collective() {
    let (sandbox, Some(mpi)) = (Sandbox::new(), Mpi::find("mpich")) else { return };
    let job = started(sandbox.rankrun(["-n", "2", &mpi.build("causes.c", &[]), "file"]).envs(mpi.env()), 2);
    let verdict = verdict_with(&sandbox, &job, "the ranks are in different collectives");
    assert!(verdict.contains("Rank 0 waits in MPI_File_set_size") && verdict.contains("on a file"), "{verdict}");
}

#[test]
fn a_workers_exception_is_blamed_and_not_the_master_that_polls() {
    let (Some(mpi), Some(python)) = (Mpi::find("mpich-4.3.2"), python()) else { return };
    let sandbox = Sandbox::new();
    let job = started(sandbox.rankrun(["-n", "2", &python, &source("polling_master.py")]).envs(mpi.python_env()), 2);
    let verdict = verdict_with(&sandbox, &job, "Rank 1 raised an exception at polling_master.py:15: ZeroDivisionError");
    assert!(!verdict.contains("held up"), "{verdict}");
}

#[test]
fn a_missing_python_module_is_not_taken_for_a_missing_mpi_init() {
    let (Some(mpi), Some(python)) = (Mpi::find("mpich-4.3.2"), python()) else { return };
    let job = Sandbox::new();
    let job = job.rankrun([
        "-n",
        "1",
        &python,
        "-c",
        "from mpi4py import MPI",
        ":",
        "-n",
        "1",
        &python,
        "-c",
        "import absent",
    ]);
    let report = report(&job.envs(mpi.python_env()).run().exits(1));
    assert!(
        report.contains("Install absent for the Python that runs on") && !report.contains("never called"),
        "{report}"
    );
}

#[test]
fn a_call_after_mpi_finalize_is_named() {
    for mpi in ["mpich", "openmpi"].into_iter().filter_map(Mpi::find) {
        let done = Sandbox::new().rankrun(["-n", "2", &mpi.build("causes.c", &[]), "late"]).envs(mpi.env()).run();
        done.exits(1).stderr_has("It called MPI_Barrier after MPI_Finalize.");
    }
}
