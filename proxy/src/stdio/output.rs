//! Reads the ranks' stdout and stderr. A pipe is read only while the link has room, so a reader that stalls slows
//! the ranks and loses nothing.

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::time::Duration;

use mio::unix::SourceFd;
use mio::{Interest, Registry};
use rankrun_link::shared_buffers::SharedBuffers;
use rankrun_pmi::{Process, RankSet, WorldId};
use rankrun_protocol::message::Up;
use rankrun_protocol::note::{Holder, HostNote};
use rankrun_protocol::report::{Chunk, Stream};
use rankrun_protocol::{Instant, Pid};
use rankrun_tree::token::Source;

use super::lines::{Lines, Piece};
use super::pipe::{Pipe, READ, Reading};
use super::recent::Recent;
use crate::outbox::Outbox;
use crate::ranks::{Ranks, Slot};
use crate::sys::proc;
use crate::sys::tuning::widen_pipe;

/// At most this many streams hold a long unfinished line at once. The others wait unread, because a thousand lines
/// of 64 KB would be most of the proxy's memory.
const MOST_LONG_LINES: usize = 128;
const LONG_LINE: usize = 2048;
/// Only a few pipes are widened, because Linux gives 8 KB pipes to a user who already has 64 MB of them.
const MOST_WIDE_PIPES: usize = 8;
/// After a job that succeeded, how often the streams that are still open are checked.
const CHECK_PERIOD: Duration = Duration::from_secs(2);
/// A detached process that writes this much between two checks is delivering results, and is not a daemon.
const BUSY: usize = 64 << 10;

/// Call [`handle_ready`](Self::handle_ready) for each event of [`Source::Output`], and [`read`](Self::read) in each
/// turn of the loop. At the job's end, call [`finish`](Self::finish) or [`close_all`](Self::close_all), and go on
/// until [`is_closed`](Self::is_closed).
#[derive(Default)]
pub struct Output {
    /// The open streams, by their [`key`].
    streams: BTreeMap<usize, RankStream>,
    recent: HashMap<Slot, Recent>,
    shared: Option<SharedBuffers>,
    /// The streams that may have bytes, which are read in turn.
    ready: VecDeque<usize>,
    /// Ready streams that wait until fewer long lines are held.
    parked: VecDeque<usize>,
    long_lines: usize,
    wide_pipes: usize,
    /// The streams with an unfinished line, and a time no later than the first of those lines is due.
    unfinished: BTreeSet<usize>,
    due: Option<Instant>,
    /// When to check next who still keeps streams open.
    check_at: Option<Instant>,
    /// Since the last check, bytes have had to wait for room on the link.
    was_blocked: bool,
}

struct RankStream {
    pipe: Pipe,
    lines: Lines,
    slot: Slot,
    process: Process,
    stream: Stream,
    /// Whether its output is sent. Otherwise only the end is kept, for a failure report.
    wanted: bool,
    /// It is in `ready` or in `parked`.
    queued: bool,
    widened: bool,
    read_since_check: usize,
    /// The rank's session, once the rank itself has been removed from the table.
    retired_session: Option<Pid>,
}

fn key(slot: Slot, stream: Stream) -> usize {
    2 * slot.0 + stream as usize
}

impl Output {
    pub fn new(shared: Option<SharedBuffers>) -> Self {
        Self { shared, ..Self::default() }
    }

    /// Opens one of a rank's streams, and returns the rank's end.
    pub fn open(
        &mut self,
        registry: &Registry,
        slot: Slot,
        process: Process,
        stream: Stream,
        as_terminal: bool,
        wanted: bool,
    ) -> io::Result<OwnedFd> {
        let (pipe, theirs) = Pipe::open(as_terminal)?;
        let (key, lines) = (key(slot, stream), Lines::default());
        registry.register(&mut SourceFd(&pipe.as_fd().as_raw_fd()), Source::Output.token(key), Interest::READABLE)?;
        let opened = RankStream {
            pipe,
            lines,
            slot,
            process,
            stream,
            wanted,
            queued: false,
            widened: false,
            read_since_check: 0,
            retired_session: None,
        };
        self.streams.insert(key, opened);
        Ok(theirs)
    }

    pub fn handle_ready(&mut self, key: usize, hung_up: bool) {
        let Some(stream) = self.streams.get_mut(&key) else { return };
        if hung_up {
            stream.pipe.handle_hangup();
        }
        if !stream.queued {
            stream.queued = true;
            self.ready.push_back(key);
        }
    }

