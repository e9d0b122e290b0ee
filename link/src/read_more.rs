//! Reading into memory that has not been cleared first, which would cost as much as a copy.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, AsRawFd};

use bytes::BytesMut;

/// Reads once, into what capacity `buffer` has to spare, and returns how much it grew.
pub fn read_more(source: impl AsFd, buffer: &mut BytesMut) -> io::Result<usize> {
    let spare = buffer.spare_capacity_mut();
    // SAFETY: the kernel writes within `spare`.
    let count = unsafe { libc::read(source.as_fd().as_raw_fd(), spare.as_mut_ptr().cast(), spare.len()) };
    let count = usize::try_from(count).map_err(|_| io::Error::last_os_error())?;
    // SAFETY: it has filled that many bytes.
    unsafe { buffer.set_len(buffer.len() + count) };
    Ok(count)
}
