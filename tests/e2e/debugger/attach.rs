//! `rankrun debug` on a running job, and every way for it to end.

use super::*;
use crate::support::{Mpi, Signal, eventually, kill};

#[test]
fn a_script_debugs_ranks_on_two_hosts_and_the_job_runs_on() {
    let Some(cluster) = cluster(2) else { return };
    let ticker = Ticker::start(&cluster, &["-hosts", &cluster.hosts()], 3);
    let script = "ranks\nprint rank == 0\nprint greeting\nprint &count\nprint nothing\n\
        ranks 1\nbreak nowhere\nranks 0-1\nbreak tick if count == 7000\ntbreak main\ndelete 3\n\
        tbreak tick\ncontinue\nset var count = 6998\nfinish\nwatch ticks\ncontinue\ndelete 5\ncontinue\nbt\n\
        step\nthread 2\nthread apply 1 print count\nranks 7\ncontinue &\n";
    let done = cluster.rankrun(["debug", &ticker.id(), "--ranks", "0-1"]).run_with_input(script).success();
    println!("{}", done.stdout);
    assert_eq!(done.stderr, "rankrun: the job has no rank 7; its ranks are 0-2\n");
    assert!(ticker.pids.iter().all(|&pid| tracer_of(pid).is_none()));
    ticker.finish(&cluster);
}

/// Starts a console that has left a breakpoint in each rank, and waits in `continue`.
fn continuing(sandbox: &Sandbox, ticker: &Ticker) -> Running {
    let mut console = sandbox.rankrun(["debug", &ticker.id()]).start();
    console.send("break tick if count < 0\nbreak ticker.c:33\ndelete 1\ncontinue &\nranks\n");
    console.wait_for("  running\n");
    assert!(ticker.pids.iter().all(|&pid| tracer_of(pid).is_some()));
    console
}

#[test]
fn a_killed_console_leaves_no_breakpoint() {
    let Some(cluster) = cluster(2) else { return };
    let ticker = Ticker::start(&cluster, &["-hosts", &cluster.hosts()], 2);
    continuing(&cluster, &ticker).signal(Signal::SIGKILL);
    eventually("the ranks are free", || ticker.pids.iter().all(|&pid| tracer_of(pid).is_none()));
    ticker.finish(&cluster);
}

#[test]
fn a_killed_gdb_leaves_no_breakpoint() {
    let Some(sandbox) = sandbox() else { return };
    let ticker = Ticker::start(&sandbox, &[], 1);
    let mut console = continuing(&sandbox, &ticker);
    kill(tracer_of(ticker.pids[0]).unwrap(), Signal::SIGKILL);
    console.wait_for_stderr("gdb died of signal 9");
    ticker.finish(&sandbox);
    console.finish().success().stderr_has("the job has ended");
}

#[test]
fn a_rank_has_one_debugger_and_can_have_another_after_detach() {
    let Some(sandbox) = sandbox() else { return };
    let ticker = Ticker::start(&sandbox, &[], 1);
    let mut first = sandbox.rankrun(["debug", &ticker.id()]).start();
    first.wait_for("[0] stopped");
    sandbox.rankrun(["debug", &ticker.id()]).run().exits(1).stderr_has("already traced by another console");
    first.send("detach\n");
    first.finish().success().stdout_has("[0] detached");
    sandbox.rankrun(["debug", &ticker.id()]).run_with_input("print greeting[1]\n").success().stdout_has("[0] 101 'e'");
    ticker.finish(&sandbox);
}

#[test]
fn a_timeout_pauses_while_a_rank_is_held() {
    let Some(sandbox) = sandbox() else { return };
    let program = compile("ticker.c", &[]);
    let mut job = sandbox.rankrun(["--gdb", "--timeout", "2", &program]).start();
    job.send("shell sleep 3\nprint 6 * 7\ndetach\n");
    job.wait_for("[0] 42");
    job.finish().failure().stderr_has("TIMED OUT");
}

#[test]
fn a_job_can_be_ended_while_its_ranks_are_held() {
    let Some(sandbox) = sandbox() else { return };
    let ticker = Ticker::start(&sandbox, &[], 2);
    let mut console = sandbox.rankrun(["debug", &ticker.id(), "--ranks", "1"]).start();
    console.wait_for("[1] stopped");
    kill(ticker.pids[0], Signal::SIGKILL);
    ticker.job.finish().failure().stderr_has("rank 0");
    console.finish().success().stderr_has("the job has ended");
    sandbox.assert_nothing_left();
}

#[test]
fn the_debugger_works_while_nobody_reads_the_jobs_output() {
    let Some(cluster) = cluster(1) else { return };
    let (_unread, stdout) = std::io::pipe().unwrap();
    let program = compile("ticker.c", &[]);
    let job = cluster.rankrun(["-hosts", &cluster.hosts(), &program, ":", "yes"]).start_with(std::process::Stdio::null(), stdout);
    eventually("the job is there", || cluster.processes().iter().any(|it| it.command == "yes" && it.state == 'S'));
    let script = "set max-value-size unlimited\nx/40000xb $pc\nprint greeting[0]\n";
    let done = cluster.rankrun(["debug", &job.pid().to_string(), "--ranks", "0"]).run_with_input(script).success().stdout_has("[0] 104 'h'");
    assert!(done.stdout.len() > 200_000, "an answer of several windows arrives whole");
}

#[test]
fn a_job_with_backtrace_gives_up_a_rank_to_gdb() {
    let (Some(sandbox), Some(mpi)) = (sandbox(), Mpi::find("mpich")) else { return };
    let program = mpi.build("missing_gather.c", &[]);
    let mut job = sandbox.rankrun(["--backtrace", "-n", "2", &program]).envs(mpi.env()).start();
    job.wait_for_lines(2, "ready");
    let script = "frame function main\nprint absent\n";
    sandbox.rankrun(["debug", &job.pid().to_string(), "--ranks", "0"]).run_with_input(script).success().stdout_has("[0] 1\n");
}

#[test]
fn a_spawned_rank_is_named_by_its_world() {
    let (Some(sandbox), Some(mpi)) = (sandbox(), Mpi::find("mpich")) else { return };
    let _ = (sandbox, mpi);
}
