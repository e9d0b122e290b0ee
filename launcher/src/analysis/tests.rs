use std::collections::BTreeSet;

use rankrun_pmi::NodeId;
use rankrun_protocol::evidence::ConnectionFault;

use super::family::Family;
use super::fixtures::{diagnose, exception, networks, ranks, steady, with_evidence};
use super::*;

#[test]
fn each_way_to_hang_has_its_verdict() {
    let families = |families: &[Family]| BTreeSet::from_iter(families.iter().copied());
    let missed = |call: &str, absent, instead| Verdict::MissedCollective {
        call: call.into(),
        absent: ranks(absent),
        instead: families(instead),
    };
    for (sample, verdict) in [
        ("0 main:1 MPI_Gather; 1-2 main:2 MPI_Finalize", missed("MPI_Gather", "1-2", &[])),
        ("0-1 main:1 MPI_Barrier; 2 main:2 MPI_Recv", missed("MPI_Barrier", "2", &[Family::Receive])),
        ("0-1 main:1 MPI_Win_fence; 2 ended", missed("MPI_Win_fence", "2", &[])),
        ("0 main:1 MPI_Init; 1 ended", missed("MPI_Init", "1", &[])),
        (
            "0 main:1 MPI_File_set_size; 1-2 main:2 MPI_Barrier",
            Verdict::DifferentCollectives { families: families(&[Family::Collective, Family::File]) },
        ),
        ("0 main:1 MPI_Bcast; 1-2 main:2 MPI_Bcast", Verdict::DifferentPaths { call: "MPI_Bcast".into() }),
        ("0-2 main:1 MPI_File_write_at_all", Verdict::SameCollective { call: "MPI_File_write_at_all".into() }),
        ("0 main:1 MPI_Recv; 1-2 main:2 MPI_Probe", Verdict::AllReceiving),
        ("0-2 main:1 MPI_Send", Verdict::AllSending),
        (
            "0 main:1 MPI_Wait; 1 main:2 MPI_Finalize",
            Verdict::PartnerFinished { families: families(&[Family::Request]) },
        ),
        (
            "0 main:1 MPI_Recv; 1 main:2 MPI_Test",
            Verdict::AllWaiting { families: families(&[Family::Receive, Family::Request]) },
        ),
        (
            "0 main:1 MPI_Comm_accept; 1 main:2 MPI_Comm_connect",
            Verdict::AllWaiting { families: families(&[Family::Connect]) },
        ),
        (
            "0 main:1 MPI_Comm_spawn; 1 main:2 MPI_Init",
            Verdict::AllWaiting { families: families(&[Family::Spawn, Family::Init]) },
        ),
    ] {
        assert_eq!(steady(sample).verdict, verdict, "{sample}");
        assert!(verdict.looks_stuck());
    }
}

#[test]
fn a_job_that_may_be_healthy_is_never_called_stuck() {
    let progress = |moving| Verdict::Progress { moving: ranks(moving) };
    for (samples, verdict) in [
        (&["0-1 main:1 MPI_Allreduce", "0 main:1 MPI_Allreduce; 1 main:2 work:5"][..], progress("1")),
        (&["0-1 main:1 MPI_Send", "0-1 main:2 MPI_Recv"], progress("0-1")),
        (&["0-1 main:1 MPI_Allreduce", "+0-1 main:1 MPI_Allreduce"], progress("0-1")),
        (&["0-1 main:1 work:5", "0-1 main:1 work:6"], Verdict::NobodyWaits),
        (&["0-1 main:1 work:5", "0-1 main:2 MPI_Test", "0-1 main:1 work:6"], Verdict::NobodyWaits),
        (&["0 main:1 MPI_Recv; 1 main:2 sleep"; 2], Verdict::OutsideMpi { outside: ranks("1"), polled_for: None }),
        (
            &["0 main:1 MPI_Finalize; 1 main:2 sleep"; 2],
            Verdict::OutsideMpi { outside: ranks("1"), polled_for: Some(ranks("0")) },
        ),
        (
            &["0 main:1 MPI_File_write; 1 main:2 MPI_Barrier"; 2],
            Verdict::IndependentCall { ranks: ranks("0"), family: Family::FileSystem },
        ),
        (&["0 main:1 MPI_Recv; 1 forbidden"; 2], Verdict::Unknown { some_wait: true }),
        (&["0-1 main:1 MPI_Finalize"; 2], Verdict::Finalizing),
        (&["0-1 main:1 MPI_Finalize", "0-1 ended"], Verdict::Unknown { some_wait: false }),
        (&[], Verdict::Unknown { some_wait: false }),
    ] {
        assert_eq!(diagnose(samples).verdict, verdict, "{samples:?}");
        assert!(!verdict.looks_stuck());
    }
}

#[test]
fn an_exception_is_the_cause_only_if_its_rank_has_finished_and_others_wait() {
    let verdict = |sample| {
        let evidence = Evidence { exceptions: [(exception(), ranks("1"))].into(), ..Evidence::default() };
        with_evidence(sample, evidence).verdict
    };
    let blamed = Verdict::Exception { raised: vec![(ranks("1"), exception())] };
    assert_eq!(verdict("0 main:1 sleep; 1 main:2 MPI_Finalize"), blamed);
    assert_eq!(verdict("0 main:1 MPI_Recv; 1 ended"), blamed);
    assert_eq!(verdict("0-1 main:1 MPI_Recv"), Verdict::AllReceiving);
    assert!(!verdict("0 main:1 write:3; 1 main:2 MPI_Finalize").looks_stuck());
}

#[test]
fn the_network_is_blamed_only_for_connections_between_the_jobs_hosts() {
    let fault_of = |sample, fault| {
        let evidence =
            Evidence { connections: [(fault, ranks("0"))].into(), networks: networks(), ..Evidence::default() };
        if let Verdict::Network(fault) = with_evidence(sample, evidence).verdict { Some(fault) } else { None }
    };
    let pair = "0 main:1 MPI_Send; 4 main:2 MPI_Recv";
    let unanswered = |peer: &str| ConnectionFault::Unanswered(peer.parse().unwrap());
    let firewall = fault_of(pair, unanswered("10.0.0.2:1024")).unwrap();
    assert_eq!((firewall.connections[0].to, firewall.duplicate), (Some(NodeId(1)), None));
    for fault in [ConnectionFault::WrongPeer, ConnectionFault::Failed("172.17.0.1:1024".parse().ok())] {
        assert_eq!(fault_of(pair, fault).unwrap().duplicate.unwrap().address.to_string(), "172.17.0.1");
    }
    assert_eq!(fault_of(pair, unanswered("192.0.2.9:27000")), None);
    assert_eq!(fault_of("0 main:1 connect:2; 4 main:2 MPI_Recv", unanswered("10.0.0.2:1024")), None);
}
