//! How a job ends: its exit status, and who is blamed.

use crate::support::{Cluster, Finished, Mpi, Sandbox, Signal, kill};

/// Shell functions that speak PMI-1, so that a rank can stop at any stage of MPI's start.
const PMI: &str = r#"
pmi() { echo "cmd=$1" >&$PMI_FD; read -r _ <&$PMI_FD; }
init() { pmi "init pmi_version=1 pmi_subversion=1"; }
rank() { [ "$PMI_RANK" = "$1" ]; }
ulimit -c 0
"#;

/// Three ranks on the first host and one on the second.
fn run(cluster: &Cluster, script: &str) -> Finished {
    let hosts = format!("{}:3,{}", cluster.host(1), cluster.host(2));
    let mut done = cluster.rankrun(["-hosts", &hosts, "-n", "4", "sh", "-c", &format!("{PMI}{script}")]).run();
    done.stderr = cluster.normalise(&done.stderr);
    done.stderr_bytes = done.stderr.clone().into_bytes();
    cluster.assert_nothing_left();
    done
}

#[test]
fn a_plain_exit_code_passes_through_with_one_line_and_stops_no_one() {
    let Some(cluster) = Cluster::start(2) else { return };
    let script = "rank 3 && { touch left; exit 3; }; until [ -e left ]; do sleep 0.01; done; echo ran";
    let done = run(&cluster, script).exits(3);
    assert_eq!((&*done.stdout, done.stderr.lines().count()), ("ran\nran\nran\n", 1), "{done}");
    done.stderr_has("rankrun: rank 3 on node2").stderr_has("exited with code 3");
    run(&cluster, "init; pmi finalize; rank 1 && exit 7; exit 0").exits(7).stderr_has("rankrun: rank 1 on node1");
}

#[test]
fn the_first_of_two_codes_is_the_status() {
    let second = "until [ -s pid ]; do sleep 0.01; done; while [ -e /proc/$(cat pid) ]; do sleep 0.01; done; exit 4";
    let script = format!("{PMI} rank 1 && {{ echo $$ > pid; exit 3; }}; {second}");
    Sandbox::new().rankrun(["-n", "2", "sh", "-c", &script]).run().exits(3);
}

#[test]
fn a_crash_is_blamed_on_the_rank_that_crashed() {
    let Some(cluster) = Cluster::start(2) else { return };
    let script = "init; pmi barrier_in; rank 2 && { echo $$; kill -SEGV $$; }; exec sleep 600";
    let done = run(&cluster, script).exits(11);
    let blame = format!("rank 2 on node1 (pid {}) died of SIGSEGV", done.stdout.trim());
    let done = done.stderr_has(&blame).stderr_has("ranks 0-1,3 were stopped by rankrun");
    assert!(!done.stderr.contains("memory killer"), "{done}");
}

#[test]
fn a_wrappers_code_is_read_as_a_signal() {
    let Some(cluster) = Cluster::start(2) else { return };
    run(&cluster, "init; pmi barrier_in; rank 3 && exit 139; exec sleep 600")
        .exits(139)
        .stderr_has("rank 3 on node2")
        .stderr_has("exited with code 139 (probably SIGSEGV)");
}

#[test]
fn a_real_program_that_exits_or_aborts_ends_every_host() {
    let (Some(cluster), Some(mpi)) = (Cluster::start(2), Mpi::find("mpich")) else { return };
    let program = mpi.build("crashes.c", &[]);
    for (how, status, words) in [("exit", 3, "without calling MPI_Finalize"), ("abort", 4, "MPI_Abort with code 4")] {
        let job = cluster.rankrun(["-hosts", &cluster.hosts(), "-n", "2", &program, how]).envs(mpi.env());
        job.run().exits(status).stderr_has(&format!("rank 1 on {}", cluster.host(2))).stderr_has(words);
        cluster.assert_nothing_left();
    }
}

#[test]
fn a_rank_that_leaves_while_others_wait_is_named() {
    let Some(cluster) = Cluster::start(2) else { return };
    for script in ["rank 3 && exit 0; init; pmi barrier_in", "init; rank 3 && exit 0; pmi barrier_in"] {
        run(&cluster, script).failure().stderr_has("rank 3 on node2").stderr_has("was waiting for it");
    }
}

#[test]
fn leaving_unfinalized_fails_only_if_others_wait() {
    let Some(cluster) = Cluster::start(2) else { return };
    assert_eq!(run(&cluster, "init; pmi barrier_in").success().stderr, "");
    run(&cluster, "init; pmi barrier_in; rank 1 || pmi barrier_in")
        .failure()
        .stderr_has("rank 1 on node1")
        .stderr_has("without calling MPI_Finalize");
}

#[test]
fn a_program_or_directory_that_one_host_lacks_starts_no_rank() {
    let Some(cluster) = Cluster::start(2) else { return };
    let (first, second) = (cluster.host(1), cluster.host(2));
    let cases: [(&[&str], _); 3] = [
        (&["./absent"], ["cannot run ./absent", "--stage"]),
        (&["-wdir", "/absent", "true"], ["cannot enter the directory /absent", "-wdir"]),
        (&["/etc/passwd"], ["cannot run /etc/passwd", "chmod +x"]),
    ];
    for (words, [problem, remedy]) in cases {
        let job = cluster.rankrun(["-host", first, "-n", "1", "echo", "ran", ":", "-host", second, "-n", "1"]);
        let done = job.args(words).run().exits(255).stderr_has(second).stderr_has(problem).stderr_has(remedy);
        assert_eq!((&*done.stdout, done.stderr.matches("rankrun:").count()), ("", 1), "{done}");
    }
}

#[test]
fn a_time_limit_ends_ranks_that_ignore_signals() {
    let sandbox = Sandbox::new();
    let job = sandbox.rankrun(["-n", "2", "sh", "-c", "trap '' TERM INT; sleep 600"]);
    job.env("MPIEXEC_TIMEOUT", "1").run().exits(255).stderr_has("time limit of 1");
    sandbox.assert_nothing_left();
}

#[test]
fn success_waits_for_a_ranks_own_child_but_not_for_a_stranger() {
    let sandbox = Sandbox::new();
    // The child outlasts the two seconds that a stranger gets.
    let script = "(sleep 3; echo late) & setsid sleep 600 >&2 & echo $! > stranger";
    assert_eq!(sandbox.rankrun(["sh", "-c", script]).run().success().stdout, "late\n");
    kill(sandbox.read("stranger").trim().parse().unwrap(), Signal::SIGKILL);
}

#[test]
fn a_detached_daemon_survives_success_only() {
    let Some(cluster) = Cluster::start(1) else { return };
    let daemon = "setsid -f sh -c 'echo $$; exec sleep 600 >&-' <&- 2>&- 6>&- | head -1";
    for host in ["localhost", cluster.host(1)] {
        let pid = cluster.rankrun(["-hosts", host, "sh", "-c", daemon]).run().success().stdout.trim().parse().unwrap();
        assert!(cluster.processes().iter().any(|process| process.pid == pid), "the daemon on {host} is gone");
        kill(pid, Signal::SIGKILL);
        cluster.rankrun(["-hosts", host, "sh", "-c", &format!("{daemon}; kill -KILL $$")]).run().exits(9);
        cluster.assert_nothing_left();
    }
}
