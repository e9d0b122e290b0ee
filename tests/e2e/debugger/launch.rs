//! `--gdb`, `--gdb-ranks` and `--gdb-on-crash`.

use super::*;
use crate::support::{Mpi, Signal, kill};

#[test]
fn gdb_finds_the_rank_that_skips_a_gather() {
    let (Some(cluster), Some(mpi)) = (cluster(2), Mpi::find("mpich")) else { return };
    let program = mpi.build("missing_gather.c", &[]);
    let job = cluster.rankrun(["-gdb", "-hosts", &cluster.hosts(), "-n", "2", &program]).envs(mpi.env());
    let steps = [
        ("", "[0-1] stopped in main (missing_gather.c:19)\n"),
        ("break missing_gather.c:24", "[0-1] Breakpoint 1 at 0x"),
        ("continue", ""),
        ("wait", ""),
        ("print rank != absent", "[0] 1\n[1] 0\n"),
        ("break collect_rows", ""),
        ("next", "collect_rows (size=2)"),
        ("wait", ""),
        ("ranks 0", ""),
        ("advance 13", "MPI_Gather("),
        ("next &", ""),
        ("wait 1", "[0] still running\n"),
        ("ranks", "  running\n"),
        ("ranks all", ""),
        ("bt", "├─ [0]  main  missing_gather.c:24 → collect_rows  missing_gather.c:13"),
        ("ranks", "stopped in main (missing_gather.c:25)\n"),
    ];
    converse(job, &steps).success().stdout_has("[1] rank 1: ready\n");
    cluster.assert_nothing_left();
}

#[test]
fn continue_comes_back_while_an_open_mpi_rank_waits_for_one_at_a_breakpoint() {
    let (Some(cluster), Some(mpi)) = (cluster(2), Mpi::find("openmpi")) else { return };
    let program = mpi.build("hello.c", &[]);
    let job = cluster.rankrun(["--gdb", "-hosts", &cluster.hosts(), "-n", "1", &program, ":", "-n", "1", "env"]);
    let steps = [
        ("", "[1] has no main to stop at (it is a wrapper or has no symbols), so it was stopped in MPI_Init"),
        ("break hello.c:13 if rank == 1", ""),
        ("continue", "MPI_Allreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);\n[0] still running\n"),
        ("continue", ""),
    ];
    let done = converse(job.arg(&program).envs(mpi.env()), &steps).success();
    done.stdout_has("[0] rank 0 of 2").stdout_has("[1] rank 1 of 2");
    cluster.assert_nothing_left();
}

#[test]
fn only_the_chosen_ranks_stop_and_a_rank_may_exit_under_gdb() {
    let Some(sandbox) = sandbox() else { return };
    let program = compile("ticker.c", &[]);
    let mut job = sandbox.rankrun(["--gdb-ranks", "1", "-n", "2", &program]).start();
    job.wait_for("[0] rank 0 is pid");
    job.send("set var done = 1\ncontinue\nprint 1\n");
    job.wait_for("[1] exited with code 0");
    job.wait_for("[1] gone");
    sandbox.write("done", "");
    job.finish().success().stdout_has("[1] stopped in main").stdout_has("[0] rank 0 is done");
}

#[test]
fn wrapped_and_stripped_programs_stop_in_mpi_init() {
    let (Some(sandbox), Some(mpi)) = (sandbox(), Mpi::find("mpich")) else { return };
    let wrapper = sandbox.script("wrapper", "#!/bin/sh\n\"$@\"\necho \"wrapper saw $?\"\n");
    let (plain, stripped) = (mpi.build("hello.c", &[]), mpi.build("hello.c", &["-s"]));
    let job = sandbox.rankrun(["--gdb", &wrapper, &plain, ":", &stripped]).envs(mpi.env());
    let steps = [
        ("", "so it was stopped in MPI_Init, called from main (hello.c:8)"),
        ("print argc", "[0] 1\n[1] No symbol"),
        ("bt", "hello+0x"),
        ("continue", ""),
    ];
    converse(job, &steps).success().stdout_has("[0] wrapper saw 0").stdout_has("[1] rank 1 of 2");
}