    /// Reads about `room` bytes at most, and sends the lines that are whole or have waited long enough.
    pub fn read(&mut self, now: Instant, room: usize, ranks: &Ranks, outbox: &mut Outbox) {
        let mut taken = 0;
        while taken < room
            && let Some(key) = self.next_ready()
        {
            taken += self.read_once(now, key, outbox);
        }
        if taken < room && self.due.is_some_and(|due| due <= now) {
            self.flush_paused(now, outbox);
        }
        let is_blocked = !self.ready.is_empty() || !self.parked.is_empty();
        self.was_blocked |= is_blocked;
        if self.check_at.is_some_and(|at| at <= now) {
            if !self.was_blocked && !self.is_closed() {
                self.cut_off_daemons(ranks, outbox);
            }
            (self.check_at, self.was_blocked) = (Some(now + CHECK_PERIOD), is_blocked);
        }
    }

    /// Sends all that a rank has written, whether or not there is room, and returns the end of it.
    pub fn last_words(&mut self, now: Instant, slot: Slot, outbox: &mut Outbox) -> Vec<u8> {
        for key in [key(slot, Stream::Stdout), key(slot, Stream::Stderr)] {
            let mut left = self.streams.get(&key).map_or(0, |stream| stream.pipe.capacity());
            while left > 0
                && let count @ 1.. = self.read_once(now, key, outbox)
            {
                left = left.saturating_sub(count);
            }
            self.update_lines(key, outbox, Lines::flush);
        }
        self.recent(slot).flat_map(|(_, bytes)| bytes).copied().collect()
    }

    /// Sends `text` as if the rank had written it to its stderr just now.
    pub fn insert(&mut self, now: Instant, slot: Slot, text: Vec<u8>, outbox: &mut Outbox) {
        if !text.is_empty() {
            self.last_words(now, slot, outbox);
            self.update_lines(key(slot, Stream::Stderr), outbox, |lines| lines.push(now, text.into()));
        }
    }

    /// The end of what a rank has written, oldest first.
    pub fn recent(&self, slot: Slot) -> impl Iterator<Item = (Stream, &[u8])> {
        self.recent.get(&slot).into_iter().flat_map(Recent::pieces)
    }

    /// Forgets the ranks of a world that has ended, while they are still in `ranks`. Their streams are read to the end.
    pub fn retire(&mut self, world: WorldId, ranks: &Ranks) {
        for (slot, rank) in ranks.iter().filter(|(_, rank)| rank.process.world == world) {
            self.recent.remove(&slot);
            for (_, stream) in self.streams.range_mut(key(slot, Stream::Stdout)..=key(slot, Stream::Stderr)) {
                stream.retired_session = rank.leader;
            }
        }
    }

    /// Every rank has ended by itself. Streams that their children hold are waited for, unless those are daemons.
    pub fn finish(&mut self, now: Instant) {
        (self.check_at, self.was_blocked) = (Some(now + CHECK_PERIOD), false);
        for stream in self.streams.values_mut() {
            stream.read_since_check = 0;
        }
    }

    /// The ranks have been killed. Each stream ends after what it holds now.
    pub fn close_all(&mut self) {
        for key in self.streams.keys().copied().collect::<Vec<_>>() {
            self.cut(key);
        }
    }

    /// `has_room` says whether the link would take more output now.
    pub fn next_deadline(&self, has_room: bool) -> Option<Instant> {
        let can_read = !self.ready.is_empty() || (!self.parked.is_empty() && self.long_lines < MOST_LONG_LINES);
        let reading = if can_read { Some(Instant::ZERO) } else { self.due };
        [reading.filter(|_| has_room), self.check_at].into_iter().flatten().min()
    }

    pub fn is_closed(&self) -> bool {
        self.streams.is_empty()
    }

    /// Whether some process may still hold one of this rank's streams.
    pub fn is_open(&self, slot: Slot) -> bool {
        [Stream::Stdout, Stream::Stderr].into_iter().any(|stream| self.streams.contains_key(&key(slot, stream)))
    }

    /// Cuts the quiet streams that no process of their rank's session holds, and tells the user.
    fn cut_off_daemons(&mut self, ranks: &Ranks, outbox: &mut Outbox) {
        let processes = proc::all_processes();
        let (own, own_session) = (Pid::this(), nix::unistd::getsid(None).ok());
        let mut abandoned = Vec::new();
        for (&key, stream) in &mut self.streams {
            if std::mem::take(&mut stream.read_since_check) >= BUSY || stream.pipe.is_ending() {
                continue;
            }
            let name = stream.pipe.name_in_proc();
            let session = stream.retired_session.or_else(|| ranks[ranks.find(stream.process)?].leader);
            // Ranks that yield are in our own session.
            let is_inside =
                |stat: &&proc::Stat| [session, own_session].contains(&Some(stat.session)) && stat.pid != own;
            if !processes.iter().filter(is_inside).any(|stat| proc::holds(stat.pid, &name)) {
                abandoned.push(key);
            }
        }
        let Some(first) = abandoned.first().map(|key| &self.streams[key]) else { return };
        let name = first.pipe.name_in_proc();
        let holder = processes.iter().find(|stat| stat.pid != Pid::this() && proc::holds(stat.pid, &name));
        let holder = holder.and_then(|stat| Some((stat.pid, proc::Status::of(stat.pid)?)));
        let holder = holder.map(|(pid, status)| Holder { pid, name: status.name().to_owned() });
        outbox.note(HostNote::OutputCut {
            process: first.process,
            stream: first.stream,
            holder,
            streams: abandoned.len(),
        });
        for key in abandoned {
            self.cut(key);
        }
    }

