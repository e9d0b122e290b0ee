//! The stack in the report of a failure.

use rankrun_protocol::report::Failure;
use rankrun_protocol::stack::{Backtrace, Crash, Frame, Part};
use rankrun_protocol::symbol::mpi_call;

use super::stacks::{is_built_by_user, why_no_stack};
use super::words::place;
use crate::analysis::crash;
use crate::job::layout::Layout;

/// A name that is longer than this does not push the column of places further right.
const NAME_WIDTH: usize = 40;
/// A row for a library names at most this many of its functions, the outermost ones.
const MOST_NAMES: usize = 4;

/// The stack, innermost call first, or why a crash has none.
pub fn lines(failure: &Failure, layout: &Layout) -> Vec<String> {
    let why = match &failure.backtrace {
        None => return Vec::new(),
        Some(Backtrace::Taken(crash)) if crash::aborted_elsewhere(failure, crash) => {
            return vec!["  no stack: the thread that aborted had left the call already".to_owned()];
        }
        Some(Backtrace::Taken(crash)) => return stack(crash, is_built_by_user(&crash.frames, failure.process, layout)),
        Some(_) if !failure.signal().is_some_and(crash::is_crash) => return Vec::new(),
        Some(Backtrace::NoStack(reason)) => why_no_stack(reason),
        Some(Backtrace::LetGo) => "it had been let go for a debugger".to_owned(),
        Some(Backtrace::Missed) => {
            "--backtrace follows a rank from MPI_Init on, and a sanitized one only to MPI_Finalize; try --gdb-on-crash"
                .to_owned()
        }
    };
    vec![format!("  no stack: {why}")]
}

fn stack(crash: &Crash, can_be_rebuilt: bool) -> Vec<String> {
    let rows = rows(&crash::relevant_frames(crash));
    let width =
        rows.iter().map(|(name, _)| name.chars().count()).filter(|&width| width <= NAME_WIDTH).max().unwrap_or(0);
    let row = |(name, place): &(String, String)| match place.as_str() {
        "" => format!("    {name}"),
        _ => format!("    {name:width$}  {place}"),
    };
    let mut lines: Vec<_> = rows.iter().map(row).collect();
    if let Some(thread) = crash.thread {
        lines.push(format!("  This is thread {thread}, not the main one."));
    }
    if can_be_rebuilt && crash.frames.iter().all(|frame| frame.part != Part::Program || frame.source.is_none()) {
        lines.push("  Compile with -g to see source lines.".to_owned());
    }
    lines
}

/// Returns each row's names and place. A frame of the program has a row to itself, and those of one library share one.
fn rows(frames: &[Frame]) -> Vec<(String, String)> {
    let mut rows = Vec::new();
    let share =
        |a: &Frame, b: &Frame| a.part != Part::Program && (a.part, &a.module) == (b.part, &b.module) && a.omitted == 0;
    for run in frames.chunk_by(share) {
        let outermost = &run[run.len() - 1];
        let mut names: Vec<_> = run.iter().filter_map(|frame| frame.function.clone()).collect();
        let call = names.iter().rev().find_map(|name| mpi_call(name, outermost.part, outermost.source.is_some()));
        names.dedup();
        // Inlined templates have long names, of which the one that the program wrote is enough.
        let most = if outermost.source.is_some() { 1 } else { MOST_NAMES };
        let last = |count: usize| names[names.len().saturating_sub(count)..].join(", ");
        let fitting = (2..=most).rev().map(last).find(|names| names.len() <= NAME_WIDTH);
        let names = call.or(fitting).unwrap_or_else(|| last(1));
        let is_library = outermost.part != Part::Program && outermost.source.is_none() && !outermost.module.is_empty();
        let place = if is_library { outermost.module.clone() } else { place(outermost) };
        rows.push((if names.is_empty() { "?".to_owned() } else { names }, place));
        if outermost.omitted > 0 {
            rows.push((format!("({} more calls)", outermost.omitted), String::new()));
        }
    }
    rows
}
