//! Stopping the process without losing the links whose far end expects answers.
//!
//! sshd hangs up on a client that leaves its keep-alives unanswered, and built-in SSH stops with
//! the rest of us. So the kernel is asked to continue us when such a socket gets input. We give the
//! transports' thread a moment to answer, and stop again.

#![allow(unsafe_code)]

use std::ffi::c_int;
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::time::Duration;

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{Signal, raise};
use signal_hook::iterator::SignalsInfo;
use signal_hook::iterator::exfiltrator::WithRawSiginfo;

/// `libc` lacks this constant, which is the same on every architecture that we run on.
const F_SETSIG: c_int = 10;
/// The codes of a signal that a descriptor caused, from `POLL_IN` to `POLL_HUP`.
const BY_A_SOCKET: std::ops::RangeInclusive<c_int> = 1..=6;
const POLL_INTERVAL: Duration = Duration::from_millis(10);
/// How many times we check that the transports have read their input, before we stop waiting for them.
const MOST_POLLS: usize = 100;

/// The sockets that wake a stopped process.
#[derive(Clone, Default)]
pub struct WakeSockets(Arc<Mutex<Vec<Weak<OwnedFd>>>>);

impl WakeSockets {
    /// The socket stays registered for as long as the caller keeps it.
    pub fn add(&self, socket: &Arc<OwnedFd>) {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).push(Arc::downgrade(socket));
    }

    /// Stops the process, and returns when someone has continued it.
    pub fn stop_process(&self) {
        let sockets: Vec<_> =
            self.0.lock().unwrap_or_else(PoisonError::into_inner).iter().filter_map(Weak::upgrade).collect();
        if sockets.is_empty() || suspend(&sockets).is_err() {
            let _ = raise(Signal::SIGSTOP);
        }
    }
}

fn suspend(sockets: &[Arc<OwnedFd>]) -> io::Result<()> {
    let mut continuations = SignalsInfo::<WithRawSiginfo>::new([libc::SIGCONT])?;
    let mut was_continued = || continuations.pending().any(|signal| !BY_A_SOCKET.contains(&signal.si_code));
    let set_all = |on| sockets.iter().try_for_each(|socket| set_wake_on_input(socket, on));
    set_all(true)?;
    'suspended: loop {
        // We stop again only after two checks without input, which leaves time to answer what was just read.
        let mut quiet = 0;
        for _ in 0..MOST_POLLS {
            std::thread::sleep(POLL_INTERVAL);
            quiet = if has_input(sockets) { 0 } else { quiet + 1 };
            if was_continued() {
                break 'suspended;
            } else if quiet == 2 {
                break;
            }
        }
        let _ = raise(Signal::SIGSTOP);
    }
    let _ = set_all(false);
    Ok(())
}

fn set_wake_on_input(socket: &OwnedFd, on: bool) -> nix::Result<()> {
    for (command, value) in [(libc::F_SETOWN, std::process::id().cast_signed()), (F_SETSIG, libc::SIGCONT)] {
        // SAFETY: both commands take an integer, and touch no memory of ours.
        Errno::result(unsafe { libc::fcntl(socket.as_raw_fd(), command, value) })?;
    }
    let mut flags = OFlag::from_bits_retain(fcntl(socket, FcntlArg::F_GETFL)?);
    flags.set(OFlag::O_ASYNC, on);
    fcntl(socket, FcntlArg::F_SETFL(flags)).map(drop)
}

fn has_input(sockets: &[Arc<OwnedFd>]) -> bool {
    let mut sockets: Vec<_> = sockets.iter().map(|socket| PollFd::new(socket.as_fd(), PollFlags::POLLIN)).collect();
    poll(&mut sockets, PollTimeout::ZERO) != Ok(0)
}
