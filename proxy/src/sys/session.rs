//! Getting a proxy out of the reach of the launcher's terminal, so that Ctrl-C comes only through the launcher.
#![allow(unsafe_code)]

use std::fs::File;
use std::os::fd::AsRawFd;

use nix::unistd::{Pid, setpgid, setsid};

pub fn start_own() {
    // This fails only for a process that leads its own group already.
    let _ = setsid();
}

/// Leaves the terminal and the process group, but stays in the session. Linux may schedule each session as a group,
/// and then ranks can yield to those of other jobs, as under `ctest -j`, only from within one session.
pub fn leave_terminal_only() {
    let has_left = match File::open("/dev/tty") {
        // SAFETY: this request takes no argument. In a process that does not lead its session, it affects no other.
        Ok(terminal) => unsafe { libc::ioctl(terminal.as_raw_fd(), libc::TIOCNOTTY) == 0 },
        Err(error) => error.raw_os_error() == Some(libc::ENXIO),
    };
    if !has_left || setpgid(Pid::this(), Pid::this()).is_err() {
        start_own();
    }
}
