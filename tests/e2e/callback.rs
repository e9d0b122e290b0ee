//! Proxies that call back: under `manual`, behind a command without stdin, and under a stand-in for `srun`.

use std::net::UdpSocket;

use crate::support::{Cluster, Cmd, Finished, Running, Sandbox, Signal};

/// How many proxies the launcher itself is linked to, by its debug log.
pub fn links_of_the_launcher(done: &Finished) -> usize {
    done.stderr.lines().filter(|line| line.starts_with("[launcher]") && line.contains("linked over")).count()
}

/// The commands that a `manual` launcher prints.
fn commands(launcher: &mut Running) -> Vec<String> {
    let lines = launcher.wait_for("HYDRA_LAUNCH_END\n");
    lines.lines().filter_map(|line| line.strip_prefix("HYDRA_LAUNCH: ")).map(String::from).collect()
}

fn word_after<'a>(command: &'a str, option: &str) -> &'a str {
    command.split(' ').skip_while(|word| *word != option).nth(1).expect(option)
}

fn manual(sandbox: &Sandbox, hosts: &str) -> Cmd {
    sandbox.rankrun(["-launcher", "manual", "-hosts", hosts])
}

/// Runs each command on the host that it is meant for.
fn obey(cluster: &Cluster, launcher: &mut Running) -> Vec<Running> {
    (1..).zip(commands(launcher)).map(|(host, command)| cluster.on(host, "sh").args(["-c", &command]).start()).collect()
}

#[test]
fn a_manual_job_is_unharmed_by_strangers_wrong_keys_and_replays() {
    let sandbox = Sandbox::new();
    let script = "echo ready $PMI_HOSTNAME; [ $PMI_RANK = 1 ] || cat";
    let mut launcher = manual(&sandbox, "a,b").args(["-iface", "lo", "sh", "-c", script]).start();
    let commands = commands(&mut launcher);
    let (first, other) = (&commands[0], "5".repeat(64));
    let refused = |command: String, why| drop(sandbox.shell(&command).run().failure().stderr_has(why));
    refused(first.replace(word_after(first, "--token"), &other), "the token is not this job's");
    refused(first.replace(word_after(first, "--key"), &other), "has another key");
    refused(first.replace("--proxy-id 0", "--proxy-id 1"), "the token is not for this node");

    let proxies: Vec<Running> = commands.iter().map(|command| sandbox.shell(command).start()).collect();
    launcher.wait_for_lines(2, "ready");
    refused(first.clone(), "the token has been used already");
    let (noise, mut random) = (UdpSocket::bind("127.0.0.1:0").unwrap(), fastrand::Rng::with_seed(1));
    for _ in 0..2000 {
        let datagram: Vec<u8> = (0..random.usize(..1400)).map(|_| random.u8(..)).collect();
        noise.send_to(&datagram, word_after(first, "--control-port")).unwrap();
    }
    launcher.send("unharmed\n");
    launcher.close_stdin();
    assert_eq!(launcher.finish().success().stdout_has("ready b\n").stdout_has("unharmed\n").stderr, "");
    for proxy in proxies {
        proxy.finish().success();
    }
}

#[test]
fn the_port_range_and_localhost_are_honoured() {
    let Some(cluster) = Cluster::with_namespaces(1) else { return };
    let job = manual(&cluster, "node1").env("MPIEXEC_PORT_RANGE", "4000:4001").args(["-localhost", "node0", "true"]);
    let mut launchers = Vec::new();
    for port in [4000, 4001] {
        let mut launcher = job.clone().start();
        let command = commands(&mut launcher).remove(0);
        assert_eq!(word_after(&command, "--control-port"), format!("node0:{port}"));
        launchers.push((launcher, command));
    }
    job.run().exits(255).stderr_has("ports 4000 to 4001 are all taken");
    for (launcher, command) in launchers {
        cluster.on(1, "sh").args(["-c", &command]).run().success();
        launcher.finish().success();
    }
}

#[test]
fn proxies_find_the_launcher_among_its_addresses_and_use_tcp_where_udp_is_blocked() {
    let Some(cluster) = Cluster::with_namespaces(2) else { return };
    let Some(()) = cluster.firewall(0, "ip saddr 10.77.0.3 meta l4proto udp drop") else { return };
    // The launcher's first address is one that no other host can reach.
    let renumber = "ip address flush eth0; ip address add 10.78.0.1/16 dev eth0; ip address add 10.77.0.1/16 dev eth0";
    cluster.shell(renumber).run().success();
    let mut launcher = manual(&cluster, "node1,node2").env("RANKRUN_LOG", "debug").args(["seq", "200000"]).start();
    let _proxies = obey(&cluster, &mut launcher);
    let done = launcher.finish().success().stderr_has("linked over TLS over TCP");
    assert_eq!(done.stdout.lines().filter(|line| !line.starts_with("HYDRA_LAUNCH")).count(), 400_000);
    cluster.assert_nothing_left();
}