#[test]
fn a_script_that_never_calls_mpi_init_runs_to_its_end() {
    let Some(sandbox) = sandbox() else { return };
    let mut job = sandbox.rankrun(["--gdb", "sh", "-c", "while [ ! -e done ]; do sleep 0.1; done; exit 3"]).start();
    job.wait_for_stderr("waiting for rank 0 to call MPI_Init");
    sandbox.write("done", "");
    job.finish().exits(3).stderr_has("no main to stop at, and no call of MPI_Init");
}

#[test]
fn a_crash_opens_the_console_at_the_faulting_line() {
    let (Some(cluster), Some(mpi)) = (cluster(2), Mpi::find("mpich")) else { return };
    let program = mpi.build("worker_faults.c", &[]);
    let job = cluster.rankrun(["--gdb-on-crash", "-hosts", &cluster.hosts(), "-n", "2", &program]).envs(mpi.env());
    let steps = [
        ("", "[1] received SIGSEGV in work (worker_faults.c:7)\n    7\t    *cell = value;\n"),
        ("print value", "[1] 42\n"),
        ("ranks 0", "[0] stopped in "),
        ("frame function main", ""),
        ("print argc", "[0] 1\n"),
    ];
    converse(job, &steps).failure().stderr_has("died of SIGSEGV");
    cluster.assert_nothing_left();
}

#[test]
fn the_report_after_a_crash_console_has_the_programs_stack_and_not_its_wrappers() {
    let (Some(sandbox), Some(mpi)) = (sandbox(), Mpi::find("mpich")) else { return };
    let args = ["--gdb-on-crash", "sh", "-c", "\"$0\" null; exit $?", &mpi.build("crashes.c", &["-O0"])];
    let done = sandbox.rankrun(args).envs(mpi.env()).run_with_input("quit\n").exits(139);
    done.stdout_has("[0] received SIGSEGV in store (crashes.c:16)").stderr_has("  crashes.c:16\n");
}

#[test]
fn a_rank_that_crashes_under_gdb_leaves_backtrace_its_reason() {
    let (Some(sandbox), Some(mpi)) = (sandbox(), Mpi::find("mpich")) else { return };
    let job = sandbox.rankrun(["--gdb", "--backtrace", &mpi.build("crashes.c", &["-O0"]), "assert"]).envs(mpi.env());
    let steps = [("continue", "received signal SIGABRT"), ("continue", "")];
    converse(job, &steps).failure().stderr_has("no stack: it had been let go for a debugger");
}

#[test]
fn a_signal_that_would_not_come_again_still_kills_the_rank_afterwards() {
    let Some(sandbox) = sandbox() else { return };
    for script in ["quit\n", "continue\n"] {
        let mut job = sandbox.rankrun(["--gdb-on-crash", &compile("ticker.c", &[])]).start();
        let pid = job.wait_for("\n");
        kill(pid.trim().rsplit(' ').next().unwrap().parse().unwrap(), Signal::SIGBUS);
        job.wait_for("[0] received SIGBUS");
        job.send(script);
        job.finish().failure().stderr_has("died of SIGBUS");
    }
}

#[test]
fn a_healthy_job_never_meets_the_crash_console() {
    let Some(mpi) = Mpi::find("mpich") else { return };
    let sandbox = Sandbox::new();
    let job = sandbox.rankrun(["--gdb-on-crash", &mpi.build("hello.c", &[])]).envs(mpi.env());
    let done = job.run_with_input("quit\n").success();
    assert_eq!((&*done.stdout, &*done.stderr), ("rank 0 of 1, 1 on this node\n", ""));
}

#[test]
fn a_host_without_the_tools_is_named() {
    let sandbox = Sandbox::new();
    let program = compile("ticker.c", &[]);
    let bare = |options: &[&str]| {
        let job = sandbox.command(crate::support::RANKRUN).env("PATH", sandbox.dir());
        job.args(["-launcher", "fork", "-hosts", "bare"]).args(options).arg(&program)
    };
    let done = bare(&["--gdb"]).run().exits(255);
    insta::assert_snapshot!(done.stdout + &done.stderr, @r"
    rankrun: cannot debug rank 0 on bare: gdb is not installed there
      Install gdb on bare, or put it on the job's PATH.
    rankrun: the job was ended, since no rank could be debugged
    ");
    let mut job = bare(&[]).start();
    job.wait_for(" is pid ");
    sandbox
        .rankrun(["gdbserver", &job.pid().to_string(), "--rank", "0"])
        .start()
        .finish()
        .failure()
        .stderr_has("Install gdbserver on bare");
}
