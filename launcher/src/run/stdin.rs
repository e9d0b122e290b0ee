//! Reads our stdin for the ranks. This takes a thread, because a terminal or a file cannot be made non-blocking
//! without changing it for the shell too.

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
use nix::sys::stat::fstat;
use rankrun_protocol::Problem;

const PIECE: usize = 64 << 10;
/// A job in the background checks this often whether it has been given the terminal.
const BACKGROUND_RETRY: Duration = Duration::from_millis(200);

/// The last piece is empty, or an error.
pub fn start(waker: Arc<Waker>) -> io::Result<Receiver<Result<Bytes, Problem>>> {
    let (sender, pieces) = mpsc::sync_channel(2);
    std::thread::Builder::new().name("stdin".into()).spawn(move || {
        // With SIGTTIN blocked, a read from the background fails and does not stop the job.
        let _ = SigSet::from(Signal::SIGTTIN).thread_block();
        let mut buffer = vec![0; PIECE];
        loop {
            let piece = read(&mut buffer).map(|count| Bytes::copy_from_slice(&buffer[..count]));
            let is_last = !piece.as_ref().is_ok_and(|piece| !piece.is_empty());
            if sender.send(piece).is_err() || waker.wake().is_err() || is_last {
                return;
            }
        }
    })?;
    Ok(pieces)
}

/// A file that fails is an error, because its rest would be missed. A terminal or a socket that fails has ended, and
/// a stdin that is not open for reading, as under `nohup`, is empty.
fn read(buffer: &mut [u8]) -> Result<usize, Problem> {
    let stdin = io::stdin();
    loop {
        match nix::unistd::read(&stdin, buffer) {
            Ok(count) => return Ok(count),
            Err(Errno::EINTR) => {}
            Err(Errno::EAGAIN) => {
                let _ = poll(&mut [PollFd::new(stdin.as_fd(), PollFlags::POLLIN)], PollTimeout::NONE);
            }
            Err(Errno::EIO) if nix::unistd::tcgetpgrp(&stdin).is_ok() => std::thread::sleep(BACKGROUND_RETRY),
            Err(error)
                if error != Errno::EBADF
                    && fstat(&stdin).is_ok_and(|it| it.st_mode & libc::S_IFMT == libc::S_IFREG) =>
            {
                let remedy = "Check the file and its file system, or use --stdin none.";
                return Err(Problem::new(
                    format!("cannot read stdin: {}", rankrun_link::reason(&error.into())),
                    remedy,
                ));
            }
            Err(_) => return Ok(0),
        }
    }
}
