//! Writing the launcher's stdin to the ranks that read it. The slowest sets the pace, and what a
//! rank that has closed its stdin would have got is dropped.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, ErrorKind, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::time::Duration;

use bytes::Bytes;
use mio::unix::SourceFd;
use mio::{Interest, Registry};
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use rankrun_pmi::RankSet;
use rankrun_protocol::Instant;
use rankrun_tree::token::Source;

use super::Node;
use crate::ranks::Slot;

/// How far a rank may fall behind when several read. It may be waiting in MPI for one that needs more input.
const LAG: usize = 64 << 20;
/// About what a piece costs beyond its bytes.
const OVERHEAD: usize = 128;
/// A rank that has held the others up for this long, and has yet to read anything, is pointed out.
const PATIENCE: Duration = Duration::from_secs(10);
/// What a pipe takes before its reader has read.
const PIPE: usize = 64 << 10;

pub struct Input {
    readers: Vec<Reader>,
    /// What some reader has yet to get. An empty piece is the end of input.
    pieces: VecDeque<Bytes>,
    weight: usize,
    lag: usize,
    stall: Stall,
}

struct Reader {
    slot: Slot,
    /// `None` until the rank starts.
    pipe: Option<File>,
    /// The next byte for it: an index into the pieces, and one into that piece.
    next: (usize, usize),
    written: usize,
}

#[derive(Clone, Copy)]
enum Stall {
    None,
    TellAt(Instant),
    Told,
}

impl Node {
    pub(super) fn write_input(&mut self, now: Instant) {
        let idle: RankSet = self.input.write(now).into_iter().map(|slot| self.ranks[slot].process.rank).collect();
        if !idle.is_empty() {
            let who = if idle.len() == 1 { "rank" } else { "ranks" };
            self.note(format!(
                "{} MB of stdin wait for {who} {idle}, and the other ranks get no more until that is read; \
                 give --stdin only the ranks that read",
                LAG >> 20
            ));
        }
    }
}

impl Input {
    /// `readers` are those of the whole job.
    pub fn new(readers: &RankSet) -> Self {
        let (lag, stall) = if readers.len() > 1 { (LAG, Stall::None) } else { (0, Stall::Told) };
        Self { readers: Vec::new(), pieces: VecDeque::new(), weight: 0, lag, stall }
    }

    /// Keeps input for a rank that is about to start.
    pub fn expect(&mut self, slot: Slot) {
        self.readers.push(Reader { slot, pipe: None, next: (0, 0), written: 0 });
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
        self.weight += data.len() + OVERHEAD;
        self.pieces.push_back(data);
    }

    pub fn close(&mut self, slot: Slot) {
        self.readers.retain(|reader| reader.slot != slot);
    }

    /// What waits beyond the lag that is allowed.
    pub fn backlog(&self) -> usize {
        self.weight.saturating_sub(self.lag)
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        if let Stall::TellAt(time) = self.stall { Some(time) } else { None }
    }

    /// Returns, once, the ranks that hold the others up by never reading.
    fn write(&mut self, now: Instant) -> Vec<Slot> {
        self.readers.retain_mut(|reader| reader.write(&self.pieces));
        let taken = self.readers.iter().map(|reader| reader.next.0).min().unwrap_or(self.pieces.len());
        self.weight -= self.pieces.drain(..taken).map(|piece| piece.len() + OVERHEAD).sum::<usize>();
        self.readers.iter_mut().for_each(|reader| reader.next.0 -= taken);
        match self.stall {
            Stall::Told => {}
            _ if self.backlog() == 0 => self.stall = Stall::None,
            Stall::None => self.stall = Stall::TellAt(now + PATIENCE),
            Stall::TellAt(time) if now < time => {}
            Stall::TellAt(_) => {
                self.stall = Stall::Told;
                return self.readers.iter().filter(|reader| reader.written <= PIPE).map(|reader| reader.slot).collect();
            }
        }
        Vec::new()
    }
}

impl Reader {
    /// Returns whether the pipe is still of use.
    fn write(&mut self, pieces: &VecDeque<Bytes>) -> bool {
        while let (Some(pipe), Some(piece)) = (&mut self.pipe, pieces.get(self.next.0)) {
            if piece.is_empty() {
                return false;
            }
            match pipe.write(&piece[self.next.1..]) {
                Ok(count) => (self.next.1, self.written) = (self.next.1 + count, self.written + count),
                Err(error) => return error.kind() == ErrorKind::WouldBlock,
            }
            if self.next.1 == piece.len() {
                self.next = (self.next.0 + 1, 0);
            }
        }
        true
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;

    use super::*;

    #[test]
    fn a_rank_that_never_reads_holds_the_others_up_late_and_is_named_once() {
        let (poll, mut input) = (mio::Poll::new().unwrap(), Input::new(&RankSet::from_range(0..2)));
        let [mut reading, _idle] = [Slot(0), Slot(1)].map(|slot| {
            input.expect(slot);
            File::from(input.open(poll.registry(), slot).unwrap().unwrap())
        });
        let (piece, mut read) = (Bytes::from(vec![7; 4096]), 0);
        while input.backlog() == 0 {
            input.push(piece.clone());
            assert_eq!(input.write(Instant::ZERO), []);
            read += reading.read(&mut [0; 4096]).unwrap();
        }
        assert!(read > LAG * 9 / 10);
        assert_eq!(input.next_deadline(), Some(Instant::at(PATIENCE)));
        assert_eq!(
            [input.write(Instant::at(PATIENCE)), input.write(Instant::at(3 * PATIENCE))],
            [vec![Slot(1)], vec![]]
        );
        input.close(Slot(1));
        input.write(Instant::at(3 * PATIENCE));
        assert_eq!((input.weight, input.next_deadline()), (0, None));
    }
}
