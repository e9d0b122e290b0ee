//! Signals to the launcher and to proxies, and job control on a terminal.

use crate::support::{Cluster, Running, Sandbox, Signal, eventually, kill};

/// Says which signals it gets, until the working folder has a file named `done`.
const LISTENER: &str = r#"#!/usr/bin/perl
$| = 1;
$SIG{$_} = sub { print "got $_[0]\n" } for qw(INT TERM QUIT USR1 USR2 ALRM);
print "proxy ", getppid, "\n";
select undef, undef, undef, 0.02 until -e "done";
"#;

/// One rank here and one on another host.
fn both_hosts(cluster: &Cluster) -> String {
    format!("localhost,{}", cluster.host(1))
}

/// Returns the job once its ranks listen, and their proxies.
fn listeners(cluster: &Cluster) -> (Running, Vec<u32>) {
    let listener = cluster.script("listener", LISTENER);
    let mut job = cluster.rankrun(["-hosts", &both_hosts(cluster), "-n", "2", &listener]).start();
    let proxies = job.wait_for_lines(2, "proxy").iter().map(|line| line["proxy ".len()..].parse().unwrap()).collect();
    (job, proxies)
}

fn interactive_shell(sandbox: &Sandbox) -> Running {
    sandbox.link("rankrun");
    sandbox.script("listener", LISTENER);
    let mut shell = sandbox.command("bash").args(["--norc", "-i"]).env("PS1", "ready> ").start_on_terminal();
    shell.wait_for("ready> ");
    shell
}

fn listener_states(sandbox: &Sandbox) -> Vec<char> {
    let ranks = sandbox.processes().into_iter().filter(|process| process.command.starts_with("/usr/bin/perl"));
    ranks.map(|process| process.state).collect()
}

#[test]
fn checkpoint_signals_reach_every_rank_and_start_no_kill() {
    let Some(cluster) = Cluster::start(1) else { return };
    let (mut job, _) = listeners(&cluster);
    for signal in [Signal::SIGUSR1, Signal::SIGUSR1, Signal::SIGUSR2, Signal::SIGALRM, Signal::SIGQUIT, Signal::SIGTERM]
    {
        job.signal(signal);
        job.wait_for_lines(2, &signal.as_str().replace("SIG", "got "));
    }
    cluster.write("done", "");
    let done = job.finish().success();
    assert_eq!((done.stdout.lines().count(), &*done.stderr), (14, ""));
}

#[test]
fn a_signal_to_a_proxy_reaches_its_ranks() {
    let Some(cluster) = Cluster::start(1) else { return };
    let (mut job, proxies) = listeners(&cluster);
    for proxy in proxies {
        for signal in [Signal::SIGUSR1, Signal::SIGUSR2, Signal::SIGALRM, Signal::SIGTERM] {
            kill(proxy, signal);
            job.wait_for(&signal.as_str().replace("SIG", "got "));
        }
    }
    cluster.write("done", "");
    assert_eq!(job.finish().success().stdout.lines().count(), 10);
}

#[test]
fn a_second_interrupt_or_term_kills() {
    let Some(cluster) = Cluster::start(1) else { return };
    for signal in [Signal::SIGINT, Signal::SIGTERM] {
        let (mut job, _) = listeners(&cluster);
        job.signal(signal);
        job.wait_for_lines(2, "got");
        // Those that come within a second of the first are taken for copies of it.
        while job.is_running() {
            job.signal(signal);
            std::thread::sleep(std::time::Duration::from_millis(100));
        }
        let done = job.finish().exits(255).stderr_has(&format!("the job was ended by {signal}"));
        assert_eq!(done.stdout.matches("got").count(), 2);
        cluster.assert_nothing_left();
    }
}

#[test]
fn the_status_after_term_is_the_ranks_own() {
    let sandbox = Sandbox::new();
    for (trap, status) in [("", 15), ("trap 'exit 6' TERM;", 6), ("trap 'exit 0' TERM;", 0)] {
        let script = format!("{trap} echo up; while :; do sleep 0.02; done");
        let mut job = sandbox.rankrun(["-n", "2", "sh", "-c", &script]).start();
        job.wait_for_lines(2, "up");
        job.signal(Signal::SIGTERM);
        let done = job.finish().exits(status);
        assert!(!done.stderr.contains("BAD TERMINATION"));
        assert_eq!(done.stderr.contains("rankrun: "), status != 0, "{done}");
    }
}

