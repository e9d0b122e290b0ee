//! One end of a link, without I/O: messages in classes, credit, and heartbeats.

use std::collections::VecDeque;
use std::io::IoSlice;
use std::time::Duration;

use bytes::{Buf, BufMut, Bytes, BytesMut};
use tracing::trace;

use crate::frame::{self, Class, FrameError, HEADER, Kind, MAX_BODY, VERSION};

/// How much of a class may be on its way, or waiting in the receiver.
pub const WINDOW: usize = 512 << 10;
/// The longest message of a class that flows on credit. It may overdraw, or it could never finish.
pub const MAX_CREDITED_MESSAGE: usize = 1 << 20;
pub const MAX_CONTROL_MESSAGE: usize = 1 << 30;

/// Bodies under this size are copied next to their headers, to keep vectored writes short.
const COPY_BELOW: usize = 2048;

/// The owner's side of the contract:
///
/// - Read into [`buffer`](Self::buffer), tell [`handle_read`](Self::handle_read), and call
///   [`poll_message`](Self::poll_message) until it yields nothing. Always read: credit bounds it.
/// - Call [`release`](Self::release) once a class's bytes have moved on.
/// - Write what [`poll_transmit`](Self::poll_transmit) offers and tell
///   [`handle_written`](Self::handle_written).
/// - Stop producing a class while its [`backlog`](Self::backlog) is large.
/// - [`tick`](Self::tick) regularly.
pub struct Channel {
    lanes: [Lane; Class::ALL.len()],
    /// Frames that are committed to the wire, in order; `small` follows them.
    wire: VecDeque<Bytes>,
    small: BytesMut,
    input: Vec<u8>,
    /// The part of `input` that is read and not yet parsed.
    unparsed: std::ops::Range<usize>,
    /// The last message that came in parts, which the caller is borrowing.
    joined: Vec<u8>,
    greeted: bool,
    /// `None` if the peer has spoken since the last tick.
    silence: Option<Duration>,
}

#[derive(Default)]
struct Lane {
    queue: VecDeque<Bytes>,
    queued: usize,
    /// The first message in `queue` is partly sent.
    midway: bool,
    /// Sent, and not yet credited by the peer.
    owed: usize,
    /// Received, and not yet credited to the peer.
    held: usize,
    parts: Vec<u8>,
}

impl Default for Channel {
    fn default() -> Self {
        let mut channel = Self {
            lanes: Default::default(),
            wire: VecDeque::new(),
            small: BytesMut::new(),
            input: Vec::new(),
            unparsed: 0..0,
            joined: Vec::new(),
            greeted: false,
            silence: None,
        };
        channel.frame(Kind::Hello, Bytes::copy_from_slice(&VERSION.to_le_bytes()));
        channel
    }
}

impl Channel {
    pub fn send(&mut self, class: Class, message: Bytes) {
        let lane = &mut self.lanes[class as usize];
        lane.queued += message.len();
        lane.queue.push_back(message);
    }

    /// Bytes of `class` that wait for credit or for their turn.
    pub fn backlog(&self, class: Class) -> usize {
        self.lanes[class as usize].queued
    }

    /// Everything received in `class` has moved on, so the peer may send more.
    pub fn release(&mut self, class: Class) {
        // A peer without credit has a whole window here, so waiting for a part cannot stall it.
        if self.lanes[class as usize].held >= WINDOW / 4 {
            let bytes = std::mem::take(&mut self.lanes[class as usize].held) as u32;
            self.frame(Kind::Credit(class), Bytes::copy_from_slice(&bytes.to_le_bytes()));
        }
    }

    /// Says that we are alive, and returns how long the peer has been silent. That is counted in
    /// ticks and not by the clock, so time that we spent stopped is not held against it.
    pub fn tick(&mut self, period: Duration) -> Duration {
        if self.wire.is_empty() && self.small.is_empty() {
            self.frame(Kind::Heartbeat, Bytes::new());
        }
        self.tick_quietly(period)
    }

    /// As [`tick`](Self::tick), without a word to the peer.
    pub fn tick_quietly(&mut self, period: Duration) -> Duration {
        *self.silence.insert(self.silence.map_or(Duration::ZERO, |silence| silence + period))
    }

    pub fn forget_silence(&mut self) {
        self.silence = None;
    }

