//! What `rankrun dap` shows in an editor: the names of threads, frames and scopes, and values on one line.

use rankrun_pmi::Process;
use rankrun_protocol::Ranks;
use rankrun_protocol::debug::Refusal;
use rankrun_protocol::stack::{Fatal, Frame};

use super::fold::{self, Answer};
use super::{BUSY, fatal, place_of_stop, spread};
use crate::debugger::{Engine, Report, ScriptAnswer, Spread, Stop, StopReason, Subject};
use crate::job::layout::Layout;
use crate::render::words;

pub const LOCALS: &str = "Locals";
pub const ALL_RANKS: &str = "All ranks";
pub const FINDING: &str = "--check";
/// The row that leads to the next page of members.
pub const MORE: &str = "more...";

pub const HELP: &str = "\
An expression is printed in each rank in focus, and any gdb command goes to these ranks. Besides:
  ranks          list who is running, stopped or gone, and where
  ranks RANKS    set the focus, such as 0,4-7 or all; the editor's buttons still move every rank
  bt             the stacks of the ranks in focus, merged
  pending        their sends, receives and collectives that are not complete; needs --check
  interrupt      stop the ranks in focus
  wait [SECS]    wait until they have all stopped
  detach         let them run on, without breakpoints
  quit           end the session
help COMMAND asks gdb.";

/// The most characters of a value, and of one set of ranks' share in a folded line.
const LONGEST_VALUE: usize = 1000;
const LONGEST_SHARE: usize = 120;
/// The most sets of ranks on a folded line.
const MOST_SETS: usize = 8;

/// `rank 2 on node3`, and `rank 2 on node3, thread 4` for any thread but the main one.
pub fn thread_name(process: Process, thread: u32, layout: &Layout) -> String {
    let rank = format!("{} on {}", words::named(&Ranks::from_iter([process])), layout.host_of(process));
    if thread == 1 { rank } else { format!("{rank}, thread {thread}") }
}

/// The name of the thread whose frames are the calls of a finding.
pub fn earlier_calls(process: Process, layout: &Layout) -> String {
    format!("{}, earlier", thread_name(process, 1, layout))
}

pub fn frame_name(frame: &Frame) -> String {
    frame.function.clone().unwrap_or_else(|| words::place(frame))
}

pub fn is_exception(stop: &Stop) -> bool {
    matches!(stop.reason, StopReason::Crashed(_) | StopReason::Signal(_))
}

/// A short name and a sentence for a stop that the user did not ask for.
pub fn exception(stop: &Stop) -> Option<(String, String)> {
    let cause = match stop.reason {
        StopReason::Crashed(cause) => cause,
        StopReason::Signal(signal) => Fatal::Signal(signal),
        _ => return None,
    };
    let name = match cause {
        Fatal::Signal(signal) => words::signal(signal),
        Fatal::Abort => "MPI_Abort".into(),
        Fatal::MpiError => "MPI error".into(),
        Fatal::FortranError => "Fortran runtime error".into(),
        Fatal::Exception => "C++ exception".into(),
    };
    Some((name, format!("{} {}", fatal(cause), place_of_stop(stop))))
}

/// As VS Code words a stop that has one of the protocol's reasons.
pub fn paused_on(reason: &str) -> String {
    format!("Paused on {reason}")
}

pub fn value(text: &str) -> String {
    words::clipped(text.as_bytes(), LONGEST_VALUE)
}

pub fn rank_label(ranks: &Ranks) -> String {
    format!("[{}]", words::as_typed(ranks))
}

/// Each distinct value with the ranks that have it. `values` are in the order of their ranks.
pub fn rank_sets(values: &[(Process, &str)], engine: &Engine) -> Vec<(Ranks, String)> {
    fold::fold(values.iter().map(|&(process, text)| Answer { process, text, regions: engine.regions(process) }))
}

/// `[0-2] 1  [3] 0`. A number that differs on many ranks is summed up.
pub fn folded(values: &[(Process, &str)], engine: &Engine) -> String {
    let summary = Spread::of(values.iter().copied());
    let is_listed = |(process, _): &(Process, &str)| summary.as_ref().is_none_or(|it| !it.ranks.contains(*process));
    let sets = rank_sets(&values.iter().copied().filter(is_listed).collect::<Vec<_>>(), engine);
    let longest = if sets.len() == 1 { LONGEST_VALUE } else { LONGEST_SHARE };
    let share =
        |(ranks, text): &(Ranks, String)| format!("{} {}", rank_label(ranks), words::clipped(text.as_bytes(), longest));
    let mut shares = Vec::from_iter(summary.map(|it| format!("{} {}", rank_label(&it.ranks), spread(&it))));
    shares.extend(sets.iter().take(MOST_SETS).map(share));
    if sets.len() > MOST_SETS {
        shares.push(format!("and {} more", sets.len() - MOST_SETS));
    }
    shares.join("  ")
}

/// Takes out of a rank's reports where it has stopped, since the editor shows that in the source.
pub fn leave_out_places(reports: &mut Vec<Report>) {
    let mut places = Vec::new();
    for report in reports.iter() {
        if let Report::Stopped(stop) = report {
            places.extend(stop.stack.frames().iter().filter_map(|frame| frame.source.clone()));
        }
    }
    let is_place = |line: &str| {
        let source_line = line.split_once('\t').and_then(|(start, _)| start.parse::<u32>().ok());
        let is_here = |source: &rankrun_protocol::stack::Source| {
            source_line == Some(source.line) || line.contains(") at ") && line.ends_with(&source.to_string())
        };
        places.iter().any(is_here) || line.starts_with("Continuing at 0x") || line.starts_with("Run till exit from ")
    };
    reports.retain(|report| !matches!(report, Report::Stopped(_) | Report::Script(ScriptAnswer::Line(_))));
    for report in reports {
        if let Report::Text(text) = report {
            *text = text.lines().filter(|line| !is_place(line)).flat_map(|line| [line, "\n"]).collect();
        }
    }
}

/// Why no rank has a breakpoint. `file` is `None` for one on a function.
pub fn pending_breakpoint(file: Option<&str>, has_asked_gdb: bool) -> &'static str {
    match file {
        _ if !has_asked_gdb => "No rank has a gdb yet.",
        Some(file) if file.ends_with(".py") => "rankrun stops only in compiled code. Pause shows where a script is.",
        Some(_) => "No rank has code for this line so far. Was the program built from this file, with -g?",
        None => "No rank has loaded a function of this name so far.",
    }
}

pub fn refusal(refusal: &Refusal, ranks: &Ranks, layout: &Layout) -> String {
    let text = super::refusal(refusal, Subject::Ranks, ranks, layout);
    match refusal {
        Refusal::Memory { .. } => format!("{text}\n  In the editor's configuration, \"debugRanks\" chooses the ranks."),
        _ => text,
    }
}

pub fn nothing_to_debug(refusals: &[String]) -> String {
    if refusals.is_empty() { "the ranks have ended already".into() } else { refusals.join("\n") }
}

pub fn too_many_ranks(most: usize) -> String {
    format!("at most {most} ranks can be debugged at once; choose some with \"debugRanks\"")
}

pub fn slow_to_stop(ranks: &Ranks) -> String {
    format!("waiting for {} to call MPI_Init, since there is no main to stop at", words::named(ranks))
}

pub fn still_busy(ranks: &Ranks) -> String {
    if ranks.is_empty() { String::new() } else { format!("{} {BUSY}; Pause interrupts it", rank_label(ranks)) }
}
