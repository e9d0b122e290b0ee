//! Files that live in memory and have no name.
#![allow(unsafe_code)]

use std::ffi::CStr;
use std::fs::File;
use std::io;
use std::os::fd::{FromRawFd, RawFd};

use nix::errno::Errno;

/// `label` shows in `/proc`. This makes the system call itself, since glibc has `memfd_create` only from 2.27 on.
pub fn create(label: &CStr) -> io::Result<File> {
    // SAFETY: the label ends in a NUL, and outlives the call.
    let descriptor =
        Errno::result(unsafe { libc::syscall(libc::SYS_memfd_create, label.as_ptr(), libc::MFD_CLOEXEC) })?;
    // SAFETY: the descriptor is new, so nothing else owns it.
    Ok(unsafe { File::from_raw_fd(descriptor as RawFd) })
}
