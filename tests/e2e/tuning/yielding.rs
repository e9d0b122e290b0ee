//! Which ranks give up the processor while they wait.

use std::thread::available_parallelism;

use super::on_one_cpu;
use crate::support::{Cluster, Cmd, Mpi, RANKRUN, Sandbox, compile, need_root, python};

/// Runs `command` as the job's program, and returns how many ranks yielded and how many only spun.
#[track_caller]
pub(super) fn count(job: Cmd, command: &[&str]) -> (usize, usize) {
    let counter = compile("count_yields.c", &["-shared", "-fPIC", "-ldl"]);
    let done = job.args(["-genv", "LD_PRELOAD", &counter]).args(command).run().success();
    assert_eq!(done.stderr, "");
    (done.stdout.matches("yields").count(), done.stdout.matches("spins").count())
}

fn yields_when_crowded(library: &str, variables: &[(&str, &str)]) {
    let (Some(mpi), sandbox) = (Mpi::find(library), Sandbox::new()) else { return };
    for how in ["block", "test"] {
        let job = on_one_cpu(&sandbox).args(["-n", "2"]).envs(mpi.env()).envs(variables.iter().copied());
        assert_eq!(count(job, &[&mpi.build("waits.c", &[]), how]), (2, 0), "{library}, {how}");
    }
}

#[test]
fn mpich_on_ch3() {
    yields_when_crowded("mpich-3.2.1", &[]);
    yields_when_crowded("mpich-3.4.3", &[]);
}

#[test]
fn mpich_on_ucx() {
    yields_when_crowded("mpich", &[]);
    yields_when_crowded("mpich-4.3.2", &[]);
}

#[test]
fn mpich_on_libfabric() {
    yields_when_crowded("mpich-4.2.3", &[]);
}

#[test]
fn mpich_with_libfabric_built_in() {
    yields_when_crowded("mpich-4.1.2", &[]);
    yields_when_crowded("mpich-4.1.2", &[("FI_PROVIDER", "sockets")]);
}

#[test]
fn mpich_5() {
    yields_when_crowded("mpich-5.0.2", &[]);
}

#[test]
fn mvapich() {
    yields_when_crowded("mvapich", &[]);
}

#[test]
fn intel_mpi() {
    yields_when_crowded("intel", &[]);
}

#[test]
fn mpich_5_yields_by_its_own_setting_where_ptrace_is_forbidden() {
    let (Some(mpi), sandbox) = (Mpi::find("mpich-5.0.2"), Sandbox::new()) else { return };
    let job = sandbox.command(compile("forbid_ptrace.c", &[])).args([RANKRUN, "--yield", "-n", "2"]).envs(mpi.env());
    assert_ne!(count(job, &[&mpi.build("waits.c", &[]), "block"]).0, 0);
}

/// Linux may schedule each session as a group, and a yield does nothing for a process of another group.
#[test]
fn ranks_that_yield_share_a_session_without_a_terminal() {
    let sandbox = Sandbox::new();
    let describe = ["sh", "-c", "set -- $(cat /proc/$$/stat); echo $(($5 == $$)) $7 $6"];
    let sessions = |options: &[&str]| {
        let job = on_one_cpu(&sandbox).args(options).args(["-n", "2"]).args(describe).start_on_terminal();
        let (launcher, done) = (job.pid().to_string(), job.finish().success());
        let session =
            |line: &str| line.trim().strip_prefix("1 0 ").expect("a group leader without a terminal").to_owned();
        let [first, second] = &done.stdout.lines().map(session).collect::<Vec<_>>()[..] else { panic!("{done}") };
        (first == second, *first == launcher)
    };
    assert_eq!(sessions(&["--no-tuning"]), (false, false));
    assert_eq!(sessions(&[]), (true, false));
    // Jobs that one `ctest -j` starts then yield to each other.
    assert_eq!(sessions(&["--yield"]), (true, true));
}

#[test]
fn dry_run_lists_the_tuning() {
    let plan = |options: &[&str]| Sandbox::new().rankrun(options).args(["--dry-run", "true"]).run().success();
    plan(&[]).stdout_has("yield on a host with more ranks than CPUs").stdout_has("Open MPI").stdout_has("UCX");
    plan(&["--no-tuning"]).stdout_has("Tuning: none");
    plan(&["--no-tuning", "--yield"]).stdout_has(":\n  waiting ranks yield (--yield)\nCrash stacks");
}

