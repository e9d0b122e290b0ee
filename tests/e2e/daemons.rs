//! `rankrun daemon` and `-launcher quic`.

use std::os::unix::fs::MetadataExt;

use crate::support::{Cluster, Cmd, Finished, RANKRUN, Running, Sandbox, Signal, eventually, kill, need};

/// Starts a daemon on every host, and takes the SSH keys away so that nothing can log in again.
fn warm(cluster: &Cluster, hosts: usize) -> Vec<u32> {
    let started = daemon(cluster, "start").success();
    for host in 1..=hosts {
        cluster.write(&format!("{}/.ssh/authorized_keys", cluster.home(host)), "");
    }
    started.stdout.lines().map(|line| line.rsplit(' ').next().unwrap().parse().unwrap()).collect()
}

fn daemon(cluster: &Cluster, verb: &str) -> Finished {
    cluster.rankrun(["daemon", verb, "-hosts", &cluster.hosts()]).run()
}

fn job(cluster: &Cluster, options: &[&str], script: &str) -> Cmd {
    cluster.rankrun(["-launcher", "quic", "-hosts", &cluster.hosts()]).args(options).args(["sh", "-c", script])
}

fn await_only(cluster: &Cluster, daemons: &[u32]) {
    eventually("only the daemons are left, each with at most one idle keeper and proxy", || {
        let all = cluster.processes();
        let children = |parents: &[u32]| -> Vec<u32> {
            let only_child = |&parent| all.iter().find(|process| process.parent == parent).map(|process| process.pid);
            parents.iter().filter_map(only_child).collect()
        };
        let keepers = children(daemons);
        let expected = [daemons, &keepers, &children(&keepers)].concat();
        all.iter().all(|process| expected.contains(&process.pid))
    });
}

#[test]
fn a_job_gets_the_proxy_that_was_started_ahead_or_a_new_one_if_that_has_died() {
    let Some(cluster) = Cluster::start(1) else { return };
    let daemon = warm(&cluster, 1)[0];
    let idle_proxy = |unlike: Option<u32>| {
        let child = |parent| cluster.processes().iter().find(|process| process.parent == parent).map(|found| found.pid);
        let mut found = None;
        eventually("a proxy waits", || {
            found = child(daemon).and_then(child);
            found.is_some() && found != unlike
        });
        found.unwrap()
    };
    let proxy_of_a_job = || job(&cluster, &[], "echo $PPID").run().success().stdout.trim().parse::<u32>().unwrap();
    let first = idle_proxy(None);
    assert_eq!(proxy_of_a_job(), first);
    let second = idle_proxy(Some(first));
    let keeper = cluster.processes().iter().find(|process| process.pid == second).unwrap().parent;
    kill(second, Signal::SIGKILL);
    eventually("its keeper has gone", || cluster.processes().iter().all(|process| process.pid != keeper));
    assert_ne!(proxy_of_a_job(), second);
    idle_proxy(None);
    kill(daemon, Signal::SIGKILL);
    cluster.assert_nothing_left();
}

fn state_file(sandbox: &Sandbox, name: &str) -> String {
    format!("{}/.local/state/rankrun/{name}", sandbox.home(0))
}

#[test]
fn daemons_start_run_jobs_without_ssh_and_stop() {
    let Some(cluster) = Cluster::start(2) else { return };
    job(&cluster, &[], "true").run().exits(255).stderr_has("no daemon has been started").stderr_has("daemon start");
    let daemons = warm(&cluster, 2);
    assert_eq!(std::fs::metadata(state_file(&cluster, "user.key")).unwrap().mode() & 0o777, 0o600);
    assert_eq!(daemon(&cluster, "start").success().stdout.matches("running, pid").count(), 2);

    let jobs: Vec<Running> = (0..4).map(|_| job(&cluster, &["-l"], "echo $(cat)/$HOME >&2").start()).collect();
    for (index, mut running) in jobs.into_iter().enumerate() {
        running.send(index.to_string());
        running.close_stdin();
        running.finish().success().stderr_has(&format!("[0] {index}/")).stderr_has("[1] /");
    }
    await_only(&cluster, &daemons);

    let stopped = cluster.rankrun(["daemon", "stop"]).run().success();
    assert_eq!(cluster.normalise(&stopped.stdout), "node1  stopped\nnode2  stopped\n");
    cluster.assert_nothing_left();
    assert_eq!(
        cluster.normalise(&daemon(&cluster, "status").exits(1).stdout),
        "node1  not running\nnode2  not running\n"
    );
}

#[test]
fn a_stopped_launcher_keeps_its_job_and_a_killed_one_leaves_no_rank() {
    let Some(cluster) = Cluster::start(2) else { return };
    let daemons = warm(&cluster, 2);
    let script = "trap 'echo heard' USR1; echo $$ ready; while :; do sleep 0.05; done";
    let mut running = job(&cluster, &[], script).start();
    running.wait_for_lines(2, "ready");
    running.signal(Signal::SIGSTOP);
    // Longer than the interval at which a line probes for a killed peer.
    std::thread::sleep(std::time::Duration::from_millis(1500));
    running.signal(Signal::SIGCONT);
    running.signal(Signal::SIGUSR1);
    running.wait_for_lines(2, "heard");
    running.signal(Signal::SIGKILL);
    await_only(&cluster, &daemons);
}

