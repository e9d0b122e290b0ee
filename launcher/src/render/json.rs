//! `--events`: the job as JSON Lines. docs/events.md describes the format.
//!
//! The types here are the format. They repeat the job's own, so that a rename there changes nothing
//! here; fields and kinds may be added within a version, but none may change or go.

use std::time::Duration;

use rankrun_pmi::{NodeSet, Process, WorldId};
use rankrun_protocol::Problem;
use rankrun_protocol::report::{Agent, Exit, Failure, FailureKind, OutOfMemory, Stage, Stream};
use serde::Serialize;

use super::report;
use crate::job::event::{Cause, Ended, Event, Loss};
use crate::job::layout::Layout;

const VERSION: u32 = 1;

#[derive(Serialize)]
struct Line<'a> {
    version: u32,
    time: f64,
    #[serde(flatten)]
    event: Record<'a>,
}

#[derive(Serialize)]
#[serde(tag = "event", rename_all = "snake_case")]
enum Record<'a> {
    Waiting {
        hosts: Vec<&'a str>,
    },
    Started {
        world: u32,
        size: u32,
        placement: Vec<Placed<'a>>,
    },
    Output {
        world: u32,
        ranks: String,
        stream: &'static str,
        continues: bool,
        #[serde(flatten)]
        data: Data<'a>,
    },
    HostText {
        host: &'a str,
        #[serde(flatten)]
        data: Data<'a>,
    },
    Log {
        host: &'a str,
        text: &'a str,
    },
    Ended(End),
    Survived {
        failure: Failed<'a>,
    },
    SpawnFailed {
        world: u32,
        rank: u32,
        cause: Why<'a>,
    },
    Forwarded {
        signal: i32,
    },
    Silent {
        host: &'a str,
        seconds: f64,
    },
    Heard {
        host: &'a str,
    },
    Diagnosis(serde_json::Value),
    Note {
        host: Option<&'a str>,
        text: &'a str,
    },
    Finished {
        status: u8,
        cause: Option<Why<'a>>,
        report: Option<String>,
        ended: Vec<End>,
    },
}

#[derive(Serialize)]
struct Placed<'a> {
    host: &'a str,
    ranks: String,
}

#[derive(Serialize)]
#[serde(rename_all = "snake_case")]
enum Data<'a> {
    Text(&'a str),
    Base64(String),
}

#[derive(Serialize)]
struct End {
    world: u32,
    ranks: String,
    #[serde(flatten)]
    status: Status,
    stage: &'static str,
    by: &'static str,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Status {
    Code { code: u8 },
    Signal { signal: i32, core_dumped: bool },
}

#[derive(Serialize)]
struct Who<'a> {
    world: u32,
    rank: u32,
    host: &'a str,
}

#[derive(Serialize)]
struct Failed<'a> {
    #[serde(flatten)]
    who: Who<'a>,
    pid: i32,
    seconds: f64,
    #[serde(flatten)]
    how: How<'a>,
    last_output: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    out_of_memory: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    stack: Option<serde_json::Value>,
}

#[derive(Serialize)]
#[serde(tag = "how", rename_all = "snake_case")]
enum How<'a> {
    Ended {
        #[serde(flatten)]
        status: Status,
        stage: &'static str,
    },
    Aborted {
        code: i32,
        message: &'a str,
    },
    BadPmi {
        problem: &'a str,
    },
    NotStarted {
        problem: String,
    },
}

