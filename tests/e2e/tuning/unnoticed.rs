//! A program, its children and its tools behave the same with tuning as without.

use super::on_one_cpu;
use super::yielding::count;
use crate::support::{Cmd, Finished, Mpi, RANKRUN, Sandbox, Signal, compile, need, need_root};

const LOADED: &str = "with the library\n";
const LEFT_ALONE: &str = "left alone\n";

fn observer(mpi: &Mpi, flags: &[&str]) -> String {
    mpi.build("observer.c", &[&["-lm", "-ldl"], flags].concat())
}

/// Runs three crowded ranks with and without tuning, checks that they see the same, and returns the tuned run.
/// The handler for crashes is left out, since `sigaction` shows it.
#[track_caller]
fn compare(job: impl Fn() -> Cmd, command: &[&str]) -> Finished {
    let plain =
        job().args(["--no-tuning", "--no-backtrace", "-n", "3"]).args(command).run().success().stderr_has(LEFT_ALONE);
    let tuned = job()
        .args(["--no-backtrace", "-n", "3"])
        .args(command)
        .run()
        .success()
        .stdout_has(" 0 calls interrupted, rounds up: 1");
    assert_eq!(tuned.stdout, plain.stdout);
    tuned
}

#[test]
fn a_program_and_its_children_see_no_difference() {
    for library in ["mpich-3.4.3", "mpich", "mpich-4.2.3", "mpich-5.0.2", "intel", "openmpi"] {
        let (Some(mpi), sandbox) = (Mpi::find(library), Sandbox::new()) else { return };
        let job = || on_one_cpu(&sandbox).envs(mpi.env()).env_remove("OMPI_MCA_btl").env_remove("FI_PROVIDER");
        assert_eq!(compare(job, &[&observer(&mpi, &[])]).stderr, LOADED, "{library}");
    }
}

#[test]
fn a_wrapper_and_its_other_children_get_no_variable() {
    let sandbox = Sandbox::new();
    let names = |options: &[&str]| {
        let job = on_one_cpu(&sandbox).args(options).args(["-n", "2", "sh", "-c", "env | cut -d= -f1"]);
        job.run().success().sorted_lines().join(" ")
    };
    assert_eq!(names(&[]), names(&["--no-tuning"]));
}

#[test]
fn a_container_gets_the_library_or_nothing_at_all() {
    let (Some(mpi), Some(())) = (Mpi::find("mpich-3.4.3"), need_root("to make namespaces")) else { return };
    let (sandbox, program) = (Sandbox::new(), observer(&mpi, &[]));
    let job = || on_one_cpu(&sandbox).envs(mpi.env());
    let container = ["unshare", "--map-root-user", "--pid", "--fork", "--mount-proc"];
    assert_eq!(compare(job, &[&container[..], &[&program]].concat()).stderr, LOADED);

    let without_proc = ["unshare", "--mount", "sh", "-c", "mount -t tmpfs none /proc && exec $0", &program];
    assert_eq!(compare(job, &without_proc).stderr, LEFT_ALONE);
}

#[test]
fn a_rank_that_forbids_a_step_runs_on_as_it_was() {
    let (Some(mpi), sandbox) = (Mpi::find("mpich-3.4.3"), Sandbox::new()) else { return };
    let program = observer(&mpi, &[]);
    let untraceable = || sandbox.command(compile("forbid_ptrace.c", &[])).args([RANKRUN, "--yield"]).envs(mpi.env());
    let done = untraceable().args(["-n", "2", &program]).run().success().stdout_has("rounds up: 1");
    assert_eq!(done.stderr, LEFT_ALONE);

    let job = || on_one_cpu(&sandbox).envs(mpi.env());
    assert_eq!(compare(job, &[&compile("forbid_ptrace.c", &["-DCALL=SYS_memfd_create"]), &program]).stderr, LEFT_ALONE);
    assert_eq!(compare(job, &["sh", "-c", "trap '' SEGV; exec $0", &program]).stderr, LEFT_ALONE);
}

#[test]
fn sanitizers_work_and_their_ranks_yield() {
    let (Some(mpi), sandbox) = (Mpi::find("mpich-3.4.3"), Sandbox::new()) else { return };
    let job = || on_one_cpu(&sandbox).envs(mpi.env());
    assert_eq!(compare(job, &[&observer(&mpi, &["-fsanitize=address"])]).stderr, LOADED);
    // GCC 12's ThreadSanitizer cannot start with the address randomisation of newer kernels.
    assert_eq!(compare(job, &["setarch", "-R", &observer(&mpi, &["-fsanitize=thread"])]).stderr, LOADED);
}

#[test]
fn valgrind_is_left_alone() {
    let (Some(mpi), Some(valgrind)) = (Mpi::find("mpich-3.4.3"), need("valgrind", "valgrind")) else { return };
    let sandbox = Sandbox::new();
    let job = sandbox.rankrun(["--yield", "-n", "1", &valgrind, "-q", "--tool=none", &observer(&mpi, &[])]);
    assert_eq!(job.envs(mpi.env()).run().success().stdout_has("traced: 0").stderr, LEFT_ALONE);
}

#[test]
fn gdb_attaches_without_a_warning_about_the_library() {
    let (Some(mpi), Some(gdb)) = (Mpi::find("mpich-3.4.3"), need("gdb", "gdb")) else { return };
    let sandbox = Sandbox::new();
    let mut job = sandbox.rankrun(["--yield", "-n", "1", &observer(&mpi, &[]), "wait"]).envs(mpi.env()).start();
    let line = job.wait_for_lines(1, "pid ").remove(0);
    let attach = ["-batch", "-readnever", "-p", line.trim_start_matches("pid "), "-ex", "info address rankrun_start"];
    let debugged = sandbox.command(gdb).args(attach).run().success().stdout_has("\"rankrun_start\" is at");
    assert!(!debugged.stderr.contains("/proc/"), "{debugged}");
    job.close_stdin();
    job.finish().success();
}

#[test]
fn a_preload_and_backtraces_work_in_ranks_that_yield() {
    let (Some(mpi), sandbox) = (Mpi::find("mpich"), Sandbox::new()) else { return };
    let job = || on_one_cpu(&sandbox).args(["--backtrace", "-n", "2"]).envs(mpi.env());
    assert_eq!(count(job(), &[&mpi.build("waits.c", &[]), "block"]), (2, 0));
    job().args([&mpi.build("crashes.c", &[]), "null"]).run().failure().stderr_has("crashes.c:");
}

#[test]
fn a_rank_that_yields_between_probes_is_seen_to_wait_in_mpi() {
    let (Some(mpi), sandbox) = (Mpi::find("intel"), Sandbox::new()) else { return };
    let mut job = on_one_cpu(&sandbox).args(["-n", "2", &mpi.build("waits.c", &[]), "probe"]).envs(mpi.env()).start();
    job.wait_for_lines(2, "probing");
    sandbox.rankrun(["stacks", &job.pid().to_string()]).run().stdout_has("MPI_Iprobe");
    job.signal(Signal::SIGKILL);
    job.finish();
}
