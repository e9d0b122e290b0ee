//! Tells what became of a job from its record: the words that `rankrun report`, `jobs --all` and the page share.

use std::collections::BTreeSet;
use std::time::Duration;

use rankrun_protocol::report::Exit;

use super::json::record::{
    Cause, Ending, Event, Failure, Group, How, MpiCall, Occasion, OutOfMemory, Stacks, State, Status,
};
use super::json::{self, Finish, JobRecord, span};
use super::{memory, tree, words};
use crate::analysis::tree::Path;
use crate::plan::hostlist;

pub const PENDING: &str = "Calls that had not completed";
const MOST_ENDINGS: usize = 8;
const NO_END: &str = "No end was recorded: the job still runs, or its launcher was killed outright.";

/// All that the record says, as lines for a terminal.
pub fn text(record: &JobRecord) -> String {
    let mut parts = Vec::new();
    let facts = facts(record).into_iter().map(|(name, value)| format!("\n  {name:11}{value}"));
    parts.push(format!("{}{}", headline(record), String::from_iter(facts)));
    parts.extend(record.findings().into_iter().map(|finding| finding.text.clone()));
    parts.push(report(record));
    if let Some((occasion, stacks)) = record.diagnosis() {
        parts.push(format!("{}:\n{}{}", occasion_of_stacks(occasion), stack_tree(stacks), stacks.verdict.text));
    }
    if !record.pending().is_empty() {
        parts.push(format!("{PENDING}:{}", String::from_iter(record.pending().iter().map(pending_line))));
    }
    match record.summary() {
        // Its text has the sentence on memory too.
        Some(summary) => parts.push(summary.text.clone()),
        None => parts.extend(record.memory().and_then(|memory| memory::peak_sentence(&memory.peaks()))),
    }
    let incidents =
        incidents(record).into_iter().map(|(time, what)| format!("After {}: {what}", words::duration(time)));
    parts.push(Vec::from_iter(incidents).join("\n"));
    parts.retain(|part| !part.is_empty());
    // A file can hold anything, so nothing in it may steer the terminal.
    parts.join("\n\n").lines().map(|line| words::printable(line.as_bytes()) + "\n").collect()
}

/// What the console said at the end, which is nothing if all went well.
pub fn report(record: &JobRecord) -> String {
    match record.finish() {
        None => NO_END.to_owned(),
        Some(Finish { report: Some(report), .. }) => report.to_owned(),
        // The first release gave no report of ranks that failed without ending the job.
        Some(_) => {
            let failed = record.endings().into_iter().filter(|it| it.status != Status::Code { code: 0 });
            let line = |it: &Ending| {
                format!("{} {}", words::named(&json::ranks_from(it.world, &it.ranks)), ending(&it.status))
            };
            Vec::from_iter(failed.take(MOST_ENDINGS).map(line)).join("\n")
        }
    }
}

/// `The job failed with status 11 after 3 min 20 s`.
pub fn headline(record: &JobRecord) -> String {
    let time = words::duration(record.elapsed());
    match record.finish() {
        Some(Finish { status: 0, cause: None, .. }) => match record.findings().len() {
            0 => format!("The job succeeded after {time}"),
            1 => format!("The job succeeded after {time}, with a warning"),
            count => format!("The job succeeded after {time}, with {count} warnings"),
        },
        Some(Finish { status: 0, .. }) => format!("The job ended early with status 0 after {time}"),
        Some(Finish { status, .. }) => format!("The job failed with status {status} after {time}"),
        None => format!("The job ran for at least {time}"),
    }
}

/// The outcome in a few words, such as `rank 2 died of SIGSEGV`.
pub fn outcome(record: &JobRecord) -> String {
    let Some(Finish { status, cause, .. }) = record.finish() else { return "no end recorded".to_owned() };
    match cause {
        None if status == 0 => "succeeded".to_owned(),
        None if record.decisive_error().is_some() => "failed --check".to_owned(),
        Some(Cause::Deadlock) => "deadlocked".to_owned(),
        Some(Cause::Unreachable { .. } | Cause::NotReady { .. }) => "could not start".to_owned(),
        Some(Cause::Rank { failure }) => failure_in_brief(failure),
        Some(Cause::Deserted { failure, .. }) => format!("{} left early", words::named(&failure.who.ranks())),
        Some(Cause::HostLost { host, .. }) => format!("lost {host}"),
        Some(Cause::Timeout { .. }) => "reached its time limit".to_owned(),
        Some(Cause::Hang { .. }) => "hung".to_owned(),
        Some(Cause::Signal { signal }) => format!("ended by {}", words::signal(*signal)),
        Some(Cause::ReaderGone) => "lost its reader".to_owned(),
        _ => format!("failed with status {status}"),
    }
}

fn failure_in_brief(failure: &Failure) -> String {
    format!("{} {}", words::named(&failure.who.ranks()), how(failure))
}

/// How a rank failed, such as `died of SIGSEGV`.
pub fn how(failure: &Failure) -> String {
    match &failure.how {
        How::Ended { .. } if failure.out_of_memory == Some(OutOfMemory::Logged) => "ran out of memory".to_owned(),
        How::Ended { status, .. } => ending(status),
        How::Aborted { code, .. } => format!("aborted with code {code}"),
        How::NotStarted { .. } => "did not start".to_owned(),
        How::BadPmi { .. } | How::Vanished | How::Unknown => "failed".to_owned(),
    }
}

pub fn ending(status: &Status) -> String {
    words::exit(match *status {
        Status::Code { code } => Exit::Code(code),
        Status::Signal { signal, core_dumped } => Exit::Signal { number: signal, core_dumped },
    })
}

