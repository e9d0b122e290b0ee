//! The stack of a crash or an abort with no option, and what a program with handlers of its own sees of that.

use super::backtrace::frames_in;
use crate::support::{Cluster, Finished, Mpi, RANKRUN, Sandbox, compile, need, need_root, python, source};

const NULL_POINTER: &str = "store:16 update:19 crash:41 main:62";

fn run(mpi: &Mpi, ranks: &str, args: &[&str]) -> Finished {
    Sandbox::new().rankrun(["-n", ranks]).args(args).envs(mpi.python_env()).run()
}

#[test]
fn every_kind_of_crash_leads_to_its_line() {
    let Some(mpi) = Mpi::find("mpich-3.4.3") else { return };
    let program = mpi.build("crashes.c", &["-O2"]);
    for (how, frames, also) in [
        ("null", NULL_POINTER, "It used address 0x0"),
        ("thread", "store:16 update:19 work:24", "not the main one"),
        ("assert", "crash:44 main:62", "died of SIGABRT"),
        ("abort", "crash:50 main:62", "    MPI_Abort "),
        ("late", "main:64", "died of SIGSEGV"),
    ] {
        let done = run(&mpi, "1", &[&program, how]).failure().stderr_has(also);
        assert_eq!(frames_in(&done, "crashes.c"), frames, "{how}: {done}");
    }
    let overflow = run(&mpi, "1", &["sh", "-c", "ulimit -s 256; $0 overflow; exit $?", &program]).exits(139);
    overflow.stderr_has("The stack overflowed").stderr_has("crashes.c:43");
}

#[test]
fn a_thread_of_openmp_that_overflows_its_stack_is_caught() {
    let Some(mpi) = Mpi::find("mpich-3.4.3") else { return };
    let program = mpi.build("worker_overflows.c", &["-fopenmp"]);
    let done = run(&mpi, "1", &["env", "OMP_STACKSIZE=64K", &program]).stderr_has("died of SIGSEGV");
    let done = done.stdout_has("ended threads left nothing").stderr_has("OMP_STACKSIZE");
    assert!(frames_in(&done, "worker_overflows.c").starts_with("smooth:"), "{done}");
}

#[test]
fn a_library_keeps_its_own_dump_and_an_abort_is_caught_in_any_thread() {
    let dumps = [("mpich", "Caught signal 11"), ("openmpi", "Process received signal")];
    for (library, dump) in dumps.into_iter().chain([("mpich-5.0.2", ""), ("intel", "")]) {
        let Some(mpi) = Mpi::find(library) else { continue };
        let done = run(&mpi, "1", &[&mpi.build("crashes.c", &["-O2"]), "null"]).failure().stderr_has(dump);
        assert_eq!(frames_in(&done, "crashes.c"), NULL_POINTER, "{library}: {done}");
        let program = mpi.build("misleading.c", &["-fopenmp", "-O0"]);
        let done = run(&mpi, "2", &[&program, "abort-in-thread"]).exits(4);
        assert_eq!(frames_in(&done, "misleading.c"), "call_abort:41", "{library}: {done}");
    }
}

#[test]
fn a_crash_that_a_handler_turns_into_an_abort_is_shown_at_its_fault() {
    let Some(mpi) = Mpi::find("mpich-3.4.3") else { return };
    let done = run(&mpi, "2", &[&mpi.build("misleading.c", &["-fopenmp", "-O0"]), "handled-crash"]).exits(59);
    assert_eq!(frames_in(&done, "misleading.c"), "crash:36 main:75", "{done}");
    done.stderr_has("crashed with SIGSEGV").stderr_has("its handler called MPI_Abort");
}

#[test]
fn cxx_fortran_and_python_have_their_lines() {
    let (Some(mpi), Some(_), Some(python)) = (Mpi::find("mpich"), need("gfortran", "gfortran"), python()) else {
        return;
    };
    let done = run(&mpi, "1", &[&mpi.build("grid.cpp", &["-O2"])]);
    assert_eq!(frames_in(&done, "grid.cpp"), "mesh::Grid::cell:11 main:29", "{done}");
    let done = run(&mpi, "1", &[&mpi.build("halo.f90", &["-O2"]), "crash"]).stderr_has("Backtrace for this error");
    assert_eq!(frames_in(&done, "halo.f90"), "halo::fill:14 heat:27", "{done}");
    let Some(mpi) = Mpi::find("mpich-4.3.2") else { return };
    let done = run(&mpi, "1", &[&python, "-X", "faulthandler", &source("crashes.py"), "fault"]);
    assert_eq!(frames_in(&done.stderr_has("Fatal Python error"), "crashes.py"), "fail:12 <module>:16");
    let done = run(&mpi, "2", &[&python, &source("crashes.py"), "abort"]).exits(4);
    assert_eq!(frames_in(&done, "crashes.py"), "fail:11 <module>:16", "{done}");
}