#[test]
fn the_debugger_works_through_a_daemon() {
    let (Some(cluster), Some(_)) = (Cluster::start(1), need("gdb", "gdb")) else { return };
    warm(&cluster, 1);
    let mut running = job(&cluster, &[], "echo ready; read line").start();
    running.wait_for("ready");
    let debugger = cluster.rankrun(["debug", &running.pid().to_string()]);
    debugger.run_with_input("backtrace\n").success().stdout_has("read");
    running.send("go on\n");
    running.finish().success();
}

#[test]
fn a_killed_daemon_ends_its_job_and_is_named_afterwards() {
    let Some(cluster) = Cluster::start(2) else { return };
    let daemons = warm(&cluster, 2);
    let mut running = job(&cluster, &[], "echo ready; exec sleep 600").start();
    running.wait_for_lines(2, "ready");
    kill(daemons[1], Signal::SIGKILL);
    running.finish().failure().stderr_has(cluster.host(2));
    await_only(&cluster, &daemons);
    let failed = job(&cluster, &[], "echo ran").run().exits(255);
    assert_eq!(failed.stdout, "");
    failed.stderr_has(cluster.host(2)).stderr_has("its daemon is not running").stderr_has("rankrun daemon start");
}

#[test]
fn a_job_outlives_the_stop_of_its_daemons() {
    let Some(cluster) = Cluster::start(1) else { return };
    warm(&cluster, 1);
    let mut running = job(&cluster, &[], "echo ready; cat").start();
    running.wait_for("ready");
    daemon(&cluster, "stop").success().stdout_has("it leaves after its 1 job");
    running.send("still here\n");
    running.close_stdin();
    running.finish().success().stdout_has("still here");
    cluster.assert_nothing_left();
}

#[test]
fn a_daemon_of_another_build_is_named_and_replaced() {
    let Some(cluster) = Cluster::start(1) else { return };
    let mut binary = std::fs::read(RANKRUN).unwrap();
    let note = binary.windows(8).position(|bytes| bytes == b"\x03\0\0\0GNU\0").expect("a build id");
    binary[note + 8] ^= 1;
    cluster.write("image", binary);
    cluster.command("install").args(["image", "other"]).run().success();
    cluster.command("./other").args(["daemon", "start", "-hosts", &cluster.hosts()]).run().success();

    job(&cluster, &[], "true").run().exits(255).stderr_has("another build").stderr_has("rankrun daemon start");
    daemon(&cluster, "status").exits(1).stdout_has("another build");
    daemon(&cluster, "start").success().stdout_has("started");
    job(&cluster, &[], "true").run().success();
    daemon(&cluster, "stop").success();
    cluster.assert_nothing_left();
}

#[test]
fn proxies_reach_daemons_without_the_users_key() {
    let Some(cluster) = Cluster::start(5) else { return };
    warm(&cluster, 5);
    let done = job(&cluster, &["--fanout", "2"], "echo $PMI_RANK").env("RANKRUN_LOG", "debug").run().success();
    assert_eq!(done.sorted_lines(), ["0", "1", "2", "3", "4"]);
    assert_eq!(crate::callback::links_of_the_launcher(&done), 2, "{done}");
}

#[test]
fn serve_takes_its_keys_from_files_and_refuses_another_user() {
    let Some(cluster) = Cluster::with_namespaces(1) else { return };
    let keys = cluster.rankrun(["daemon", "keys"]).run().success().stdout;
    cluster.shell(&format!("mkdir secret; cd {}; cp daemon.key user.pub $OLDPWD/secret", keys.trim())).run().success();
    let mut served = cluster.on(1, RANKRUN).args(["daemon", "serve", "--dir", "secret"]).start();
    served.wait_for_stderr("listens on port 20000");
    assert_eq!(job(&cluster, &[], "hostname").run().success().stdout, "node1\n");

    // Knowing the daemon's key and port is not enough.
    cluster.rankrun(["daemon", "keys", "--dir", "stranger"]).run().success();
    cluster.command("cp").args([&state_file(&cluster, "daemon.pub"), "stranger"]).run().success();
    job(&cluster, &[], "true")
        .env("RANKRUN_DAEMON_DIR", "stranger")
        .run()
        .exits(255)
        .stderr_has("does not accept your key");
    cluster.rankrun(["daemon", "stop", "--dir", "stranger", "-hosts", "node1"]).run().exits(1);

    served.signal(Signal::SIGTERM);
    served.finish().success();
    cluster.assert_nothing_left();
}

#[test]
fn a_daemon_that_cannot_be_reached_does_not_stay() {
    let Some(cluster) = Cluster::with_namespaces(1) else { return };
    let Some(()) = cluster.firewall(1, "th dport 4000 reject") else { return };
    let start = cluster.rankrun(["daemon", "start", "--port", "4000", "-hosts", "node1"]);
    start.run().exits(1).stderr_has("cannot be reached at port 4000").stderr_has("firewall");
    cluster.assert_nothing_left();
}

#[test]
fn a_site_or_an_allocation_forbids_daemons() {
    let sandbox = Sandbox::new();
    let site = sandbox.write("site.conf", "--no-daemons\n");
    for verb in ["start", "serve"] {
        let command = sandbox.rankrun(["daemon", verb]);
        command.clone().env("RANKRUN_SITE_FILE", &site).run().exits(255).stderr_has("daemons are turned off");
        command.env("SLURM_JOB_ID", "1").run().exits(255).stderr_has("batch allocation");
    }
}
