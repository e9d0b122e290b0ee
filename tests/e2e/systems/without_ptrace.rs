//! Yama's scope 2, at which an ordinary user may trace nothing.

use super::{assert_quiet, mpi};
use crate::support::{Cluster, Sandbox};

const SETTING: &str = "kernel.yama.ptrace_scope is 2";

#[test]
fn crowded_jobs_run_without_a_word() {
    let cluster = Cluster::start(2).unwrap();
    for mpi in ["mpich-3.4.3", "openmpi"].map(mpi) {
        let job = cluster.rankrun(["--yield", "-hosts", &cluster.hosts(), "-n", "2", &mpi.build("hello.c", &[])]);
        assert_quiet(&job.envs(mpi.env()).run().success().stdout_has("rank 1 of 2"));
    }
    cluster.assert_nothing_left();
}

#[test]
fn a_crash_is_reported_without_its_stack() {
    let (mpi, sandbox) = (mpi("mpich-3.4.3"), Sandbox::new());
    let job = sandbox.rankrun(["-n", "2", &mpi.build("crashes.c", &["-O2"]), "null"]).envs(mpi.env());
    job.run().failure().stderr_has("rank 1 on ").stderr_has("died of SIGSEGV").stderr_has(SETTING);
}

#[test]
fn whatever_needs_ptrace_says_so() {
    let (mpi, sandbox) = (mpi("mpich-3.4.3"), Sandbox::new());
    let job = sandbox.rankrun(["--summary", "-n", "1", &mpi.build("holds_memory.c", &[]), "100", "wait"]);
    let mut job = job.envs(mpi.env()).start();
    job.wait_for("ready");
    let id = job.pid().to_string();
    sandbox.rankrun(["stacks", &id]).run().stdout_has(SETTING);
    let console = sandbox.rankrun(["debug", &id]).run_with_input("bt\n");
    assert!((console.stdout.clone() + &console.stderr).contains(SETTING), "{console}");
    sandbox.rankrun(["doctor"]).run().stdout_has("Set kernel.yama.ptrace_scope to 1");
    sandbox.write("go", "");
    job.finish().success().stderr_has("could not be timed: ptrace is forbidden");
}