    fn cut(&mut self, key: usize) {
        if let Some(stream) = self.streams.get_mut(&key) {
            stream.pipe.cut();
            self.handle_ready(key, false);
        }
    }

    fn next_ready(&mut self) -> Option<usize> {
        loop {
            let crowded = self.long_lines >= MOST_LONG_LINES;
            let key = self.parked.pop_front_if(|_| !crowded).or_else(|| self.ready.pop_front())?;
            match self.streams.get_mut(&key) {
                Some(stream) if crowded && !stream.holds_long_line() => self.parked.push_back(key),
                Some(stream) => {
                    stream.queued = false;
                    return Some(key);
                }
                None => {}
            }
        }
    }

    /// Returns how many bytes it read. A stream that may have more is queued again.
    fn read_once(&mut self, now: Instant, key: usize, outbox: &mut Outbox) -> usize {
        let Some(stream) = self.streams.get_mut(&key) else { return 0 };
        match stream.pipe.read(stream.lines.unfinished(), self.shared.as_ref()) {
            Reading::Bytes { text, count, more } => {
                stream.read_since_check = stream.read_since_check.saturating_add(count);
                if count >= READ && !stream.widened && self.wide_pipes < MOST_WIDE_PIPES {
                    stream.widened = true;
                    self.wide_pipes += 1;
                    widen_pipe(&stream.pipe);
                }
                self.update_lines(key, outbox, |lines| lines.push(now, text));
                if more {
                    self.handle_ready(key, false);
                }
                count
            }
            Reading::Empty => {
                self.schedule_flush(key);
                0
            }
            Reading::Ended => {
                self.wide_pipes -= usize::from(stream.widened);
                self.update_lines(key, outbox, Lines::flush);
                self.streams.remove(&key);
                0
            }
        }
    }

    /// Sends the unfinished lines in which their ranks have paused.
    fn flush_paused(&mut self, now: Instant, outbox: &mut Outbox) {
        self.due = None;
        for key in std::mem::take(&mut self.unfinished) {
            // A stream that waits for its turn has not paused. Reading it schedules its line again.
            if self.streams.get(&key).is_none_or(|stream| stream.queued) {
                continue;
            }
            // The rest of the line may have come since the loop last waited for events.
            if self.is_due(now, key) {
                self.read_once(now, key, outbox);
            }
            if self.is_due(now, key) {
                self.update_lines(key, outbox, Lines::flush);
            }
            self.schedule_flush(key);
        }
    }

    /// Applies `update` to a stream's lines, and sends the piece that it gives.
    fn update_lines(&mut self, key: usize, outbox: &mut Outbox, update: impl FnOnce(&mut Lines) -> Option<Piece>) {
        let Some(source) = self.streams.get_mut(&key) else { return };
        self.long_lines -= usize::from(source.holds_long_line());
        let piece = update(&mut source.lines);
        self.long_lines += usize::from(source.holds_long_line());
        if let Some(Piece { data, continues }) = piece {
            let (Process { world, rank }, stream) = (source.process, source.stream);
            if source.retired_session.is_none() {
                self.recent.entry(source.slot).or_default().push(stream, &data);
            }
            if source.wanted {
                outbox.push(Up::Output(Chunk { world, ranks: RankSet::one(rank), stream, continues, data }));
            }
        }
        self.schedule_flush(key);
    }

    fn schedule_flush(&mut self, key: usize) {
        if let Some(due) = self.due_of(key) {
            self.unfinished.insert(key);
            self.due = Some(self.due.map_or(due, |first| first.min(due)));
        }
    }

    fn is_due(&self, now: Instant, key: usize) -> bool {
        self.due_of(key).is_some_and(|due| due <= now)
    }

    fn due_of(&self, key: usize) -> Option<Instant> {
        self.streams.get(&key)?.lines.due()
    }
}

impl RankStream {
    fn holds_long_line(&self) -> bool {
        self.lines.unfinished().len() >= LONG_LINE
    }
}
