//! The part of a failure report that `--backtrace` adds.

use rankrun_protocol::report::{Failure, FailureKind};
use rankrun_protocol::stack::{Backtrace, Crash, Frame, Part};
use rankrun_protocol::symbol::mpi_call;
use rankrun_proxy::inspect::CRASH_SIGNALS;

use super::tree::place;
use super::verdict::why_hidden;

/// The column of places is not pushed further right by one long name.
const NAME_WIDTH: usize = 40;
/// Of one library's frames in a row, the outermost so many are named.
const MOST_NAMES: usize = 4;

const ALLOCATOR: &[&str] = &[
    "malloc",
    "calloc",
    "realloc",
    "reallocarray",
    "free",
    "memalign",
    "posix_memalign",
    "aligned_alloc",
    "operator new",
    "operator new[]",
    "operator delete",
    "operator delete[]",
];

/// Whether `signal` is one for which `--backtrace` takes a stack.
pub fn is_crash(signal: i32) -> bool {
    CRASH_SIGNALS.contains(&signal)
}

/// The stack, innermost call first, or why a crash has none.
pub fn lines(failure: &Failure) -> Vec<String> {
    let why = match &failure.backtrace {
        None => return Vec::new(),
        Some(Backtrace::Taken(crash)) if is_elsewhere(failure, crash) => {
            return vec!["  no stack: the main thread was not in the call that aborted".to_owned()];
        }
        Some(Backtrace::Taken(crash)) => return stack(crash),
        Some(Backtrace::Hidden(hidden)) => why_hidden(hidden),
        Some(Backtrace::LetGo) => "it had been let go for a debugger".to_owned(),
        Some(Backtrace::Missed) => {
            "--backtrace follows a rank from MPI_Init on, and a sanitized one only to MPI_Finalize; try --gdb-on-crash"
                .to_owned()
        }
    };
    failure.signal().is_some_and(is_crash).then(|| format!("  no stack: {why}")).into_iter().collect()
}

/// An abort is known from its PMI command, which does not say who sent it.
fn is_elsewhere(failure: &Failure, crash: &Crash) -> bool {
    let mut calls = crash.frames.iter().filter_map(|frame| mpi_call(frame.function.as_deref()?, frame.part, false));
    matches!(failure.kind, FailureKind::Aborted { .. })
        && !calls.any(|call| call == "MPI_Abort" || failure.failed_call().is_some())
}

fn stack(crash: &Crash) -> Vec<String> {
    let rows = rows(&without_insides_of_mpi(crash));
    let width =
        rows.iter().map(|(name, _)| name.chars().count()).filter(|&width| width <= NAME_WIDTH).max().unwrap_or(0);
    let mut lines: Vec<_> =
        rows.iter().map(|(name, place)| format!("    {name:width$}  {place}").trim_end().to_owned()).collect();
    lines.extend(crash.thread.map(|thread| format!("  This is thread {thread}, not the main one.")));
    let mut own = crash.frames.iter().filter(|frame| frame.part == Part::Program).peekable();
    if own.peek().is_some() && own.all(|frame| frame.source.is_none()) {
        lines.push("  Compile with -g to see source lines.".to_owned());
    }
    lines
}

/// What the stack of a crash suggests. `valgrind` is the option that runs the rank under it.
pub fn advice(backtrace: &Backtrace, signal: i32, heap_damaged: bool, valgrind: &str) -> Option<String> {
    const FIRST_PAGE: u64 = 4096;
    let damage = "the heap was damaged earlier, usually by a write past an array or a second free.";
    let crash = if let Backtrace::Taken(crash) = backtrace { Some(crash) } else { None };
    Some(match (crash, crash.and_then(allocator)) {
        (Some(Crash { stack_overflow: true, .. }), _) => {
            "The stack overflowed. Look for endless recursion or a large local array, or raise ulimit -s.".to_owned()
        }
        (_, Some(function)) => format!("A crash inside {function} means that {damage}\nTry {valgrind} to find where."),
        _ if heap_damaged => format!("That message means that {damage}\nTry {valgrind} to find where."),
        (Some(Crash { address: Some(_), frames, .. }), _) if let Some((_, call)) = entry_into_mpi(frames) => format!(
            "A crash inside {call} usually means a bad pointer, or a buffer shorter than its count says.\n\
             Try {valgrind} to find which."
        ),
        (Some(Crash { address: Some(address @ ..FIRST_PAGE), .. }), _) => {
            format!("It used address {address:#x}, so a pointer was probably null.")
        }
        (Some(Crash { address: Some(address), .. }), _) => {
            format!("It used address {address:#x}, which is not its to use. Try {valgrind} for where that came from.")
        }
        (Some(Crash { signal: Some(libc::SIGILL), .. }), _) => "It may be built for a newer processor.".to_owned(),
        (Some(Crash { signal: Some(libc::SIGFPE), .. }), _) => {
            "That is usually an integer division by zero, or a floating-point trap that the program enabled.".to_owned()
        }
        // The processor names no address that is far out of range.
        _ if matches!(signal, libc::SIGSEGV | libc::SIGBUS) => format!("Try {valgrind} to find the bad access."),
        _ => return None,
    })
}

/// The allocator's function within which the rank crashed, if it did.
fn allocator(crash: &Crash) -> Option<&str> {
    // An exception for a lack of memory is thrown from `operator new`, and is no sign of damage.
    let threw = crash.frames.iter().any(|frame| frame.function.as_deref() == Some("__cxa_throw"));
    let in_runtime = crash.frames.iter().take_while(|frame| frame.part == Part::Runtime || frame.source.is_none());
    let names = in_runtime.filter_map(|frame| frame.function.as_deref()).map(|name| name.trim_start_matches("__libc_"));
    names.filter(|name| !threw && ALLOCATOR.contains(name)).last()
}

/// The depth and name of the MPI call within which the thread is, unless MPI has called the program back.
fn entry_into_mpi(frames: &[Frame]) -> Option<(usize, String)> {
    let in_libraries = frames.iter().take_while(|frame| frame.part != Part::Program).enumerate();
    let call_of = |frame: &Frame| mpi_call(frame.function.as_deref()?, frame.part, false);
    in_libraries.filter_map(|(depth, frame)| Some((depth, call_of(frame)?))).last()
}

/// Of all that an MPI call led to, only a crash in the C library tells its caller anything.
fn without_insides_of_mpi(crash: &Crash) -> Vec<Frame> {
    let entry = entry_into_mpi(&crash.frames).map_or(0, |(depth, _)| depth);
    let crashed =
        crash.frames[..entry].iter().take_while(|frame| frame.part == Part::Runtime && crash.signal.is_some());
    crashed.chain(&crash.frames[entry..]).cloned().collect()
}

/// A frame of the program has a row to itself. Those of one library share one, and the inside of
/// MPI is named by the call that the program made.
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
        rows.extend((outermost.omitted > 0).then(|| (format!("({} more calls)", outermost.omitted), String::new())));
    }
    rows
}
