//! Our end of one rank's stdout or stderr, which is a pipe or a terminal.

use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::PathBuf;

use bytes::{Bytes, BytesMut};
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use rankrun_link::read_more;
use rankrun_link::shared_buffers::{SharedBuffer, SharedBuffers};

use super::lines::STDIO_BUFFER;
use super::terminal::Terminal;
use crate::sys::proc;

/// The size of an ordinary read, which is all that a pipe holds unless it has been widened.
pub const READ: usize = 64 << 10;
/// More than the kernel keeps for a terminal.
const TERMINAL_CAPACITY: usize = 1 << 20;

pub struct Pipe {
    file: File,
    /// The path of the rank's end, if that is a terminal.
    terminal: Option<PathBuf>,
    /// Every writer has closed its end, so no further event will come.
    hung_up: bool,
    /// The last read was large, so the next goes to a shared buffer.
    flooding: bool,
    /// Once the pipe is being cut, how much more is read from it.
    allowance: Option<usize>,
}

pub enum Reading {
    /// `text` is the prefix followed by the `count` new bytes. With `more`, the pipe may not be empty yet.
    Bytes {
        text: Bytes,
        count: usize,
        more: bool,
    },
    Empty,
    Ended,
}

impl Pipe {
    /// Also returns the rank's end. A node that has run out of terminals gives a pipe instead.
    pub fn open(as_terminal: bool) -> io::Result<(Self, OwnedFd)> {
        let (ours, theirs, terminal) = match as_terminal.then(Terminal::open) {
            Some(Ok(Terminal { ours, theirs, name })) => (ours, theirs, Some(name)),
            _ => {
                let (ours, theirs) = nix::unistd::pipe2(OFlag::O_CLOEXEC)?;
                (ours, theirs, None)
            }
        };
        fcntl(&ours, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
        Ok((Self { file: ours.into(), terminal, hung_up: false, flooding: false, allowance: None }, theirs))
    }

    pub fn handle_hangup(&mut self) {
        self.hung_up = true;
    }

    /// Whether the pipe will end once what it holds now has been read.
    pub fn is_ending(&self) -> bool {
        self.hung_up || self.allowance.is_some()
    }

    /// Ends the pipe after what it holds now, even if a process still writes to it.
    pub fn cut(&mut self) {
        if self.allowance.is_none() {
            self.allowance = Some(self.capacity());
        }
    }

    /// The most that can wait in it.
    pub fn capacity(&self) -> usize {
        fcntl(&self.file, FcntlArg::F_GETPIPE_SZ).map_or(TERMINAL_CAPACITY, |size| size as usize)
    }

    /// What the writing end is called among a process's descriptors in `/proc`.
    pub fn name_in_proc(&self) -> PathBuf {
        let of_pipe = || std::fs::read_link(proc::path_of(&self.file)).unwrap_or_default();
        self.terminal.clone().unwrap_or_else(of_pipe)
    }

    /// Reads once, behind a copy of `prefix`, so that a line which began earlier needs no joining afterwards.
    pub fn read(&mut self, prefix: &[u8], shared: Option<&SharedBuffers>) -> Reading {
        if self.allowance == Some(0) {
            return Reading::Ended;
        }
        let result = match shared.filter(|_| self.flooding).and_then(SharedBuffers::take) {
            Some(buffer) => self.read_shared(prefix, buffer),
            None => self.read_private(prefix),
        };
        match result {
            Ok((text, filled)) if text.len() > prefix.len() => {
                let count = text.len() - prefix.len();
                self.flooding = count >= READ / 2;
                self.allowance = self.allowance.map(|left| left.saturating_sub(count));
                // A terminal gives short reads even when it has more.
                Reading::Bytes { text, count, more: filled || self.is_ending() || self.terminal.is_some() }
            }
            Err(error) if error.kind() == ErrorKind::Interrupted => self.read(prefix, shared),
            Err(error) if error.kind() == ErrorKind::WouldBlock && self.allowance.is_none() => Reading::Empty,
            // A terminal ends with an error, and a pipe with a read of nothing.
            _ => Reading::Ended,
        }
    }

    /// Also returns whether the read filled all of its room.
    fn read_private(&self, prefix: &[u8]) -> io::Result<(Bytes, bool)> {
        let mut buffer = BytesMut::with_capacity(prefix.len() + READ);
        buffer.extend_from_slice(prefix);
        let count = read_more(&self.file, &mut buffer)?;
        // Credit counts bytes, so a short line must not keep a large allocation while it waits.
        Ok((Vec::from(buffer).into_boxed_slice().into(), count >= READ))
    }

    fn read_shared(&mut self, prefix: &[u8], mut buffer: SharedBuffer) -> io::Result<(Bytes, bool)> {
        let (start, rest) = buffer.bytes().split_at_mut(prefix.len());
        start.copy_from_slice(prefix);
        // Whole blocks are read, because `Lines` tells a full stdio buffer from a prompt by the size of a read.
        let room = rest.len() - rest.len() % STDIO_BUFFER;
        let count = self.file.read(&mut rest[..room])?;
        Ok((buffer.freeze(prefix.len() + count), count == room))
    }
}

impl AsFd for Pipe {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}
