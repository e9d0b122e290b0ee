//! Forking a proxy from a process that has no threads yet.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::RawFd;
use std::panic::{AssertUnwindSafe, catch_unwind};

use nix::unistd::{ForkResult, Pid, fork};

/// Runs `child` in a new process, which exits with what it returns and never comes back here.
/// The caller must not have started a thread.
pub fn fork_with(child: impl FnOnce() -> u8) -> io::Result<Pid> {
    // SAFETY: with one thread, the child's memory is as consistent as ours.
    match unsafe { fork() }? {
        ForkResult::Parent { child } => Ok(child),
        ForkResult::Child => {
            let status = catch_unwind(AssertUnwindSafe(child)).unwrap_or(101);
            // SAFETY: leaves without running the parent's destructors or exit handlers.
            unsafe { libc::_exit(status.into()) }
        }
    }
}

/// Closes every descriptor above stderr but `keep`. For the start of a process, or of a child of
/// [`fork_with`], where nothing that owns one of them will run again.
pub fn close_all_but(keep: Option<RawFd>) {
    let spans = match keep {
        Some(keep) => [3..=keep - 1, keep + 1..=RawFd::MAX],
        None => [3..=3, 4..=RawFd::MAX],
    };
    for span in spans.into_iter().filter(|span| !span.is_empty()) {
        // SAFETY: by the contract above, no one will use or close these again.
        if unsafe { libc::syscall(libc::SYS_close_range, *span.start(), *span.end(), 0) } == 0 {
            continue;
        }
        // Kernels before 5.9 lack `close_range`.
        for fd in super::proc::own_descriptors().into_iter().filter(|fd| span.contains(fd)) {
            // SAFETY: as above.
            unsafe { libc::close(fd) };
        }
    }
}
