//! What reaches into a rank, and so depends on the processor and on what the kernel allows.

use regex::Regex;

use super::{assert_quiet, count_yielding, mpi};
use crate::support::{Cluster, RANKRUN, Sandbox, compile};

/// A shell that stays, so that the program is not the process that the proxy started.
const WRAPPER: [&str; 4] = ["sh", "-c", "\"$@\"; exit $?", "wrapper"];

#[test]
fn both_libraries_run_on_two_hosts_and_are_timed() {
    let cluster = Cluster::start(2).unwrap();
    let call_site = Regex::new(r"% +MPI_\w+ +main \(hello.c:\d+\)").unwrap();
    for mpi in ["mpich", "openmpi"].map(mpi) {
        let job = cluster.rankrun(["--summary", "-hosts", &cluster.hosts(), "-n", "2", &mpi.build("hello.c", &[])]);
        let done = job.envs(mpi.env()).run().success().stdout_has("rank 0 of 2").stdout_has("rank 1 of 2");
        assert!(call_site.is_match(&done.stderr), "{done}");
    }
    cluster.assert_nothing_left();
}

#[test]
fn a_check_finds_a_skipped_gather_across_hosts_and_passes_a_correct_program() {
    let cluster = Cluster::start(2).unwrap();
    for mpi in ["mpich", "openmpi"].map(mpi) {
        let job = || cluster.rankrun(["--check", "-hosts", &cluster.hosts(), "-n", "2"]).envs(mpi.env()).args(WRAPPER);
        let done = job().args([&mpi.build("missing_gather.c", &[]), "root"]).run().failure();
        done.stderr_has("never called MPI_Gather").stderr_has("missing_gather.c:13");
        assert_quiet(&job().arg(mpi.build("hello.c", &[])).run().success());
    }
    cluster.assert_nothing_left();
}

#[test]
fn crowded_ranks_yield() {
    let sandbox = Sandbox::new();
    let on_one_cpu = || sandbox.command("taskset").args(["-c", "0", RANKRUN]);
    assert_eq!(count_yielding(on_one_cpu(), &mpi("mpich")), 2);
    assert_eq!(count_yielding(on_one_cpu().arg("--no-tuning"), &mpi("mpich")), 0);
}

#[test]
fn a_first_crash_has_its_stack_under_a_wrapper() {
    // Distributions sign return addresses, which the unwinder must see through.
    let flags: &[_] = if cfg!(target_arch = "aarch64") { &["-O2", "-mbranch-protection=standard"] } else { &["-O2"] };
    for (library, how, frames) in [
        ("mpich", "null", r"store +crashes.c:16\s+update +crashes.c:19\s+crash +crashes.c:41\s+main +crashes.c:62"),
        ("openmpi", "abort", r"MPI_Abort .*\s+crash +crashes.c:50\s+main +crashes.c:62"),
    ] {
        let (mpi, sandbox) = (mpi(library), Sandbox::new());
        let job = sandbox.rankrun(["-n", "1"]).args(WRAPPER).args([&mpi.build("crashes.c", flags), how]);
        let done = job.envs(mpi.env()).run().failure();
        assert!(Regex::new(frames).unwrap().is_match(&done.stderr), "{library}: {done}");
    }
}

/// Debian's kernel refuses performance counters to ordinary users, so the watch on a call takes its other way.
#[test]
fn a_hang_has_its_stacks_and_its_verdict() {
    assert_eq!(std::fs::read_to_string("/proc/sys/kernel/perf_event_paranoid").unwrap(), "3\n");
    let (mpi, sandbox) = (mpi("mpich"), Sandbox::new());
    let job = sandbox.rankrun(["-n", "2"]).args(WRAPPER).arg(mpi.build("missing_gather.c", &[]));
    let mut job = job.envs(mpi.env()).start();
    job.wait_for_lines(2, "ready");
    let looks = std::iter::repeat_with(|| sandbox.rankrun(["stacks", &job.pid().to_string()]).run().success());
    let (_, last) = looks.enumerate().find(|(count, look)| look.stdout.contains("looks stuck") || *count == 4).unwrap();
    last.stdout_has("Rank 0 waits in MPI_Gather at missing_gather.c:13.").stdout_has("The job looks stuck");
}

#[test]
fn a_debugger_attaches_to_a_program_under_a_wrapper_and_it_runs_on() {
    let (mpi, sandbox) = (mpi("mpich"), Sandbox::new());
    let job = sandbox.rankrun(["-n", "1"]).args(WRAPPER).args([&mpi.build("holds_memory.c", &[]), "200", "wait"]);
    // UCX would admit every debugger, for the sake of its own copies between ranks.
    let mut job = job.envs(mpi.env()).env("UCX_TLS", "self,posix").env("UCX_MODULES", "^cma").start();
    job.wait_for("ready");
    let console = sandbox.rankrun(["debug", &job.pid().to_string()]);
    console.run_with_input("frame function main\nprint size + 41\n").success().stdout_has("[0] 42\n");
    sandbox.write("go", "");
    assert_eq!(job.finish().success().stderr, "");
}

#[test]
fn a_debugger_starts_a_program_and_stops_at_its_breakpoint() {
    let sandbox = Sandbox::new();
    let script = "break tick if count == 3\ncontinue\nwait\nprint ticks\nbt\ndelete\nset var done = 1\ncontinue\n";
    let done = sandbox.rankrun(["--gdb", &compile("ticker.c", &[])]).run_with_input(script).success();
    done.stdout_has("[0] 2\n").stdout_has("main  ticker.c:28 → tick  ticker.c:17").stdout_has("rank 0 is done");
}
