//! A rank leaves a real MPI job, and the job ends only if the rank failed or others wait for it.

use crate::support::{Cluster, Cmd, Finished, Mpi, Process, RANKRUN, Running, Sandbox, Signal, compile, eventually};

/// Runs `script` on two ranks, with `tests/programs/leaves.c` as its `$0`.
fn script(sandbox: &Sandbox, mpi: &Mpi, script: &str) -> Cmd {
    let script = format!("ulimit -c 0; {script}");
    sandbox.rankrun(["-n", "2", "sh", "-c", &script, &mpi.build("leaves.c", &[])]).envs(mpi.env())
}

/// Waits until both ranks are in MPI, and returns the pid of rank 1.
fn second_rank(job: &mut Running) -> u32 {
    let lines = job.wait_for_lines(2, " is pid ");
    lines.iter().find_map(|line| line.strip_prefix("rank 1 is pid ")).unwrap().parse().unwrap()
}

fn blames_its_program(done: Finished, what: &str) -> Finished {
    let pid = done.stdout.lines().find_map(|line| line.strip_prefix("rank 1 is pid ")).unwrap().to_owned();
    done.stderr_has("rank 1 on ").stderr_has(&format!("(pid {pid}) {what}"))
}

#[test]
fn a_rank_that_works_on_alone_is_left_to_finish() {
    for (library, how) in [("mpich-5.0.2", "quick-exit"), ("mpich", "checkpoint")] {
        let (sandbox, Some(mpi)) = (Sandbox::new(), Mpi::find(library)) else { continue };
        let mut job = script(&sandbox, &mpi, &format!("exec $0 {how}")).env("RANKRUN_LOG", "debug").start();
        let pid = second_rank(&mut job);
        job.signal(Signal::SIGUSR1);
        eventually("rank 1 has left", || Process::read(pid).is_none());
        // Three checks end a job that waits.
        for _ in 0..3 {
            job.wait_for_stderr("checked whether ranks wait for one that left");
        }
        sandbox.write("done", "");
        let done = job.finish().success().stdout_has("results written");
        assert!(!done.stderr.contains("rankrun:"), "{done}");
    }
}

#[test]
fn a_rank_that_returns_while_another_receives_from_it_ends_the_job() {
    let (Some(cluster), Some(mpi)) = (Cluster::start(2), Mpi::find("mpich")) else { return };
    let program = mpi.build("leaves.c", &[]);
    let job = cluster.rankrun(["-hosts", &cluster.hosts(), "-n", "2", &program, "early-return"]);
    let done = blames_its_program(job.envs(mpi.env()).run().exits(1), "exited with code 0");
    done.stderr_has(&format!("rank 0 on {} was waiting for it", cluster.host(1)));
    cluster.assert_nothing_left();
}

#[test]
fn a_signal_that_ranks_survive_does_not_hide_a_later_failure() {
    let Some(mpi) = Mpi::find("mpich") else { return };
    // The program ignores the first, and handles the second.
    for signal in [Signal::SIGQUIT, Signal::SIGTERM] {
        let sandbox = Sandbox::new();
        let mut job = script(&sandbox, &mpi, "exec $0 late-failure").env("RANKRUN_LOG", "debug").start();
        second_rank(&mut job);
        job.signal(signal);
        job.wait_for_stderr("passing on");
        sandbox.write("fail", "");
        blames_its_program(job.finish().exits(1), "exited with code 1");
    }
}

#[test]
fn a_script_that_skips_its_second_program_on_one_rank_ends_the_job() {
    for library in ["mpich-5.0.2", "openmpi-5"] {
        let (sandbox, Some(mpi)) = (Sandbox::new(), Mpi::find(library)) else { continue };
        let done = script(&sandbox, &mpi, "$0; [ $PMI_RANK = 1 ] && exit 3; $0").run().exits(3);
        done.stderr_has("rank 1 on ").stderr_has("was waiting for it");
    }
}

#[test]
fn a_program_that_leaves_mpi_open_for_the_scripts_next_one_is_told_to_finalize() {
    for (library, what) in [("mpich", "must call MPI_Finalize"), ("openmpi", "another MPI program of the same rank")] {
        let (sandbox, Some(mpi)) = (Sandbox::new(), Mpi::find(library)) else { continue };
        let job = sandbox.rankrun(["-n", "1", "sh", "-c", "$0 unfinalized; $0", &mpi.build("leaves.c", &[])]);
        job.envs(mpi.env()).run().failure().stderr_has("rank 0 on ").stderr_has(what);
    }
}

#[test]
fn a_rank_that_never_calls_mpi_init_is_named_with_its_own_pid() {
    let (sandbox, Some(mpi)) = (Sandbox::new(), Mpi::find("mpich-5.0.2")) else { return };
    let done = script(&sandbox, &mpi, "[ $PMI_RANK = 1 ] && { echo rank 1 is pid $$; exit 0; }; exec $0").run();
    blames_its_program(done.exits(1), "exited with code 0").stderr_has("its last output: rank 1 is pid");
}

#[test]
fn a_crash_under_a_script_ends_the_job_whatever_the_script_does_next() {
    let (sandbox, Some(mpi)) = (Sandbox::new(), Mpi::find("mpich")) else { return };
    for rest in ["echo cleanup", "exec sleep 600"] {
        let done = script(&sandbox, &mpi, &format!("$0 crash; {rest}")).run();
        if kernel_tells_how_a_grandchild_ended() {
            blames_its_program(done.exits(11), "died of SIGSEGV");
        } else {
            blames_its_program(done.failure(), "");
        }
        sandbox.assert_nothing_left();
    }
}

fn kernel_tells_how_a_grandchild_ended() -> bool {
    let release = std::fs::read_to_string("/proc/sys/kernel/osrelease").unwrap();
    release.split(['.', '-']).take(2).map(|number| number.parse::<u32>().unwrap()).ge([6, 15])
}

#[test]
fn an_old_kernel_hides_how_a_program_ended_but_not_that_it_did() {
    let (sandbox, Some(mpi)) = (Sandbox::new(), Mpi::find("mpich")) else { return };
    let job = sandbox.command(compile("forbid_ptrace.c", &["-DCALL=SYS_pidfd_open"])).envs(mpi.env());
    let script = "ulimit -c 0; $0 crash; exec sleep 600";
    let done = job.args([RANKRUN, "-n", "2", "sh", "-c", script, &mpi.build("leaves.c", &[])]).run().failure();
    blames_its_program(done, "").stderr_has("was waiting for it");
}

#[test]
fn an_abort_fails_the_job_unless_its_code_is_0() {
    let (sandbox, Some(mpi)) = (Sandbox::new(), Mpi::find("mpich")) else { return };
    // With one rank, MPICH only exits.
    for (ranks, code, status) in [("2", "256", 1), ("1", "256", 1), ("2", "0", 0)] {
        let job = sandbox.rankrun(["-n", ranks, &mpi.build("leaves.c", &[]), "abort", code]).envs(mpi.env());
        job.run().exits(status).stderr_has(&format!("called MPI_Abort with code {code}"));
    }
}

#[test]
fn a_failure_after_mpi_finalize_gets_a_line() {
    let (sandbox, Some(mpi)) = (Sandbox::new(), Mpi::find("mpich")) else { return };
    script(&sandbox, &mpi, "exec $0 late-call").run().exits(1).stderr_has("rankrun: rank ").stderr_has("code 1");
}