/// What was run, where and when, as far as the record knows.
pub fn facts(record: &JobRecord) -> Vec<(&'static str, String)> {
    let launch = record.launch();
    let ranks = record.size().map(|size| match hosts(record) {
        hosts if hosts.is_empty() => size.to_string(),
        hosts => format!("{size} on {hosts}"),
    });
    let facts = [
        ("Command", launch.map(|launch| launch.command.clone())),
        ("Directory", launch.and_then(|launch| launch.directory.clone())),
        ("Ranks", ranks),
        ("Started", record.launched_at().map(words::time_of_day)),
        ("Job", launch.map(|launch| format!("{}:{}", launch.host, launch.pid))),
        ("Slurm job", launch.and_then(|launch| launch.slurm_job.clone())),
    ];
    facts.into_iter().filter_map(|(name, value)| Some((name, words::printable(value?.as_bytes())))).collect()
}

/// `node[1-4]`, cut short if there are many.
pub fn hosts(record: &JobRecord) -> String {
    host_list(record.placement().iter().map(|placed| placed.host.as_str()))
}

pub fn host_list<'a>(names: impl Iterator<Item = &'a str> + Clone) -> String {
    words::shortened(hostlist::fold(names.clone()), BTreeSet::from_iter(names).len())
}

pub fn occasion_of_stacks(occasion: Occasion) -> &'static str {
    match occasion {
        Occasion::Timeout => "Where the ranks were when time was up",
        Occasion::Signal => "Where the ranks were when the signal came",
        Occasion::Hang => "Where the ranks hung",
        Occasion::Finalize => "Where the ranks were while some waited in MPI_Finalize",
        Occasion::Unknown => "Where the ranks were",
    }
}

/// What a group of ranks was doing, such as `waiting in MPI_Recv`.
pub fn doing(group: &Group) -> String {
    let state = match group.state {
        State::Waiting => "waiting",
        State::Moving => "moving",
        State::Running => "running",
        State::Sleeping => "sleeping",
        State::Disk => "waiting for a file system",
        State::Stopped => "stopped by a signal",
        State::Hidden | State::Unknown => "without a stack",
        State::Ended => "ended",
    };
    match &group.call {
        Some(call) => format!("{state} in {call}"),
        None => state.to_owned(),
    }
}

fn pending_line(call: &MpiCall) -> String {
    let place = words::place(&json::frame_from(&call.caller));
    format!(
        "\n  [{}]  {} at {place}  {}",
        words::brief(&json::ranks_from_typed(&call.ranks)),
        call.call,
        call.arguments
    )
}

fn stack_tree(stacks: &Stacks) -> String {
    let mut paths = Vec::new();
    for group in stacks.groups.iter().filter(|group| !group.frames.is_empty() || group.call.is_some()) {
        let frames = group.frames.iter().rev().map(json::frame_from).collect();
        let remark =
            if group.state == State::Waiting { String::new() } else { doing(&Group { call: None, ..group.clone() }) };
        paths.push(Path::new(json::ranks_from(group.world, &group.ranks), frames, group.call.clone(), remark));
    }
    paths.retain(|path| !path.ranks.is_empty());
    tree::draw(&paths)
}

/// What happened while the job went on, with the time of each.
pub fn incidents(record: &JobRecord) -> Vec<(Duration, String)> {
    let mut incidents = Vec::new();
    for line in record.lines() {
        let what = match &line.event {
            Event::Waiting { hosts } => format!("waited for {}", host_list(hosts.iter().map(String::as_str))),
            Event::Started { world: world @ 1.., size, .. } => format!("spawned world {world} started, of size {size}"),
            Event::Survived { failure } => format!("{}, and the job went on", failure_in_brief(failure)),
            Event::SpawnFailed { world, rank, .. } => {
                format!("{} could not spawn", words::named(&json::rank_from(*world, *rank)))
            }
            Event::Forwarded { signal } => format!("{} was passed to the ranks", words::signal(*signal)),
            Event::Silent { host, seconds } => {
                format!("{host} had been silent for {}", words::duration(span(*seconds)))
            }
            Event::Heard { host } => format!("{host} answered again"),
            Event::Note { host: Some(host), text } => format!("{host}: {text}"),
            Event::Note { host: None, text } => text.clone(),
            _ => continue,
        };
        incidents.push((span(line.time), what));
    }
    incidents
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::job::event::Event as JobEvent;
    use crate::render::samples;

    #[test]
    fn each_outcome_has_a_few_words() {
        let finished = samples::events().into_iter().filter(|event| matches!(event, JobEvent::Finished(_)));
        let mut outcomes = Vec::from_iter(finished.map(|event| outcome(&samples::job_record([event]))));
        outcomes.dedup();
        insta::assert_snapshot!(outcomes.join("\n"), @r"
        succeeded
        could not start
        rank 2 died of SIGSEGV
        rank 2 aborted with code 3
        rank 2 failed
        rank 2 did not start
        rank 2 left early
        lost node2
        lost node4
        reached its time limit
        ended by SIGTERM
        lost its reader
        failed with status 255
        hung
        deadlocked
        ");
    }

    #[test]
    fn a_record_cannot_steer_the_terminal() {
        let mut record = JobRecord::default();
        record.add(json::read(br#"{"version":1,"time":2,"event":"note","host":"\u001b[2J","text":"\r"}"#).unwrap());
        assert!(text(&record).ends_with("After 2 s: \\u{1b}[2J: \\r\n"), "{}", text(&record));
    }
}
