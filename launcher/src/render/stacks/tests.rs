use rankrun_protocol::evidence::{ConnectionFault, Evidence};

use super::*;
use crate::analysis::fixtures::{diagnose, exception, networks, ranks, steady, with_evidence};
use crate::render::samples;

/// 64 ranks, four to a host.
fn layout() -> Layout {
    samples::layout(16, 4)
}

fn text(of: &Diagnosis) -> String {
    diagnosis(of, &layout())
}

fn meaning(of: &Diagnosis) -> String {
    verdict::sentences(&of.verdict, &layout()).join("\n")
}

#[test]
fn a_poll_caught_between_two_calls_is_still_a_wait() {
    let diagnosis = diagnose(&["0-1 main:4 MPI_Test", "0-1 main:4 MPI_Test", "0 main:4 MPI_Test; 1 main:4"]);
    assert_eq!(sentences(&diagnosis, &layout())[0], "Both ranks poll with MPI_Test at cg.c:4.");
}

#[test]
fn a_rank_that_waits_for_input_is_said_to() {
    let sentences = sentences(&steady("0 main:4 scanf; 1 main:5 MPI_Bcast"), &layout());
    assert_eq!(sentences[1], "Rank 0 has not reached it: it is blocked in scanf, called from main (cg.c:4).");
}

#[test]
fn advice_fits_the_family_of_the_call() {
    for (sample, expected) in [
        ("0 main:1 MPI_File_set_size; 1 main:2 MPI_Barrier", "collective calls on a file"),
        ("0 main:1 MPI_File_close; 1 main:2 MPI_Finalize", "the communicator that opened the file"),
        ("0 main:1 MPI_File_read_at; 1 main:2 MPI_Barrier", "the file system is slow or hung"),
        ("0 main:1 MPI_Win_fence; 1 ended", "every rank of its window"),
        ("0 main:1 MPI_Win_lock; 1 main:2 MPI_Barrier", "holds a lock on the same window"),
        ("0 main:1 MPI_Win_start; 1 main:2 MPI_Finalize", "calls MPI_Win_post"),
        ("0-1 main:1 MPI_Win_wait", "MPI_Win_complete"),
        ("0-1 main:1 MPI_Comm_accept", "the same port name"),
        ("0-1 main:1 MPI_Comm_spawn", "new ranks to call MPI_Init"),
        ("0-1 main:1 MPI_Intercomm_create", "leaders and tag"),
        ("0-1 main:1 MPI_Neighbor_alltoall", "topology"),
        ("0-1 main:1 MPI_Init", "can reach each other"),
        ("0-1 main:1 MPI_Buffer_detach", "MPI_Bsend"),
        ("0-1 main:1 MPI_Sendrecv", "names it as its source"),
    ] {
        let meaning = meaning(&steady(sample));
        assert!(meaning.contains(expected) && !meaning.contains("send or receive"), "{sample}: {meaning}");
    }
}

#[test]
fn the_network_is_suggested_only_between_hosts() {
    assert!(text(&steady("0 main:1 MPI_Send; 4 main:2 MPI_Recv")).contains("rankrun doctor -hosts node[1-16]\n"));
    assert!(!text(&steady("0 main:1 MPI_Send; 1 main:2 MPI_Recv")).contains("doctor"));
    assert!(!text(&steady("0,4 main:1 MPI_Recv")).contains("doctor"));
}

