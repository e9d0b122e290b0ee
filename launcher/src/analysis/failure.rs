//! Judges the likely cause of a rank's failure from how it ended, what it last wrote, its stack and its host's state.

use std::net::SocketAddr;

use rankrun_protocol::evidence::{Interface, Space};
use rankrun_protocol::printed;
use rankrun_protocol::report::{Exit, Failure, FailureKind, OutOfMemory, Stage};
use rankrun_protocol::stack::{Backtrace, Crash, Part};
use rankrun_protocol::symbol::mpi_call;

use super::crash;

/// glibc's allocator begins with one of these when it aborts.
const HEAP_MESSAGES: [&str; 10] = [
    "malloc(): ",
    "free(): ",
    "realloc(): ",
    "malloc_consolidate(): ",
    "munmap_chunk(): ",
    "mremap_chunk(): ",
    "double free or corruption",
    "corrupted size vs. prev_size",
    "corrupted double-linked list",
    "Fatal glibc error: malloc",
];
/// Open MPI and UCX print one of these when a segment of shared memory does not fit.
const NO_ROOM_MESSAGES: [&str; 2] = ["not enough space for /dev/shm", "Please check that /dev/shm"];
/// No MPI library can start with less shared memory than this.
const NEARLY_NOTHING: u64 = 1 << 20;
/// An access below this address went through a null pointer.
const FIRST_PAGE: u64 = 4096;

/// What probably made a rank fail.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Suspect {
    MissingLibrary(String),
    MissingPythonModule(String),
    /// Something closed the descriptor in `PMI_FD` before `MPI_Init`.
    ClosedPmiSocket,
    /// `/dev/shm` is full, or the MPI library has said that it is too small.
    SharedMemory(Space),
    /// A SIGBUS, with room in `/dev/shm` now. The dead rank may have held that room.
    MappedFile(Option<Space>),
    /// The MPI library could not connect to another rank.
    Network(Option<SocketAddr>),
    /// The MPI library looked for another rank at an address that the rank's own host has.
    OwnAddress(Interface),
    /// The rank ran under valgrind, whose report says more than we can.
    SeeValgrind,
    StackOverflow {
        in_main_thread: bool,
    },
    HeapDamage {
        /// The allocator's function that crashed, if there is a stack.
        inside: Option<String>,
    },
    /// A bad access within this MPI call.
    BadBuffer(String),
    NullPointer(u64),
    BadAccess(Option<u64>),
    NewerProcessor,
    Arithmetic,
    /// A crash of which nothing more can be said without its stack.
    Crash,
    OutOfMemory(Option<OutOfMemory>),
    ProcessorTimeLimit,
    FileSizeLimit,
    /// An MPI call came before `MPI_Init`, or after `MPI_Finalize`.
    CallOutOfTime {
        call: Option<String>,
        after_finalize: bool,
    },
    /// The MPI library found an error in this call.
    MpiError(String),
    NoFinalize,
    NoInit,
}

/// The signal that the program caught, and answered by aborting or exiting.
pub fn caught_signal(failure: &Failure) -> Option<i32> {
    if failure.signal().is_some() {
        return None;
    }
    let from_petsc = || {
        let output = String::from_utf8_lossy(&failure.last_output);
        output.rsplit_once("PETSC ERROR: Caught signal number ")?.1.split(' ').next()?.parse().ok()
    };
    stack_of(failure).and_then(|crash| crash.signal).or_else(from_petsc).filter(|&signal| crash::is_crash(signal))
}

/// `spans_hosts` says whether the job has more than one host.
pub fn suspect(failure: &Failure, spans_hosts: bool) -> Option<Suspect> {
    let ended = match failure.kind {
        FailureKind::Ended { exit, stage } => Some((exit, stage)),
        FailureKind::Aborted { .. } => None,
        _ => return None,
    };
    let output = String::from_utf8_lossy(&failure.last_output);
    let signal = failure.signal().or_else(|| caught_signal(failure));
    if let Some(suspect) = of_setup(failure, &output).or_else(|| of_host(failure, signal, &output, spans_hosts)) {
        return Some(suspect);
    }
    if let Some(signal) = signal {
        return of_signal(failure, signal, &output);
    }
    if let Some(suspect) = call_out_of_time(&output, ended.is_none_or(|(_, stage)| stage != Stage::NoMpi)) {
        return Some(suspect);
    }
    match ended {
        Some((Exit::Code(0), Stage::Initialized)) if !failure.tells_of_abort() => Some(Suspect::NoFinalize),
        // A rank that fails before `MPI_Init` has a reason of its own, and its output says which.
        Some((Exit::Code(0), Stage::NoMpi)) => Some(Suspect::NoInit),
        _ => failure.failed_call().map(Suspect::MpiError),
    }
}

/// The library that the dynamic loader says, in `output`, that it cannot find.
fn missing_library(output: &str) -> Option<&str> {
    let line = output.split_once("error while loading shared libraries: ")?.1.lines().next()?;
    Some(line.split_once(": cannot open shared object file")?.0)
}

/// Whether a file system was probably full when a rank died. The rank's own files have been freed since.
pub fn was_full(space: Space) -> bool {
    space.free < space.size / 4
}

