//! Passing an open file to another process, along with a few bytes.
#![allow(unsafe_code)]

use std::fs::File;
use std::io::{self, IoSlice, IoSliceMut, Read, Write};
use std::os::fd::{AsRawFd, FromRawFd, RawFd};
use std::os::unix::net::UnixStream;

use nix::sys::socket::{ControlMessage, ControlMessageOwned, MsgFlags, recvmsg, sendmsg};

pub fn send(mut socket: &UnixStream, bytes: &[u8], file: &File) -> io::Result<()> {
    let rights = [ControlMessage::ScmRights(&[file.as_raw_fd()])];
    let sent = sendmsg::<()>(socket.as_raw_fd(), &[IoSlice::new(bytes)], &rights, MsgFlags::MSG_NOSIGNAL, None)?;
    socket.write_all(&bytes[sent..])
}

/// Fills `bytes`, and returns the file that was sent with them.
pub fn receive(mut socket: &UnixStream, bytes: &mut [u8]) -> io::Result<File> {
    let (mut space, mut buffers) = (nix::cmsg_space!(RawFd), [IoSliceMut::new(bytes)]);
    let message = recvmsg::<()>(socket.as_raw_fd(), &mut buffers, Some(&mut space), MsgFlags::MSG_CMSG_CLOEXEC)?;
    let Some(ControlMessageOwned::ScmRights(descriptors)) = message.cmsgs()?.next() else {
        return Err(io::ErrorKind::UnexpectedEof.into());
    };
    // SAFETY: the kernel has just made the descriptor for us, so nothing else owns it.
    let file = unsafe { File::from_raw_fd(descriptors[0]) };
    let received = message.bytes;
    socket.read_exact(&mut bytes[received..])?;
    Ok(file)
}
