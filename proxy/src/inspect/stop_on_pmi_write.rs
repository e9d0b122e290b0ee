//! Stops a followed rank the moment that it sends a PMI command.
//!
//! Since 4.1, MPICH returns from `MPI_Abort` without waiting to be killed, so by the time that we
//! read the command its stack would have changed. The kernel can signal a socket's owner within the
//! sender's own `write`. So the sender is made the owner. The signal is one that it ignores, and only its tracer
//! notices.
#![allow(unsafe_code)]

use std::os::fd::{AsRawFd, BorrowedFd};

use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::unistd::Pid;

use crate::sys::proc::Status;

const SIGNAL: i32 = libc::SIGURG;
/// The `libc` crate lacks it for glibc.
const F_SETSIG: i32 = 10;

/// `socket` is our end of the PMI connection of process `pid`.
pub fn arm(socket: BorrowedFd<'_>, pid: Pid) {
    if !Status::of(pid).is_some_and(|status| status.has_default_action(SIGNAL)) {
        return;
    }
    // SAFETY: these commands take an integer, and touch none of our memory.
    let set = |command, value: i32| unsafe { libc::fcntl(socket.as_raw_fd(), command, value) } == 0;
    if set(F_SETSIG, SIGNAL)
        && set(libc::F_SETOWN, pid.as_raw())
        && let Ok(flags) = fcntl(socket, FcntlArg::F_GETFL)
    {
        let _ = fcntl(socket, FcntlArg::F_SETFL(OFlag::from_bits_retain(flags) | OFlag::O_ASYNC));
    }
}

/// Whether a wait status is such a stop. Read the rank's socket before the tracer resumes it.
pub fn has_stopped(status: i32) -> bool {
    libc::WIFSTOPPED(status) && libc::WSTOPSIG(status) == SIGNAL
}
