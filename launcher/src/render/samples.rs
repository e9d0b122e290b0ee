//! Made-up jobs and events for the console's tests.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use jiff::Timestamp;
use rankrun_pmi::{NodeId, NodeSet, Process, Rank, WorldId};
use rankrun_protocol::Pid;
use rankrun_protocol::Problem;
use rankrun_protocol::Ranks;
use rankrun_protocol::calls::{MpiSite, Unobserved};
use rankrun_protocol::check::{Arguments, Direction, Involved, Mistake, MistakeKind, Origin, Tag};
use rankrun_protocol::memory::{Peaks, Reading};
use rankrun_protocol::note::HostNote;
use rankrun_protocol::profile::{Flow, Profile, RankProfile, SiteTimes};
use rankrun_protocol::report::{Agent, Chunk, Exit, Failure, FailureKind, Fate, Obstacle, Stage, Stream};
use rankrun_protocol::spec::{NodeSpec, WorldSpec};
use rankrun_protocol::stack::{Frame, Source};
use rankrun_protocol::transport::Host;

use crate::analysis::finding::{Finding, Trigger};
use crate::analysis::memory::Usage;
use crate::analysis::summary::Summary;
use crate::analysis::{Diagnosis, fixtures};
use crate::job::event::{Cause, Ended, Event, Launch, Loss, Note, Outcome};
use crate::job::layout::Layout;
use crate::render::json::{self, JobRecord};

const NOON: Timestamp = Timestamp::constant(1_782_907_200, 0);

/// Hosts `node1`, `node2`... with `each` consecutive ranks on every one.
pub fn layout(hosts: u32, each: u32) -> Layout {
    let node = |id| NodeSpec {
        id: NodeId(id),
        host: Host::named(format!("node{}", id + 1)),
        local: false,
        inherits_environment: false,
        binding: None,
    };
    let world = WorldSpec {
        id: WorldId(0),
        name: "kvs".into(),
        parent: None,
        parent_link: None,
        placement: (0..hosts * each).map(|rank| NodeId(rank / each)).collect(),
        segments: Vec::new(),
        preput: Vec::new(),
    };
    Layout { nodes: (0..hosts).map(node).collect(), worlds: vec![Arc::new(world)], ..Layout::default() }
}

pub fn chunk(ranks: &str, data: &[u8]) -> Chunk {
    let (ranks, data) = (ranks.parse().unwrap(), Bytes::copy_from_slice(data));
    Chunk { world: WorldId(0), ranks, stream: Stream::Stdout, continues: false, data }
}

pub fn signal(number: i32) -> Exit {
    Exit::Signal { number, core_dumped: false }
}

pub fn ended(ranks: &str, exit: Exit, by: Agent) -> Ended {
    Ended { world: WorldId(0), ranks: ranks.parse().unwrap(), fate: Fate { exit, stage: Stage::Initialized, by } }
}

/// A failure of rank 2.
pub fn failure(kind: FailureKind, output: &str) -> Failure {
    Failure {
        process: Process { world: WorldId(0), rank: Rank(2) },
        pid: Pid::from_raw(4112),
        after: Duration::from_millis(420),
        kind,
        last_output: output.to_owned().into(),
        out_of_memory: None,
        peak_memory: 0,
        host: Box::default(),
        backtrace: None,
    }
}

pub fn death(exit: Exit, stage: Stage, output: &str) -> Failure {
    failure(FailureKind::Ended { exit, stage }, output)
}

pub fn outcome(cause: Cause, ended: Vec<Ended>) -> Outcome {
    Outcome {
        status: if cause == Cause::Deadlock { 1 } else { 255 },
        cause: Some(cause),
        first_failure: None,
        ended,
        elapsed: Duration::from_secs(1),
        ended_at: NOON,
    }
}