    pub fn is_flushed(&self) -> bool {
        self.wire.is_empty() && self.small.is_empty() && self.lanes.iter().all(|lane| lane.queue.is_empty())
    }

    /// Fills `slices` with the next bytes to write, and returns how many it used.
    pub fn poll_transmit<'a>(&'a mut self, slices: &mut [IoSlice<'a>]) -> usize {
        let mut committed = self.wire.iter().map(Bytes::len).sum::<usize>() + self.small.len();
        while committed < MAX_BODY
            && let Some((kind, body)) = self.next_part()
        {
            committed += HEADER + body.len();
            self.frame(kind, body);
        }
        if !self.small.is_empty() {
            self.wire.push_back(self.small.split().freeze());
        }
        slices.iter_mut().zip(&self.wire).map(|(slice, bytes)| *slice = IoSlice::new(bytes)).count()
    }

    pub fn handle_written(&mut self, mut count: usize) {
        while let Some(front) = self.wire.front_mut() {
            if count < front.len() {
                return front.advance(count);
            }
            count -= front.len();
            self.wire.pop_front();
        }
    }

    /// Where to read to. It is never empty.
    pub fn buffer(&mut self) -> &mut [u8] {
        const ROOM: usize = 2 * (HEADER + MAX_BODY);
        if self.input.is_empty() {
            self.input = vec![0; ROOM];
        }
        if self.unparsed.is_empty() || self.unparsed.start > ROOM / 2 {
            self.input.copy_within(self.unparsed.clone(), 0);
            self.unparsed = 0..self.unparsed.len();
        }
        &mut self.input[self.unparsed.end..]
    }

    pub fn handle_read(&mut self, count: usize) {
        self.unparsed.end += count;
        self.silence = None;
    }

    pub fn poll_message(&mut self) -> Result<Option<&[u8]>, FrameError> {
        self.joined = Vec::new();
        while let Some(header) = self.input[self.unparsed.clone()].first_chunk() {
            let (kind, length) = frame::read_header(header)?;
            if !self.greeted && kind != Kind::Hello {
                return Err(FrameError::NoHello);
            }
            if self.unparsed.len() < HEADER + length {
                break;
            }
            let body = self.unparsed.start + HEADER..self.unparsed.start + HEADER + length;
            self.unparsed.start = body.end;
            if kind.class() != Class::Log {
                trace!(?kind, length, "read frame");
            }
            let lane = &mut self.lanes[kind.class() as usize];
            let mut bytes = &self.input[body.clone()];
            match kind {
                Kind::Hello => match bytes.get_u32_le() {
                    VERSION => self.greeted = true,
                    other => return Err(FrameError::Version(other)),
                },
                Kind::Heartbeat => {}
                Kind::Credit(_) => lane.owed = lane.owed.saturating_sub(bytes.get_u32_le() as usize),
                Kind::Part(class) => {
                    lane.admit(class, length)?;
                    lane.parts.extend_from_slice(bytes);
                }
                Kind::End(class) => {
                    lane.admit(class, length)?;
                    if lane.parts.is_empty() {
                        return Ok(Some(&self.input[body]));
                    }
                    lane.parts.extend_from_slice(bytes);
                    self.joined = std::mem::take(&mut lane.parts);
                    return Ok(Some(&self.joined));
                }
            }
        }
        Ok(None)
    }

    fn next_part(&mut self) -> Option<(Kind, Bytes)> {
        let (class, lane) = Class::ALL.into_iter().zip(&mut self.lanes).find(|(class, lane)| {
            !lane.queue.is_empty() && (*class == Class::Control || lane.midway || lane.owed < WINDOW)
        })?;
        lane.midway = lane.queue[0].len() > MAX_BODY;
        let (kind, body) = match lane.midway {
            true => (Kind::Part(class), lane.queue[0].split_to(MAX_BODY)),
            false => (Kind::End(class), lane.queue.pop_front()?),
        };
        lane.queued -= body.len();
        lane.owed += body.len();
        Some((kind, body))
    }

    fn frame(&mut self, kind: Kind, body: Bytes) {
        if kind.class() != Class::Log {
            trace!(?kind, length = body.len(), "wrote frame");
        }
        kind.write_header(body.len(), &mut self.small);
        if body.len() < COPY_BELOW {
            self.small.put(body);
        } else {
            self.wire.extend([self.small.split().freeze(), body]);
        }
    }
}

