use super::fixtures::{layout, snapshot};
use super::*;

fn diagnose(samples: &[&str]) -> Diagnosis {
    Diagnosis::new(&samples.iter().map(|text| snapshot(text)).collect::<Vec<_>>(), &layout())
}

fn steady(sample: &str) -> Diagnosis {
    diagnose(&[sample; 3])
}

#[test]
fn each_way_to_hang_has_its_kind() {
    for (sample, kind) in [
        ("0 main:1 MPI_Gather; 1-2 main:2 MPI_Finalize", Kind::MissedCollective),
        ("0-1 main:1 MPI_Barrier; 2 main:2 MPI_Recv", Kind::MissedCollective),
        ("0-1 main:1 MPI_Barrier; 2 ended", Kind::MissedCollective),
        ("0 main:1 MPI_Bcast; 1-2 main:2 MPI_Barrier", Kind::DifferentCollectives),
        ("0 main:1 MPI_Bcast; 1-2 main:2 MPI_Bcast", Kind::DifferentCollectives),
        ("0-2 main:1 MPI_File_write_at_all", Kind::SameCollective),
        ("0 main:1 MPI_Recv; 1-2 main:2 MPI_Probe", Kind::AllReceiving),
        ("0-2 main:1 MPI_Send", Kind::AllSending),
        ("0 main:1 MPI_Wait; 1 main:2 MPI_Finalize", Kind::PartnerFinished),
        ("0 main:1 MPI_Recv; 1 main:2 MPI_Test", Kind::AllWaiting),
    ] {
        assert_eq!(steady(sample).verdict.kind, kind, "{sample}");
        assert!(kind.looks_stuck());
    }
}

#[test]
fn a_job_that_may_be_healthy_is_never_called_stuck() {
    for (samples, kind) in [
        (&["0-1 main:1 MPI_Allreduce", "0 main:1 MPI_Allreduce; 1 main:2 work:5"][..], Kind::Progress),
        (&["0-1 main:1 MPI_Send", "0-1 main:2 MPI_Recv"], Kind::Progress),
        (&["0-1 main:1 MPI_Allreduce", "+0-1 main:1 MPI_Allreduce"], Kind::Progress),
        (&["0-1 main:1 work:5", "0-1 main:1 work:6"], Kind::NobodyWaits),
        (&["0-1 main:1 work:5", "0-1 main:2 MPI_Test", "0-1 main:1 work:6"], Kind::NobodyWaits),
        (&["0 main:1 MPI_Recv; 1 main:2 sleep"; 2], Kind::OutsideMpi),
        (&["0 main:1 MPI_Recv; 1 forbidden"; 2], Kind::Unknown),
        (&["0-1 main:1 MPI_Finalize"; 2], Kind::Finalizing),
        (&["0-1 main:1 MPI_Finalize", "0-1 ended"], Kind::Unknown),
        (&[], Kind::Unknown),
    ] {
        let diagnosis = diagnose(samples);
        assert_eq!(diagnosis.verdict.kind, kind, "{samples:?}");
        assert!(!kind.looks_stuck() && !diagnosis.text(&layout()).contains("looks stuck"), "{samples:?}");
    }
}

#[test]
fn a_poll_caught_between_two_calls_is_still_a_wait() {
    let diagnosis = diagnose(&["0-1 main:4 MPI_Test", "0-1 main:4 MPI_Test", "0 main:4 MPI_Test; 1 main:4"]);
    assert_eq!(diagnosis.verdict.sentences[0], "Both ranks poll with MPI_Test at cg.c:4.");
}

#[test]
fn a_running_rank_is_placed_in_the_function_that_it_never_left() {
    let samples = [
        "0-6,8-63 main:9 solve:88 MPI_Allreduce; 7 main:9 solve:71 refine:204 split:30",
        "0-6,8-63 main:9 solve:88 MPI_Allreduce; 7 main:9 solve:71 refine:206 join:50",
    ];
    insta::assert_snapshot!(diagnose(&samples).text(&layout()), @r"
    [0-63]  main  cg.c:9
    ├─ [0-6,8-63]  solve  cg.c:88 → MPI_Allreduce
    └─ [7]         solve  cg.c:71 → refine  cg.c:206 → join  cg.c:50     running, on node2
    Ranks 0-6,8-63 wait in MPI_Allreduce at cg.c:88.
    Rank 7 has not reached it: it is still running in refine (cg.c:206).
    If rank 7 is still there when you look again, that is where the job is held up.
    ");
}

#[test]
fn a_rank_that_waits_for_input_is_said_to() {
    let sentences = steady("0 main:4 scanf; 1 main:5 MPI_Bcast").verdict.sentences;
    assert_eq!(sentences[1], "Rank 0 has not reached it: it is blocked in scanf, called from main (cg.c:4).");
}

#[test]
fn hidden_ranks_get_a_note_and_the_rest_are_reported() {
    insta::assert_snapshot!(steady("0-3 main:9 MPI_Recv; 4-11 forbidden; 12 ended").text(&layout()), @r"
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
    insta::assert_snapshot!(steady(&sample).text(&layout()), @r"
    main
    ├─ [0,2,4,6,8,10,12,14,16,18,20,22,24,26,28,30,32,34,36,38,40,... (5000 in all)]  main  cg.c:1 → MPI_Bcast
    └─ [1,3,5,7,9,11,13,15,17,19,21,23,25,27,29,31,33,35,37,39,41,... (5000 in all)]  main  cg.c:2 → MPI_Barrier
    Ranks 0,2,4,6,8,10,12,14,16,18,20,22,24,26,28,30,32,34,36,38,40,... (5000 in all) wait in MPI_Bcast at cg.c:1.
    Ranks 1,3,5,7,9,11,13,15,17,19,21,23,25,27,29,31,33,35,37,39,41,... (5000 in all) wait in MPI_Barrier at cg.c:2.
    The job looks stuck: the ranks are in different collectives.
    Every rank of a communicator must call the same ones, in the same order.
    ");
}
