//! Reads the stack of a thread that crashed. Frames are innermost first.

use rankrun_protocol::report::{Failure, FailureKind};
use rankrun_protocol::stack::{Crash, Frame, Part};
use rankrun_protocol::symbol::mpi_call;
use rankrun_proxy::inspect::CRASH_SIGNALS;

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

/// Whether the rank aborted in another thread than the one whose stack was taken. PMI does not say which thread it was.
pub fn aborted_elsewhere(failure: &Failure, crash: &Crash) -> bool {
    let mut calls = crash.frames.iter().filter_map(|frame| mpi_call(frame.function.as_deref()?, frame.part, false));
    matches!(failure.kind, FailureKind::Aborted { .. })
        && crash.signal.is_none()
        && !calls.any(|call| call == "MPI_Abort" || failure.failed_call().is_some())
}

/// The allocator's function within which the rank crashed, if it did.
pub fn allocator(crash: &Crash) -> Option<&str> {
    // An exception for a lack of memory is thrown from `operator new`, and is no sign of damage.
    let threw = crash.frames.iter().any(|frame| frame.function.as_deref() == Some("__cxa_throw"));
    let in_runtime = crash.frames.iter().take_while(|frame| frame.part == Part::Runtime || frame.source.is_none());
    let names = in_runtime.filter_map(|frame| frame.function.as_deref()).map(|name| name.trim_start_matches("__libc_"));
    names.filter(|name| !threw && ALLOCATOR.contains(name)).last()
}

/// The depth and name of the MPI call within which the thread is, unless MPI has called the program back.
pub fn entry_into_mpi(frames: &[Frame]) -> Option<(usize, String)> {
    let in_libraries = frames.iter().take_while(|frame| frame.part != Part::Program).enumerate();
    let call_of = |frame: &Frame| mpi_call(frame.function.as_deref()?, frame.part, false);
    in_libraries.filter_map(|(depth, frame)| Some((depth, call_of(frame)?))).last()
}

/// Leaves out the frames inside an MPI call, except for those of the C library in which the thread crashed.
pub fn relevant_frames(crash: &Crash) -> Vec<Frame> {
    let entry = entry_into_mpi(&crash.frames).map_or(0, |(depth, _)| depth);
    let crashed =
        crash.frames[..entry].iter().take_while(|frame| frame.part == Part::Runtime && crash.signal.is_some());
    crashed.chain(&crash.frames[entry..]).cloned().collect()
}
