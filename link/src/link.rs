//! A [`Channel`] on non-blocking descriptors, carrying typed messages. Every byte between launcher
//! and proxies passes through [`Link::read`] and [`Link::write`].

use std::fs::File;
use std::io::{self, ErrorKind, IoSlice, Write};
use std::os::fd::{AsRawFd, RawFd};

use bytes::Bytes;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use rankrun_protocol::traffic::{Class, Message};
use serde::Serialize;

use crate::channel::Channel;
use crate::endpoint::Endpoint;
use crate::frame::FrameError;
use crate::read_more::read_more;
use crate::shared_buffers::{Reference, SharedBuffers};

/// A smaller payload is copied, so that it does not keep a whole receive buffer alive.
const WORTH_SHARING: usize = 32 << 10;

/// Messages can be queued on `channel` before the peer has arrived.
#[derive(Default)]
pub struct Link {
    pub channel: Channel,
    files: Option<(File, File)>,
    shared: Option<SharedBuffers>,
}

#[derive(Debug, thiserror::Error)]
pub enum LinkError {
    #[error("the link closed")]
    Closed,
    #[error(transparent)]
    Frame(#[from] FrameError),
    #[error("a message that cannot be decoded ({0})")]
    Message(#[from] postcard::Error),
}

/// Whether a descriptor may have more to give or take at once.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Progress {
    More,
    Blocked,
}

/// Encodes a message once, however many links it is then sent on.
pub fn encode(message: &impl Serialize) -> Bytes {
    postcard::to_stdvec(message).expect("messages hold nothing that postcard cannot write").into()
}

impl Link {
    pub fn attach(&mut self, Endpoint { read, write, shared, .. }: Endpoint) -> io::Result<()> {
        for fd in [&read, &write] {
            fcntl(fd, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
        }
        self.files = Some((read.into(), write.into()));
        self.shared = shared;
        Ok(())
    }

    /// The descriptors to read and to write, once attached.
    pub fn descriptors(&self) -> Option<(RawFd, RawFd)> {
        self.files.as_ref().map(|(read, write)| (read.as_raw_fd(), write.as_raw_fd()))
    }

    pub fn send(&mut self, class: Class, mut message: impl Message) {
        let payload = message.payload().filter(|payload| payload.len() >= WORTH_SHARING).map(std::mem::take);
        let (head, payload) = (encode(&message), payload.unwrap_or_default());
        match self.shared.as_ref().filter(|_| class == Class::Output).and_then(|shared| shared.lend(&payload)) {
            Some(reference) => self.channel.send_shared(class, head, reference.to_vec().into(), payload.len()),
            None => self.channel.send_joined(class, head, payload),
        }
    }

    /// Reads once, and appends the messages that this completes.
    pub fn read<T: Message>(&mut self, messages: &mut Vec<T>) -> Result<Progress, LinkError> {
        let Some((file, _)) = &mut self.files else { return Ok(Progress::Blocked) };
        match read_more(file, self.channel.buffer()) {
            Ok(0) => return Err(LinkError::Closed),
            Ok(_) => self.channel.handle_read(),
            Err(error) => return progress_after(&error),
        }
        while let Some(bytes) = self.channel.poll_message()? {
            messages.push(self.decode(&bytes)?);
        }
        Ok(Progress::More)
    }

    /// Writes all that there is credit and room for. `Blocked` means that room ran out.
    pub fn write(&mut self) -> Result<Progress, LinkError> {
        let Some((_, file)) = &mut self.files else { return Ok(Progress::More) };
        loop {
            let mut slices = [IoSlice::new(&[]); 16];
            let used = self.channel.poll_transmit(&mut slices);
            if used == 0 {
                return Ok(Progress::More);
            }
            match file.write_vectored(&slices[..used]) {
                Ok(count) => self.channel.handle_written(count),
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) => return progress_after(&error),
            }
        }
    }

    /// What follows the encoded message is its payload. A payload is never short, so a few bytes are a reference.
    fn decode<T: Message>(&mut self, bytes: &Bytes) -> postcard::Result<T> {
        let (mut message, rest) = postcard::take_from_bytes::<T>(bytes)?;
        if rest.is_empty() {
            return Ok(message);
        }
        let payload = message.payload().ok_or(postcard::Error::DeserializeBadEncoding)?;
        if let (Some(shared), Ok(reference)) = (&self.shared, Reference::try_from(rest)) {
            *payload = shared.redeem(reference).ok_or(postcard::Error::DeserializeBadEncoding)?;
            self.channel.handle_shared(Class::Output, payload.len());
        } else {
            *payload = bytes.slice_ref(rest);
        }
        Ok(message)
    }
}

fn progress_after(error: &io::Error) -> Result<Progress, LinkError> {
    match error.kind() {
        ErrorKind::WouldBlock => Ok(Progress::Blocked),
        ErrorKind::Interrupted => Ok(Progress::More),
        _ => Err(LinkError::Closed),
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixStream;

    use super::*;

    #[derive(Clone, Debug, PartialEq, Serialize, serde::Deserialize)]
    struct Numbered(u8, Option<Bytes>);

    impl Message for Numbered {
        fn payload(&mut self) -> Option<&mut Bytes> {
            self.1.as_mut()
        }
    }

    #[test]
    fn a_payload_arrives_whole_whether_or_not_it_is_shared() {
        let (mut from, mut to, (one, other)) = (Link::default(), Link::default(), UnixStream::pair().unwrap());
        from.attach(Endpoint::of_socket(one).unwrap()).unwrap();
        to.attach(Endpoint::of_socket(other).unwrap()).unwrap();
        let sizes = [0, WORTH_SHARING - 1, WORTH_SHARING, 10 * WORTH_SHARING];
        let sent = sizes.map(|size| Numbered(7, Some((0..size).map(|at| at as u8).collect::<Bytes>())));
        for message in &sent {
            from.send(Class::Output, message.clone());
        }
        let mut received = Vec::<Numbered>::new();
        while received.len() < sent.len() {
            from.write().unwrap();
            to.read(&mut received).unwrap();
        }
        assert!(received == sent);
    }

    #[test]
    fn a_payload_in_shared_memory_is_not_copied_and_uses_credit() {
        let (mut from, mut to, (one, other)) = (Link::default(), Link::default(), UnixStream::pair().unwrap());
        let shared = SharedBuffers::new().unwrap();
        from.attach(Endpoint { shared: Some(shared.clone()), ..Endpoint::of_socket(one).unwrap() }).unwrap();
        to.attach(Endpoint { shared: Some(shared.clone()), ..Endpoint::of_socket(other).unwrap() }).unwrap();
        let payload = shared.take().unwrap().freeze(crate::channel::WINDOW / 2);
        for number in 0..3 {
            from.send(Class::Output, Numbered(number, Some(payload.clone())));
        }
        let mut received = Vec::<Numbered>::new();
        for expected in [2, 3] {
            from.write().unwrap();
            to.read(&mut received).unwrap();
            assert_eq!(received.len(), expected);
            to.channel.release(Class::Output);
            to.write().unwrap();
            from.read(&mut received).unwrap();
        }
        assert!(received.iter().all(|message| message.1.as_ref().unwrap().as_ptr_range() == payload.as_ptr_range()));
    }

    #[test]
    fn bytes_behind_a_message_that_has_no_payload_are_refused() {
        assert_eq!(Link::default().decode(&Bytes::from_static(b"\x07\0")), Ok(Numbered(7, None)));
        assert!(Link::default().decode::<Numbered>(&Bytes::from_static(b"\x07\0more")).is_err());
    }
}
