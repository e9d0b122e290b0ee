//! `rankrun debug` on a running job, and every way for it to end.

use super::*;
use crate::support::{Mpi, Signal, eventually, kill};

#[test]
fn a_script_debugs_ranks_on_two_hosts_and_the_job_runs_on() {
    let Some(cluster) = cluster(2) else { return };
    let ticker = Ticker::start(&cluster, &["-hosts", &cluster.hosts()], 3);
    let done = converse(
        cluster.rankrun(["debug", &ticker.id(), "--ranks", "0-1"]),
        &[
            ("ranks", "running, not attached\n"),
            ("print rank == 0", "[0] 1\n[1] 0\n"),
            ("print nothing", "[0-1] No symbol \"nothing\" in current context.\n"),
            // From here on, the ranks' numbers for values and breakpoints would differ.
            ("ranks 1", ""),
            ("print rank", "[1] 1\n"),
            ("break nowhere", "[1] Function \"nowhere\" not defined."),
            ("ranks 0-1", ""),
            ("print greeting[0]", "[0-1] 104 'h'\n"),
            ("print &ticks", " <ticks>\n"),
            ("break tick if count == 70000", "[0-1] Breakpoint 2 at 0x"),
            ("tbreak tick", "Temporary breakpoint 3 at 0x"),
            ("continue", "hit Temporary breakpoint 3, tick (count="),
            ("wait", ""),
            ("print &count", "[0-1] (int *) 0x"),
            ("set var count = 69998", ""),
            ("finish", "Value returned is 69999\n"),
            ("wait", ""),
            ("watch ticks", "atchpoint 4: ticks\n"),
            ("continue", "New value = 69999\n"),
            ("wait", ""),
            ("delete 4", ""),
            ("continue", "hit Breakpoint 2, tick (count=70000)"),
            ("wait", ""),
            ("bt", "[0-1]  main  ticker.c:28 → tick  ticker.c:17\n"),
            ("step", "return count + 1;"),
            ("wait", ""),
            ("thread 2", "[0-1] [Switching to thread 2 (Thread 0x"),
            ("thread apply 1 print count", "\n      70000\n"),
            ("ranks 7", ""),
            ("break ticker.c:33", ""),
            ("continue &", ""),
        ],
    )
    .success();
    assert_eq!(done.stderr, "rankrun: the job has no rank 7; its ranks are 0-2\n");
    assert!(ticker.pids.iter().all(|&pid| tracer_of(pid).is_none()));
    ticker.finish(&cluster);
}

/// Starts a console that has left a breakpoint in each rank, and waits in `continue`.
fn continuing(sandbox: &Sandbox, ticker: &Ticker) -> Running {
    let mut console = sandbox.rankrun(["debug", &ticker.id()]).start();
    console.send("break ticker.c:33\ncontinue &\nranks\n");
    console.wait_for("  running\n");
    assert!(ticker.pids.iter().all(|&pid| tracer_of(pid).is_some()));
    console
}

