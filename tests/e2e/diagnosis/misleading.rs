//! Ranks whose stacks are easy to misread: tight loops, handled crashes, threads, and files of one name.

use super::backtrace::frames_in;
use super::stacks::{assert_has, settled};
use super::started;
use crate::support::{Cmd, Mpi, RANKRUN, Sandbox, compile, need, python, source};

fn build(mpi: &Mpi, level: &str) -> String {
    mpi.build("misleading.c", &["-fopenmp", level])
}

/// As on Debian, on Ubuntu and in most containers.
fn without_perf_events(sandbox: &Sandbox) -> Cmd {
    sandbox.command(compile("forbid_ptrace.c", &["-DCALL=SYS_perf_event_open"])).arg(RANKRUN)
}

/// The jobs are healthy and endless, so it is the time limit that ends them.
#[test]
fn hang_after_spares_a_tight_loop_in_any_thread_where_perf_events_are_forbidden() {
    let (Some(mpi), sandbox) = (Mpi::find("mpich"), Sandbox::new()) else { return };
    for how in ["tight-loop", "listener"] {
        let job = without_perf_events(&sandbox).args(["--hang-after", "1", "--timeout", "3", "-n", "1"]);
        let done = job.args([&build(&mpi, "-O2"), how]).envs(mpi.env()).run().exits(255);
        assert!(!done.stderr.contains("--hang-after"), "{how}: {done}");
        done.stderr_has("reached its time limit");
    }
}

#[test]
fn hang_after_ends_a_real_hang_where_perf_events_are_forbidden() {
    let (Some(mpi), sandbox) = (Mpi::find("mpich"), Sandbox::new()) else { return };
    for options in [&[][..], &["--backtrace"]] {
        let job = without_perf_events(&sandbox).args(["--hang-after", "0.5", "-n", "1"]).args(options);
        let done = job.args([&mpi.build("hangs.c", &["-O2"]), "thread"]).envs(mpi.env()).run().exits(255);
        done.stderr_has("MPI_Recv at hangs.c:23").stderr_has("(--hang-after)");
    }
    sandbox.assert_nothing_left();
}

/// A breakpoint that was left behind would kill the rank, and one that stayed attached would keep gdb out.
#[test]
fn a_watched_call_returns_unharmed_and_a_debugger_can_attach_meanwhile() {
    let (Some(mpi), Some(_), sandbox) = (Mpi::find("mpich"), need("gdb", "gdb"), Sandbox::new()) else { return };
    let job =
        without_perf_events(&sandbox).args(["--hang-after", "8", "-n", "2", &mpi.build("healthy.c", &[]), "serve"]);
    let job = started(job.envs(mpi.env()), 2);
    let id = job.pid().to_string();
    sandbox.rankrun(["stacks", &id]).run().success().stdout_has("The job is making progress");
    sandbox.rankrun(["debug", &id]).run_with_input("bt\n").success().stdout_has("serve  healthy.c:");
    sandbox.write("stop", "");
    job.finish().success();
}

#[test]
fn a_crash_that_a_handler_turns_into_an_abort_keeps_its_line() {
    for library in ["mpich", "mpich-5.0.2", "openmpi"] {
        let (Some(mpi), sandbox) = (Mpi::find(library), Sandbox::new()) else { continue };
        for (how, frames) in [
            ("handled-crash", "crash:36 main:75"),
            ("handled-in-thread", "crash:36"),
            ("abort-in-thread", "call_abort:41"),
        ] {
            // There `MPI_Abort` returns, and only the main thread can be stopped within it.
            if (library, how) == ("mpich-5.0.2", "abort-in-thread") {
                continue;
            }
            let job = sandbox.rankrun(["--backtrace", "-n", "2", &build(&mpi, "-O0"), how]);
            let done = job.envs(mpi.env()).run().failure();
            assert_eq!(frames_in(&done, "misleading.c"), frames, "{how} on {library}: {done}");
        }
    }
}

/// With one rank, MPICH's `MPI_Abort` calls `exit` and tells us nothing.
#[test]
fn the_crash_console_opens_at_a_fault_that_a_handler_has_caught() {
    let Some(_) = need("gdb", "gdb") else { return };
    for (library, ranks) in [("mpich", "2"), ("mpich", "1"), ("mpich-5.0.2", "2")] {
        let (Some(mpi), sandbox) = (Mpi::find(library), Sandbox::new()) else { continue };
        let job = sandbox.rankrun(["--gdb-on-crash", "-n", ranks, &build(&mpi, "-O0"), "handled-crash"]);
        let done = job.envs(mpi.env()).run_with_input("print value\nquit\n").failure();
        done.stdout_has("received SIGSEGV in crash (misleading.c:36)").stdout_has("] 42\n");
        sandbox.assert_nothing_left();
    }
}

