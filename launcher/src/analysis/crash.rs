//! Reads the stack of a thread that crashed. Frames are innermost first.

use rankrun_protocol::report::{Failure, FailureKind};
use rankrun_protocol::stack::{Crash, Frame, MpiEntry, Part, mpi_entry};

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
    rankrun_protocol::stack::is_crash_signal(signal)
}

/// Whether the thread that aborted had left the call before its stack was taken.
pub fn aborted_elsewhere(failure: &Failure, crash: &Crash) -> bool {
    let is_aborting =
        |entry: MpiEntry| entry.call == "MPI_Abort" || entry.called_back || failure.failed_call().is_some();
    matches!(failure.kind, FailureKind::Aborted { .. })
        && crash.signal.is_none()
        && !mpi_entry(&crash.frames).is_some_and(is_aborting)
}

/// The allocator's function within which the rank crashed, if it did.
pub fn allocator(crash: &Crash) -> Option<&str> {
    // An exception for a lack of memory is thrown from `operator new`, and is no sign of damage.
    let threw = crash.frames.iter().any(|frame| frame.function.as_deref() == Some("__cxa_throw"));
    let in_runtime = crash.frames.iter().take_while(|frame| frame.part == Part::Runtime || frame.source.is_none());
    let names = in_runtime.filter_map(|frame| frame.function.as_deref()).map(|name| name.trim_start_matches("__libc_"));
    names.filter(|name| !threw && ALLOCATOR.contains(name)).last()
}

/// The MPI call within which the thread is. If MPI has called the program back, only a call made from there counts.
pub fn entry_into_mpi(frames: &[Frame]) -> Option<MpiEntry> {
    match mpi_entry(frames)? {
        MpiEntry { called_back: true, .. } => {
            mpi_entry(&frames[..frames.iter().position(|frame| frame.part == Part::Program)?])
        }
        entry => Some(entry),
    }
}

/// Leaves out the frames inside an MPI call, except for those of the C library in which the thread crashed.
pub fn relevant_frames(crash: &Crash) -> Vec<Frame> {
    let entry = entry_into_mpi(&crash.frames).map_or(0, |entry| entry.depth);
    let crashed =
        crash.frames[..entry].iter().take_while(|frame| frame.part == Part::Runtime && crash.signal.is_some());
    crashed.chain(&crash.frames[entry..]).cloned().collect()
}
