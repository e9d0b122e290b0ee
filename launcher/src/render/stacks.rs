//! The text of a diagnosis: the tree of stacks, where the ranks are, and the verdict.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::path::Path as FilePath;

use rankrun_pmi::Process;
use rankrun_protocol::Ranks;
use rankrun_protocol::message::LONG_WAIT;
use rankrun_protocol::stack::{Activity, CannotTrace, Frame, NoStack, Part, ReadFailure};
use rankrun_protocol::symbol::is_polling;

use super::words::{self, by_number, duration, hosts_of, named, place, subject};
use super::{check, tree, verdict};
use crate::analysis::Diagnosis;
use crate::analysis::behaviour::{Behaviour, Group, ranks_where};
use crate::analysis::family::Family;
use crate::analysis::finding::{Finding, Trigger};
use crate::analysis::tree::Path;
use crate::analysis::watch::Blindness;
use crate::job::layout::Layout;

/// At most this many places in MPI, and this many outside it, get a sentence. Further ranks are only named.
const MOST_PLACES: usize = 5;

/// Every line ends with a newline.
pub fn diagnosis(diagnosis: &Diagnosis, layout: &Layout) -> String {
    let mut paths = Vec::new();
    for group in &diagnosis.groups {
        paths.extend(path(group, layout));
        for thread in group.behaviour.stack().iter().flat_map(|stack| &stack.locked_threads) {
            let remark = "another thread, waiting for a lock".to_owned();
            paths.push(Path::new(group.ranks.clone(), thread.frames.clone(), thread.call.clone(), remark));
        }
    }
    let mut text = tree::draw(&paths);
    let stacks = || diagnosis.groups.iter().filter_map(|group| Some((group, group.behaviour.stack()?)));
    let has_lines = stacks().flat_map(|(_, stack)| &stack.frames).any(|frame| frame.source.is_some());
    let could_have_lines = stacks().any(|(group, stack)| {
        let rank = group.ranks.iter().next();
        stack.activity == Activity::Mpi && rank.is_some_and(|rank| is_built_by_user(&stack.frames, rank, layout))
    });
    if could_have_lines && !has_lines {
        text += "Compile with -g, and do not strip, to see source lines.\n";
    }
    let mut lines = diagnosis.pending.as_deref().map(check::pending).unwrap_or_default();
    lines.extend(sentences(diagnosis, layout));
    if diagnosis.pending.is_none() && diagnosis.verdict.may_be_misuse() {
        lines.push("Run with --check to see peers and tags, and the mistake itself.".to_owned());
    }
    text + &lines.join("\n") + "\n"
}

/// The text has no newline at its end.
pub fn finding(Finding { trigger, diagnosis }: &Finding, layout: &Layout) -> String {
    let (finalizing, long) = (diagnosis.in_finalize(), duration(LONG_WAIT));
    let heading = match trigger {
        Trigger::Timeout => "time is up; this is where the ranks are".to_owned(),
        Trigger::Signal { silence } => {
            format!("nothing was printed for {}; this is where the ranks are", duration(*silence))
        }
        Trigger::Hang => "the job seems to hang; this is where the ranks are".to_owned(),
        Trigger::Finalize { .. } if finalizing.is_empty() => {
            format!("{} ended {long} or more ago, and the job still waits", named(&diagnosis.ended()))
        }
        Trigger::Finalize { .. } => {
            let (who, have) = (named(&finalizing), by_number(&finalizing, "has", "have"));
            format!("{who} {have} waited in MPI_Finalize for {long} or more")
        }
    };
    let mut lines = vec![heading];
    lines.extend(self::diagnosis(diagnosis, layout).lines().map(str::to_owned));
    if let Trigger::Finalize { stderr } = trigger {
        for (ranks, text) in stderr {
            lines.push(format!("The last that {} wrote to stderr:", named(ranks)));
            lines.extend(text.iter().map(|line| format!("    {}", words::quoted(line))));
        }
        lines.push("The job is left running.".to_owned());
    }
    lines.join("\n")
}

