//! Writing the launcher's stdin to the ranks that read it. The slowest sets the pace, and what a
//! rank that has closed its stdin would have got is dropped.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, ErrorKind, Write};
use std::os::fd::{AsRawFd, OwnedFd};

use bytes::{Buf, Bytes};
use mio::unix::SourceFd;
use mio::{Interest, Registry};
use nix::fcntl::{FcntlArg, OFlag, fcntl};

use super::ranks::Slot;
use crate::token::Source;

#[derive(Default)]
pub struct Input {
    readers: Vec<Reader>,
}

struct Reader {
    slot: Slot,
    /// `None` until the rank starts.
    pipe: Option<File>,
    /// An empty piece is the end of input.
    queue: VecDeque<Bytes>,
}

impl Input {
    /// Keeps input for a rank that is about to start.
    pub fn expect(&mut self, slot: Slot) {
        self.readers.push(Reader { slot, pipe: None, queue: VecDeque::new() });
    }

    /// Returns the rank's end of its pipe, if it is to have one.
    pub fn open(&mut self, registry: &Registry, slot: Slot) -> io::Result<Option<OwnedFd>> {
        let Some(reader) = self.readers.iter_mut().find(|reader| reader.slot == slot) else { return Ok(None) };
        let (theirs, ours) = nix::unistd::pipe2(OFlag::O_CLOEXEC)?;
        fcntl(&ours, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
        registry.register(&mut SourceFd(&ours.as_raw_fd()), Source::Input.token(slot.0), Interest::WRITABLE)?;
        reader.pipe = Some(ours.into());
        Ok(Some(theirs))
    }

    pub fn push(&mut self, data: Bytes) {
        self.readers.iter_mut().for_each(|reader| reader.queue.push_back(data.clone()));
    }

    pub fn write(&mut self) {
        self.readers.retain_mut(Reader::write);
    }

    pub fn close(&mut self, slot: Slot) {
        self.readers.retain(|reader| reader.slot != slot);
    }

    pub fn backlog(&self) -> usize {
        self.readers.iter().map(|reader| reader.queue.iter().map(Bytes::len).sum()).max().unwrap_or(0)
    }
}

impl Reader {
    /// Returns whether the pipe is still of use.
    fn write(&mut self) -> bool {
        while let (Some(pipe), Some(data)) = (&mut self.pipe, self.queue.front_mut()) {
            if data.is_empty() {
                return false;
            }
            match pipe.write(data) {
                Ok(count) if count == data.len() => drop(self.queue.pop_front()),
                Ok(count) => data.advance(count),
                Err(error) => return error.kind() == ErrorKind::WouldBlock,
            }
        }
        true
    }
}
