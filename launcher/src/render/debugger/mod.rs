//! What the debugger's console shows: folded answers, merged stacks, refusals, and the list of ranks.

pub mod editor;
mod fold;
mod refusal;
pub mod script;

use std::collections::BTreeMap;

use rankrun_pmi::Process;
use rankrun_protocol::Ranks;
use rankrun_protocol::check::Involved;
use rankrun_protocol::report::Chunk;
use rankrun_protocol::stack::{Fatal, Frame, Part};

use self::fold::Answer;
pub use self::refusal::refusal;
use super::{check, tree, words};
use crate::analysis::tree::Path;
use crate::debugger::{
    Activity, Ending, Engine, Extreme, MAX_FRAMES, RankReports, Report, Reports, ScriptAnswer, Spread, Stack, State,
    Stop, StopReason, Subject, Unable, Unattached,
};

const RUNNING_UNATTACHED: &str = "running, not attached";
const BUSY: &str = "gdb is busy";
const NOT_ATTACHED: &str = "not attached";

/// A number that has more different values than this is shown only by its summary.
const MOST_LISTED: usize = 16;

/// The merged stacks, and then each distinct answer once. Refusals are left to [`refusal`].
pub fn reports(subject: Subject, reports: &Reports) -> String {
    let texts: Vec<String> = reports.ranks.iter().map(|rank| rank.reports.iter().map(report).collect()).collect();
    let ranks = reports.ranks.iter().zip(&texts).filter(|(_, text)| !text.is_empty());
    let summary = Spread::of(ranks.clone().filter_map(|(rank, text)| Some((rank.process, printed_value(rank, text)?))));
    let unlisted = summary.as_ref().filter(|summary| summary.distinct > MOST_LISTED);
    let ranks = ranks.filter(|(rank, _)| unlisted.is_none_or(|summary| !summary.ranks.contains(rank.process)));
    let answers = ranks.map(|(rank, text)| Answer { process: rank.process, text, regions: &rank.regions });
    let mut rows: Vec<_> =
        fold::fold(answers).into_iter().map(|(ranks, text)| (label(subject, &ranks), text)).collect();
    if let Some(summary) = &summary {
        let hint = if unlisted.is_some() { "\noutput in place of print lists them all" } else { "" };
        rows.push((label(subject, &summary.ranks), spread(summary) + hint));
    }
    backtraces(subject, &reports.backtraces) + &fold::table(&rows)
}

/// `12 values: least 0.5 on rank 3, greatest 9 on ranks 0,7, NaN on rank 5`.
pub fn spread(spread: &Spread) -> String {
    let on = |Extreme { text, ranks }: &Extreme| format!("{text} on {}", words::named(ranks));
    let nan = if spread.nan.is_empty() { String::new() } else { format!(", NaN on {}", words::named(&spread.nan)) };
    format!("{} values: least {}, greatest {}{nan}", spread.distinct, on(&spread.least), on(&spread.greatest))
}

/// What the rank did, as in `called MPI_Abort`.
pub fn fatal(cause: Fatal) -> String {
    match cause {
        Fatal::Signal(signal) => format!("received {}", words::signal(signal)),
        Fatal::Abort => "called MPI_Abort".into(),
        Fatal::MpiError => "met a fatal MPI error".into(),
        Fatal::FortranError => "met a Fortran runtime error".into(),
        Fatal::Exception => "threw an uncaught C++ exception".into(),
    }
}

/// The value, if all that the rank has to report is the answer to `print`. `text` is that report.
fn printed_value<'a>(rank: &RankReports, text: &'a str) -> Option<&'a str> {
    match rank.reports[..] {
        [Report::Text(_)] => fold::after_history_number(text.trim_end()),
        [Report::Script(ScriptAnswer::Value(_))] => Some(text.trim_end()),
        _ => None,
    }
}