#[test]
fn evidence_takes_the_place_of_advice_on_the_program() {
    let pair = "0 main:1 MPI_Send; 4 main:2 MPI_Recv";
    let broken =
        |fault| Evidence { connections: [(fault, ranks("0"))].into(), networks: networks(), ..Evidence::default() };
    let raised = Evidence { exceptions: [(exception(), ranks("1"))].into(), ..Evidence::default() };
    let meanings = [
        with_evidence(pair, broken(ConnectionFault::Unacknowledged("10.0.0.2:1024".parse().unwrap()))),
        with_evidence(pair, broken(ConnectionFault::WrongPeer)),
        with_evidence("0 main:1 sleep; 1 main:2 MPI_Finalize", raised),
    ];
    insta::assert_snapshot!(meanings.each_ref().map(meaning).join("\n\n"), @r"
    Rank 0 on node1 sends data to node2 (10.0.0.2:1024), and none arrives.
    The job looks stuck: the network does not carry the ranks' connections.
    Look for a firewall or a wrong route between the hosts: rankrun doctor -hosts node[1-16]

    Rank 0 on node1 had a connection with the wrong process.
    The job looks stuck: node[1-2] each have the address 172.17.0.1, on docker0, so ranks connect to their own host.
    Keep Open MPI off it with -genv OMPI_MCA_btl_tcp_if_exclude lo,docker0.

    Rank 1 raised an exception at cg.py:3: KeyError: 'x'
    The job looks stuck: an exception ends only its own rank, and the others wait for it.
    Run `python -m mpi4py SCRIPT`, and an exception ends the whole job.
    ");
}

#[test]
fn a_running_rank_is_placed_in_the_function_that_it_never_left() {
    let samples = [
        "0-6,8-63 main:9 solve:88 MPI_Allreduce; 7 main:9 solve:71 refine:204 split:30",
        "0-6,8-63 main:9 solve:88 MPI_Allreduce; 7 main:9 solve:71 refine:206 join:50",
    ];
    insta::assert_snapshot!(text(&diagnose(&samples)), @r"
    [0-63]  main  cg.c:9
    ├─ [0-6,8-63]  solve  cg.c:88 → MPI_Allreduce
    └─ [7]         solve  cg.c:71 → refine  cg.c:206 → join  cg.c:50     running, on node2
    Ranks 0-6,8-63 wait in MPI_Allreduce at cg.c:88.
    Rank 7 has not reached it: it is still running in refine (cg.c:206).
    If rank 7 is still there when you look again, that is where the job is held up.
    ");
}

#[test]
fn hidden_ranks_get_a_note_and_the_rest_are_reported() {
    insta::assert_snapshot!(text(&steady("0-3 main:9 MPI_Recv; 4-11 forbidden; 12 ended")), @r"
    [0-3]  main  cg.c:9 → MPI_Recv
    Ranks 0-3 wait in MPI_Recv at cg.c:9.
    Rank 12 has ended.
    No stack for ranks 4-11 on node[2-3]: ptrace is forbidden there, since kernel.yama.ptrace_scope is 2; it must be 0 or 1.
    Without the other ranks' stacks there is no telling whether the job is stuck.
    ");
}

#[test]
fn scattered_ranks_are_cut_short() {
    let every_other =
        |first: u32| (first..10_000).step_by(2).map(|rank| rank.to_string()).collect::<Vec<_>>().join(",");
    let sample = format!("{} main:1 MPI_Bcast; {} main:2 MPI_Barrier", every_other(0), every_other(1));
    insta::assert_snapshot!(text(&steady(&sample)), @r"
    main
    ├─ [0,2,4,6,8,10,12,14,16,18,20,22,24,26,28,30,32,34,36,38,40,... (5000 in all)]  main  cg.c:1 → MPI_Bcast
    └─ [1,3,5,7,9,11,13,15,17,19,21,23,25,27,29,31,33,35,37,39,41,... (5000 in all)]  main  cg.c:2 → MPI_Barrier
    Ranks 0,2,4,6,8,10,12,14,16,18,20,22,24,26,28,30,32,34,36,38,40,... (5000 in all) wait in MPI_Bcast at cg.c:1.
    Ranks 1,3,5,7,9,11,13,15,17,19,21,23,25,27,29,31,33,35,37,39,41,... (5000 in all) wait in MPI_Barrier at cg.c:2.
    The job looks stuck: the ranks are in different collectives.
    Every rank of a communicator must call the same ones, in the same order.
    Run with --check to see peers and tags, and the mistake itself.
    ");
}