#[derive(Serialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
enum Why<'a> {
    Unreachable { problems: Vec<Trouble<'a>> },
    NotReady { problems: Vec<Trouble<'a>> },
    Rank { failure: Failed<'a> },
    Deserted { failure: Failed<'a>, waiting: Option<Who<'a>> },
    HostLost { host: &'a str, link: &'static str, below: Vec<&'a str> },
    Timeout { seconds: f64 },
    Hang { seconds: f64 },
    Signal { signal: i32 },
    ReaderGone,
    Other { problem: &'a str },
}

#[derive(Serialize)]
struct Trouble<'a> {
    hosts: Vec<&'a str>,
    problem: String,
}

pub fn line(event: &Event, layout: &Layout, elapsed: Duration) -> Vec<u8> {
    let line = Line { version: VERSION, time: seconds(elapsed), event: record(event, layout) };
    let mut text = serde_json::to_vec(&line).expect("these types have only string keys");
    text.push(b'\n');
    text
}

fn record<'a>(event: &'a Event, layout: &'a Layout) -> Record<'a> {
    match event {
        Event::WaitingFor(nodes) => Record::Waiting { hosts: hosts(nodes, layout) },
        Event::Started(world) => started(*world, layout),
        Event::Output(chunk) => Record::Output {
            world: chunk.world.0,
            ranks: chunk.ranks.to_string(),
            stream: match chunk.stream {
                Stream::Stdout => "stdout",
                Stream::Stderr => "stderr",
            },
            continues: chunk.continues,
            data: data(&chunk.data),
        },
        Event::HostText { node, text } => Record::HostText { host: layout.host(*node), data: data(text) },
        Event::Log { node, record } => Record::Log { host: layout.host(*node), text: record },
        Event::Ended(ended) => Record::Ended(end(ended)),
        Event::Survived(failure) => Record::Survived { failure: failed(failure, layout) },
        Event::SpawnFailed { asker, cause } => {
            Record::SpawnFailed { world: asker.world.0, rank: asker.rank.0, cause: why(cause, layout) }
        }
        Event::Forwarded { signal } => Record::Forwarded { signal: *signal },
        Event::Silent { node, silence } => Record::Silent { host: layout.host(*node), seconds: seconds(*silence) },
        Event::Heard { node } => Record::Heard { host: layout.host(*node) },
        Event::Diagnosed(finding) => Record::Diagnosis(finding.to_json(layout)),
        Event::Note { node, text } => Record::Note { host: node.map(|node| layout.host(node)), text },
        Event::Finished(outcome) => Record::Finished {
            status: outcome.status,
            cause: outcome.cause.as_ref().map(|cause| why(cause, layout)),
            report: report::of(outcome, layout),
            ended: outcome.ended.iter().map(end).collect(),
        },
    }
}

fn started(id: WorldId, layout: &Layout) -> Record<'_> {
    let placement = layout.world(id).map(|world| world.placement.clone()).unwrap_or_default();
    let placed = |node| Placed { host: layout.host(node), ranks: placement.ranks_on(node).to_string() };
    Record::Started { world: id.0, size: placement.size(), placement: placement.nodes().iter().map(placed).collect() }
}

fn why<'a>(cause: &'a Cause, layout: &'a Layout) -> Why<'a> {
    let trouble = |nodes, problem| Trouble { hosts: hosts(nodes, layout), problem };
    match cause {
        Cause::Unreachable(groups) => Why::Unreachable {
            problems: groups.iter().map(|(nodes, error)| trouble(nodes, error.problem.clone())).collect(),
        },
        Cause::NotReady(groups) => Why::NotReady {
            problems: groups.iter().map(|(nodes, obstacle)| trouble(nodes, report::explain(obstacle).0)).collect(),
        },
        Cause::Rank(failure) => Why::Rank { failure: failed(failure, layout) },
        Cause::Deserted { failure, waiting } => {
            Why::Deserted { failure: failed(failure, layout), waiting: waiting.map(|process| who(process, layout)) }
        }
        Cause::ProxyLost { node, below, how } => Why::HostLost {
            host: layout.host(*node),
            link: match how {
                Loss::Closed => "closed",
                Loss::Silent(_) => "silent",
                Loss::Garbled(_) => "garbled",
            },
            below: hosts(&below.difference(&NodeSet::one(*node)), layout),
        },
        Cause::TimedOut(limit) => Why::Timeout { seconds: seconds(*limit) },
        Cause::Hung(limit) => Why::Hang { seconds: seconds(*limit) },
        Cause::Signalled { signal, .. } => Why::Signal { signal: *signal },
        Cause::ReaderGone => Why::ReaderGone,
        Cause::Other(Problem { problem, .. }) => Why::Other { problem },
    }
}

fn failed<'a>(failure: &'a Failure, layout: &'a Layout) -> Failed<'a> {
    Failed {
        who: who(failure.process, layout),
        pid: failure.pid.as_raw(),
        seconds: seconds(failure.after),
        how: match &failure.kind {
            FailureKind::Ended { exit, stage } => How::Ended { status: status(*exit), stage: stage_name(*stage) },
            FailureKind::Aborted { code, message } => How::Aborted { code: *code, message },
            FailureKind::BadPmi(Problem { problem, .. }) => How::BadPmi { problem },
            FailureKind::NotStarted(obstacle) => How::NotStarted { problem: report::explain(obstacle).0 },
        },
        last_output: String::from_utf8_lossy(&failure.last_output).into_owned(),
        out_of_memory: failure.out_of_memory.as_ref().map(|evidence| match evidence {
            OutOfMemory::Logged(_) => "logged",
            OutOfMemory::Counted { .. } => "counted",
        }),
        stack: failure.backtrace.as_ref().and_then(crate::analysis::json::crash),
    }
}

fn end(ended: &Ended) -> End {
    End {
        world: ended.world.0,
        ranks: ended.ranks.to_string(),
        status: status(ended.fate.exit),
        stage: stage_name(ended.fate.stage),
        by: match ended.fate.by {
            Agent::Itself => "itself",
            Agent::User => "user",
            Agent::Rankrun => "rankrun",
        },
    }
}

fn who(process: Process, layout: &Layout) -> Who<'_> {
    Who { world: process.world.0, rank: process.rank.0, host: layout.host_of(process) }
}

fn status(exit: Exit) -> Status {
    match exit {
        Exit::Code(code) => Status::Code { code },
        Exit::Signal { number, core_dumped } => Status::Signal { signal: number, core_dumped },
    }
}

fn stage_name(stage: Stage) -> &'static str {
    match stage {
        Stage::Silent => "no_mpi",
        Stage::Initialized => "initialized",
        Stage::Finalized => "finalized",
    }
}