/// Says where the ranks are, and then what that means.
pub fn sentences(Diagnosis { groups, verdict, .. }: &Diagnosis, layout: &Layout) -> Vec<String> {
    let everyone = ranks_where(groups, |_| true);
    let who = |ranks: &Ranks| match ranks.len() {
        2 if *ranks == everyone => "Both ranks".to_owned(),
        count @ 3.. if *ranks == everyone => format!("All {count} ranks"),
        _ => subject(ranks),
    };
    let (waiting, outside) = (gather(groups, waits), gather(groups, does_outside));
    let mut families = groups.iter().filter_map(|group| group.behaviour.waits_in());
    let for_one_collective = waiting.len() == 1 && families.all(Family::is_collective);
    let mut sentences = tell(waiting, "in other MPI calls", |ranks, ((one, many), rest)| {
        format!("{} {} {rest}.", who(ranks), by_number(ranks, one, many))
    });
    sentences.extend(tell(outside, "elsewhere outside MPI", |ranks, doing| {
        let verb = if for_one_collective {
            by_number(ranks, "has not reached it: it is", "have not reached it: they are")
        } else {
            by_number(ranks, "is outside MPI,", "are outside MPI,")
        };
        format!("{} {verb} {doing}.", who(ranks))
    }));
    let ended = ranks_where(groups, |behaviour| *behaviour == Behaviour::Ended);
    if !ended.is_empty() {
        sentences.push(format!("{} {} ended.", subject(&ended), by_number(&ended, "has", "have")));
    }
    for Group { ranks, behaviour } in groups {
        if let Behaviour::NoStack(reason) = behaviour {
            let (who, hosts) = (named(ranks), hosts_of(ranks, layout));
            sentences.push(format!("No stack for {who} on {hosts}: {}.", why_no_stack(reason)));
        }
    }
    sentences.extend(verdict::sentences(verdict, layout));
    if verdict.may_be_network() && layout.nodes_of_ranks(&everyone).len() > 1 {
        sentences.push(format!("If the program is right, check the network: {}", words::doctor(layout)));
    }
    sentences
}

pub fn why_no_stack(reason: &NoStack) -> String {
    match reason {
        NoStack::CannotTrace(CannotTrace::Forbidden { yama: Some(scope @ 2..) }) => {
            format!("ptrace is forbidden there, since kernel.yama.ptrace_scope is {scope}; it must be 0 or 1")
        }
        NoStack::CannotTrace(CannotTrace::Forbidden { .. }) => {
            "ptrace is forbidden there, by a container's or the system's policy, \
             or because the program is setuid or not dumpable"
                .to_owned()
        }
        NoStack::CannotTrace(CannotTrace::Traced { by }) => format!("{by} is attached already"),
        NoStack::Valgrind => "valgrind hides the program's stack, and prints it if the program is killed".to_owned(),
        NoStack::Unresponsive => "the process did not stop in time, and may be waiting for a file system".to_owned(),
        NoStack::Unanswered => "the host did not answer in time, and may still be reading symbols".to_owned(),
        NoStack::Unreadable(ReadFailure::NotStarted) => "no process could be started to read it".to_owned(),
        NoStack::Unreadable(ReadFailure::Died) => "the process that read it crashed or ran out of memory".to_owned(),
        NoStack::Unreadable(ReadFailure::TimedOut) => {
            "its symbols took too long to read, as from a stalled file server".to_owned()
        }
        NoStack::Unreadable(ReadFailure::Os(errno)) => {
            format!("its memory cannot be read: {}", nix::errno::Errno::from_raw(*errno).desc())
        }
    }
}

/// Why `--hang-after` will not end the job.
pub fn why_unwatched(why: &Blindness) -> String {
    match why {
        Blindness::NoStack(reason) => why_no_stack(reason),
        Blindness::Polling => {
            "a loop round MPI_Test or the like may be making progress unseen; use --timeout".to_owned()
        }
        Blindness::NoBreakpoint => {
            "no hardware breakpoint can be set there to see a call return; use --timeout".to_owned()
        }
    }
}

/// Whether `frames` lie in a program that the user could compile again. An installed package is no such program: it
/// is found on `PATH`, or lies in a folder named `bin`.
pub fn is_built_by_user(frames: &[Frame], rank: Process, layout: &Layout) -> bool {
    let Some(segment) = layout.segment_of(rank) else { return false };
    [&segment.program].into_iter().chain(&segment.args).map(FilePath::new).any(|word| {
        let is_installed = word.parent().is_none_or(|folder| folder.as_os_str().is_empty() || folder.ends_with("bin"));
        let is_on_stack = frames.iter().any(|frame| frame.part == Part::Program && word.ends_with(&frame.module));
        is_on_stack && !is_installed
    })
}

