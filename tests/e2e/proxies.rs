//! What a proxy gives its ranks, how proxies relay for each other, and how their logs reach the console.

use std::collections::HashMap;

use crate::support::{Cluster, Mpi, Sandbox, Signal, need};

#[test]
fn a_job_runs_through_three_levels_of_local_proxies() {
    let (sandbox, Some(mpi)) = (Sandbox::new(), Mpi::find("mpich")) else { return };
    let script = format!("{}; echo proxy $PPID; [ $PMI_RANK != 0 ] || cat; exec sleep 600", mpi.build("hello.c", &[]));
    let job = sandbox.rankrun(["-launcher", "fork", "--fanout", "2", "-hosts", "n[1-8]", "-n", "8"]);
    let mut job = job.args(["sh", "-c", &script]).envs(mpi.env()).start();
    let proxies: Vec<u32> = job.wait_for_lines(8, "proxy").iter().map(|line| line[6..].parse().unwrap()).collect();

    let parents: HashMap<_, _> = sandbox.processes().iter().map(|process| (process.pid, process.parent)).collect();
    let depth = |&proxy: &u32| {
        let line = std::iter::successors(Some(proxy), |pid| parents.get(pid).copied());
        line.filter(|pid| proxies.contains(pid)).count()
    };
    assert_eq!(proxies.iter().map(depth).max(), Some(3));

    job.send("down and up\n");
    job.wait_for("down and up");
    job.signal(Signal::SIGTERM);
    assert_eq!(job.finish().exits(15).stdout.matches("of 8, 1 on this node").count(), 8);
    sandbox.assert_nothing_left();
}

#[test]
fn ranks_get_the_launchers_umask_and_raised_limits() {
    let Some(cluster) = Cluster::start(1) else { return };
    let report = "echo $(umask) $(ulimit -s) $(ulimit -c)";
    let job = format!("rankrun -hosts localhost,{} -n 2 sh -c '{report}'", cluster.host(1));
    let script = format!("umask 077; ulimit -S -s 20000; ulimit -S -c $(ulimit -H -c); {report}; {job}");
    let done = cluster.shell(&script).run().success();
    let lines = done.sorted_lines();
    assert!(lines.len() == 3 && lines[0].starts_with("0077 20000") && lines[0] == lines[2], "{done}");
}

#[test]
fn descriptor_limits_are_raised_for_us_and_restored_for_ranks() {
    let sandbox = Sandbox::new();
    // With every rank alive at once, a proxy holds 3 descriptors for each.
    let rank = "echo cmd=init pmi_version=1 pmi_subversion=1 >&6; read -r _ <&6; echo cmd=barrier_in >&6; read -r _ <&6; ulimit -n";
    for hosts in ["", "-launcher fork -hosts a,b"] {
        let done = sandbox.shell(&format!("ulimit -S -n 40; rankrun {hosts} -n 60 sh -c '{rank}'")).run().success();
        assert_eq!(done.sorted_lines(), ["40"; 60]);
    }
    sandbox.shell("ulimit -n 100; rankrun -n 60 true").run().exits(255).stderr_has("ulimit -Hn");
}

#[test]
fn a_rank_inherits_only_its_streams_and_its_pmi_socket() {
    let Some(cluster) = Cluster::start(1) else { return };
    for host in ["localhost", cluster.host(1)] {
        let script = format!(
            "exec 8</dev/null; rankrun -hosts {host} sh -c 'ls /proc/$$/fd; exec grep SigBlk /proc/self/status'"
        );
        let done = cluster.shell(&script).run().success();
        assert_eq!(done.stdout, "0\n1\n2\n6\nSigBlk:\t0000000000000000\n");
    }
}

#[test]
fn the_log_has_every_proxys_records_with_its_host() {
    let Some(cluster) = Cluster::start(2) else { return };
    let job = || cluster.rankrun(["-hosts", &cluster.hosts(), "-n", "2", "true"]);
    let has = |log: &str, host, text| {
        log.lines().any(|line| line.contains(&format!("[{}]", cluster.host(host))) && line.contains(text))
    };
    let debug = job().env("RANKRUN_LOG", "debug").run().success();
    assert!(has(&debug.stderr, 1, "proxy started") && has(&debug.stderr, 2, "ended"), "{debug}");
    assert!(debug.stdout.is_empty() && !debug.stderr.contains("TRACE"), "{debug}");

    let trace = job().env("RANKRUN_LOG", "rankrun_link=trace").run().success();
    assert!(has(&trace.stderr, 2, "read") && has(&trace.stderr, 2, "wr"), "{trace}");
}

#[test]
fn a_proxys_stray_words_reach_the_console() {
    let Some(cluster) = Cluster::start(1) else { return };
    let script = "echo stray out > /proc/$PPID/fd/1; echo stray err > /proc/$PPID/fd/2";
    let done = cluster.rankrun(["-hosts", cluster.host(1), "sh", "-c", script]).run().success();
    let host = cluster.host(1);
    assert_eq!(done.stderr_has(host).stderr_has("stray out").stderr_has("stray err").stdout, "");
}

#[test]
fn ranks_that_start_side_by_side_each_run_or_say_why_not() {
    let sandbox = Sandbox::new();
    let plain = sandbox.script("plain", "echo no interpreter named, $1\n");
    assert_eq!(
        sandbox.rankrun(["-n", "20", &plain, "a"]).run().success().sorted_lines(),
        ["no interpreter named, a"; 20]
    );
    let broken = sandbox.script("broken", "#!/absent\n");
    sandbox.rankrun(["-n", "3", &broken]).run().exits(255).stderr_has("#! line").stderr_has("ranks 1-2 did not start");
}

#[test]
fn the_launcher_runs_under_valgrind() {
    let (sandbox, Some(_)) = (Sandbox::new(), need("valgrind", "valgrind")) else { return };
    let job = sandbox.shell("valgrind -q --tool=none rankrun -n 3 echo ran");
    assert_eq!(job.run().success().stdout, "ran\nran\nran\n");
}

/// A traced launcher asks for the ranks' process ids at once. A proxy that stopped to start them all would hold up
/// output and signals, and reap nothing meanwhile.
#[test]
fn a_long_start_goes_on_reaping_while_a_question_waits() {
    let (sandbox, Some(_)) = (Sandbox::new(), need("strace", "strace")) else { return };
    let count_siblings = "[ $PMI_RANK != 599 ] || wc -w < /proc/$PPID/task/$PPID/children";
    let done = sandbox.shell(&format!("strace -o /dev/null rankrun -n 600 sh -c '{count_siblings}'")).run().success();
    assert!(done.stdout.trim().parse::<u32>().unwrap() < 500, "{done}");
}

#[test]
fn a_system_without_subreapers_is_named() {
    let (sandbox, Some(_)) = (Sandbox::new(), need("strace", "strace")) else { return };
    let job = sandbox.shell("strace -o /dev/null -e inject=prctl:error=EINVAL rankrun echo ran");
    assert_eq!(job.run().exits(255).stderr_has("PR_SET_CHILD_SUBREAPER").stdout, "");
}