#[test]
fn fortran_python_and_wrappers() {
    let (Some(mpi), Some(python), sandbox) = (Mpi::find("mpich-4.3.2"), python(), Sandbox::new()) else { return };
    let job = || on_one_cpu(&sandbox).args(["-n", "2"]).envs(mpi.python_env());
    assert_eq!(count(job(), &[&mpi.build("waits.f90", &[])]), (2, 0));

    let script = "from mpi4py import MPI\nfor _ in range(40): MPI.COMM_WORLD.Barrier()";
    assert_eq!(count(job(), &[&python, "-c", script]), (2, 0));

    let wrapper =
        sandbox.script("wrapper", &format!("#!/bin/sh\ntimeout 60 {} block; exit $?", mpi.build("waits.c", &[])));
    assert_eq!(count(job(), &[&wrapper]), (2, 0));
    assert_eq!(count(job().arg("-pmi-port"), &[&wrapper]), (2, 0));
}

#[test]
fn only_a_crowded_host_yields_unasked() {
    let (Some(mpi), sandbox) = (Mpi::find("mpich"), Sandbox::new()) else { return };
    let command = [&mpi.build("waits.c", &[]), "block"];
    assert_eq!(count(on_one_cpu(&sandbox).args(["--no-tuning", "-n", "2"]).envs(mpi.env()), &command), (0, 2));
    if available_parallelism().unwrap().get() > 1 {
        assert_eq!(count(sandbox.rankrun(["-n", "2"]).envs(mpi.env()), &command), (0, 2));
        // A rank whose messages all come at once has no cause to yield.
        assert_ne!(count(sandbox.rankrun(["--yield", "-n", "2"]).envs(mpi.env()), &command).0, 0);
    }
}

#[test]
fn a_quota_of_one_cpu_makes_two_ranks_a_crowd() {
    let (Some(mpi), Some(())) = (Mpi::find("mpich-3.4.3"), need_root("to show a job other control groups")) else {
        return;
    };
    let sandbox = Sandbox::new();
    // The files of both versions, in a tree that only this job sees.
    let script = "mount -t tmpfs none /sys/fs/cgroup
        for group in $(cut -d: -f3 /proc/self/cgroup); do
            mkdir -p /sys/fs/cgroup$group /sys/fs/cgroup/cpu$group
            echo 100000 100000 > /sys/fs/cgroup$group/cpu.max; echo cpu > /sys/fs/cgroup$group/cgroup.controllers
            for file in quota period; do echo 100000 > /sys/fs/cgroup/cpu$group/cpu.cfs_${file}_us; done
        done
        exec \"$@\"";
    let job = sandbox.command("unshare").args(["--mount", "sh", "-ec", script, "sh", RANKRUN, "-n", "2"]);
    assert_ne!(count(job.envs(mpi.env()), &[&mpi.build("waits.c", &[]), "test"]).0, 0);
}

#[test]
fn a_setting_of_the_users_is_kept() {
    let (Some(mpi), sandbox) = (Mpi::find("mpich-5.0.2"), Sandbox::new()) else { return };
    // The loader only lists the libraries, since the plan for the start is all that matters here.
    let plan = |variables: &[(&str, &str)]| {
        let job = sandbox.rankrun(["--yield", "-genv", "LD_TRACE_LOADED_OBJECTS", "1", &mpi.build("hello.c", &[])]);
        let log = job.envs(variables.iter().copied()).env("RANKRUN_LOG", "debug").run().success().stderr;
        let line = log.lines().find(|line| line.contains(" tuned ")).expect("a line about the tuning");
        ["THROTTLE", "POLL_FREQUENCY", "WAIT_MODE"].map(|name| line.contains(name))
    };
    assert_eq!(plan(&[]), [true, true, true]);
    assert_eq!(plan(&[("MPICH_CH4_PROGRESS_THROTTLE", "0"), ("I_MPI_THREAD_YIELD", "0")]), [false, true, false]);
}

#[test]
fn a_parent_yields_once_its_children_crowd_the_host() {
    let (Some(mpi), sandbox) = (Mpi::find("mpich-3.4.3"), Sandbox::new()) else { return };
    let job = on_one_cpu(&sandbox).args(["-n", "1"]).envs(mpi.env());
    assert_eq!(count(job, &[&mpi.build("waits.c", &["-DSPAWNS"]), "block"]), (2, 0));
}

#[test]
fn remote_ranks_yield() {
    let (Some(mpi), Some(cluster)) = (Mpi::find("mpich-3.4.3"), Cluster::start(2)) else { return };
    let job = cluster.rankrun(["--yield", "-hosts", &cluster.hosts(), "-n", "2"]).envs(mpi.env());
    assert_eq!(count(job, &[&mpi.build("waits.c", &[]), "test"]), (2, 0));
    cluster.assert_nothing_left();
}
