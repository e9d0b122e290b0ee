//! When `--check` ends a job and when it must not, and what it says when something else does.

use super::*;
use crate::support::Signal;

#[test]
fn a_slow_rank_is_no_deadlock_even_within_finalize() {
    let (Some(cluster), Some(mpi)) = (Cluster::start(2), Mpi::find("openmpi")) else { return };
    assert_silent(mistakes(&cluster, &mpi, "slow callback").run());
}

#[test]
fn findings_survive_a_rank_that_is_killed() {
    let (Some(cluster), Some(mpi)) = (Cluster::start(2), Mpi::find("mpich")) else { return };
    let done = mistakes(&cluster, &mpi, "operators types changed crash").run().failure().stderr_has("died of SIGKILL");
    assert_eq!(kinds(&cluster, &done), ["different_operations", "send_buffer_changed", "wrong_type"]);
    cluster.assert_nothing_left();
}

#[test]
fn stacks_show_peers_and_tags_and_findings_come_while_the_job_runs() {
    let (Some(cluster), Some(mpi)) = (Cluster::start(2), Mpi::find("openmpi")) else { return };
    let mut job = mistakes(&cluster, &mpi, "operators types linger").start();
    job.wait_for_stderr("ranks pass different operations to MPI_Allreduce");
    let stacks = by_comment(&cluster.rankrun(["stacks"]).run().success().stdout, "mistakes.c");
    assert!(stacks.contains("rank 2 waits for rank 0  MPI_Recv, tag 17    linger  <linger>\n"), "{stacks}");
    job.signal(Signal::SIGTERM);
    assert_eq!(kinds(&cluster, &job.finish().failure()), ["different_operations", "wrong_type"]);
    cluster.assert_nothing_left();
}

#[test]
fn a_timeout_shows_peers_and_tags_and_keeps_its_status() {
    let (sandbox, Some(mpi)) = (Sandbox::new(), Mpi::find("mpich")) else { return };
    let job =
        sandbox.rankrun(["--check", "--events", "events", "--timeout", "3", "-n", "2", &mpi.build("mistakes.c", &[])]);
    let done = job.args(["types", "linger"]).envs(mpi.env()).run().exits(255);
    assert_eq!(kinds(&sandbox, &done), ["wrong_type"]);
    done.stderr_has("rank 1 waits for rank 0  MPI_Recv, tag 17");
}

#[test]
fn each_program_of_a_script_is_checked() {
    let (sandbox, Some(mpi)) = (Sandbox::new(), Mpi::find("openmpi")) else { return };
    let script = format!("{0} types; {0} operators", mpi.build("mistakes.c", &[]));
    let done = sandbox.rankrun(["--check", "--events", "events", "-n", "2", "sh", "-c", &script]).envs(mpi.env()).run();
    assert_eq!(kinds(&sandbox, &done.exits(1)), ["different_operations", "wrong_type"]);
}

#[test]
fn ranks_that_all_skip_finalize_fail_the_job() {
    let (sandbox, Some(mpi)) = (Sandbox::new(), Mpi::find("mpich")) else { return };
    let job =
        sandbox.rankrun(["--check", "--events", "events", "-n", "1", &mpi.build("mistakes.c", &[]), "unfinished"]);
    let text = said(&sandbox, &job.envs(mpi.env()).run().exits(1), "mistakes.c");
    assert_eq!(
        text,
        "error: rank 0 ended without MPI_Finalize, after this call\n  [0]  MPI_Barrier    unfinished  <unfinished>"
    );
}