#[test]
fn a_signal_reaches_the_ranks_that_had_yet_to_start() {
    let sandbox = Sandbox::new();
    let first = "echo up; kill -TERM $PPID; exec sleep 600";
    let job = sandbox.rankrun(["-n", "1", "sh", "-c", first, ":", "-n", "300", "sleep", "600"]).run();
    assert_eq!(job.exits(15).stdout, "up\n");
    sandbox.assert_nothing_left();
}

#[test]
fn term_ends_a_start_that_hangs() {
    let sandbox = Sandbox::new();
    let login = sandbox.script("login", "#!/bin/sh\ntouch asked\nexec sleep 600\n");
    let job = sandbox.rankrun(["-launcher-exec", &login, "-hosts", "localhost,far", "-n", "2", "echo", "ran"]).start();
    eventually("the login has begun", || std::fs::exists(sandbox.path("asked")).unwrap());
    job.signal(Signal::SIGTERM);
    assert_eq!(job.finish().exits(255).stdout, "");
    sandbox.assert_nothing_left();
}

#[test]
fn ctrl_c_on_a_terminal_reaches_each_rank_once() {
    let Some(cluster) = Cluster::start(1) else { return };
    let listener = cluster.script("listener", LISTENER);
    for launcher in [&[][..], &["-launcher-exec", "ssh"]] {
        let job = cluster.rankrun(launcher).args(["-hosts", &both_hosts(&cluster), "-n", "2", &listener]);
        let mut job = job.start_on_terminal();
        job.wait_for_lines(2, "proxy");
        job.send("\x03");
        job.wait_for_lines(2, "got INT");
        let done = cluster.write("done", "");
        assert_eq!(job.finish().success().stdout.matches("got INT").count(), 2);
        std::fs::remove_file(done).unwrap();
    }
}

#[test]
fn ctrl_z_stops_every_rank_and_fg_resumes_them() {
    let Some(cluster) = Cluster::start(1) else { return };
    let mut shell = interactive_shell(&cluster);
    shell.send(format!("rankrun -hosts {} -n 2 ./listener\n", both_hosts(&cluster)));
    shell.wait_for_lines(2, "proxy");
    for _ in 0..2 {
        shell.send("\x1a");
        shell.wait_for("Stopped");
        shell.wait_for("ready> ");
        eventually("the ranks are stopped", || listener_states(&cluster) == ['T', 'T']);
        shell.send("fg\n");
        eventually("the ranks run", || !listener_states(&cluster).contains(&'T'));
    }
    cluster.write("done", "");
    // Until the prompt, what is typed is the job's input.
    shell.wait_for("ready> ");
    shell.send("exit $?\n");
    shell.finish().success();
}

#[test]
fn a_background_job_is_not_stopped_by_typing_and_reads_once_it_is_in_front() {
    let sandbox = Sandbox::new();
    let mut shell = interactive_shell(&sandbox);
    shell.send("rankrun sh -c 'echo $((6 * 7)); read -r line; echo \"read $line\"' &\n");
    shell.wait_for("42");
    shell.send("echo typed $((1 + 1))\n");
    shell.wait_for("typed 2");
    shell.send("jobs\n");
    shell.wait_for("Running");
    shell.send("fg\n");
    shell.wait_for("read $line\"'\r\n");
    shell.send("this\n");
    shell.wait_for("read this");
}

#[test]
fn a_job_under_nohup_outlives_its_terminal() {
    let Some(cluster) = Cluster::start(1) else { return };
    let mut shell = interactive_shell(&cluster);
    let job = format!("rankrun -hosts {} -n 2 ./listener; echo $? > status", both_hosts(&cluster));
    shell.send(format!("nohup sh -c '{job}' > log &\n"));
    eventually("the ranks run", || listener_states(&cluster).len() == 2);
    // The shell passes the hang-up to its jobs.
    shell.signal(Signal::SIGHUP);
    shell.finish();
    cluster.write("done", "");
    cluster.assert_nothing_left();
    assert_eq!(cluster.read("status"), "0\n", "{}", cluster.read("log"));
}