#[test]
fn past_the_fanout_proxies_call_their_parents_and_else_the_launcher() {
    let Some(cluster) = Cluster::with_namespaces(6) else { return };
    let links = || {
        let job = manual(&cluster, &cluster.hosts()).env("RANKRUN_LOG", "debug").args(["--fanout", "2", "sh", "-c"]);
        let mut launcher = job.arg("echo rank $PMI_RANK on $(hostname)").start();
        let _proxies = obey(&cluster, &mut launcher);
        let done = launcher.finish().success();
        for rank in 0..6 {
            assert!(done.stdout.contains(&format!("rank {rank} on node{}\n", rank + 1)), "{done}");
        }
        cluster.assert_nothing_left();
        links_of_the_launcher(&done)
    };
    assert_eq!(links(), 2);
    let Some(()) = cluster.firewall(4, "ip saddr != { 10.77.0.1, 127.0.0.1 } reject") else { return };
    assert_eq!(links(), 4);
}

#[test]
fn a_killed_launcher_or_proxy_is_noticed() {
    let Some(cluster) = Cluster::start(2) else { return };
    for kill_launcher in [true, false] {
        let job = manual(&cluster, &cluster.hosts())
            .args((!cluster.has_namespaces()).then_some(["-iface", "lo"]).into_iter().flatten());
        let mut launcher = job.args(["sh", "-c", "echo ready $PMI_RANK $PPID; exec sleep 600"]).start();
        let _proxies = obey(&cluster, &mut launcher);
        let ready = launcher.wait_for_lines(2, "ready");
        if kill_launcher {
            launcher.signal(Signal::SIGKILL);
        } else {
            let proxy = ready.iter().find_map(|line| line.strip_prefix("ready 1 ")).unwrap();
            crate::support::kill(proxy.parse().unwrap(), Signal::SIGKILL);
            launcher.finish().failure().stderr_has(cluster.host(2));
        }
        cluster.assert_nothing_left();
    }
}

#[test]
fn a_stopped_proxy_is_ended_by_its_keeper_which_cannot_see_the_link() {
    let sandbox = Sandbox::new();
    let job = manual(&sandbox, "a").args(["-iface", "lo", "--link-timeout", "3"]);
    let mut launcher = job.args(["sh", "-c", "echo ready $PPID; exec sleep 600"]).start();
    let _proxy = sandbox.shell(&commands(&mut launcher)[0]).start();
    let ready = launcher.wait_for_lines(1, "ready");
    crate::support::kill(word_after(&ready[0], "ready").parse().unwrap(), Signal::SIGSTOP);
    launcher.finish().exits(255).stderr_has("lost a:");
    sandbox.assert_nothing_left();
}

#[test]
fn a_command_that_passes_no_stdin_works_and_sees_no_secret() {
    let sandbox = Sandbox::new();
    let hop = "#!/bin/sh\n(echo \"$*\"; env) >>seen\nshift $(($# - 1))\nexec sh -c \"$1\" </dev/null\n";
    let job = sandbox.rankrun(["-launcher-exec", &sandbox.script("hop", hop), "-iface", "lo", "-hosts", "a,b,c"]);
    assert_eq!(job.args(["--fanout", "1", "cat"]).run_with_input("input\n").success().stdout, "input\n");
    assert!(!sandbox.read("seen").to_lowercase().contains("token"));
    sandbox.assert_nothing_left();
}

/// A job in a make-believe allocation of `nodes`, whose `srun` runs `body` for each with `$i` set.
fn under_srun(sandbox: &Sandbox, nodes: usize, body: &str) -> Cmd {
    let srun = format!(
        "#!/bin/sh\necho \"$*\" >>srun.log\nwhile [ \"$1\" != none ]; do shift; done; shift\n\
         for i in $(seq {nodes}); do (export SLURM_NODEID=$((i - 1)) SLURMD_NODENAME=n$i; {body}) & done; wait\n"
    );
    let allocation = [
        ("SLURM_JOB_NODELIST", format!("n[1-{nodes}]")),
        ("SLURM_JOB_NUM_NODES", nodes.to_string()),
        ("SLURM_TASKS_PER_NODE", format!("1(x{nodes})")),
    ];
    sandbox.rankrun(["-launcher-exec", &sandbox.script("srun", &srun), "-iface", "lo"]).envs(allocation)
}

#[test]
fn one_srun_starts_a_whole_tree_and_no_rank_sees_the_token() {
    let sandbox = Sandbox::new();
    let job = under_srun(&sandbox, 40, r#"echo "$RANKRUN_CALL_TOKEN" >token; exec "$@""#);
    let done = job.args(["--fanout", "3", "sh", "-c", "echo on $PMI_HOSTNAME=$SLURMD_NODENAME; env"]).run().success();
    for node in 1..=40 {
        assert!(done.stdout.contains(&format!("on n{node}=n{node}\n")), "{done}");
    }
    let (token, calls) = (sandbox.read("token"), sandbox.read("srun.log"));
    assert_eq!((token.len(), calls.lines().count()), (65, 1));
    assert!(calls.starts_with("-N 40 -n 40 --input none "), "{calls}");
    assert!(!done.stdout.contains(token.trim()) && !calls.contains(token.trim()));
    sandbox.assert_nothing_left();
}

#[test]
fn a_node_on_which_srun_fails_is_named() {
    let sandbox = Sandbox::new();
    let body = r#"[ $i = 2 ] || exec "$@"; echo "srun: error: n2: task 1: Exited with exit code 2" >&2"#;
    let failed = under_srun(&sandbox, 2, body).args(["echo", "ran"]).run().exits(255);
    assert_eq!(failed.stdout, "");
    assert!(!failed.stderr.contains("n1"), "{failed}");
    failed.stderr_has("did not call back").stderr_has("Exited with exit code 2");
    sandbox.assert_nothing_left();
}
