//! The verdicts that come without `rankrun stacks`.

use super::{report, started};
use crate::support::{Cluster, Mpi, Sandbox, Signal, compile, python, source};

#[test]
fn hang_after_ends_a_stuck_job_with_the_verdict() {
    let (Some(cluster), Some(mpi)) = (Cluster::start(2), Mpi::find("mpich")) else { return };
    let job = cluster.rankrun(["--hang-after", "2", "-hosts", &cluster.hosts(), &mpi.build("recv_cycle.c", &[])]);
    insta::assert_snapshot!(report(&job.envs(mpi.env()).run().exits(255)), @r"
    rankrun: the job seems to hang; this is where the ranks are
    [0-1]  main  recv_cycle.c:21 → exchange_halo  recv_cycle.c:10 → MPI_Recv
    Both ranks wait in MPI_Recv at recv_cycle.c:10.
    The job looks stuck: every rank is receiving and none is sending.
    Let some ranks send first, or use MPI_Sendrecv or MPI_Irecv.
    Run with --check to see peers and tags, and the mistake itself.
    rankrun: every rank waited in MPI for 2 s (--hang-after)
    ranks 0-1 were stopped by rankrun
    ");
    cluster.assert_nothing_left();
}

/// The job is healthy, so it is the time limit that ends it.
#[test]
fn hang_after_spares_a_loop_of_collectives_and_a_timeout_says_where_it_was() {
    let Some(mpi) = Mpi::find("mpich") else { return };
    let args = ["--hang-after", "2", "--timeout", "4", "-n", "2", &mpi.build("healthy.c", &["-O2"]), "reduce"];
    let done = Sandbox::new().rankrun(args).envs(mpi.env()).run().exits(255);
    assert!(report(&done).starts_with("rankrun: time is up; this is where the ranks are\n"), "{done}");
    done.stderr_has("reduce  healthy.c:").stderr_has("reached its time limit of 4 s");
}

#[test]
fn a_signal_to_a_job_that_has_just_printed_brings_no_verdict() {
    let Some(mpi) = Mpi::find("mpich") else { return };
    let sandbox = Sandbox::new();
    let job = started(sandbox.rankrun(["-n", "2", &mpi.build("recv_cycle.c", &[])]).envs(mpi.env()), 2);
    job.signal(Signal::SIGTERM);
    assert_eq!(job.finish().failure().stderr, "rankrun: the job was ended by SIGTERM\n");
}

/// Four jobs share the half minute: a wait in a PMI barrier, two that only the stack shows, and Python's.
#[test]
fn a_long_wait_in_finalize_is_told_once_and_a_signal_tells_it_again() {
    let (Some(mpich), Some(open_mpi)) = (Mpi::find("mpich"), Mpi::find("openmpi")) else { return };
    let (Some(for_python), Some(python)) = (Mpi::find("mpich-4.3.2"), python()) else { return };
    let (sandbox, doze) = (Sandbox::new(), compile("doze.c", &["-shared", "-fPIC"]));
    let start = |mpi: &Mpi, command: &[&str]| {
        let job = sandbox.rankrun(["-n", "1", "-env", "LD_PRELOAD", &doze]).args(command);
        job.args([":", "-n", "1"]).args(command).envs(mpi.python_env()).start()
    };
    let in_c = [(&mpich, Signal::SIGINT), (&open_mpi, Signal::SIGTERM)]
        .map(|(mpi, signal)| (start(mpi, &[&mpi.build("missing_gather.c", &[])]), signal));
    let mut under_large_array = start(&open_mpi, &[&open_mpi.build("endless.c", &[]), "receive"]);
    let mut in_python = start(&for_python, &[&python, &source("forgets_rank.py"), "raise"]);

    for (mut job, signal) in in_c {
        let told = job.wait_for_stderr("The job is left running.\n");
        assert!(told.starts_with("rankrun: rank 1 has waited in MPI_Finalize for 30 s or more\n"), "{told}");
        assert!(told.contains("Rank 0 waits in MPI_Gather at missing_gather.c:13."), "{told}");
        job.signal(signal);
        job.wait_for_stderr("rankrun: nothing was printed for ");
        job.wait_for_stderr("and rank 1 has not called it.");
        let done = job.finish().failure().stderr_has(&format!("the job was ended by {signal}"));
        assert_eq!(done.stderr.matches("left running").count(), 1);
    }
    under_large_array.wait_for_stderr("rank 1 has waited in MPI_Finalize");
    let expected =
        ["has waited in MPI_Finalize", "forgets_rank.py:11", ": KeyError: 'no such sample'", "python -m mpi4py"];
    for text in expected.iter() {
        in_python.wait_for_stderr(text);
    }
}
