//! A launcher, keeper, proxy or cable that fails: the host is named, and nothing is left behind.

use crate::support::{Cluster, Mpi, Process, Running, Sandbox, Signal, kill};

/// Names its proxy, and has a grandchild in a session of its own, which no signal to a group finds.
const RANK: &str =
    "setsid sh -c 'sleep 600 & wait' & echo \"$PMI_RANK $PPID\"; while read -r line; do echo \"$line\"; done; wait";

/// Ranks 0 and 1 are on the cluster's hosts, and rank 2 here. Returns the job and each rank's proxy.
fn start(cluster: &Cluster, options: &[&str]) -> (Running, Vec<u32>) {
    let hosts = format!("{},localhost", cluster.hosts());
    let mut job = cluster.rankrun(options).args(["-hosts", &hosts, "-n", "3", "sh", "-c", RANK]).start();
    let mut lines = job.wait_for_lines(3, " ");
    lines.sort();
    (job, lines.iter().map(|line| line[2..].parse().unwrap()).collect())
}

fn assert_clean(cluster: &Cluster) {
    cluster.assert_nothing_left();
    assert_eq!(cluster.temporary_files(), [""; 0]);
}

#[test]
fn a_killed_launcher_leaves_no_process() {
    let Some(cluster) = Cluster::start(2) else { return };
    for signal in [Signal::SIGKILL, Signal::SIGHUP] {
        let (job, _) = start(&cluster, &[]);
        job.signal(signal);
        job.finish().exits(128 + signal as i32);
        cluster.assert_nothing_left();
    }
}

#[test]
fn a_killed_proxy_or_keeper_ends_the_job_and_names_its_host() {
    let Some(cluster) = Cluster::start(2) else { return };
    for (rank, keeper, host) in [(1, false, cluster.host(2)), (1, true, cluster.host(2)), (2, false, "localhost")] {
        let (job, proxies) = start(&cluster, &[]);
        kill(if keeper { Process::read(proxies[rank]).unwrap().parent } else { proxies[rank] }, Signal::SIGKILL);
        job.finish().exits(255).stderr_has(&format!("lost {host}")).stderr_has(&format!("rank {rank} was lost"));
        assert_clean(&cluster);
    }
}

#[test]
fn the_proxies_below_a_killed_one_on_its_machine_remove_their_files() {
    let sandbox = Sandbox::new();
    let job = sandbox.rankrun(["-launcher", "fork", "-hosts", "a,b,c,d", "--fanout", "1", "--stage"]);
    let job = job.args([&sandbox.write("input", "staged"), "sh", "-c", RANK]);
    for victim in ["0 ", "1 "] {
        let mut job = job.clone().start();
        let lines = job.wait_for_lines(4, " ");
        kill(lines.iter().find_map(|line| line.strip_prefix(victim)).unwrap().parse().unwrap(), Signal::SIGKILL);
        job.finish().exits(255).stderr_has("Also lost");
        sandbox.assert_nothing_left();
        assert_eq!(sandbox.temporary_files(), [""; 0]);
    }
}

#[test]
fn a_job_that_fails_during_mpi_init_leaves_no_shared_memory() {
    let (Some(cluster), Some(mpi)) = (Cluster::with_namespaces(1), Mpi::find("mpich")) else { return };
    let hello = format!("echo $$ >pid; exec {}", mpi.build("hello.c", &[]));
    // Rank 1 crashes once rank 0 has made its file and sleeps in the second barrier.
    let crash = r#"ask() { echo "cmd=$*" >&$PMI_FD; read -u $PMI_FD; }
        ask init pmi_version=1 pmi_subversion=1; ask barrier_in
        asleep() { grep -q ') S ' /proc/$(<pid)/stat; }
        until [ "$(ls /dev/shm)" ] && asleep && sleep 0.2 && asleep; do sleep 0.05; done; kill -9 $$"#;
    let job = cluster.rankrun(["-n", "1", "sh", "-c", &hello, ":", "-n", "1", "bash", "-c", crash]);
    job.envs(mpi.env()).run().exits(9);
    assert_eq!(cluster.command("ls").arg("/dev/shm").run().success().stdout, "");
}

#[test]
fn a_stopped_proxy_is_given_up_like_a_cut_cable() {
    let Some(cluster) = Cluster::start(2) else { return };
    for (rank, host) in [(1, cluster.host(2)), (2, "localhost")] {
        let (job, proxies) = start(&cluster, &["--link-timeout", "4"]);
        kill(proxies[rank], Signal::SIGSTOP);
        job.finish().exits(255).stderr_has(&format!("lost {host}: it was silent"));
        assert_clean(&cluster);
    }
}

#[test]
fn a_short_cut_draws_a_warning_and_loses_nothing() {
    let Some(cluster) = Cluster::with_namespaces(2) else { return };
    let (mut job, _) = start(&cluster, &["--link-timeout", "40"]);
    cluster.cut(1);
    job.send("sent in the dark\n");
    job.wait_for_stderr("node1 has been silent");
    cluster.mend(1);
    job.wait_for("sent in the dark");
    job.wait_for_stderr("node1 answers again");
}

#[test]
fn a_lasting_cut_ends_the_job_on_both_sides() {
    let Some(cluster) = Cluster::with_namespaces(2) else { return };
    let (job, _) = start(&cluster, &["--link-timeout", "4"]);
    cluster.cut(2);
    job.finish().exits(255).stderr_has("lost node2: it was silent").stderr_has("--link-timeout");
    assert_clean(&cluster);
}