fn path(Group { ranks, behaviour }: &Group, layout: &Layout) -> Option<Path<String>> {
    let stack = behaviour.stack()?;
    let remark = match behaviour {
        Behaviour::Outside { .. } => format!("{}, on {}", doing(stack.activity), hosts_of(ranks, layout)),
        Behaviour::Moving(_) => "moving".to_owned(),
        _ => String::new(),
    };
    let mut frames = stack.frames.clone();
    if stack.activity != Activity::Mpi {
        // A program without symbols that is outside MPI is mostly a shell or a tool, whose addresses help nobody.
        for frame in frames.iter_mut().filter(|frame| frame.function.is_none()) {
            frame.address = None;
        }
        frames.dedup_by(|frame, callee| frame.function.is_none() && frame == callee);
    }
    Some(Path::new(ranks.clone(), frames, stack.call.clone(), remark))
}

/// A verb's forms for one rank and for many.
type Verb = (&'static str, &'static str);

fn waits(behaviour: &Behaviour) -> Option<(Verb, String)> {
    let Behaviour::Waiting(stack) = behaviour else { return None };
    let call = stack.call.as_deref().unwrap_or("an MPI call");
    let verb = if is_polling(call) { ("polls with", "poll with") } else { ("waits in", "wait in") };
    // A library such as a solver may stand between the last source line and MPI.
    let lineless = stack.frames.iter().take_while(|frame| frame.source.is_none()).last();
    let between = lineless.and_then(|frame| frame.function.as_ref());
    let site = behaviour.site().map(|frame| match (&frame.source, &frame.function, between) {
        (None, Some(function), _) => format!(", called from {function}"),
        (_, _, Some(between)) => format!(", within {between} at {}", place(frame)),
        _ => format!(" at {}", place(frame)),
    });
    Some((verb, format!("{call}{}", site.unwrap_or_default())))
}

fn does_outside(behaviour: &Behaviour) -> Option<String> {
    let Behaviour::Outside { stack, .. } = behaviour else { return None };
    let (activity, preposition) = match behaviour.blocked_in() {
        Some(call) => (format!("blocked in {call}"), ", called from"),
        None if stack.activity == Activity::Running => ("still running".to_owned(), " in"),
        None => (doing(stack.activity).to_owned(), " in"),
    };
    Some(match behaviour.site() {
        Some(Frame { function: Some(function), source: Some(source), .. }) => {
            format!("{activity}{preposition} {function} ({source})")
        }
        Some(frame) => format!("{activity}{preposition} {}", frame.function.as_ref().unwrap_or(&frame.module)),
        None => activity,
    })
}

fn doing(activity: Activity) -> &'static str {
    match activity {
        Activity::Mpi | Activity::Running => "running",
        Activity::Sleeping => "sleeping",
        Activity::Disk => "waiting for a file system",
        Activity::Stopped => "stopped by a signal",
    }
}

/// Joins the groups of which `say` says the same. The largest come first.
fn gather<T: Ord>(groups: &[Group], say: impl Fn(&Behaviour) -> Option<T>) -> Vec<(Ranks, T)> {
    let mut alike = BTreeMap::<T, Ranks>::new();
    for group in groups {
        if let Some(words) = say(&group.behaviour) {
            alike.entry(words).or_default().merge(&group.ranks);
        }
    }
    let mut alike: Vec<_> = alike.into_iter().map(|(words, ranks)| (ranks, words)).collect();
    alike.sort_by_key(|(ranks, _)| Reverse(ranks.len()));
    alike
}

/// Gives the largest groups a sentence each, and says of the other ranks that they are `elsewhere`.
fn tell<T>(mut alike: Vec<(Ranks, T)>, elsewhere: &str, say: impl Fn(&Ranks, T) -> String) -> Vec<String> {
    let rest = alike.split_off(alike.len().min(MOST_PLACES));
    alike.sort_by_key(|(ranks, _)| ranks.iter().next());
    let mut sentences: Vec<_> = alike.into_iter().map(|(ranks, words)| say(&ranks, words)).collect();
    let rest = Ranks::union(rest.iter().map(|(ranks, _)| ranks));
    if !rest.is_empty() {
        sentences.push(format!("{} {} {elsewhere}.", subject(&rest), by_number(&rest, "is", "are")));
    }
    sentences
}

#[cfg(test)]
mod tests;
