//! Reading the ranks' stdout and stderr. A pipe is read only while there is room to send, so a
//! stalled console slows the ranks and loses nothing.

use std::collections::{BTreeSet, VecDeque};
use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::PathBuf;

use mio::unix::SourceFd;
use mio::{Interest, Registry};
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::pty::{grantpt, posix_openpt, ptsname_r, unlockpt};
use nix::sys::stat::Mode;
use nix::sys::termios::{OutputFlags, SetArg, tcgetattr, tcsetattr};
use rankrun_link::read_more;
use rankrun_pmi::{Process, RankSet};
use rankrun_protocol::Instant;
use rankrun_protocol::message::Up;
use rankrun_protocol::report::{Chunk, Stream};
use rankrun_tree::token::Source;

use super::lines::{Lines, MAX_LINE, Piece};
use super::recent::Recent;
use crate::outbox::Outbox;
use crate::ranks::Slot;
use crate::sys::tuning::widen_pipe;

/// At most this many pipes hold a long unfinished line at once. The others wait unread, since a
/// thousand lines of 64 KB would be most of the proxy's memory.
const LONG_LINES: usize = 128;
const LONG: usize = 2048;
/// All that a pipe holds, even one that has been widened to the usual limit.
const LAST_READ: usize = 1 << 20;
/// Only the first few pipes that fill up are widened: past 64 MB of pipes, a user's new ones get 8 KB.
const WIDE_PIPES: usize = 8;

#[derive(Default)]
pub struct Output {
    /// By [`index`].
    pipes: Vec<Option<Pipe>>,
    open: usize,
    recent: Vec<Recent>,
    /// Pipes that may have bytes, read in turn.
    ready: VecDeque<usize>,
    /// Ready pipes that wait for a long line to finish.
    parked: VecDeque<usize>,
    long_lines: usize,
    /// Pipes with an unfinished line, and a time no later than the first of them is due.
    unfinished: BTreeSet<usize>,
    due: Option<Instant>,
    widened: Vec<usize>,
}

struct Pipe {
    file: File,
    process: Process,
    /// What `/proc` calls the rank's end, if that is a terminal.
    terminal: Option<PathBuf>,
    wanted: bool,
    lines: Lines,
    is_ready: bool,
    /// No further event will come, so a short read does not mean that it is empty for now.
    hung_up: bool,
    /// It is being given up: this much more is read, of what is there already.
    closing: Option<usize>,
}

fn index(slot: Slot, stream: Stream) -> usize {
    2 * slot.0 + stream as usize
}

fn slot_and_stream(index: usize) -> (Slot, Stream) {
    (Slot(index / 2), [Stream::Stdout, Stream::Stderr][index % 2])
}

