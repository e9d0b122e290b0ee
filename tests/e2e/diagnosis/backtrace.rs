//! `--backtrace`: the crashed thread's stack in the failure report, and no effect on a healthy job.

use regex::Regex;

use super::report;
use crate::support::{Cluster, Finished, Mpi, Sandbox, compile, need};

/// The rows of the stack that are in `file`, as `function:line`.
pub fn frames_in(done: &Finished, file: &str) -> String {
    let row = Regex::new(&format!(r"(?m)^    (\S+) +{file}:(\d+)$")).unwrap();
    row.captures_iter(&report(done)).map(|row| format!("{}:{}", &row[1], &row[2])).collect::<Vec<_>>().join(" ")
}

fn run(mpi: &Mpi, args: &[&str]) -> Finished {
    Sandbox::new().rankrun(["--backtrace", "-n", "1"]).args(args).envs(mpi.env()).run()
}

#[test]
fn heap_corruption_is_explained_and_the_advice_finds_the_line() {
    let (Some(cluster), Some(mpi)) = (Cluster::start(3), Mpi::find("mpich")) else { return };
    let program = mpi.build("heap_corruption.c", &[]);
    let job = |options: &[&str]| {
        cluster.rankrun(["-hosts", &cluster.hosts(), "-n", "3"]).args(options).arg(&program).envs(mpi.env()).run()
    };
    let text = cluster.normalise(&report(&job(&[]).failure()));
    // Ranks 0 and 2 both crash, and either may be first.
    let first =
        text.lines().take_while(|line| !line.starts_with("rank") || line.contains("pid") || line.contains("BAD"));
    let first =
        first.collect::<Vec<_>>().join("\n").replace("rank 2 on node3", "rank 0 on node1").replace("'2:", "'0:");
    insta::assert_snapshot!(first, @r"
    rankrun: BAD TERMINATION OF ONE OF YOUR APPLICATION PROCESSES
    rank 0 on node1 (pid N) died of SIGABRT after T
        raise, abort, malloc  libc.so.6
        exchange_load         heap_corruption.c:41
        main                  heap_corruption.c:57
      its last output: malloc(): corrupted top size
      A crash inside malloc means that the heap was damaged earlier, usually by a write past an array or a second free.
      Try --wrap '0:valgrind -q' to find where.
    ");

    let Some(_) = need("valgrind", "valgrind") else { return };
    let advice = Regex::new("--wrap '(.*)'").unwrap().captures(&text).expect("advice")[1].to_owned();
    job(&["--wrap", &advice]).stderr_has("Invalid write").stderr_has("list_leaders (heap_corruption.c:22)");
}

#[test]
fn a_crash_on_another_host_is_reported_with_its_lines() {
    let (Some(cluster), Some(mpi)) = (Cluster::start(2), Mpi::find("mpich")) else { return };
    let args = ["--backtrace", "-hosts", &cluster.hosts(), "-n", "2", &mpi.build("crashes.c", &["-O2"]), "thread"];
    let done = cluster.rankrun(args).envs(mpi.env()).run().failure();
    insta::assert_snapshot!(cluster.normalise(&report(&done)), @r"
    rankrun: BAD TERMINATION OF ONE OF YOUR APPLICATION PROCESSES
    rank 1 on node2 (pid N) died of SIGSEGV after T
        store   crashes.c:16
        update  crashes.c:19
        work    crashes.c:24
      This is thread N, not the main one.
      It used address 0x0, so a pointer was probably null.
    rank 0 was stopped by rankrun
    ");
    cluster.assert_nothing_left();
}

#[test]
fn every_kind_of_crash_leads_to_its_line() {
    let Some(mpi) = Mpi::find("mpich") else { return };
    for level in ["-O0", "-O2"] {
        let program = mpi.build("crashes.c", &[level]);
        for (how, frames, also) in [
            ("null", "store:16 update:19 crash:41 main:62", "was probably null"),
            ("assert", "crash:44 main:62", "__assert_fail"),
            ("pointer", "crash:45 main:62", "was probably null"),
            ("copy", "crash:46 main:62", "memcpy"),
            ("handler", "on_alarm:35 crash:47 main:62", "raise"),
            ("caught", "store:16 update:19 crash:48 main:62", "exited with code 11"),
            ("exit", "crash:49 main:62", "without calling MPI_Finalize"),
            ("abort", "crash:50 main:62", "    MPI_Abort "),
            ("misuse", "crash:51 main:62", "    MPI_Send "),
            ("buffer", "crash:52 main:62", "A crash inside MPI_Allgather"),
            ("late", "main:64", "valgrind -q' to find the bad access"),
        ] {
            let done = run(&mpi, &[&program, how]).failure().stderr_has(also);
            assert_eq!(frames_in(&done, "crashes.c"), frames, "{how} at {level}:\n{}", done.stderr);
        }
    }
}

/// This library returns from `MPI_Abort`, and after an error of its own goes on until it crashes.
#[test]
fn an_abort_is_caught_where_it_is_called_though_the_rank_runs_on() {
    let Some(mpi) = Mpi::find("mpich-5.0.2") else { return };
    let (sandbox, program) = (Sandbox::new(), mpi.build("crashes.c", &["-O2"]));
    let run = |options: &[&str], how| sandbox.rankrun(options).args(["-n", "2", &program, how]).envs(mpi.env()).run();
    for (how, frames) in [("abort", "crash:50 main:62"), ("misuse", "crash:51 main:62")] {
        let done = run(&["--backtrace"], how).failure();
        assert_eq!(frames_in(&done, "crashes.c"), frames, "{done}");
    }
    run(&[], "misuse").failure().stderr_has(") failed in MPI_Send after ");
}

#[test]
fn a_stack_overflow_is_named_and_its_recursion_folded() {
    let Some(mpi) = Mpi::find("mpich") else { return };
    for level in ["-O0", "-O2"] {
        let script = format!("ulimit -s 1024; exec {} overflow", mpi.build("crashes.c", &[level]));
        let done = run(&mpi, &["sh", "-c", &script]).stderr_has("The stack overflowed").stderr_has(" more calls)");
        let frames = frames_in(&done, "crashes.c");
        assert!(frames.ends_with("descend:31 crash:43 main:62") && frames.matches(":31").count() == 1, "{done}");
    }
}

#[test]
fn a_wrapper_script_hides_nothing() {
    let Some(mpi) = Mpi::find("mpich") else { return };
    let done = run(&mpi, &["sh", "-c", "\"$0\" null; exit $?", &mpi.build("crashes.c", &["-O0"])]).exits(139);
    assert_eq!(frames_in(&done, "crashes.c"), "store:16 update:19 crash:41 main:62");
}

#[test]
fn cxx_and_fortran_read_as_they_were_written() {
    let (Some(mpi), Some(_)) = (Mpi::find("mpich"), need("gfortran", "gfortran")) else { return };
    for level in ["-O0", "-O2"] {
        let done = run(&mpi, &[&mpi.build("grid.cpp", &[level])]).stderr_has("SIGABRT");
        assert_eq!(frames_in(&done, "grid.cpp"), "mesh::Grid::cell:11 main:29", "{}", done.stderr);
        let done = run(&mpi, &[&mpi.build("halo.f90", &[level]), "crash"]).stderr_has("SIGSEGV");
        assert_eq!(frames_in(&done, "halo.f90"), "halo::fill:14 heat:27", "{}", done.stderr);
    }
}

#[test]
fn a_rank_that_cannot_be_followed_says_why() {
    let Some(mpi) = Mpi::find("mpich") else { return };
    let args = [crate::support::RANKRUN, "--backtrace", "-n", "1", &mpi.build("crashes.c", &["-O0"]), "null"];
    let forbidden = Sandbox::new().command(compile("forbid_ptrace.c", &[])).args(args).envs(mpi.env()).run();
    forbidden.stderr_has("died of SIGSEGV").stderr_has("no stack: ptrace is forbidden there");
    run(&mpi, &["sh", "-c", "kill -SEGV $$"]).stderr_has("no stack: --backtrace follows a rank from MPI_Init");
}

#[test]
fn a_program_that_handles_its_own_faults_succeeds() {
    let Some(mpi) = Mpi::find("mpich") else { return };
    assert_eq!(run(&mpi, &[&mpi.build("healthy.c", &["-O2"]), "misbehave"]).success().stderr, "");
}

#[test]
fn a_sanitized_program_succeeds_or_fails_as_it_would_alone() {
    let Some(mpi) = Mpi::find("mpich") else { return };
    let program = mpi.build("healthy.c", &["-fsanitize=address"]);
    let disguised = mpi.build("healthy.c", &["-fsanitize=address", "-static-libasan", "-s"]);
    // The leak check must run, but MPI's own leaks are not our subject.
    let sandbox = Sandbox::new();
    let options =
        format!("suppressions={}:print_suppressions=0", sandbox.write("leaks", "leak:alloc\nleak:dup\nleak:lib\n"));
    for (program, how) in [(&program, "plain"), (&program, "unfinalized"), (&disguised, "plain")] {
        let run = |option: &[&str]| {
            sandbox.rankrun(option).args(["-n", "1", program, how]).envs(mpi.env()).env("LSAN_OPTIONS", &options).run()
        };
        let (alone, followed) = (run(&[]), run(&["--backtrace"]));
        assert!(!followed.stderr.contains("LeakSanitizer"), "{how}: {}", followed.stderr);
        assert_eq!(followed.code(), alone.code(), "{how}: {}", followed.stderr);
    }
    let done = run(&mpi, &[&mpi.build("crashes.c", &["-fsanitize=address"]), "assert"]).failure();
    assert_eq!(frames_in(&done, "crashes.c"), "crash:44 main:62", "{}", done.stderr);
}

#[test]
fn a_program_under_valgrind_succeeds() {
    let (Some(mpi), Some(_)) = (Mpi::find("mpich-3.2.1"), need("valgrind", "valgrind")) else { return };
    run(&mpi, &["--wrap", "0:valgrind -q --tool=none", &mpi.build("healthy.c", &[]), "plain"]).success();
}
