//! Stacks and jobs for tests, written as text.

use rankrun_pmi::WorldId;
use rankrun_protocol::Ranks;
use rankrun_protocol::stack::{Activity, Frame, Hidden, Sight, Snapshot, Source, Stack};

use crate::job::layout::Layout;

pub fn ranks(set: &str) -> Ranks {
    Ranks::of(WorldId(0), set.parse().unwrap())
}

/// From `main:9 solve:71`.
pub fn frames(path: &str) -> Vec<Frame> {
    let frame = |(function, line): (&str, &str)| Frame {
        function: Some(function.to_owned()),
        source: Some(Source { file: "cg.c".to_owned(), line: line.parse().unwrap() }),
        ..Frame::default()
    };
    path.split_whitespace().filter_map(|word| word.split_once(':')).map(frame).collect()
}

/// From `0-2 main:9 MPI_Recv; 3 main:7 sleep; 4 main:7; 5 ended; 6 forbidden`. A `+` marks ranks that advanced.
pub fn snapshot(text: &str) -> Snapshot {
    let mut snapshot = Snapshot::default();
    for part in text.split("; ") {
        let (set, path) = part.split_once(' ').unwrap();
        let ranks = ranks(set.trim_start_matches('+'));
        let call = path.split(' ').find(|word| !word.contains(':'));
        let stack = |activity| Sight::Stack(Stack { frames: frames(path), call: call.map(str::to_owned), activity });
        let sight = match call {
            Some("ended") => Sight::Ended,
            Some("forbidden") => Sight::Hidden(Hidden::Forbidden { yama: Some(2) }),
            Some("sleep" | "scanf") => stack(Activity::Sleeping),
            Some(_) => stack(Activity::Mpi),
            None => stack(Activity::Running),
        };
        if set.starts_with('+') {
            snapshot.advanced.merge(&ranks);
        }
        snapshot.sights.insert(sight, ranks);
    }
    snapshot
}

/// 64 ranks, four to a host.
pub fn layout() -> Layout {
    crate::render::samples::layout(16, 4)
}
