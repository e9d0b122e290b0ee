//! One end of a link, without I/O: messages in classes, credit, and heartbeats.

use std::collections::VecDeque;
use std::io::IoSlice;
use std::time::Duration;

use bytes::buf::Chain;
use bytes::{Buf, BufMut, Bytes, BytesMut};
use rankrun_protocol::traffic::Class;
use tracing::trace;

use crate::frame::{self, FrameError, HEADER, Kind, MAX_BODY, VERSION};

/// How much of a class may be on its way, or waiting in the receiver.
pub const WINDOW: usize = 512 << 10;
/// The longest message of a class that flows on credit. It may exceed its credit, or it could never finish.
pub const MAX_CREDITED_MESSAGE: usize = 1 << 20;
pub const MAX_CONTROL_MESSAGE: usize = 1 << 30;

/// Bodies under this size are copied next to their headers, to keep vectored writes short.
const COPY_BELOW: usize = 2048;
const READ_ROOM: usize = 2 * (HEADER + MAX_BODY);

/// The owner's side of the contract:
///
/// - Append to [`buffer`](Self::buffer), tell [`handle_read`](Self::handle_read), and call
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
    /// Read, and not yet parsed.
    input: BytesMut,
    greeted: bool,
    /// How long the peer has been silent. `None` if it has sent something since the last tick.
    silence: Option<Duration>,
}

#[derive(Default)]
struct Lane {
    /// Each message, with the size of the payload that it refers to in shared memory.
    queue: VecDeque<(Body, usize)>,
    queued: usize,
    /// The first message in `queue` is partly sent.
    midway: bool,
    /// Sent, and not yet credited by the peer.
    owed: usize,
    /// Received, and not yet credited to the peer.
    held: usize,
    parts: Vec<u8>,
}

/// Two runs of bytes that travel as one.
type Body = Chain<Bytes, Bytes>;

impl Default for Channel {
    fn default() -> Self {
        let mut channel = Self {
            lanes: Default::default(),
            wire: VecDeque::new(),
            small: BytesMut::new(),
            input: BytesMut::new(),
            greeted: false,
            silence: None,
        };
        channel.own_frame(Kind::Hello, &VERSION.to_le_bytes());
        channel
    }
}

impl Channel {
    pub fn send(&mut self, class: Class, message: Bytes) {
        self.send_joined(class, message, Bytes::new());
    }

    /// Sends `head` and `tail` as one message, without joining them here.
    pub fn send_joined(&mut self, class: Class, head: Bytes, tail: Bytes) {
        let lane = &mut self.lanes[class as usize];
        lane.queued += head.len() + tail.len();
        lane.queue.push_back((head.chain(tail), 0));
    }

    /// Sends a message whose `payload` bytes lie in shared memory. They use credit as if they were on the wire, so
    /// the receiver must tell [`handle_shared`](Self::handle_shared) of them.
    pub fn send_shared(&mut self, class: Class, head: Bytes, reference: Bytes, payload: usize) {
        let lane = &mut self.lanes[class as usize];
        lane.queued += head.len() + reference.len() + payload;
        lane.queue.push_back((head.chain(reference), payload));
    }

    pub fn handle_shared(&mut self, class: Class, payload: usize) {
        self.lanes[class as usize].held += payload;
    }

    /// Bytes of `class` that wait for credit or for their turn.
    pub fn backlog(&self, class: Class) -> usize {
        self.lanes[class as usize].queued
    }

    /// Everything received in `class` has moved on, so the peer may send more.
    pub fn release(&mut self, class: Class) {
        // Credit goes back in batches. That cannot stall the peer, which runs out only when we hold a whole window.
        if self.lanes[class as usize].held >= WINDOW / 4 {
            let bytes = std::mem::take(&mut self.lanes[class as usize].held) as u32;
            self.own_frame(Kind::Credit(class), &bytes.to_le_bytes());
        }
    }

    /// Says that we are alive, and returns how long the peer has been silent. That is counted in
    /// ticks and not by the clock, so time that we spent stopped is not held against it.
    pub fn tick(&mut self, period: Duration) -> Duration {
        if self.wire.is_empty() && self.small.is_empty() {
            self.own_frame(Kind::Heartbeat, &[]);
        }
        self.tick_quietly(period)
    }