fn data(bytes: &[u8]) -> Data<'_> {
    str::from_utf8(bytes).map_or_else(|_| Data::Base64(data_encoding::BASE64.encode(bytes)), Data::Text)
}

fn hosts<'a>(nodes: &NodeSet, layout: &'a Layout) -> Vec<&'a str> {
    nodes.iter().map(|node| layout.host(node)).collect()
}

fn seconds(time: Duration) -> f64 {
    time.as_micros() as f64 / 1e6
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::super::samples;
    use super::*;

    /// Whether `now` has every field of `then`, unchanged. Prose is for people, and may be reworded.
    fn keeps(then: &Value, now: &Value) -> bool {
        match (then, now) {
            (Value::Object(then), Value::Object(now)) => then.iter().all(|(key, value)| {
                now.get(key).is_some_and(|now| ["report", "problem"].contains(&key.as_str()) || keeps(value, now))
            }),
            (Value::Array(then), Value::Array(now)) => {
                then.len() == now.len() && then.iter().zip(now).all(|(then, now)| keeps(then, now))
            }
            _ => then == now,
        }
    }

    #[test]
    fn version_1_is_still_written() {
        let layout = samples::layout(4, 2);
        let lines = samples::events().into_iter().map(|event| line(&event, &layout, Duration::from_millis(1250)));
        let now: Vec<Value> = lines.map(|line| serde_json::from_slice(&line).unwrap()).collect();
        for then in include_str!("events-v1.jsonl").lines() {
            assert!(
                now.iter().any(|now| keeps(&serde_json::from_str(then).unwrap(), now)),
                "no longer written: {then}"
            );
        }
    }

    #[test]
    fn the_manual_has_every_name() {
        fn names(value: &Value) -> Vec<&str> {
            let tags =
                ["event", "kind", "how", "stage", "by", "link"].into_iter().filter_map(|tag| value[tag].as_str());
            match value {
                Value::Object(fields) => {
                    let within =
                        fields.iter().filter(|(name, _)| *name != "stacks").flat_map(|(_, value)| names(value));
                    fields.keys().map(String::as_str).chain(tags).chain(within).collect()
                }
                Value::Array(items) => items.iter().flat_map(names).collect(),
                _ => Vec::new(),
            }
        }
        for event in samples::events() {
            let value = serde_json::from_slice(&line(&event, &samples::layout(4, 2), Duration::ZERO)).unwrap();
            for name in names(&value) {
                assert!(include_str!("../../../docs/events.md").contains(&format!("`{name}`")), "{name}");
            }
        }
    }
}
