//! The launch tree: proxies that start and relay for proxies.

use std::fs;

use crate::support::{Cluster, Mpi, Signal, compile, kill};

/// Prints the address that the proxy's login came from, and the one that it went to.
const WHO_CALLED: [&str; 3] = ["sh", "-c", "set -- $SSH_CONNECTION; echo $1 $3"];

/// How many hosts were reached from the login host itself.
fn reached_directly(cluster: &Cluster) -> usize {
    let job = cluster.rankrun(["--fanout", "2", "-hosts", &cluster.hosts()]).args(WHO_CALLED);
    let done = job.run().success();
    assert_eq!((done.sorted_lines().len(), &*done.stderr), (7, ""));
    done.stdout.lines().filter(|line| line.starts_with("10.77.0.1 ")).count()
}

#[test]
fn proxies_log_in_to_proxies_or_hand_them_back() {
    let Some(cluster) = Cluster::with_namespaces(7) else { return };
    assert_eq!(reached_directly(&cluster), 2);
    // Node 1 is the parent of nodes 2 and 4, and a firewall hides node 4 from it.
    let Some(()) = cluster.firewall(4, "ip saddr != 10.77.0.1 drop") else { return };
    assert_eq!(reached_directly(&cluster), 3);
    for host in 1..=7 {
        fs::remove_file(cluster.home(host) + "/.ssh/id_ed25519").unwrap();
    }
    assert_eq!(reached_directly(&cluster), 7);
    cluster.assert_nothing_left();
}

#[test]
fn an_mpi_job_runs_through_the_tree() {
    let (Some(cluster), Some(mpi)) = (Cluster::start(4), Mpi::find("mpich")) else { return };
    let job = cluster.rankrun(["--fanout", "1", "-hosts", &cluster.hosts(), &mpi.build("hello.c", &[])]);
    assert_eq!(job.envs(mpi.env()).run().success().sorted_lines().len(), 4);
}

#[test]
fn a_lost_inner_host_is_named_and_those_below_it_clean_up() {
    let Some(cluster) = Cluster::start(4) else { return };
    let script = "sleep 600 & echo rank $PMI_RANK proxy $PPID; wait";
    let mut job = cluster.rankrun(["--fanout", "1", "-hosts", &cluster.hosts(), "sh", "-c", script]).start();
    let lines = job.wait_for_lines(4, "proxy");
    kill(lines.iter().find_map(|line| line.strip_prefix("rank 1 proxy ")).unwrap().parse().unwrap(), Signal::SIGKILL);
    job.finish().failure().stderr_has(&format!("lost {}", cluster.host(2))).stderr_has("reached through it");
    cluster.assert_nothing_left();
}

#[test]
fn exits_stacks_and_folded_output_merge_on_the_way_up() {
    let Some(cluster) = Cluster::start(5) else { return };
    cluster.rankrun(["daemon", "start", "-hosts", &cluster.hosts()]).run().success();
    for launcher in ["ssh", "quic"] {
        let job = cluster.rankrun(["-launcher", launcher, "--fanout", "2", "-hosts", &cluster.hosts(), "-n", "10"]);
        let folded = job.clone().args(["--fold", "echo", "alike"]).run().success();
        assert_eq!(folded.stdout, "[0-9] alike\n", "{launcher}");

        let mut job = job.args(["sh", "-c", "echo rank $PMI_RANK is $$; exec sleep 600"]).start();
        let lines = job.wait_for_lines(10, "is");
        cluster.rankrun(["stacks", &job.pid().to_string()]).run().success().stdout_has("nanosleep").stdout_has("0-9");
        kill(lines.iter().find_map(|line| line.strip_prefix("rank 7 is ")).unwrap().parse().unwrap(), Signal::SIGKILL);
        job.finish().exits(9).stderr_has(&format!("rank 7 on {}", cluster.host(3))).stderr_has("ranks 0-6,8-9 were");
    }
}

#[test]
fn nothing_is_lost_on_cables_that_delay_and_lose_packets() {
    let Some(cluster) = Cluster::with_namespaces(3) else { return };
    let Some(()) = (1..=3).try_for_each(|host| cluster.wear(host, 5, 2)) else { return };
    cluster.rankrun(["daemon", "start", "-hosts", &cluster.hosts()]).run().success();
    let input: String = (0..20_000).map(|line| format!("{line}\n")).collect();
    let script = format!("{} && cat", compile("pmi_exchange.c", &[]));
    for launcher in ["ssh", "quic"] {
        let job = cluster.rankrun(["-launcher", launcher, "--fanout", "2", "-hosts", &cluster.hosts(), "-n", "6"]);
        // Rank 1 is on node 2, which is reached through node 1.
        let done = job.args(["--stdin", "1", "sh", "-c", &script]).run_with_input(input.clone()).success();
        assert!(done.stdout == input, "{done}");
    }
}
