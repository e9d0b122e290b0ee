//! A rank's view of its PMI socket, for the one rank that is our own program.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::BorrowedFd;
use std::os::unix::net::UnixStream;

use super::spawn::PMI_FD;

pub fn pmi_socket() -> io::Result<UnixStream> {
    // SAFETY: the borrow serves one `dup`, which fails cleanly if nothing was inherited.
    unsafe { BorrowedFd::borrow_raw(PMI_FD) }.try_clone_to_owned().map(UnixStream::from)
}
