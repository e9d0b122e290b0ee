//! Writes a job's events as JSON Lines, for `--events`, and reads them back.

mod finding;
mod job_record;
mod launch;
mod memory;
pub mod record;
mod restore;
mod stacks;
mod summary;
#[cfg(test)]
mod tests;
pub mod top;

use std::time::Duration;

use rankrun_pmi::{NodeId, NodeSet, Process, WorldId};
use rankrun_protocol::memory::Limit;
use rankrun_protocol::report::{Agent, Exit, Failure, FailureKind, OutOfMemory, Stage, Stream};
use rankrun_protocol::stack::Backtrace;

pub use self::job_record::{Finish, JobRecord, span};
use self::record::{Data, HostProblem, How, Line, Link, Placed, Status, VERSION, Who};
pub use self::restore::{first_world_from, frame_from, rank_from, ranks_from, ranks_from_typed};
use self::stacks::stacks;
use super::{notice, obstacle, report};
use crate::analysis::Diagnosis;
use crate::analysis::failure::caught_signal;
use crate::job::event::{Cause, Ended, Event, Loss, Note};
use crate::job::layout::Layout;

#[derive(Debug, thiserror::Error)]
pub enum ReadError {
    #[error("it is not an event of rankrun's: {0}")]
    Malformed(#[from] serde_json::Error),
    #[error("it has version {0} of the format, and this rankrun reads version {VERSION}")]
    Version(u32),
}

/// The line ends with its newline.
pub fn line(event: &Event, layout: &Layout, elapsed: Duration) -> Vec<u8> {
    text_of(&typed_line(event, layout, elapsed))
}

pub fn typed_line(event: &Event, layout: &Layout, elapsed: Duration) -> Line {
    Line { version: VERSION, time: seconds(elapsed), event: record(event, layout) }
}

fn text_of(line: &Line) -> Vec<u8> {
    let mut text = serde_json::to_vec(line).expect("these types have only string keys");
    text.push(b'\n');
    text
}

/// What `rankrun stacks --json` prints. The line ends with its newline.
pub fn stacks_line(diagnosis: &Diagnosis, layout: &Layout) -> String {
    serde_json::to_string(&stacks(diagnosis, layout)).expect("these types have only string keys") + "\n"
}

/// Reads one line that any release has written in this version of the format.
pub fn read(text: &[u8]) -> Result<Line, ReadError> {
    #[derive(serde::Deserialize)]
    struct Versioned {
        version: u32,
    }
    match serde_json::from_slice(text)? {
        Versioned { version: VERSION } => Ok(serde_json::from_slice(text)?),
        Versioned { version } => Err(ReadError::Version(version)),
    }
}

fn record(event: &Event, layout: &Layout) -> record::Event {
    use record::Event as Record;
    let host = |node: &NodeId| layout.host(*node).to_owned();
    match event {
        Event::Launched(launch) => Record::Launched(launch::launch(launch, layout)),
        Event::WaitingFor(nodes) => Record::Waiting { hosts: hosts(nodes, layout) },
        Event::Started(world) => started(*world, layout),
        Event::Output(chunk) => Record::Output {
            world: chunk.world.0,
            ranks: chunk.ranks.to_string(),
            stream: match chunk.stream {
                Stream::Stdout => record::Stream::Stdout,
                Stream::Stderr => record::Stream::Stderr,
            },
            continues: chunk.continues,
            data: data(&chunk.data),
        },
        Event::HostText { node, text } => Record::HostText { host: host(node), data: data(text) },
        Event::Log { node, record } => Record::Log { host: host(node), text: record.clone() },
        Event::Ended(ended) => Record::Ended(ending(ended)),
        Event::Survived(failed) => Record::Survived { failure: failure(failed, layout) },
        Event::SpawnFailed { asker, cause: why } => {
            Record::SpawnFailed { world: asker.world.0, rank: asker.rank.0, cause: cause(why, layout) }
        }
        Event::Forwarded { signal } => Record::Forwarded { signal: *signal },
        Event::Silent { node, silence } => Record::Silent { host: host(node), seconds: seconds(*silence) },
        Event::Heard { node } => Record::Heard { host: host(node) },
        Event::Diagnosed(finding) => Record::Diagnosis {
            occasion: stacks::occasion(&finding.trigger),
            stacks: stacks(&finding.diagnosis, layout),
        },
        Event::Found(mistake) => Record::Finding(Box::new(finding::finding(mistake))),
        Event::Summary(it) => Record::Summary(Box::new(summary::summary(it, layout))),
        Event::Note(note) => Record::Note {
            host: if let Note::Host(node, _) = note { Some(host(node)) } else { None },
            text: notice::note(note, layout),
        },
        Event::Memory(usage) => Record::Memory(memory::usage(usage)),
        Event::Finished(outcome) => Record::Finished {
            status: outcome.status,
            cause: outcome.cause.as_ref().map(|why| cause(why, layout)),
            report: report::dated(outcome, layout),
            ended: outcome.ended.iter().map(ending).collect(),
        },
    }
}

fn started(id: WorldId, layout: &Layout) -> record::Event {
    let placement = layout.world(id).map(|world| world.placement.clone()).unwrap_or_default();
    let placed = |node| Placed { host: layout.host(node).to_owned(), ranks: placement.ranks_on(node).to_string() };
    let on_hosts = placement.nodes().iter().map(placed).collect();
    record::Event::Started { world: id.0, size: placement.size(), placement: on_hosts }
}

fn cause(cause: &Cause, layout: &Layout) -> record::Cause {
    use record::Cause as Record;
    let on_hosts = |nodes, problem| HostProblem { hosts: hosts(nodes, layout), problem };
    match cause {
        Cause::Unreachable(groups) => Record::Unreachable {
            problems: groups.iter().map(|(nodes, error)| on_hosts(nodes, error.problem.clone())).collect(),
        },
        Cause::NotReady(groups) => Record::NotReady {
            problems: groups
                .iter()
                .map(|(nodes, obstacle)| on_hosts(nodes, obstacle::explain(obstacle).problem))
                .collect(),
        },
        Cause::Rank(failed) => Record::Rank { failure: failure(failed, layout) },
        Cause::Deserted { failure: failed, waiting } => {
            Record::Deserted { failure: failure(failed, layout), waiting: waiting.map(|process| who(process, layout)) }
        }
        Cause::ProxyLost { node, below, how } => Record::HostLost {
            host: layout.host(*node).to_owned(),
            link: match how {
                Loss::Closed => Link::Closed,
                Loss::Silent(_) => Link::Silent,
                Loss::Garbled(_) => Link::Garbled,
            },
            below: hosts(&below.difference(&NodeSet::one(*node)), layout),
        },
        Cause::TimedOut(limit) => Record::Timeout { seconds: seconds(*limit) },
        Cause::Hung(limit) => Record::Hang { seconds: seconds(*limit) },
        Cause::Deadlock => Record::Deadlock,
        Cause::Signalled { signal, .. } => Record::Signal { signal: *signal },
        Cause::ReaderGone => Record::ReaderGone,
        Cause::MixedLibraries(calls) => Record::Other { problem: report::mixed_libraries(calls, layout).problem },
        Cause::Other(problem) => Record::Other { problem: problem.problem.clone() },
    }
}

fn failure(failure: &Failure, layout: &Layout) -> record::Failure {
    record::Failure {
        who: who(failure.process, layout),
        pid: failure.pid.as_raw(),
        seconds: seconds(failure.after),
        how: match &failure.kind {
            FailureKind::Ended { exit, stage: reached } => How::Ended { status: status(*exit), stage: stage(*reached) },
            FailureKind::Aborted { code, message } => How::Aborted { code: *code, message: message.clone() },
            FailureKind::BadPmi(problem) => How::BadPmi { problem: problem.problem.clone() },
            FailureKind::Vanished => How::Vanished,
            FailureKind::NotStarted(obstacle) => How::NotStarted { problem: obstacle::explain(obstacle).problem },
        },
        last_output: String::from_utf8_lossy(&failure.last_output).into_owned(),
        out_of_memory: failure.out_of_memory.as_ref().map(|evidence| match evidence {
            OutOfMemory::Logged(_) => record::OutOfMemory::Logged,
            OutOfMemory::Counted { .. } => record::OutOfMemory::Counted,
        }),
        peak_memory: Some(failure.peak_memory).filter(|&bytes| bytes > 0),
        memory_limit: failure.host.memory_limit.map(|(Limit::ControlGroup(bytes) | Limit::Host(bytes))| bytes),
        caught_signal: caught_signal(failure),
        stack: match &failure.backtrace {
            Some(Backtrace::Taken(crash)) => Some(crash.frames.iter().rev().map(stacks::frame).collect()),
            _ => None,
        },
    }
}

fn ending(ended: &Ended) -> record::Ending {
    record::Ending {
        world: ended.world.0,
        ranks: ended.ranks.to_string(),
        status: status(ended.fate.exit),
        stage: stage(ended.fate.stage),
        by: match ended.fate.by {
            Agent::Itself => record::Agent::Itself,
            Agent::User => record::Agent::User,
            Agent::Rankrun => record::Agent::Rankrun,
        },
    }
}

fn who(process: Process, layout: &Layout) -> Who {
    Who { world: process.world.0, rank: process.rank.0, host: layout.host_of(process).to_owned() }
}

fn status(exit: Exit) -> Status {
    match exit {
        Exit::Code(code) => Status::Code { code },
        Exit::Signal { number, core_dumped } => Status::Signal { signal: number, core_dumped },
    }
}

fn stage(stage: Stage) -> record::Stage {
    match stage {
        Stage::NoMpi => record::Stage::NoMpi,
        Stage::Initialized => record::Stage::Initialized,
        Stage::Finalized => record::Stage::Finalized,
    }
}

fn data(bytes: &[u8]) -> Data {
    match str::from_utf8(bytes) {
        Ok(text) => Data::Text(text.to_owned()),
        Err(_) => Data::Base64(data_encoding::BASE64.encode(bytes)),
    }
}

fn hosts(nodes: &NodeSet, layout: &Layout) -> Vec<String> {
    nodes.iter().map(|node| layout.host(node).to_owned()).collect()
}

fn seconds(time: Duration) -> f64 {
    time.as_micros() as f64 / 1e6
}