/// The answer to `pending` for the ranks in `focus`. `calls` is `None` without `--check`.
pub fn pending(focus: &Ranks, calls: Option<&[Involved]>) -> String {
    match calls {
        None => "pending needs a job that was started with --check\n".into(),
        Some([]) => format!("no pending call is on record for {}\n", words::named(focus)),
        Some(calls) => check::pending(calls).join("\n") + "\n",
    }
}

pub fn still_running(subject: Subject, ranks: &Ranks) -> String {
    fold::table(&[(label(subject, ranks), "still running".into())])
}

pub fn skipped(bytes: usize) -> String {
    format!("{bytes} bytes of output came too fast to be shown here")
}

pub fn prompt(subject: Subject, focus: &Ranks) -> String {
    format!("(rankrun {}) ", label(subject, focus))
}

pub fn slow_to_stop(ranks: &Ranks) -> String {
    let who = words::named(ranks);
    format!("waiting for {who} to call MPI_Init, since there is no main to stop at; Ctrl-C gives the prompt")
}

/// Every rank of the job, with its hosts and its state.
pub fn list(subject: Subject, engine: &Engine) -> String {
    let mut by_state = BTreeMap::<String, Ranks>::new();
    for (ranks, rank_state) in engine.states() {
        by_state.entry(state(rank_state)).or_default().merge(&ranks);
    }
    let mut rows: Vec<_> =
        by_state.iter().map(|(state, ranks)| (ranks, words::hosts_of(ranks, engine.layout()), state)).collect();
    rows.sort_by_key(|(ranks, ..)| ranks.iter().next());
    let width = rows.iter().map(|(_, hosts, _)| hosts.len()).max().unwrap_or(0);
    let rows = rows.iter().map(|(ranks, hosts, state)| (label(subject, ranks), format!("{hosts:width$}  {state}")));
    fold::table(&rows.collect::<Vec<_>>())
}

/// A rank's output, with its label before each line.
pub fn output(chunk: &Chunk) -> String {
    let label = words::as_typed(&Ranks::of(chunk.world, chunk.ranks.clone()));
    String::from_utf8_lossy(&chunk.data).lines().map(|line| format!("[{label}] {line}\n")).collect()
}

fn label(subject: Subject, ranks: &Ranks) -> String {
    match subject {
        Subject::Ranks => words::as_typed(ranks),
        Subject::Proxy => "proxy".into(),
    }
}

/// Whole lines, or nothing.
fn report(report: &Report) -> String {
    let line = match report {
        Report::Text(text) => return text.clone(),
        Report::Stopped(stop) => match headline(stop) {
            Some(headline) => format!("{headline} {}", place_of_stop(stop)),
            None => return String::new(),
        },
        Report::WatchpointDeleted(number) => {
            format!("Watchpoint {number} is deleted, since its variable is out of scope.")
        }
        Report::BreakpointPlaced(_) => return String::new(),
        Report::Script(answer) => return script::answer(answer),
        Report::Ended(how) => ending(*how),
        Report::HeldAtCrash(cause) => state(State::Unattached(Unattached::HeldAtCrash(*cause))),
        Report::Detached => "detached".into(),
        Report::Released => RUNNING_UNATTACHED.into(),
        Report::Unable(Unable::Running) => "running; interrupt stops it".into(),
        Report::Unable(Unable::Busy) => BUSY.into(),
        Report::Unable(Unable::Gone) => "gone".into(),
        Report::Unable(Unable::NotAttached) => NOT_ATTACHED.into(),
    };
    line + "\n"
}

/// `None` where gdb's own text has already said where the rank is.
fn headline(stop: &Stop) -> Option<String> {
    match stop.reason {
        StopReason::Breakpoint | StopReason::InitWithoutMain
            if stop.stack.script_frame(stop.stack.own_level()).is_some() =>
        {
            Some("stopped".into())
        }
        StopReason::Breakpoint | StopReason::Step => None,
        StopReason::Signal(_) if stop.stack.own_level() == 0 => None,
        StopReason::Paused | StopReason::Entry | StopReason::Signal(_) => Some("stopped".into()),
        StopReason::InitWithoutMain => {
            Some("has no main to stop at (it is a wrapper or has no symbols), so it was stopped".into())
        }
        StopReason::Crashed(cause) => Some(fatal(cause)),
    }
}