#[test]
fn a_destructor_that_runs_after_finalize_is_on_the_stack() {
    for library in ["mpich", "openmpi"] {
        let Some(mpi) = Mpi::find(library) else { continue };
        let job = ["--backtrace", "-n", "1", &mpi.build("outlives_finalize.cpp", &[])];
        let done = Sandbox::new().rankrun(job).envs(mpi.env()).run().failure();
        assert_eq!(frames_in(&done, "outlives_finalize.cpp"), "Grid::~Grid:7 main:14", "{done}");
    }
}

#[test]
fn openmp_workers_that_deadlock_are_shown_with_their_lines() {
    let (Some(mpi), sandbox) = (Mpi::find("mpich"), Sandbox::new()) else { return };
    let job = started(sandbox.rankrun(["-n", "1", &build(&mpi, "-O0"), "deadlock"]).envs(mpi.env()), 1);
    let expected = ["main  misleading.c:74", "misleading.c:61 → omp_set_lock", "misleading.c:62 → omp_set_lock"];
    let stacks = || sandbox.rankrun(["stacks", &job.pid().to_string()]).run().success().stdout;
    assert_has(
        &std::iter::repeat_with(stacks).take(5).find(|text| text.contains(":62")).unwrap_or_else(stacks),
        &expected,
    );
}

#[test]
fn a_python_rank_that_has_raised_waits_in_open_mpis_finalize() {
    let (Some(mpi), Some(python), sandbox) = (Mpi::find("openmpi"), python(), Sandbox::new()) else { return };
    let job = sandbox.rankrun([
        "--pmi",
        "pmix",
        "--hang-after",
        "1",
        "-n",
        "2",
        &python,
        &source("forgets_rank.py"),
        "raise",
    ]);
    let done = job.envs(mpi.python_env()).run().exits(255);
    done.stderr_has("Rank 1 waits in MPI_Finalize").stderr_has("forgets_rank.py:11");
}

#[test]
fn samples_during_mpi_init_and_the_loading_of_our_library_do_not_disturb_each_other() {
    let (Some(mpi), sandbox) = (Mpi::find("mpich"), Sandbox::new()) else { return };
    let job = sandbox.rankrun(["--yield", "--hang-after", "0.4", "-n", "12", &mpi.build("recv_cycle.c", &[])]);
    job.envs(mpi.env()).run().exits(255).stderr_has("every rank waited in MPI");
}

#[test]
fn files_of_one_name_are_told_apart() {
    let (Some(mpi), sandbox) = (Mpi::find("mpich"), Sandbox::new()) else { return };
    sandbox.write(
        "mesh/utils.c",
        "#include <mpi.h>\nvoid mesh() { MPI_Recv(0, 0, MPI_INT, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE); }",
    );
    sandbox.write("io/utils.c", "void mesh();\nvoid io() { mesh(); }");
    let main = "#include <mpi.h>\n#include <unistd.h>\nvoid io();\nint main() { MPI_Init(0, 0); write(1, \"ready\\n\", 6); io(); }";
    sandbox.write("main.c", main);
    sandbox.command(mpi.tool("mpicc")).args(["-g", "main.c", "io/utils.c", "mesh/utils.c"]).run().success();
    let text = settled(&sandbox, &started(sandbox.rankrun(["./a.out"]).envs(mpi.env()), 1));
    assert_has(&text, &["main  main.c:4 → io  io/utils.c:2 → mesh  mesh/utils.c:2 → MPI_Recv"]);
}

#[test]
fn compressed_debug_sections_give_their_lines() {
    let Some(mpi) = Mpi::find("mpich") else { return };
    for method in ["zlib", "zstd"] {
        let sandbox = Sandbox::new();
        let option = format!("--compress-debug-sections={method}");
        sandbox.command("objcopy").args([&option, &mpi.build("crashes.c", &[]), "solver"]).run().success();
        let done = sandbox.rankrun(["--backtrace", "./solver", "exit"]).envs(mpi.env()).run().failure();
        assert_eq!(frames_in(&done, "crashes.c"), "crash:49 main:62", "{method}: {done}");
    }
}
