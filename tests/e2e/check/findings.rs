//! The words for each kind of mistake, which are the same on MPICH and on Open MPI.

use insta::{allow_duplicates, assert_snapshot};

use super::*;
use crate::support::need;

/// Runs the cases on each library, and passes on what was said.
fn each_says(cases: &str, check: impl Fn(&str)) {
    let Some(cluster) = Cluster::start(2) else { return };
    for mpi in libraries() {
        let done = mistakes(&cluster, &mpi, cases).run().failure();
        allow_duplicates!(check(&said(&cluster, &done, "mistakes.c")));
    }
    cluster.assert_nothing_left();
}

#[test]
fn the_correct_twins_draw_no_word() {
    let Some(cluster) = Cluster::start(2) else { return };
    let cases = HARMLESS.map(|(case, _)| case).join(" ") + " roots order tags sends refused large right";
    for mpi in libraries() {
        assert_silent(mistakes(&cluster, &mpi, &cases).run());
    }
}

#[test]
fn mistakes_that_do_not_hang() {
    each_says(&HARMLESS.map(|(case, _)| case).join(" "), |text| {
        assert_snapshot!(text, @r"
    error: ranks pass different operations to MPI_Allreduce on MPI_COMM_WORLD
      [1]    MPI_Allreduce, MPI_MAX    operators  <operators>
      [0,2]  MPI_Allreduce, MPI_SUM    operators  <operators>
    error: ranks disagree on the count or datatype in MPI_Bcast on the communicator from <teams made>
      [0]  MPI_Bcast, root 0, sends 2 MPI_INT         teams  <teams>
      [1]  MPI_Bcast, root 0, receives 2 MPI_FLOAT    teams  <teams>
      [2]  MPI_Bcast, root 0, receives 2 MPI_INT      teams  <teams>
    error: ranks disagree on the count or datatype in MPI_Gatherv on MPI_COMM_WORLD
      [0]  MPI_Gatherv, root 0, sends 1 MPI_INT, receives 7 MPI_INT in all    arrays  <arrays>
      [1]  MPI_Gatherv, root 0, sends 2 MPI_INT                               arrays  <arrays>
      [2]  MPI_Gatherv, root 0, sends 3 MPI_INT                               arrays  <arrays>
    error: ranks disagree on the count or datatype in MPI_Ibcast on MPI_COMM_WORLD
      [0]  MPI_Ibcast, root 0, 4 MPI_INT               signatures  <signatures>
      [1]  MPI_Ibcast, root 0, receives 4 MPI_INT      signatures  <signatures>
      [2]  MPI_Ibcast, root 0, receives 4 MPI_FLOAT    signatures  <signatures>
    error: a deadlock on MPI_COMM_WORLD that only buffering hides
      rank 0 would wait for rank 1  MPI_Send, tag 4    buffered  <buffered>
      rank 1 would wait for rank 0  MPI_Send, tag 4    buffered  <buffered>
    error: a message on MPI_COMM_WORLD was never received
      [0]  MPI_Send, to rank 1, tag 5, 2 MPI_INT    unreceived  <unreceived>
    error: a message on MPI_COMM_WORLD was received as another type
      [0]  MPI_Send, to rank 1, tag 6, 3 of a derived type (48 bytes)      types  <types send>
      [1]  MPI_Recv, from rank 0, tag 6, 5 of a derived type (80 bytes)    types  <types receive>
    error: rank 1 changed the buffer of MPI_Send_init while it was in use
      [1]  MPI_Send_init    changed  <changed send>
      [1]  MPI_Wait         changed  <changed wait>
    error: rank 0 receives into a buffer that overlaps another in use
      [0]  MPI_Irecv    overlap  <overlap first>
      [0]  MPI_Irecv    overlap  <overlap second>
    warning: ranks 0-2 never completed 3 requests
      [0-2]  MPI_Recv_init, 3 times    leaks  <leaks request>
    warning: ranks 0-2 never freed 3 datatypes
      [0-2]  MPI_Type_vector, 3 times    leaks  <leaks type>
    ")
    });
}

#[test]
fn a_deadlock_is_told_with_its_near_miss() {
    each_says("tags", |text| {
        assert_snapshot!(text, @r"
    error: deadlock on MPI_COMM_WORLD
      rank 0 waits for rank 1  MPI_Recv, tag 7     tags  <tags first>
      rank 1 waits for rank 0  MPI_Irecv, tag 8    tags  <tags second>, in MPI_Wait at <tags wait>
      Rank 0 has sent rank 1 a message with tag 7 (<tags send>), which no receive matches.
    ")
    });
}

#[test]
fn a_ring_of_sends() {
    each_says("sends", |text| {
        assert_snapshot!(text, @r"
    error: deadlock on MPI_COMM_WORLD
      rank 0 waits for rank 1  MPI_Ssend, tag 3    sends  <sends>
      rank 1 waits for rank 2  MPI_Ssend, tag 3    sends  <sends>
      rank 2 waits for rank 0  MPI_Ssend, tag 3    sends  <sends>
    ")
    });
}

#[test]
fn collectives_in_another_order() {
    each_says("order", |text| {
        assert_snapshot!(text, @r"
    error: ranks call different collectives at the same point on MPI_COMM_WORLD
      [0]    MPI_Barrier          order  <order early>
      [1-2]  MPI_Bcast, root 1    order  <order late>
    ")
    });
}

#[test]
fn one_wrong_call_among_thousands_keeps_its_line() {
    let (sandbox, Some(mpi)) = (Sandbox::new(), Mpi::find("openmpi")) else { return };
    let job = sandbox.rankrun(["--check", "--events", "events", "-n", "3", &mpi.build("mistakes.c", &[]), "buried"]);
    let done = job.envs(mpi.env()).run().exits(1);
    assert_snapshot!(said(&sandbox, &done, "mistakes.c"), @r"
    error: ranks pass different operations to MPI_Reduce on MPI_COMM_WORLD
      [2]    MPI_Reduce, root 0, MPI_MIN    buried  <buried>
      [0-1]  MPI_Reduce, root 0, MPI_SUM    buried  <buried>
    ");
}

#[test]
fn an_error_of_the_librarys_gets_the_callers_line() {
    each_says("refused", |text| {
        assert_snapshot!(text, @r"
    error: the MPI library raised an error in MPI_Send on rank 1
      [1]  MPI_Send    refused  <refused>
    ")
    });
}

#[test]
fn a_put_outside_an_epoch() {
    let (sandbox, Some(mpi)) = (Sandbox::new(), Mpi::find("mpich")) else { return };
    let program = mpi.build("mistakes.c", &[]);
    assert_silent(sandbox.rankrun(["--check", "-n", "2", &program, "epoch", "right"]).envs(mpi.env()).run());
    let job = sandbox.rankrun(["--check", "--events", "events", "-n", "2", &program, "epoch"]);
    assert_snapshot!(said(&sandbox, &job.envs(mpi.env()).run().failure(), "mistakes.c"), @r"
    error: rank 0 calls MPI_Put outside an epoch
      [0]  MPI_Put    epoch  <epoch>
    ");
}

#[test]
fn a_skipped_gather_is_found_whether_or_not_it_hangs() {
    let Some(cluster) = Cluster::start(2) else { return };
    for (mpi, (argument, absent)) in libraries().zip([("root", 0), ("last", 2)]) {
        let done = job(&cluster, &mpi).args([&mpi.build("missing_gather.c", &[]), argument]).run().exits(1);
        assert_eq!(kinds(&cluster, &done), ["skipped_collective"]);
        done.stderr_has(&format!("rankrun: error: rank {absent} never called MPI_Gather on MPI_COMM_WORLD\n"))
            .stderr_has("MPI_Gather, root 0    collect_rows  missing_gather.c:13\n")
            .stderr_has(&format!("  [{absent}]    MPI_Finalize          main          missing_gather.c:25\n"));
    }
}

#[test]
fn wrong_groups_and_leaked_communicators() {
    let (Some(cluster), Some(mpi)) = (Cluster::start(2), Mpi::find("mpich")) else { return };
    let program = mpi.build("two_teams.c", &[]);
    assert_snapshot!(said(&cluster, &job(&cluster, &mpi).arg(&program).run().exits(1), "two_teams.c"), @r"
    error: ranks pass groups to MPI_Comm_create on MPI_COMM_WORLD that their members do not pass
      [0]    MPI_Comm_create, a group of 2 without the caller    exchange_progress  two_teams.c:18
      [1-2]  MPI_Comm_create, a group of 1 without the caller    exchange_progress  two_teams.c:18
    warning: ranks 0-2 never freed 1 communicator
      [0-2]  MPI_Comm_create    exchange_progress  two_teams.c:17
    warning: ranks 0-2 never freed 1 communicator
      [0-2]  MPI_Comm_split    main  two_teams.c:28
    warning: ranks 0-2 never freed 1 communicator
      [0-2]  MPI_Intercomm_create    main  two_teams.c:29
    warning: ranks 0-2 never freed 1 group
      [0-2]  MPI_Comm_group    exchange_progress  two_teams.c:15
    warning: ranks 0-2 never freed 1 group
      [0-2]  MPI_Comm_remote_group    exchange_progress  two_teams.c:16
    ");

    let done = cluster.rankrun(["--check", "--events", "events", "-n", "2", &program, "3000"]).envs(mpi.env()).run();
    let text = said(&cluster, &done.failure(), "two_teams.c");
    let exhausted = Regex::new(
        r"ran out of communicators in MPI_Comm_create\n.*\n.*MPI_Comm_create, 20\d\d times .*two_teams.c:17",
    );
    assert!(exhausted.unwrap().is_match(&text), "{text}");
}

#[test]
fn a_warning_leaves_the_status_alone() {
    let (sandbox, Some(mpi)) = (Sandbox::new(), Mpi::find("mpich")) else { return };
    let job = sandbox.rankrun(["--check", "--events", "events", "-n", "1", &mpi.build("mistakes.c", &[]), "leaks"]);
    assert_eq!(kinds(&sandbox, &job.envs(mpi.env()).run().success()), ["leak", "leak"]);
}

#[test]
fn spawned_ranks_are_compared_with_their_parents() {
    let Some(cluster) = Cluster::start(2) else { return };
    for mpi in ["mpich-5.0.2", "openmpi"].into_iter().filter_map(Mpi::find) {
        let done = mistakes(&cluster, &mpi, "spawn").run().exits(1);
        allow_duplicates!(assert_snapshot!(said(&cluster, &done, "mistakes.c"), @r"
        error: a message on the communicator from mistakes.c:156 was received as another type
          [2]                     MPI_Send, to rank 1 of spawned world 1, tag 13, 1 MPI_INT    spawn  <spawn send>
          [1 of spawned world 1]  MPI_Recv, from rank 2, tag 13, 1 MPI_FLOAT                   spawn  <spawn receive>
        "));
    }
}

#[test]
fn a_rank_that_cannot_be_seen_is_named_and_causes_no_finding() {
    let (sandbox, Some(mpi), Some(strace)) = (Sandbox::new(), Mpi::find("mpich"), need("strace", "strace")) else {
        return;
    };
    let program = mpi.build("mistakes.c", &[]);
    let words = [&program, "operators", "arrays", "types", "overlap", "teams", "right"];
    let job = sandbox.rankrun(["--check", "-n", "2"]).args(words).args([
        ":",
        "-n",
        "1",
        &strace,
        "-o",
        "/dev/null",
        "-e",
        "trace=none",
    ]);
    let done = job.args(words).envs(mpi.env()).run().success();
    assert_eq!(
        done.stderr,
        "rankrun: rank 2 was not checked: ptrace is forbidden, or another tool traces the program\n"
    );
}
