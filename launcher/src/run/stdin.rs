//! Reading our stdin for the ranks, on a thread, since a terminal or a file cannot be made
//! non-blocking without changing it for the shell too.

use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver};
use std::time::Duration;

use bytes::Bytes;
use mio::Waker;
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{SigSet, Signal};

const PIECE: usize = 64 << 10;
/// A job in the background looks this often whether it has been given the terminal.
const BACKGROUND_RETRY: Duration = Duration::from_millis(200);

/// The last piece is empty.
pub fn start(waker: Arc<Waker>) -> io::Result<Receiver<Bytes>> {
    let (sender, pieces) = mpsc::sync_channel(2);
    std::thread::Builder::new().name("stdin".into()).spawn(move || {
        // With SIGTTIN blocked, a read from the background fails and does not stop the job.
        let _ = SigSet::from(Signal::SIGTTIN).thread_block();
        let mut buffer = vec![0; PIECE];
        loop {
            let count = read(&mut buffer);
            let sent = sender.send(Bytes::copy_from_slice(&buffer[..count]));
            if sent.is_err() || waker.wake().is_err() || count == 0 {
                return;
            }
        }
    })?;
    Ok(pieces)
}

/// Any lasting error reads as the end of input.
fn read(buffer: &mut [u8]) -> usize {
    let stdin = io::stdin();
    loop {
        match nix::unistd::read(&stdin, buffer) {
            Ok(count) => return count,
            Err(Errno::EINTR) => {}
            Err(Errno::EAGAIN) => drop(poll(&mut [PollFd::new(stdin.as_fd(), PollFlags::POLLIN)], PollTimeout::NONE)),
            Err(Errno::EIO) if nix::unistd::tcgetpgrp(&stdin).is_ok() => std::thread::sleep(BACKGROUND_RETRY),
            Err(_) => return 0,
        }
    }
}