#[test]
fn a_killed_console_leaves_no_breakpoint_below_a_relaying_daemon() {
    let Some(cluster) = cluster(2) else { return };
    let daemons = |verb| cluster.rankrun(["daemon", verb, "-hosts", &cluster.hosts()]).run().success();
    daemons("start");
    let ticker = Ticker::start(&cluster, &["-launcher", "quic", "--fanout", "1", "-hosts", &cluster.hosts()], 2);
    continuing(&cluster, &ticker).signal(Signal::SIGKILL);
    eventually("the ranks are free", || ticker.pids.iter().all(|&pid| tracer_of(pid).is_none()));
    ticker.run_out(&cluster);
    daemons("stop");
    cluster.assert_nothing_left();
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
fn a_watchpoint_that_leaves_its_scope_says_so_and_an_end_comes_last() {
    let Some(sandbox) = sandbox() else { return };
    let steps = [
        ("tbreak tick", ""),
        ("continue", "tick (count=0)"),
        ("watch count", "atchpoint 2: count"),
        ("continue", "[0] Watchpoint 2 "),
        ("set var done = 1", ""),
        ("dprintf ticker.c:34,\"leaving\\n\"", ""),
        ("continue", "leaving\n"),
    ];
    let done = converse(sandbox.rankrun(["--gdb", &compile("ticker.c", &[])]), &steps).success();
    assert!(done.stdout.find("exited with code 0") > done.stdout.rfind("leaving\n"), "{done}");
}

#[test]
fn a_timeout_pauses_while_a_rank_is_held() {
    let Some(sandbox) = sandbox() else { return };
    let program = compile("ticker.c", &[]);
    let mut job = sandbox.rankrun(["--gdb", "--timeout", "2", &program]).start();
    job.send("shell sleep 3\nprint 6 * 7\ndetach\n");
    job.wait_for("[0] 42");
    job.finish().failure().stderr_has("reached its time limit");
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
fn a_refusal_by_the_kernel_is_explained_and_harms_nothing() {
    let (Some(sandbox), Some(_)) = (sandbox(), need("gdbserver", "gdbserver")) else { return };
    let words = [crate::support::RANKRUN, &compile("ticker.c", &[])];
    let mut job = sandbox.command(compile("forbid_ptrace.c", &[])).args(words).start();
    job.wait_for(" is pid ");
    let id = job.pid().to_string();
    for command in [&["debug", &id][..], &["gdbserver", &id, "--rank", "0"]] {
        sandbox.rankrun(command).start().finish().failure().stderr_has("rank 0 on ").stderr_has("ptrace is refused");
    }
    sandbox.write("done", "");
    job.finish().success();
}

#[test]
fn a_request_to_end_the_job_reaches_a_held_rank() {
    let Some(sandbox) = sandbox() else { return };
    let ticker = Ticker::start(&sandbox, &[], 1);
    let mut console = sandbox.rankrun(["debug", &ticker.id()]).start();
    console.wait_for("[0] stopped");
    ticker.job.signal(Signal::SIGTERM);
    ticker.job.finish().exits(15);
    console.finish().success();
    sandbox.assert_nothing_left();
}

#[test]
fn the_debugger_works_while_nobody_reads_the_jobs_output() {
    let Some(cluster) = cluster(1) else { return };
    let (_unread, stdout) = std::io::pipe().unwrap();
    let program = compile("ticker.c", &[]);
    let job = cluster
        .rankrun(["-hosts", &cluster.hosts(), &program, ":", "yes"])
        .start_with(std::process::Stdio::null(), stdout);
    eventually("the job is there", || cluster.processes().iter().any(|it| it.command == "yes" && it.state == 'S'));
    let script = "shell seq 40000\nprint greeting[0]\n";
    let done = cluster
        .rankrun(["debug", &job.pid().to_string(), "--ranks", "0"])
        .run_with_input(script)
        .success()
        .stdout_has("[0] 104 'h'");
    assert!(
        done.stdout.lines().count() > 40_000 && done.stdout.contains("\n    40000\n"),
        "an answer of several windows arrives whole"
    );
}

#[test]
fn a_job_with_backtrace_lends_a_rank_to_gdb_and_follows_it_again() {
    let (Some(sandbox), Some(mpi)) = (sandbox(), Mpi::find("mpich")) else { return };
    let mut job = sandbox.rankrun(["--backtrace", &mpi.build("ticking.c", &[])]).envs(mpi.env()).start();
    let pid = job.wait_for("\n").trim().rsplit(' ').next().unwrap().parse().unwrap();
    converse(sandbox.rankrun(["debug", &job.pid().to_string()]), &[("print answer", "[0] 4711\n")]).success();
    kill(pid, Signal::SIGABRT);
    job.finish().failure().stderr_has("tick_for_ever");
}

#[test]
fn a_spawned_rank_on_a_new_host_is_named_by_its_world() {
    let (Some(cluster), Some(mpi)) = (cluster(2), Mpi::find("mpich-3.4.3")) else { return };
    let program = mpi.build("spawn_elsewhere.c", &[]);
    let job = cluster.rankrun(["--gdb", "-hosts", cluster.host(1), &program, cluster.host(2)]).envs(mpi.env());
    let steps = [
        ("break spawn_elsewhere.c:19", ""),
        ("continue", "MPI_Info_free(&info);"),
        ("ranks", "[1:0] "),
        ("ranks 1:0", "[1:0] stopped in MPI_"),
        ("ranks all", ""),
        ("frame function main", ""),
        ("print argc", "[0]   2\n[1:0] 1\n"),
    ];
    converse(job, &steps).success().stdout_has("(rankrun 0 1:0) print");
    cluster.assert_nothing_left();
}