impl Output {
    /// Returns the rank's end. A node that has run out of terminals gives a pipe.
    pub fn open(
        &mut self,
        registry: &Registry,
        slot: Slot,
        process: Process,
        stream: Stream,
        terminal: bool,
        wanted: bool,
    ) -> io::Result<OwnedFd> {
        let (ours, theirs, terminal) = match terminal.then(open_terminal) {
            Some(Ok((ours, theirs, name))) => (ours, theirs, Some(name)),
            _ => nix::unistd::pipe2(OFlag::O_CLOEXEC).map(|(ours, theirs)| (ours, theirs, None))?,
        };
        fcntl(&ours, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
        let index = index(slot, stream);
        registry.register(&mut SourceFd(&ours.as_raw_fd()), Source::Output.token(index), Interest::READABLE)?;
        self.pipes.resize_with(self.pipes.len().max(2 * slot.0 + 2), || None);
        self.recent.resize_with(self.pipes.len() / 2, Recent::default);
        let (file, lines) = (ours.into(), Lines::default());
        self.pipes[index] =
            Some(Pipe { file, process, terminal, wanted, lines, is_ready: false, hung_up: false, closing: None });
        self.open += 1;
        Ok(theirs)
    }

    pub fn handle_ready(&mut self, index: usize, hung_up: bool) {
        let Some(Some(pipe)) = self.pipes.get_mut(index) else { return };
        pipe.hung_up |= hung_up;
        if !std::mem::replace(&mut pipe.is_ready, true) {
            self.ready.push_back(index);
        }
    }

    pub fn read(&mut self, now: Instant, room: usize, outbox: &mut Outbox) {
        let mut taken = 0;
        while taken < room
            && let Some(index) = self.next_ready()
        {
            let (count, more) = self.read_once(now, index, outbox);
            taken += count;
            if more {
                self.handle_ready(index, false);
            }
        }
        if taken < room && self.due.is_some_and(|due| due <= now) {
            self.flush_paused(now, outbox);
        }
    }

    /// Takes all that a rank has written, room or not, and returns the end of it.
    pub fn last_words(&mut self, now: Instant, slot: Slot, outbox: &mut Outbox) -> Vec<u8> {
        for index in [index(slot, Stream::Stdout), index(slot, Stream::Stderr)] {
            let mut taken = 0;
            while taken < LAST_READ
                && let (count @ 1.., _) = self.read_once(now, index, outbox)
            {
                taken += count;
            }
            self.change(index, outbox, Lines::flush);
        }
        self.recent(slot).flat_map(|(_, bytes)| bytes).copied().collect()
    }

    pub fn recent(&self, slot: Slot) -> impl Iterator<Item = (Stream, &[u8])> {
        self.recent.get(slot.0).into_iter().flat_map(Recent::pieces)
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        let can_read = !self.ready.is_empty() || (!self.parked.is_empty() && self.long_lines < LONG_LINES);
        if can_read { Some(Instant::ZERO) } else { self.due }
    }

    pub fn is_closed(&self) -> bool {
        self.open == 0
    }

    pub fn is_open(&self, slot: Slot) -> bool {
        self.pipes.iter().skip(index(slot, Stream::Stdout)).take(2).any(Option::is_some)
    }

    /// Gives up each pipe that is not `awaited`, after reading what it holds now. `awaited` is told
    /// what `/proc` calls the writing end.
    pub fn give_up_unless(&mut self, awaited: impl Fn(Slot, PathBuf) -> bool) {
        for index in 0..self.pipes.len() {
            let Some(pipe) = self.pipes[index].as_mut().filter(|pipe| pipe.closing.is_none()) else { continue };
            let pipe_name = || std::fs::read_link(format!("/proc/self/fd/{}", pipe.file.as_raw_fd())).ok();
            if !awaited(slot_and_stream(index).0, pipe.terminal.clone().or_else(pipe_name).unwrap_or_default()) {
                pipe.closing = Some(LAST_READ);
                self.handle_ready(index, true);
            }
        }
    }

    fn next_ready(&mut self) -> Option<usize> {
        loop {
            let crowded = self.long_lines >= LONG_LINES;
            let index = self.parked.pop_front_if(|_| !crowded).or_else(|| self.ready.pop_front())?;
            match &mut self.pipes[index] {
                Some(pipe) if crowded && pipe.lines.held() < LONG => self.parked.push_back(index),
                Some(pipe) => {
                    pipe.is_ready = false;
                    return Some(index);
                }
                None => {}
            }
        }
    }

    /// Returns the bytes read, and whether there may be more.
    fn read_once(&mut self, now: Instant, index: usize, outbox: &mut Outbox) -> (usize, bool) {
        let Some(Some(pipe)) = self.pipes.get_mut(index) else { return (0, false) };
        let mut buffer = pipe.lines.buffer();
        match read_more(&pipe.file, &mut buffer) {
            Ok(count @ 1..) if pipe.closing != Some(0) => {
                pipe.closing = pipe.closing.map(|left| left.saturating_sub(count));
                if count == MAX_LINE && self.widened.len() < WIDE_PIPES && !self.widened.contains(&index) {
                    self.widened.push(index);
                    widen_pipe(&pipe.file);
                }
                let more = count == MAX_LINE || pipe.hung_up || pipe.terminal.is_some();
                self.change(index, outbox, |lines| lines.push(now, buffer));
                (count, more)
            }
            Err(error) if error.kind() == ErrorKind::WouldBlock && pipe.closing.is_none() => {
                self.watch(index);
                (0, false)
            }
            // A terminal ends with an error, not with end of file.
            _ => {
                self.change(index, outbox, Lines::flush);
                self.pipes[index] = None;
                self.open -= 1;
                (0, false)
            }
        }
    }

    fn flush_paused(&mut self, now: Instant, outbox: &mut Outbox) {
        self.due = None;
        for index in std::mem::take(&mut self.unfinished) {
            // A pipe that waits to be read has not paused, however long we took.
            let paused = self.pipes[index].as_ref().is_some_and(|pipe| !pipe.is_ready);
            if paused && self.due_of(index).is_some_and(|due| due <= now) {
                if let (1.., true) = self.read_once(now, index, outbox) {
                    self.handle_ready(index, false);
                }
                if self.due_of(index).is_some_and(|due| due <= now) {
                    self.change(index, outbox, Lines::flush);
                }
            }
            if paused {
                self.watch(index);
            }
        }
    }

    /// Applies `change` to a pipe's lines, sends what comes out, and keeps the books.
    fn change(&mut self, index: usize, outbox: &mut Outbox, change: impl FnOnce(&mut Lines) -> Option<Piece>) {
        let Some(Some(pipe)) = self.pipes.get_mut(index) else { return };
        self.long_lines -= usize::from(pipe.lines.held() >= LONG);
        let piece = change(&mut pipe.lines);
        self.long_lines += usize::from(pipe.lines.held() >= LONG);
        if let Some(Piece { data, continues }) = piece {
            let ((slot, stream), Process { world, rank }) = (slot_and_stream(index), pipe.process);
            self.recent[slot.0].push(stream, &data);
            if pipe.wanted {
                outbox.push(Up::Output(Chunk {
                    world,
                    ranks: RankSet::one(rank),
                    stream,
                    continues,
                    data: data.into(),
                }));
            }
        }
        self.watch(index);
    }

    fn watch(&mut self, index: usize) {
        if let Some(due) = self.due_of(index) {
            self.unfinished.insert(index);
            self.due = Some(self.due.map_or(due, |first| first.min(due)));
        }
    }

    fn due_of(&self, index: usize) -> Option<Instant> {
        self.pipes[index].as_ref()?.lines.due()
    }
}

/// Our end, the rank's, and its name. Bytes pass unchanged: no carriage return is added.
fn open_terminal() -> nix::Result<(OwnedFd, OwnedFd, PathBuf)> {
    let flags = OFlag::O_RDWR | OFlag::O_NOCTTY | OFlag::O_CLOEXEC;
    let ours = posix_openpt(flags)?;
    grantpt(&ours)?;
    unlockpt(&ours)?;
    let name = PathBuf::from(ptsname_r(&ours)?);
    let theirs = nix::fcntl::open(&name, flags, Mode::empty())?;
    let mut modes = tcgetattr(&theirs)?;
    modes.output_flags.remove(OutputFlags::OPOST);
    tcsetattr(&theirs, SetArg::TCSANOW, &modes)?;
    Ok((ours.into(), theirs, name))
}
