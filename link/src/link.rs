//! A [`Channel`] on non-blocking descriptors, carrying typed messages. Every byte between launcher
//! and proxies passes through [`Link::read`] and [`Link::write`].

use std::fs::File;
use std::io::{self, ErrorKind, IoSlice, Read, Write};
use std::os::fd::{AsRawFd, RawFd};

use bytes::Bytes;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::channel::Channel;
use crate::frame::FrameError;
use crate::transport::Endpoint;

/// Messages can be queued on `channel` before the peer has arrived.
#[derive(Default)]
pub struct Link {
    pub channel: Channel,
    files: Option<(File, File)>,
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
    pub fn attach(&mut self, Endpoint { read, write, .. }: Endpoint) -> io::Result<()> {
        for fd in [&read, &write] {
            fcntl(fd, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
        }
        self.files = Some((read.into(), write.into()));
        Ok(())
    }

    /// The descriptors to read and to write, once attached.
    pub fn descriptors(&self) -> Option<(RawFd, RawFd)> {
        self.files.as_ref().map(|(read, write)| (read.as_raw_fd(), write.as_raw_fd()))
    }

    /// Reads once, and appends the messages that this completes.
    pub fn read<T: DeserializeOwned>(&mut self, messages: &mut Vec<T>) -> Result<Progress, LinkError> {
        let Some((file, _)) = &mut self.files else { return Ok(Progress::Blocked) };
        match file.read(self.channel.buffer()) {
            Ok(0) => return Err(LinkError::Closed),
            Ok(count) => self.channel.handle_read(count),
            Err(error) => return progress_after(&error),
        }
        while let Some(bytes) = self.channel.poll_message()? {
            messages.push(postcard::from_bytes(bytes)?);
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
}

fn progress_after(error: &io::Error) -> Result<Progress, LinkError> {
    match error.kind() {
        ErrorKind::WouldBlock => Ok(Progress::Blocked),
        ErrorKind::Interrupted => Ok(Progress::More),
        _ => Err(LinkError::Closed),
    }
}