impl Lane {
    fn admit(&mut self, class: Class, length: usize) -> Result<(), FrameError> {
        let message = self.parts.len() + length;
        let fits = if class == Class::Control {
            message <= MAX_CONTROL_MESSAGE
        } else {
            self.held += length;
            message <= MAX_CREDITED_MESSAGE && self.held <= WINDOW + MAX_CREDITED_MESSAGE
        };
        if fits { Ok(()) } else { Err(FrameError::Overrun(class)) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Moves all that `from` will send, in pieces of at most `piece` bytes.
    fn carry(from: &mut Channel, to: &mut Channel, piece: usize) -> Vec<Vec<u8>> {
        let mut messages = Vec::new();
        loop {
            let mut slices = [IoSlice::new(&[])];
            if from.poll_transmit(&mut slices) == 0 {
                return messages;
            }
            let buffer = to.buffer();
            let count = slices[0].len().min(piece).min(buffer.len());
            buffer[..count].copy_from_slice(&slices[0][..count]);
            from.handle_written(count);
            to.handle_read(count);
            while let Some(message) = to.poll_message().unwrap() {
                messages.push(message.to_vec());
            }
        }
    }

    fn feed(bytes: &[u8]) -> Result<(), FrameError> {
        let mut channel = Channel::default();
        channel.buffer()[..bytes.len()].copy_from_slice(bytes);
        channel.handle_read(bytes.len());
        channel.poll_message().map(drop)
    }

    #[test]
    fn messages_of_any_size_arrive_whole_and_in_order() {
        let mut random = fastrand::Rng::with_seed(3);
        let (mut a, mut b) = (Channel::default(), Channel::default());
        let sizes = [0, 1, COPY_BELOW, MAX_BODY - 1, MAX_BODY, MAX_BODY + 1, MAX_CREDITED_MESSAGE];
        let sent: Vec<_> = (0..40).map(|i| vec![i; sizes[random.usize(..sizes.len())]]).collect();
        sent.iter().for_each(|message| a.send(Class::Bulk, message.clone().into()));
        let mut received = Vec::new();
        while !a.is_flushed() {
            received.extend(carry(&mut a, &mut b, random.usize(1000..200_000)));
            b.release(Class::Bulk);
            carry(&mut b, &mut a, 3);
        }
        assert!(received == sent);
    }

    #[test]
    fn control_passes_output_that_has_no_credit() {
        let (mut a, mut b) = (Channel::default(), Channel::default());
        (0..3 * WINDOW / 1024).for_each(|_| a.send(Class::Output, vec![0; 1024].into()));
        assert_eq!(carry(&mut a, &mut b, usize::MAX).len(), WINDOW / 1024);
        a.send(Class::Control, "stop".into());
        assert_eq!(carry(&mut a, &mut b, usize::MAX), [b"stop"]);
        b.release(Class::Output);
        carry(&mut b, &mut a, usize::MAX);
        a.send(Class::Control, "first".into());
        let messages = carry(&mut a, &mut b, usize::MAX);
        assert_eq!((&messages[0][..], messages.len()), (&b"first"[..], 1 + WINDOW / 1024));
    }

    #[test]
    fn silence_is_counted_in_ticks_and_ended_by_a_heartbeat() {
        let second = Duration::from_secs(1);
        let (mut a, mut b) = (Channel::default(), Channel::default());
        carry(&mut a, &mut b, usize::MAX);
        assert_eq!([b.tick(second), b.tick(second), b.tick(second)], [Duration::ZERO, second, 2 * second]);
        a.tick(second);
        carry(&mut a, &mut b, usize::MAX);
        assert_eq!(b.tick(second), Duration::ZERO);
    }

    #[test]
    fn a_stranger_is_refused_at_its_first_bytes() {
        assert_eq!(feed(b"Welcome to node7\n"), Err(FrameError::UnknownKind(b'W')));
        assert_eq!(feed(b"\x28\x01\0\0\0x"), Err(FrameError::NoHello));
        assert_eq!(feed(b"\x08\x04\0\0\0\x09\0\0\0"), Err(FrameError::Version(9)));
        assert_eq!(feed(b"\x28\xff\xff\xff\x7f"), Err(FrameError::BadLength(0x7fff_ffff)));
    }
}