/// Sets of ranks, each with its peak in megabytes.
pub fn peaks(sizes: &[(&str, u64)]) -> Peaks {
    let mut peaks = Peaks::default();
    for (ranks, megabytes) in sizes {
        peaks.insert(&Ranks::of(WorldId(0), ranks.parse().unwrap()), megabytes << 20);
    }
    peaks
}

/// A job of 100 s with four ranks on each node. Each rank works for its number of `seconds`, and waits for the rest.
pub fn summary(seconds: &[u64]) -> Summary {
    let (size, span, mut profile) = (seconds.len() as u32, Duration::from_secs(100), Profile::default());
    let frame = |text| fixtures::frames(text).remove(0);
    for (number, &busy) in (0..).zip(seconds) {
        let in_mpi = span - Duration::from_secs(busy);
        let site = MpiSite { call: "MPI_Allreduce".into(), frame: frame("solve:88") };
        let rank = RankProfile {
            process: Process { world: WorldId(0), rank: Rank(number) },
            node: NodeId(number / 4),
            span,
            in_mpi,
            sites: vec![(site, SiteTimes { ranks: 1, calls: 500, time: in_mpi, longest: in_mpi })],
            busy_in: Some(frame("refine:204")),
        };
        profile.merge(Profile::of_rank(rank, size, (number == 0).then_some((1, Flow { messages: 10, bytes: 8000 }))));
    }
    Summary::of(profile, size, NodeSet::default(), Peaks::default())
}

pub fn launch() -> Launch {
    Launch { at: NOON, host: "login1".into(), pid: 4100, slurm_job: Some("77".into()) }
}

fn memory() -> Usage {
    let mut usage = Usage { peaks: peaks(&[("0-6", 100), ("7", 400)]), ..Usage::default() };
    usage
        .timeline
        .push(Duration::from_secs(1), Reading::of_rank(Process { world: WorldId(0), rank: Rank(7) }, 1 << 20));
    usage
}

fn nodes(text: &str) -> NodeSet {
    text.parse().unwrap()
}

/// One of each cause.
pub fn causes() -> Vec<Cause> {
    let refused = Problem { problem: "connection refused".into(), remedy: "Check that sshd runs.".into() };
    let garbage =
        FailureKind::BadPmi(Problem { problem: "it sent \"hello\" on PMI_FD".into(), remedy: "Do not.".into() });
    let unrunnable = Obstacle::Program { name: "./script".into(), errno: libc::ENOEXEC };
    vec![
        Cause::Unreachable(vec![(nodes("1-3"), refused)]),
        Cause::NotReady(vec![
            (nodes("0,2"), Obstacle::Directory { path: "/scratch/run".into(), errno: libc::ENOENT }),
            (nodes("1"), Obstacle::Program { name: "solver".into(), errno: libc::ENOENT }),
        ]),
        Cause::Rank(death(signal(libc::SIGSEGV), Stage::Initialized, "building team 1\n")),
        Cause::Rank(failure(FailureKind::Aborted { code: 3, message: "no input".into() }, "")),
        Cause::Rank(failure(garbage, "")),
        Cause::Rank(failure(FailureKind::NotStarted(unrunnable), "")),
        Cause::Deserted {
            failure: death(Exit::Code(0), Stage::Initialized, ""),
            waiting: Some(Process { world: WorldId(0), rank: Rank(0) }),
        },
        Cause::ProxyLost { node: NodeId(1), below: nodes("2-3"), how: Loss::Closed },
        Cause::ProxyLost { node: NodeId(3), below: NodeSet::new(), how: Loss::Silent(Duration::from_secs(600)) },
        Cause::TimedOut(Duration::from_secs(30)),
        Cause::Signalled { signal: libc::SIGTERM, killed_by_us: false },
        Cause::ReaderGone,
        Cause::Other(Problem {
            problem: "cannot write to stdout: No space left on device".into(),
            remedy: String::new(),
        }),
    ]
}

