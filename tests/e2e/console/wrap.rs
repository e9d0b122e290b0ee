//! `--wrap`, and the time that a tool gets to write its report.

use crate::support::{Cluster, Mpi, need};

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
fn real_tools_report_on_the_mpi_ranks_that_we_stop() {
    let (Some(cluster), Some(mpi)) = (Cluster::start(2), Mpi::find("mpich")) else { return };
    let Some(_) = need("valgrind", "valgrind").and(need("gdb", "gdb")) else { return };
    cluster.script("waits", "#!/bin/sh\n\"$@\"; sleep 0.3; echo report of waits\n");
    let tools = ["1:valgrind --tool=none --log-file=valgrind.%r", "2:./waits", "3:gdb -batch -ex run -ex bt --args"];
    let job = cluster.rankrun(["-hosts", &cluster.hosts(), "-n", "4"]).args(tools.map(|tool| format!("--wrap={tool}")));
    let mut job = job.arg(mpi.build("waits_for_input.c", &[])).envs(mpi.env()).start();
    job.wait_for_lines(4, "is pid");
    job.send("abort\n");
    job.finish().exits(3).stdout_has("report of waits").stdout_has("in main (");
    assert!(cluster.read("valgrind.1").contains("Process terminating"));
    cluster.assert_nothing_left();
}
