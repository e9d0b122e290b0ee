//! The descriptors under a link, and their conversions to and from tokio's types.

use std::io;
use std::os::fd::OwnedFd;

use crate::shared_buffers::SharedBuffers;
use std::os::unix::net::UnixStream;

use nix::fcntl::{FcntlArg, OFlag, fcntl};
use tokio::net::unix::pipe;

/// The descriptors that a link is read from and written to. They may be copies of one socket.
#[derive(Debug)]
pub struct Endpoint {
    pub read: OwnedFd,
    pub write: OwnedFd,
    /// Whether what is written has reached the peer, so that the writer may exit at once. Otherwise
    /// a thread or process forwards it, and could lose it.
    pub direct: bool,
    /// Memory that both ends have, through which large output passes instead of the descriptors.
    pub shared: Option<SharedBuffers>,
}

impl Endpoint {
    pub fn new(read: impl Into<OwnedFd>, write: impl Into<OwnedFd>) -> Self {
        Self { read: read.into(), write: write.into(), direct: false, shared: None }
    }

    pub fn of_socket(socket: impl Into<OwnedFd>) -> io::Result<Self> {
        let socket = socket.into();
        Ok(Self::new(socket.try_clone()?, socket))
    }

    /// An endpoint for synchronous code, and the asynchronous socket at its other end.
    pub(crate) fn pair() -> io::Result<(Self, tokio::net::UnixStream)> {
        let (theirs, ours) = UnixStream::pair()?;
        ours.set_nonblocking(true)?;
        Ok((Self::of_socket(theirs)?, tokio::net::UnixStream::from_std(ours)?))
    }

    pub(crate) fn of_async_socket(socket: tokio::net::UnixStream) -> io::Result<Self> {
        let socket = socket.into_std()?;
        socket.set_nonblocking(false)?;
        Self::of_socket(socket)
    }

    /// Works for sockets as well as for pipes.
    pub(crate) fn into_async(self) -> io::Result<(pipe::Receiver, pipe::Sender)> {
        for descriptor in [&self.read, &self.write] {
            fcntl(descriptor, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
        }
        Ok((pipe::Receiver::from_owned_fd_unchecked(self.read)?, pipe::Sender::from_owned_fd_unchecked(self.write)?))
    }
}