#[test]
fn a_program_that_survives_its_faults_is_let_go_and_a_later_crash_is_its_own() {
    let Some(mpi) = Mpi::find("mpich-3.4.3") else { return };
    let program = mpi.build("own_handlers.c", &[]);
    let done = run(&mpi, "1", &[&program, "abort-later"]).stderr_has("died of SIGABRT");
    assert_eq!(frames_in(&done, "own_handlers.c"), "main:87", "{done}");
    run(&mpi, "1", &[&program, "recover"]).success().stdout_has("1000 handled, 0 passed on");
    run(&mpi, "1", &[&program, "chain"]).success().stdout_has("1000 handled, 1000 passed on");
    assert_eq!(run(&mpi, "1", &[&program, "child"]).success().stderr, "");
}

#[test]
fn a_handler_can_run_a_debugger_on_its_own_process() {
    let (Some(mpi), Some(_), Some(())) = (Mpi::find("mpich-3.4.3"), need("gdb", "gdb"), need_root("trace a parent"))
    else {
        return;
    };
    let done = run(&mpi, "1", &[&mpi.build("own_handlers.c", &[]), "debugger"]);
    done.success().stdout_has("detached");
}

#[test]
fn a_slow_sanitizer_keeps_its_report_and_its_status_and_we_our_stack() {
    let Some(mpi) = Mpi::find("mpich-3.4.3") else { return };
    let program = mpi.build("crashes.c", &["-fsanitize=address", &source("slow_sanitizer.c")]);
    let done = run(&mpi, "1", &[&program, "null"]).exits(1).stderr_has("AddressSanitizer: SEGV");
    assert_eq!(frames_in(&done, "crashes.c"), NULL_POINTER, "{done}");
}

#[test]
fn a_jvm_keeps_its_null_checks_and_its_crash_log() {
    let (Some(mpi), Some(_)) = (Mpi::find("mpich-3.4.3"), need("javac", "default-jdk-headless")) else { return };
    let java = "/usr/lib/jvm/default-java";
    let program =
        mpi.build("embeds_jvm.c", &[&format!("-I{java}/include"), &format!("-I{java}/include/linux"), "-ldl"]);
    let library = format!("{java}/lib/server/libjvm.so");
    for when in ["before", "after"] {
        let done = run(&mpi, "1", &[&program, when, &library]).stdout_has("100 exceptions").stdout_has("hs_err_pid");
        let done = done.stderr_has("died of SIGABRT");
        assert_eq!(frames_in(&done, "embeds_jvm.c"), "main:31", "{when}: {done}");
    }
}

#[test]
fn open_mpi_has_its_stacks_on_another_host_and_under_a_wrapper() {
    let (Some(cluster), Some(mpi)) = (Cluster::start(2), Mpi::find("openmpi-5")) else { return };
    let program = mpi.build("crashes.c", &["-O2"]);
    for (how, frames) in [("null", NULL_POINTER), ("abort", "crash:50 main:62")] {
        let job = cluster.rankrun(["-hosts", &cluster.hosts(), "-n", "2", "sh", "-c", "$0 $1; exit $?", &program, how]);
        let done = job.envs(mpi.env()).run().failure();
        assert_eq!(frames_in(&done, "crashes.c"), frames, "{how}: {done}");
    }
    cluster.assert_nothing_left();
}

#[test]
fn a_container_has_its_stack() {
    let (Some(mpi), Some(())) = (Mpi::find("mpich-3.4.3"), need_root("make namespaces")) else { return };
    let program = mpi.build("crashes.c", &["-O2"]);
    // With no shell in front, the program is the first process of its namespace, which no signal that is sent can kill.
    for wrapper in [&["sh", "-c", "$0 $1; exit $?"][..], &[]] {
        let command = [&["unshare", "--pid", "--fork", "--mount-proc"], wrapper, &[&program, "null"]].concat();
        let done = run(&mpi, "1", &command).failure();
        assert_eq!(frames_in(&done, "crashes.c"), NULL_POINTER, "{done}");
    }
}

#[test]
fn without_leave_a_rank_dies_as_it_would_alone() {
    let (Some(mpi), sandbox) = (Mpi::find("mpich-3.4.3"), Sandbox::new()) else { return };
    let program = mpi.build("crashes.c", &["-O2"]);
    let forbidden = sandbox.command(compile("forbid_ptrace.c", &[])).arg(RANKRUN);
    for launcher in [sandbox.rankrun(["--no-backtrace"]), forbidden] {
        let done = launcher.args(["-n", "1", &program, "null"]).envs(mpi.env()).run().stderr_has("died of SIGSEGV");
        assert_eq!(frames_in(&done, "crashes.c"), "");
    }
    let plan = |name, value| sandbox.rankrun(["--dry-run", "true"]).env(name, value).run().success();
    plan("RANKRUN_NO_BACKTRACE", "1").stdout_has("Crash stacks: none");
    plan("RANKRUN_NO_BACKTRACE", "0").stdout_has("--no-backtrace turns it off");
    plan("RANKRUN_BACKTRACE", "1").stdout_has("traced from MPI_Init on");
}