/// Leaves out a call that the headline has named already, or that the compiler made.
fn place_of_stop(stop: &Stop) -> String {
    let is_told = |call: &String| match stop.reason {
        StopReason::Crashed(Fatal::Abort | Fatal::FortranError) => true,
        // A call that has jumped to the library's error handler has left no frame.
        StopReason::Crashed(Fatal::MpiError) => !call.starts_with("MPI_"),
        StopReason::Crashed(Fatal::Exception) => call.starts_with("cxa_"),
        _ => false,
    };
    place(&stop.stack, stop.stack.call().filter(|call| !is_told(call)))
}

/// `in solve (cg.c:88)`, or `in MPI_Allreduce, called from solve (cg.c:88)`.
fn place(stack: &Stack, call: Option<String>) -> String {
    let Some(own) = stack.frames().get(stack.own_level()) else { return "at a place that gdb cannot find".into() };
    let own = match &own.function {
        Some(function) => format!("{function} ({})", words::place(own)),
        None => words::place(own),
    };
    match call {
        Some(call) => format!("in {call}, called from {own}"),
        None => format!("in {own}"),
    }
}

fn ending(ending: Ending) -> String {
    match ending {
        Ending::Exit(exit) => words::exit(exit),
        Ending::Cleanup => "stopped by rankrun".into(),
        Ending::Unknown => "has died".into(),
    }
}

fn state(state: State<'_>) -> String {
    match state {
        State::Attached(Activity::Starting, _) => "not yet at its first stop".into(),
        State::Attached(Activity::Busy, _) => BUSY.into(),
        State::Attached(Activity::Running, _) => "running".into(),
        State::Attached(Activity::Stopped, stack) => format!("stopped {}", place(stack, stack.call())),
        State::Attached(Activity::Closed, _) => NOT_ATTACHED.into(),
        State::Unattached(Unattached::Running) => RUNNING_UNATTACHED.into(),
        State::Unattached(Unattached::HeldAtStart) => "held at its start, not attached".into(),
        State::Unattached(Unattached::HeldAtCrash(cause)) => format!("{}, and is held there", fatal(cause)),
        State::Unattached(Unattached::Ended(how)) => format!("gone: {}", ending(how)),
    }
}

/// Draws the stacks as `rankrun stacks` does. Frames inside MPI and the C library are left out, because they
/// differ between ranks that are doing the same thing.
fn backtraces(subject: Subject, stacks: &[(Process, Stack)]) -> String {
    let mut alike = BTreeMap::<_, Ranks>::new();
    for (process, stack) in stacks {
        let level = stack.program_level();
        let callers = &stack.frames()[level..];
        let has_own = callers.iter().any(|frame| frame.part == Part::Program);
        let frames: Vec<_> = callers.iter().filter(|frame| frame.part == Part::Program || !has_own).collect();
        let is_cut = stack.frames().len() == MAX_FRAMES;
        alike.entry((without_recursion(&frames), stack.call_from(level), is_cut)).or_default().insert(*process);
    }
    let mut paths = Vec::new();
    for ((frames, call, is_cut), ranks) in alike {
        let remark = if is_cut { format!("only the innermost {MAX_FRAMES} frames") } else { String::new() };
        // A proxy is no rank, so its stack gets no set of ranks.
        let ranks = if subject == Subject::Proxy { Ranks::default() } else { ranks };
        paths.push(Path::new(ranks, frames, call, remark));
    }
    tree::draw(&paths)
}

/// A function that calls itself from one line is shown once, and counted.
fn without_recursion(frames: &[&Frame]) -> Vec<Frame> {
    frames
        .chunk_by(|one, next| one == next)
        .map(|run| Frame { omitted: run.len() as u32 - 1, ..run[0].clone() })
        .collect()
}