/// The record of a job of four hosts with two ranks each.
pub fn job_record(events: impl IntoIterator<Item = Event>) -> JobRecord {
    let mut record = JobRecord::default();
    for event in events {
        record.add(json::typed_line(&event, &layout(4, 2), Duration::from_secs(2)));
    }
    record
}

/// Two ranks wait for each other, and one has been sent a message with the wrong tag.
pub fn deadlock() -> Mistake {
    let call = |name: &str, line, [rank, peer]: [&str; 2], direction, tag| {
        let source = Some(Source { file: "halo.c".into(), line });
        let site = MpiSite {
            call: name.into(),
            frame: Frame { function: Some("exchange".into()), source, ..Frame::default() },
        };
        let arguments = Arguments {
            communicator: Some(Origin::World),
            direction: Some(direction),
            tag: Some(Tag::Is(tag)),
            awaited_in: (direction == Direction::From).then(|| site.clone()),
            ..Arguments::default()
        };
        Involved { arguments, peers: fixtures::ranks(peer), ..Involved::new(fixtures::ranks(rank), site) }
    };
    let calls = vec![
        call("MPI_Recv", 31, ["0", "1"], Direction::From, 7),
        call("MPI_Recv", 35, ["1", "0"], Direction::From, 8),
    ];
    let near_misses = vec![Involved { count: Some(1), ..call("MPI_Send", 29, ["0", "1"], Direction::To, 7) }];
    Mistake { near_misses, ..Mistake::new(MistakeKind::Deadlock, calls) }
}

/// One of each event, and an ending for each cause.
pub fn events() -> Vec<Event> {
    let (node, stuck) = (NodeId(1), fixtures::snapshot("0-7 main:9 MPI_Recv"));
    let mut summary = summary(&[15, 90]);
    summary.profile.unobserved.insert(Unobserved::NoSharedMpi, fixtures::ranks("2-7"));
    let mut events = vec![
        Event::Launched(launch()),
        Event::WaitingFor(nodes("1-3")),
        Event::Started(WorldId(0)),
        Event::Output(chunk("0-3", b"a \"line\"\n")),
        Event::Output(Chunk { stream: Stream::Stderr, continues: true, ..chunk("1", b"\xff\xfe") }),
        Event::HostText { node, text: "Welcome\n".into() },
        Event::Log { node, record: "DEBUG ranks started".into() },
        Event::Ended(ended("0-1", Exit::Code(0), Agent::Itself)),
        Event::Ended(ended("3", signal(libc::SIGTERM), Agent::User)),
        Event::Survived(death(Exit::Code(1), Stage::Initialized, "")),
        Event::SpawnFailed { asker: Process { world: WorldId(0), rank: Rank(2) }, cause: causes().remove(0) },
        Event::Forwarded { signal: libc::SIGINT },
        Event::Forwarded { signal: libc::SIGUSR1 },
        Event::Silent { node, silence: Duration::from_secs(15) },
        Event::Heard { node },
        Event::Note(Note::Host(node, HostNote::StdinUnread { ranks: "2-3".parse().unwrap(), bytes: 64 << 20 })),
        Event::Diagnosed(Finding { trigger: Trigger::Timeout, diagnosis: Diagnosis::new(&[stuck]) }),
        Event::Found(Box::new(deadlock())),
        Event::Memory(memory()),
        Event::Summary(Box::new(summary)),
        Event::Finished(Outcome {
            status: 0,
            cause: None,
            first_failure: None,
            ended: Vec::new(),
            elapsed: Duration::from_secs(1),
            ended_at: NOON,
        }),
    ];
    let stopped = || vec![ended("0-1", signal(libc::SIGKILL), Agent::Rankrun)];
    events.extend(
        causes()
            .into_iter()
            .chain([Cause::Hung(Duration::from_secs(60)), Cause::Deadlock])
            .map(|cause| Event::Finished(outcome(cause, stopped()))),
    );
    events
}
