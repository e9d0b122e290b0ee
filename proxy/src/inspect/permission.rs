//! Finds out whether a process can be traced, and why not.

use std::io;

use rankrun_protocol::Pid;
use rankrun_protocol::stack::{CannotTrace, NoStack, ReadFailure};

use crate::sys::proc::{self, Mapping, Memory, Status};

/// Finds the obstacles that show without attaching. A seccomp filter does not.
pub fn check(pid: Pid) -> Result<(), CannotTrace> {
    let is_denied = || Memory::open(pid).is_err_and(|error| error.kind() == io::ErrorKind::PermissionDenied);
    match why_refused(pid) {
        CannotTrace::Forbidden { .. } if !is_denied() => Ok(()),
        reason => Err(reason),
    }
}

/// Explains why the kernel has refused to attach to a living thread.
pub fn why_refused(thread: Pid) -> CannotTrace {
    match Status::of(thread).and_then(|status| status.tracer()) {
        Some(tracer) => {
            let name = Status::of(tracer).map_or_else(|| "a debugger".to_owned(), |status| status.name().to_owned());
            CannotTrace::Traced { by: format!("{name} (pid {tracer})") }
        }
        None => forbidden(),
    }
}

/// Explains why a process's memory or mappings could not be opened.
pub fn explain(error: &io::Error) -> NoStack {
    match error.kind() {
        io::ErrorKind::PermissionDenied => NoStack::CannotTrace(forbidden()),
        _ => NoStack::Unreadable(ReadFailure::Os(error.raw_os_error().unwrap_or(libc::EIO))),
    }
}

/// Whether the process is valgrind, whose stack is not that of the program on its simulated processor.
pub fn is_valgrind(mappings: &[Mapping]) -> bool {
    mappings.iter().any(|mapping| mapping.is_code_of("vgpreload_core"))
}

fn forbidden() -> CannotTrace {
    CannotTrace::Forbidden { yama: proc::yama_scope() }
}
