//! `--wrap`, and the time that a tool gets to write its report.

use crate::support::{Cluster, Mpi, Signal, eventually, kill, need};

#[test]
fn chosen_ranks_run_under_their_tools() {
    let Some(cluster) = Cluster::start(2) else { return };
    let job = cluster.rankrun(["-hosts", &cluster.hosts(), "-n", "3", "-l"]);
    let wraps = ["--wrap", "1-2:env 'TOOL=%r on %h, 100%% $HOME %p'", "--wrap", "2:env MORE=!"];
    let done = job.clone().args(wraps).args(["sh", "-c", "echo \"${TOOL-bare}$MORE\""]).run().success();
    let lines = cluster.normalise(&done.sorted_lines().join("\n"));
    assert_eq!(lines, "[0] bare\n[1] 1 on node2, 100% $HOME %p\n[2] 2 on node1, 100% $HOME %p!");

    let done = job.args(["--wrap", "1:no-such-tool", "echo", "ran"]).run().exits(255);
    assert!(cluster.normalise(&done.stderr).contains("node2: cannot run no-such-tool"), "{done}");
    assert_eq!(done.stdout, "");
}

#[test]
fn a_tool_writes_its_report_when_another_rank_fails() {
    let Some(cluster) = Cluster::start(2) else { return };
    // One waits for its program as `time` does, one answers SIGTERM as `perf` does, and one never ends.
    cluster.script("waits", "#!/bin/sh\n\"$@\"; sleep 0.3; echo report of waits\n");
    cluster.script("traps", "#!/bin/sh\ntrap 'sleep 0.3; echo report of traps; exit' TERM; \"$@\"; sleep 1000\n");
    cluster.script("hangs", "#!/bin/sh\ntrap '' TERM; \"$@\"\n");
    let job = cluster.rankrun(["-hosts", &cluster.hosts(), "-n", "4"]);
    let job = job.args(["--wrap", "1:./waits", "--wrap", "2:./traps", "--wrap", "3:./hangs"]);
    let mut job =
        job.args(["sh", "-c", "echo up; [ $PMI_RANK = 0 ] || exec sleep 1000; read go; kill -SEGV $$"]).start();
    job.wait_for_lines(4, "up");
    job.send("go\n");
    let done =
        job.finish().exits(libc::SIGSEGV).stderr_has("rank 0 on").stderr_has("ranks 1-3 were stopped by rankrun");
    done.stdout_has("report of waits").stdout_has("report of traps");
    cluster.assert_nothing_left();
}

#[test]
fn valgrind_and_a_script_report_on_mpi_ranks_that_we_stop() {
    let (Some(cluster), Some(mpi)) = (Cluster::start(2), Mpi::find("mpich")) else { return };
    let Some(_) = need("valgrind", "valgrind") else { return };
    cluster.script("waits", "#!/bin/sh\n\"$@\"; sleep 0.3; echo report of waits\n");
    let job = cluster.rankrun(["-hosts", &cluster.hosts(), "-n", "3", "--wrap", "2:./waits", "--wrap"]);
    let job = job.args(["1:valgrind --tool=none --log-file=valgrind.%r", &mpi.build("waits_for_input.c", &[])]);
    let mut job = job.envs(mpi.env()).start();
    let pid = job.wait_for_lines(1, "rank 0 is")[0].rsplit(' ').next().unwrap().parse().unwrap();
    kill(pid, Signal::SIGKILL);
    job.finish().failure().stdout_has("report of waits");
    eventually("valgrind has reported", || cluster.read("valgrind.1").contains("Process terminating"));
}
