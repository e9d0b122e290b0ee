//! Stacks and jobs for tests, written as text.

use std::collections::BTreeMap;

use rankrun_pmi::{NodeId, WorldId};
use rankrun_protocol::Ranks;
use rankrun_protocol::evidence::{Evidence, Exception, Interface, Network};
use rankrun_protocol::stack::{Activity, CannotTrace, Frame, NoStack, RankSample, Snapshot, Source, Stack};

use super::Diagnosis;

pub fn ranks(set: &str) -> Ranks {
    Ranks::of(WorldId(0), set.parse().unwrap())
}

/// From `main:9 solve:71`, which has the outermost frame first.
pub fn frames(path: &str) -> Vec<Frame> {
    let frame = |(function, line): (&str, &str)| Frame {
        function: Some(function.to_owned()),
        source: Some(Source { file: "cg.c".to_owned(), line: line.parse().unwrap() }),
        ..Frame::default()
    };
    path.split_whitespace().filter_map(|word| word.split_once(':')).map(frame).rev().collect()
}

/// From `0-2 main:9 MPI_Recv; 3 main:7 sleep; 4 main:7; 5 ended; 6 forbidden`. A `+` marks ranks that advanced,
/// and a `?` those that are unverified.
pub fn snapshot(text: &str) -> Snapshot {
    let mut snapshot = Snapshot::default();
    for part in text.split("; ") {
        let (set, path) = part.split_once(' ').unwrap();
        let ranks = ranks(set.trim_start_matches(['+', '?']));
        let call = path.split(' ').find(|word| !word.contains(':'));
        let stack = |activity| {
            RankSample::Stack(Stack {
                frames: frames(path),
                call: call.map(str::to_owned),
                activity,
                locked_threads: Vec::new(),
            })
        };
        let sample = match call {
            Some("ended") => RankSample::Ended,
            Some("forbidden") => RankSample::NoStack(NoStack::CannotTrace(CannotTrace::Forbidden { yama: Some(2) })),
            Some("sleep" | "scanf") => stack(Activity::Sleeping),
            Some(_) => stack(Activity::Mpi),
            None => stack(Activity::Running),
        };
        if set.starts_with('+') {
            snapshot.advanced.merge(&ranks);
        }
        if set.starts_with('?') {
            snapshot.unverified.merge(&ranks);
        }
        snapshot.samples.insert(sample, ranks);
    }
    snapshot
}

pub fn diagnose(samples: &[&str]) -> Diagnosis {
    Diagnosis::new(&samples.iter().map(|text| snapshot(text)).collect::<Vec<_>>())
}

/// The diagnosis of ranks that stay where they are.
pub fn steady(sample: &str) -> Diagnosis {
    diagnose(&[sample; 3])
}

pub fn with_evidence(sample: &str, evidence: Evidence) -> Diagnosis {
    Diagnosis::new(&[snapshot(sample), Snapshot { evidence, ..snapshot(sample) }])
}

pub fn exception() -> Exception {
    Exception { summary: "KeyError: 'x'".into(), file: "cg.py".into(), line: 3 }
}

/// Two machines, at 10.0.0.1 and 10.0.0.2, that both run Docker.
pub fn networks() -> BTreeMap<NodeId, Network> {
    let interface =
        |name: &str, address: [u8; 4]| Interface { name: name.into(), address: address.into(), prefix_length: 16 };
    let network = |host: u8| Network {
        identity: format!("machine {host}"),
        interfaces: vec![interface("eth0", [10, 0, 0, host]), interface("docker0", [172, 17, 0, 1])],
    };
    [(NodeId(0), network(1)), (NodeId(1), network(2))].into()
}
