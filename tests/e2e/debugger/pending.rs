//! Under `--check`, `pending` lists the MPI calls that the ranks in focus have begun and not completed.

use serde_json::json;

use super::editor::session;
use super::*;
use crate::support::Mpi;

/// The table's rows, with one space between their words.
fn rows(answer: &str) -> Vec<String> {
    answer.lines().map(|line| line.split_whitespace().collect::<Vec<_>>().join(" ")).collect()
}

#[test]
fn each_call_has_its_peer_tag_and_line() {
    let (Some(cluster), Some(mpi)) = (cluster(2), Mpi::find("mpich")) else { return };
    let words = ["--check", "--gdb", "-hosts", &cluster.hosts(), "-n", "3", &mpi.build("pending.c", &["-O0"])];
    let script = "pending\nbreak pending.c:14\ncontinue\nwait\npending\nranks 2\npending\n";
    let done = cluster.rankrun(words).envs(mpi.env()).run_with_input(script);
    let answers = done.stdout.split(") pending\n").skip(1).map(|rest| rest.split("(rankrun ").next().unwrap());
    let [at_start, of_all, of_one] = &answers.map(rows).collect::<Vec<_>>()[..] else { panic!("{done}") };
    assert_eq!(*at_start, ["no pending call is on record for ranks 0-2"]);
    let of_rank_2 = [
        "rank 2 has begun MPI_Irecv, from rank 1, tag 7 main pending.c:11",
        "rank 2 has begun MPI_Issend, to rank 0, tag 9 main pending.c:12",
    ];
    for expected in of_rank_2 {
        assert!(of_one.contains(&expected.into()) && of_all.contains(&expected.into()), "{expected}: {done}");
    }
    assert!(of_all.contains(&"rank 0 has begun MPI_Ibarrier main pending.c:13".into()), "{done}");
    assert_eq!((of_all.len(), of_one.len()), (7, 2), "{done}");
    cluster.assert_nothing_left();
}

#[test]
fn without_check_it_names_that_option() {
    let Some(sandbox) = sandbox() else { return };
    let job = sandbox.rankrun(["--gdb", &compile("ticker.c", &[])]);
    converse(job, &[("pending", "started with --check"), ("print done", "[0] 0\n")]).success();
}

#[test]
fn an_editor_has_the_command_too() {
    let (Some(sandbox), Some(mpi)) = (sandbox(), Mpi::find("mpich")) else { return };
    let launch = json!({"program": mpi.build("pending.c", &["-O0"]), "ranks": 2, "options": ["--check"]});
    let Some(session) = session(&sandbox, "pending", launch) else { return };
    session.envs(mpi.env()).run().success();
}