    /// As [`tick`](Self::tick), but sends no heartbeat.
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
            committed += HEADER + body.remaining();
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
                front.advance(count);
                return;
            }
            count -= front.len();
            self.wire.pop_front();
        }
    }

    /// Where to read to. It always has capacity to spare.
    pub fn buffer(&mut self) -> &mut BytesMut {
        let is_cramped = |input: &BytesMut| input.capacity() - input.len() < READ_ROOM / 8;
        // Going back to the start of the same memory works only while no message holds a part of it.
        let reused =
            (self.input.is_empty() || is_cramped(&self.input)) && self.input.try_reclaim(READ_ROOM - self.input.len());
        if !reused && is_cramped(&self.input) {
            let unparsed = std::mem::replace(&mut self.input, BytesMut::with_capacity(READ_ROOM));
            self.input.extend_from_slice(&unparsed);
        }
        &mut self.input
    }

    pub fn handle_read(&mut self) {
        self.silence = None;
    }

    /// A message shares the memory that it was read into, and keeps all of that alive.
    pub fn poll_message(&mut self) -> Result<Option<Bytes>, FrameError> {
        while let Some(header) = self.input.first_chunk() {
            let (kind, length) = frame::read_header(header)?;
            if !self.greeted && kind != Kind::Hello {
                return Err(FrameError::NoHello);
            }
            if self.input.len() < HEADER + length {
                break;
            }
            self.input.advance(HEADER);
            let mut bytes = self.input.split_to(length).freeze();
            if kind.class() != Class::Log {
                trace!(?kind, length, "read frame");
            }
            let lane = &mut self.lanes[kind.class() as usize];
            match kind {
                Kind::Hello => match bytes.get_u32_le() {
                    VERSION => self.greeted = true,
                    other => return Err(FrameError::Version(other)),
                },
                Kind::Heartbeat => {}
                Kind::Credit(_) => lane.owed = lane.owed.saturating_sub(bytes.get_u32_le() as usize),
                Kind::Part(class) => {
                    lane.admit(class, length)?;
                    lane.parts.extend_from_slice(&bytes);
                }
                Kind::End(class) => {
                    lane.admit(class, length)?;
                    if lane.parts.is_empty() {
                        return Ok(Some(bytes));
                    }
                    lane.parts.extend_from_slice(&bytes);
                    return Ok(Some(std::mem::take(&mut lane.parts).into()));
                }
            }
        }
        Ok(None)
    }

    fn next_part(&mut self) -> Option<(Kind, Body)> {
        let (class, lane) = Class::ALL.into_iter().zip(&mut self.lanes).find(|(class, lane)| {
            !lane.queue.is_empty() && (*class == Class::Control || lane.midway || lane.owed < WINDOW)
        })?;
        lane.midway = lane.queue[0].0.remaining() > MAX_BODY;
        let (kind, (body, shared)) = if lane.midway {
            (Kind::Part(class), (first_part(&mut lane.queue[0].0), 0))
        } else {
            (Kind::End(class), lane.queue.pop_front()?)
        };
        lane.queued -= body.remaining() + shared;
        lane.owed += body.remaining() + shared;
        Some((kind, body))
    }

    fn own_frame(&mut self, kind: Kind, body: &[u8]) {
        self.frame(kind, Bytes::copy_from_slice(body).chain(Bytes::new()));
    }

    fn frame(&mut self, kind: Kind, body: Body) {
        if kind.class() != Class::Log {
            trace!(?kind, length = body.remaining(), "wrote frame");
        }
        kind.write_header(body.remaining(), &mut self.small);
        for run in <[Bytes; 2]>::from(body.into_inner()) {
            if run.len() < COPY_BELOW {
                self.small.put(run);
            } else {
                self.wire.extend([self.small.split().freeze(), run].into_iter().filter(|run| !run.is_empty()));
            }
        }
    }
}

/// Takes a full frame's worth off the front.
fn first_part(body: &mut Body) -> Body {
    let from_head = body.first_ref().len().min(MAX_BODY);
    body.first_mut().split_to(from_head).chain(body.last_mut().split_to(MAX_BODY - from_head))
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
    fn carry(from: &mut Channel, to: &mut Channel, piece: usize) -> Vec<Bytes> {
        let mut messages = Vec::new();
        loop {
            let mut slices = [IoSlice::new(&[])];
            if from.poll_transmit(&mut slices) == 0 {
                return messages;
            }
            let buffer = to.buffer();
            let count = slices[0].len().min(piece).min(buffer.capacity() - buffer.len());
            buffer.extend_from_slice(&slices[0][..count]);
            from.handle_written(count);
            to.handle_read();
            messages.extend(std::iter::from_fn(|| to.poll_message().unwrap()));
        }
    }

    fn feed(bytes: &[u8]) -> Result<(), FrameError> {
        let mut channel = Channel::default();
        channel.buffer().extend_from_slice(bytes);
        channel.poll_message().map(drop)
    }

    #[test]
    fn messages_of_any_size_arrive_whole_and_in_order() {
        let mut random = fastrand::Rng::with_seed(3);
        let (mut a, mut b) = (Channel::default(), Channel::default());
        let sizes = [0, 1, COPY_BELOW, MAX_BODY - 1, MAX_BODY, MAX_BODY + 1, MAX_CREDITED_MESSAGE];
        let sent: Vec<_> =
            (0..40).map(|i| (0..sizes[i % sizes.len()]).map(|at| (i + at / 7) as u8).collect::<Bytes>()).collect();
        for message in &sent {
            let cut = random.choice([0, message.len().min(9), random.clone().usize(..=message.len())]).unwrap();
            a.send_joined(Class::Bulk, message.slice(..cut), message.slice(cut..));
        }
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
        for _ in 0..3 * WINDOW / 1024 {
            a.send(Class::Output, vec![0; 1024].into());
        }
        assert_eq!(carry(&mut a, &mut b, usize::MAX).len(), WINDOW / 1024);
        a.send(Class::Control, "stop".into());
        assert_eq!(carry(&mut a, &mut b, usize::MAX), ["stop"]);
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