fn stack_of(failure: &Failure) -> Option<&Crash> {
    if let Some(Backtrace::Taken(crash)) = &failure.backtrace { Some(crash) } else { None }
}

/// Looks for something that the program needs in order to start.
fn of_setup(failure: &Failure, output: &str) -> Option<Suspect> {
    if let Some(library) = missing_library(output) {
        return Some(Suspect::MissingLibrary(library.to_owned()));
    }
    if let Some(exception) = printed::exception(&failure.last_output)
        && let Some(module) = exception.summary.strip_prefix("ModuleNotFoundError: No module named ")
    {
        return Some(Suspect::MissingPythonModule(module.split('\'').nth(1).unwrap_or(module).to_owned()));
    }
    failure.lost_its_pmi_socket().then_some(Suspect::ClosedPmiSocket)
}

/// Looks for a fault of the host or of its network. These count only where the failure is one that they cause.
fn of_host(failure: &Failure, signal: Option<i32>, output: &str, spans_hosts: bool) -> Option<Suspect> {
    // MPI libraries also print these complaints as mere warnings, and then go on.
    let mpi_gave_up =
        signal.is_none() && (failure.failed_call().is_some() || printed::tells_of_open_mpi_error(&failure.last_output));
    if let Some(space) = failure.host.shared_memory {
        let maps_memory = |call: String| call.starts_with("MPI_Init") || call.starts_with("MPI_Win_allocate");
        let could_not_map = space.free < NEARLY_NOTHING && failure.failed_call().is_some_and(maps_memory);
        let was_refused = mpi_gave_up && NO_ROOM_MESSAGES.iter().any(|message| output.contains(message));
        if could_not_map || was_refused || (signal == Some(libc::SIGBUS) && was_full(space)) {
            return Some(Suspect::SharedMemory(space));
        }
    }
    let fault = printed::connection_fault(&failure.last_output).filter(|_| spans_hosts && mpi_gave_up)?;
    match fault.peer().and_then(|peer| failure.host.network.interface_at(peer.ip())) {
        Some(interface) => Some(Suspect::OwnAddress(interface.clone())),
        None => Some(Suspect::Network(fault.peer())),
    }
}

fn of_signal(failure: &Failure, signal: i32, output: &str) -> Option<Suspect> {
    if !crash::is_crash(signal) {
        return match signal {
            libc::SIGKILL => Some(Suspect::OutOfMemory(failure.out_of_memory.clone())),
            libc::SIGXCPU => Some(Suspect::ProcessorTimeLimit),
            libc::SIGXFSZ => Some(Suspect::FileSizeLimit),
            _ => None,
        };
    }
    if output.contains(&format!("=={}== ", failure.pid)) {
        return Some(Suspect::SeeValgrind);
    }
    let stack = stack_of(failure);
    if let Some(stack) = stack.filter(|stack| stack.stack_overflow) {
        return Some(Suspect::StackOverflow { in_main_thread: stack.thread.is_none() });
    }
    let inside = stack.and_then(crash::allocator).map(str::to_owned);
    if inside.is_some() || (signal == libc::SIGABRT && HEAP_MESSAGES.iter().any(|message| output.contains(message))) {
        return Some(Suspect::HeapDamage { inside });
    }
    // A handler may have turned the first signal into another, such as SIGABRT.
    let signal = stack.and_then(|stack| stack.signal).unwrap_or(signal);
    let address = stack.and_then(|stack| stack.address);
    if signal != libc::SIGBUS
        && address.is_some()
        && let Some(entry) = stack.and_then(|stack| crash::entry_into_mpi(&stack.frames))
    {
        return Some(Suspect::BadBuffer(entry.call));
    }
    Some(match (signal, address) {
        (libc::SIGBUS, _) => Suspect::MappedFile(failure.host.shared_memory.filter(|space| space.size < u64::MAX)),
        (_, Some(address @ ..FIRST_PAGE)) => Suspect::NullPointer(address),
        // A SIGSEGV comes without an address if the pointer is outside the processor's address space.
        (_, Some(_)) | (libc::SIGSEGV, None) => Suspect::BadAccess(address),
        (libc::SIGILL, None) => Suspect::NewerProcessor,
        (libc::SIGFPE, None) => Suspect::Arithmetic,
        _ => Suspect::Crash,
    })
}

/// Newer MPICH has one message for both cases, so `was_initialized` decides between them.
fn call_out_of_time(output: &str, was_initialized: bool) -> Option<Suspect> {
    let call = |name: &str| mpi_call(name, Part::Mpi, false);
    if let Some((_, rest)) = output.rsplit_once("Attempting to use an MPI routine ") {
        let name = rest.strip_prefix('(').and_then(|rest| rest.split_once(')'));
        let call = name.and_then(|(name, _)| call(name));
        return Some(Suspect::CallOutOfTime { call, after_finalize: was_initialized });
    }
    let (before, rest) = output.rsplit_once("() function was called ")?;
    let call = call(before.rsplit_once("*** The ")?.1);
    Some(Suspect::CallOutOfTime { call, after_finalize: rest.starts_with("after") })
}
