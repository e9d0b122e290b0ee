//! The other tests trust the harness to see left-over processes and to keep hosts apart.

use std::path::Path;

use crate::support::{Cluster, Process, Sandbox, eventually};

#[test]
fn a_detached_process_is_seen_and_then_ended_with_its_sandbox() {
    let sandbox = Sandbox::new();
    let script = sandbox.script("detach", "#!/bin/sh\ncd /; setsid sleep 1000 >/dev/null 2>&1 & echo $!\n");
    let pid = sandbox.command(script).run().success().stdout.trim().parse().unwrap();
    eventually("the process is seen", || sandbox.processes().iter().any(|process| process.pid == pid));

    let folder = sandbox.dir();
    drop(sandbox);
    eventually("the process is gone", || Process::read(pid).is_none_or(|process| process.state == 'Z'));
    assert!(!Path::new(&folder).exists());
}

#[test]
fn ctrl_c_on_the_terminal_reaches_the_command() {
    let sandbox = Sandbox::new();
    let mut shell = sandbox.shell("test -t 1 && stty size && exec cat").start_on_terminal();
    shell.wait_for("50 200");
    shell.send("\x03");
    shell.finish().exits(130);
}

#[test]
fn each_host_has_its_own_home() {
    let Some(cluster) = Cluster::start(2) else { return };
    let done = cluster.command("ssh").args([cluster.host(1), "ssh", cluster.host(2), "printenv HOME"]).run().success();
    assert_eq!(done.stdout.trim(), cluster.home(2));
    cluster.assert_nothing_left();
}

#[test]
fn a_cut_host_is_out_of_reach_until_it_is_mended() {
    let Some(cluster) = Cluster::with_namespaces(1) else { return };
    let login =
        |seconds| cluster.command("ssh").args(["-o", &format!("ConnectTimeout={seconds}"), "node1", "hostname"]);
    cluster.cut(1);
    login(1).run().exits(255);
    cluster.mend(1);
    assert_eq!(login(60).run().success().stdout, "node1\n");
}
