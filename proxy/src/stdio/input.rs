//! Writes the launcher's stdin to the ranks that read it. The slowest rank sets the pace, and a rank that has closed
//! its stdin gets no more.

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
use rankrun_protocol::note::HostNote;
use rankrun_tree::token::Source;

use crate::outbox::Outbox;
use crate::ranks::{Ranks, Slot};

/// How far a rank may fall behind the others that read stdin. Some lag is needed, because the slow rank may be
/// waiting in MPI for one that needs more input first.
const LAG: usize = 64 << 20;
/// About how much memory a piece takes beyond its bytes.
const OVERHEAD: usize = 128;
/// A rank that has never read is named when it has held up the others for this long.
const WARN_AFTER: Duration = Duration::from_secs(10);
/// How much can be written to a pipe that nobody reads.
const PIPE: usize = 64 << 10;

pub struct Input {
    readers: Vec<Reader>,
    /// The input that some reader has not been given yet. An empty piece marks its end.
    pieces: VecDeque<Bytes>,
    /// The memory that `pieces` take, and how much of it is allowed without slowing the launcher.
    weight: usize,
    lag: usize,
    stall: Stall,
}

struct Reader {
    slot: Slot,
    /// `None` until the rank starts.
    pipe: Option<File>,
    /// Its next byte, as the index of a piece and an offset in that piece.
    next: (usize, usize),
    written: usize,
}

/// Whether a rank that holds up the others is to be named.
#[derive(Clone, Copy)]
enum Stall {
    None,
    WarnAt(Instant),
    Warned,
}

impl Input {
    /// `readers` are the ranks that read stdin, on all nodes.
    pub fn new(readers: &RankSet) -> Self {
        let (lag, stall) = if readers.len() > 1 { (LAG, Stall::None) } else { (0, Stall::Warned) };
        Self { readers: Vec::new(), pieces: VecDeque::new(), weight: 0, lag, stall }
    }

    /// Keeps input for a rank that is about to start.
    pub fn expect(&mut self, slot: Slot) {
        self.readers.push(Reader { slot, pipe: None, next: (0, 0), written: 0 });
    }

    /// Returns the rank's end of its pipe, if it was [expected](Self::expect).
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

    /// How many bytes wait beyond the lag that is allowed.
    pub fn backlog(&self) -> usize {
        self.weight.saturating_sub(self.lag)
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        if let Stall::WarnAt(time) = self.stall { Some(time) } else { None }
    }

    /// Writes as much as the ranks' pipes take.
    pub fn work(&mut self, now: Instant, ranks: &Ranks, outbox: &mut Outbox) {
        let idle: RankSet = self.write(now).into_iter().map(|slot| ranks[slot].process.rank).collect();
        if !idle.is_empty() {
            outbox.note(HostNote::StdinUnread { ranks: idle, bytes: LAG as u64 });
        }
    }

    /// Returns the ranks that hold up the others by never reading. They are returned only once.
    fn write(&mut self, now: Instant) -> Vec<Slot> {
        self.readers.retain_mut(|reader| reader.write(&self.pieces));
        let taken = self.readers.iter().map(|reader| reader.next.0).min().unwrap_or(self.pieces.len());
        self.weight -= self.pieces.drain(..taken).map(|piece| piece.len() + OVERHEAD).sum::<usize>();
        for reader in &mut self.readers {
            reader.next.0 -= taken;
        }
        match self.stall {
            Stall::Warned => {}
            _ if self.backlog() == 0 => self.stall = Stall::None,
            Stall::None => self.stall = Stall::WarnAt(now + WARN_AFTER),
            Stall::WarnAt(time) if now < time => {}
            Stall::WarnAt(_) => {
                self.stall = Stall::Warned;
                return self.readers.iter().filter(|reader| reader.written <= PIPE).map(|reader| reader.slot).collect();
            }
        }
        Vec::new()
    }
}

impl Reader {
    /// Returns false when the input has ended or the rank has closed its stdin.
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
        assert_eq!(input.next_deadline(), Some(Instant::at(WARN_AFTER)));
        assert_eq!(
            [input.write(Instant::at(WARN_AFTER)), input.write(Instant::at(3 * WARN_AFTER))],
            [vec![Slot(1)], vec![]]
        );
        input.close(Slot(1));
        input.write(Instant::at(3 * WARN_AFTER));
        assert_eq!((input.weight, input.next_deadline()), (0, None));
    }
}
