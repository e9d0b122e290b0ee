//! Errors that end a rank without a fatal signal stop it in the user's own frame.

use serde_json::json;

use super::editor::session;
use super::*;
use crate::support::Mpi;

/// The failing rank is the one on the second host.
fn on_two_hosts(cluster: &Cluster, mpi: &Mpi, option: &str, program: &str, how: &str) -> Cmd {
    cluster.rankrun([option, "-hosts", &cluster.hosts(), "-n", "2", program, how]).envs(mpi.env())
}

fn abort_and_misuse_open_the_console(library: &str, caller: &str) {
    let (Some(cluster), Some(mpi)) = (cluster(2), Mpi::find(library)) else { return };
    let job = |how| on_two_hosts(&cluster, &mpi, "--gdb-on-crash", &mpi.build("crashes.c", &["-O0"]), how);
    let steps = [("", "[1] called MPI_Abort in crash (crashes.c:50)\n    50\t"), ("print how", " \"abort\"\n")];
    converse(job("abort"), &steps).exits(4).stderr_has("MPI_Abort");
    let done = converse(job("misuse"), &[("", "crash (crashes.c:51)\n"), ("continue", "")]).failure();
    done.stdout_has(&format!("[1] met a fatal MPI error in {caller}crash ")).stderr_has("rank 1");
    cluster.assert_nothing_left();
}

#[test]
fn on_mpich() {
    abort_and_misuse_open_the_console("mpich", "MPI_Send, called from ");
}

/// It does not wait for the answer to its abort, and the call that has failed leaves no frame.
#[test]
fn on_mpich_5() {
    abort_and_misuse_open_the_console("mpich-5.0.2", "");
}

#[test]
fn on_open_mpi() {
    abort_and_misuse_open_the_console("openmpi", "MPI_Send, called from ");
}

#[test]
fn a_fortran_runtime_error_opens_the_console_and_stop_does_not() {
    let (Some(cluster), Some(mpi)) = (cluster(2), Mpi::find("openmpi")) else { return };
    let program = mpi.build("fatal_errors.f90", &["-fcheck=bounds"]);
    let job = |how| on_two_hosts(&cluster, &mpi, "--gdb-on-crash", &program, how);
    let steps = [("", "[1] met a Fortran runtime error in "), ("print cell", "[1] 11\n")];
    converse(job("bounds"), &steps).exits(2).stdout_has("fail (fatal_errors.f90:22)\n");
    let done = job("stop").run_with_input("print cell\n").exits(6);
    assert_eq!(done.stdout, "");
    cluster.assert_nothing_left();
}

#[test]
fn an_exception_is_shown_outside_the_standard_headers() {
    let (Some(cluster), Some(mpi)) = (cluster(2), Mpi::find("mpich")) else { return };
    let job = on_two_hosts(&cluster, &mpi, "--gdb-on-crash", &mpi.build("throws.cpp", &[]), "at");
    let opening = "[1] threw an uncaught C++ exception in std::vector<...>::at, called from look_up (throws.cpp:12)\n";
    converse(job, &[("", opening), ("print cell", "[1] 11\n")]).failure().stderr_has("SIGABRT");
}

#[test]
fn a_rank_that_has_a_gdb_stops_there_too() {
    let (Some(cluster), Some(mpi)) = (cluster(2), Mpi::find("mpich")) else { return };
    let program = mpi.build("fatal_errors.f90", &[]);
    for (how, stop, status) in
        [("abort", "[1] called MPI_Abort in ", 4), ("open", "[1] met a Fortran runtime error in ", 2)]
    {
        let mut job = on_two_hosts(&cluster, &mpi, "--gdb-ranks=1", &program, how).start();
        job.send("continue\nprint cell\ncontinue\n");
        job.wait_for(stop);
        job.wait_for("[1] 11\n");
        job.wait_for_stderr("rank 1 on ");
        job.finish().exits(status);
    }
    cluster.assert_nothing_left();
}

#[test]
fn an_editor_stops_there_too() {
    let (Some(sandbox), Some(mpi)) = (sandbox(), Mpi::find("mpich")) else { return };
    for (name, file, flags, how, line) in [
        ("MPI error", "crashes.c", &["-O0"][..], "misuse", "MPI_Send"),
        ("Fortran runtime error", "fatal_errors.f90", &[], "open", "absent.dat"),
        ("C++ exception", "throws.cpp", &[], "at", "cells.at"),
    ] {
        let launch = json!({"program": mpi.build(file, flags), "args": [how]});
        let Some(session) = session(&sandbox, "fatalError", launch) else { return };
        session.args([name, file, line]).envs(mpi.env()).run().success();
    }
}
