//! Fuzz targets for the messages on links and on the control socket. Each is acted on as well as decoded.

use std::sync::Arc;

use rankrun_fuzz::run;
use rankrun_link::encode;
use rankrun_pmi::{Fence, NodeId, NodeSet, RankSet, Release, WorldId};
use rankrun_protocol::Instant;
use rankrun_protocol::message::{BlockId, Down, Part, Up};
use rankrun_protocol::report::{Agent, Exit, Loss, Obstacle, Stage};
use rankrun_tree::relay::{self, Relay};
use serde::de::DeserializeOwned;

use crate::control::{self, Reply, Request};
use crate::job::event::Event;
use crate::job::{Action, Job};
use crate::plan::Plan;
use crate::render::{report, samples};

fn plan() -> Plan {
    let words = "-launcher manual -hosts a:2,b:2,c:2 --fanout 2 --fold p x".split(' ').map(Into::into);
    crate::plan::Plan::of_arguments(words.collect(), Default::default()).unwrap()
}

/// As many as can be read, one after the other.
fn messages<T: DeserializeOwned>(mut bytes: &[u8]) -> Vec<T> {
    let next = || {
        let (message, rest) = postcard::take_from_bytes(bytes).ok()?;
        bytes = rest;
        Some(message)
    };
    std::iter::from_fn(next).take(100).collect()
}

fn fence() -> Fence {
    Fence { members: vec![(WorldId(0), RankSet::from_range(0..6))], tag: String::new() }
}

/// Moves messages between the job and the root of the relay until neither has more.
fn settle(job: &mut Job, root: &mut Relay, events: &mut Vec<Event>) {
    loop {
        match (job.poll_action(), root.poll_action()) {
            (None, None) => return,
            (from_job, from_root) => {
                match from_job {
                    Some(Action::Send(message)) => root.handle_down(message),
                    Some(Action::Emit(event)) => events.push(event),
                    _ => {}
                }
                if let Some(relay::Action::Up(message)) = from_root {
                    job.handle_up(Instant::ZERO, message);
                }
            }
        }
    }
}

#[test]
fn messages_to_the_launcher() {
    let Plan { settings, nodes, world, .. } = plan();
    let settings = Arc::new(settings);
    let part = |part| Up::Part { nodes: NodeSet::from_range(0..3), part };
    let ready = |obstacles| part(Part::Ready { world: WorldId(0), obstacles });
    let ended = samples::ended("0-5", Exit::Code(1), Agent::Itself);
    let death = samples::death(samples::signal(libc::SIGSEGV), Stage::Initialized, "malloc(): corrupted\n");
    let missing = Obstacle::Program { name: "p".into(), errno: libc::ENOENT };
    let jobs = [
        vec![
            ready(Vec::new()),
            Up::Output(samples::chunk("0-1", b"a\nb")),
            part(Part::Fence { fence: fence(), data: vec!["\x01\0\0\0\x01\0\0\0\x02\0\0\0kv".into()] }),
            Up::Fetch(vec![BlockId { table: 0, index: 0 }]),
            part(Part::Ended {
                world: WorldId(0),
                fates: vec![(ended.fate, ended.ranks)],
                peaks: samples::peaks(&[("0-1", 20)]),
            }),
            Up::Done,
        ],
        vec![ready(Vec::new()), Up::Stranded { waiter: death.process, departed: death.process }, Up::Failed(death)],
        vec![Up::HandBack(NodeSet::one(NodeId(1))), ready(vec![(missing, NodeSet::one(NodeId(2)))])],
        vec![Up::Lost { node: NodeId(1), below: NodeSet::one(NodeId(2)), how: Loss::Closed }],
    ];
    run(jobs.map(|job| job.iter().flat_map(encode).collect::<Vec<_>>()), |input| {
        let mut job = Job::new(settings.clone(), nodes.clone(), world.clone(), None);
        let (mut root, mut events) = (Relay::new(None, settings.clone()), Vec::new());
        settle(&mut job, &mut root, &mut events);
        for message in messages(input.bytes) {
            root.handle_up(Instant::ZERO, NodeId(0), message);
            settle(&mut job, &mut root, &mut events);
        }
        root.handle_time(Instant::from_secs(9));
        job.handle_time(Instant::from_secs(9));
        job.conclude(Instant::from_secs(9), jiff::Timestamp::UNIX_EPOCH);
        settle(&mut job, &mut root, &mut events);
        let Some(Event::Finished(outcome)) = events.iter().find(|event| matches!(event, Event::Finished(_))) else {
            panic!("the job has no outcome");
        };
        (report::of(outcome, &job.layout).is_some(), events)
    });
}

#[test]
fn messages_to_a_proxy() {
    let Plan { settings, nodes, mut world, .. } = plan();
    let settings = Arc::new(settings);
    for segment in world.segments.iter_mut() {
        (segment.env, segment.directory) = (Vec::new(), None);
    }
    world.name = "kvs".into();
    let job = [
        Down::Adopt(nodes[1..].to_vec()),
        Down::Prepare(Arc::new(world)),
        Down::Start(WorldId(0)),
        Down::Stdin("input".into()),
        Down::Release { fence: fence(), release: Release::Whole(Vec::new()) },
        Down::Dead { world: WorldId(0), ranks: RankSet::from_range(2..4) },
        Down::Kill,
    ];
    let setup = Down::Setup { node: nodes[0].clone(), settings: settings.clone() };
    run([job.iter().flat_map(encode).collect(), encode(&setup).to_vec()], |input| {
        let mut relay = Relay::new(Some(NodeId(0)), settings.clone());
        let messages: Vec<Down> = messages(input.bytes);
        for message in &messages {
            assert_eq!(postcard::from_bytes(&encode(message)).as_ref(), Ok(message));
            if let Down::Prepare(world) = message {
                assert!(world.placement.ranks_on(NodeId(0)).is_subset(&world.ranks()));
            }
            relay.handle_down(message.clone());
        }
        std::iter::from_fn(|| relay.poll_action()).map(|action| std::mem::discriminant(&action)).collect::<Vec<_>>()
    });
}

#[test]
fn control_messages_and_job_names() {
    let request = encode(&Request::Logs { ranks: "4-7 1:0".parse().unwrap(), follow: true });
    let reply = encode(&Reply::Output(samples::chunk("0,2-3", b"text\n")));
    run([request, reply, "node1:4112".into(), "slurm:17_2".into()], |input| {
        (
            input.text().parse::<control::JobName>().ok(),
            messages::<Request>(input.bytes),
            messages::<Reply>(input.bytes),
        )
    });
}
