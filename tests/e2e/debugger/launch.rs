//! `--gdb`, `--gdb-ranks` and `--gdb-on-crash`.

use super::*;
use crate::support::Mpi;

#[test]
fn gdb_finds_the_rank_that_skips_a_gather() {
    let (Some(cluster), Some(mpi)) = (cluster(2), Mpi::find("mpich")) else { return };
    let program = mpi.build("missing_gather.c", &[]);
    let script = "break missing_gather.c:24\ncontinue\nwait\nprint rank != absent\nbreak missing_gather.c:25\nranks 1\nnext\n\
        ranks all\nranks 0\ncontinue &\nwait 1\nranks all\nbt\nranks\n";
    let job = cluster.rankrun(["-gdb", "-hosts", &cluster.hosts(), "-n", "2", &program]).envs(mpi.env());
    let done = job.run_with_input(script).success();
    println!("{}", transcript(&cluster.normalise(&done.stdout)));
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
    let done = job.run_with_input("print argc\ncontinue\nwait\n").success();
    println!("{}", transcript(&done.stdout));
    done.stdout_has("[0] wrapper saw 0").stdout_has("[1] rank 1 of 2");
}

#[test]
fn a_crash_opens_the_console_at_the_faulting_line() {
    let (Some(cluster), Some(mpi)) = (cluster(2), Mpi::find("mpich")) else { return };
    let program = mpi.build("worker_faults.c", &[]);
    let job = cluster.rankrun(["--gdb-on-crash", "-hosts", &cluster.hosts(), "-n", "2", &program]).envs(mpi.env());
    let done = job.run_with_input("print cell\nprint value\nranks\nranks 0\nprint size\n").failure();
    println!("{}", transcript(&cluster.normalise(&done.stdout)));
    done.stderr_has("died of SIGSEGV");
    cluster.assert_nothing_left();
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
    let done = bare(&["--gdb"]).run().exits(1);
    insta::assert_snapshot!(done.stdout + &done.stderr, @r"
    rankrun: cannot debug rank 0 on bare: gdb is not installed there
      Install gdb on bare, or put it on the job's PATH.
    ");
    let mut job = bare(&[]).start();
    job.wait_for(" is pid ");
    sandbox.rankrun(["gdbserver", &job.pid().to_string(), "--rank", "0"]).start().finish().failure().stderr_has("Install gdbserver on bare");
}
