//! A rank that starts under gdb has our library too.

use super::*;
use crate::support::{Mpi, python};

#[test]
fn ranks_under_gdb_yield() {
    let (Some(cluster), Some(mpi)) = (cluster(1), Mpi::find("mpich-3.4.3")) else { return };
    let counter = compile("count_yields.c", &["-shared", "-fPIC", "-ldl"]);
    let job =
        cluster.rankrun(["--gdb", "--yield", "-hosts", cluster.host(1), "-n", "2", "-genv", "LD_PRELOAD", &counter]);
    let job = job.args([&mpi.build("waits.c", &[]), "test"]).envs(mpi.env());
    let done = converse(job, &[("", "[0-1] stopped in main"), ("continue", ""), ("wait", "")]).success();
    assert!(done.stdout.contains("] yields"), "{done}");
    cluster.assert_nothing_left();
}

#[test]
fn calls_under_gdb_are_observed_and_our_frames_are_not_taken_for_the_users() {
    let (Some(sandbox), Some(mpi)) = (sandbox(), Mpi::find("mpich-3.4.3")) else { return };
    let job = sandbox.rankrun(["--gdb", "--summary", &mpi.build("heat.c", &[])]).envs(mpi.env());
    let steps = [
        ("break PMPI_Allreduce", ""),
        ("continue", "Breakpoint 1"),
        ("bt", "main  heat.c:43 → MPI_Allreduce\n"),
        ("delete", ""),
        ("continue", "exited"),
    ];
    converse(job, &steps).success().stderr_has("heat.c:43");
}

#[test]
fn a_script_gets_the_library_and_then_its_gdb_in_mpi_init() {
    let (Some(sandbox), Some(mpi), Some(python)) = (sandbox(), Mpi::find("mpich-4.3.2"), python()) else { return };
    let script =
        sandbox.write("meet.py", "from mpi4py import MPI\nfor _ in range(500_000): MPI.COMM_WORLD.Barrier()\n");
    let job = sandbox.rankrun(["--gdb", "--summary", &python, &script]).envs(mpi.python_env());
    converse(job, &[("", "MPI_Init"), ("continue", "exited")]).success().stderr_has("meet.py:2");
}
