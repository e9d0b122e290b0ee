//! Descriptors that stand for processes, through which we learn of the end of one that is not our child.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};

use rankrun_protocol::Pid;

/// The descriptor becomes readable when the process ends. It is closed on `exec`.
pub fn open(pid: Pid) -> io::Result<OwnedFd> {
    // SAFETY: takes two integers, and touches none of our memory.
    let fd = unsafe { libc::syscall(libc::SYS_pidfd_open, pid.as_raw(), 0) };
    if fd < 0 {
        return Err(io::Error::last_os_error());
    }
    // SAFETY: the descriptor is new, so nothing else owns it.
    Ok(unsafe { OwnedFd::from_raw_fd(fd as RawFd) })
}

/// The raw wait status of a process for which its parent has waited. Kernels before 6.15 do not keep it.
pub fn wait_status(pidfd: BorrowedFd<'_>) -> Option<i32> {
    let wanted = u64::from(libc::PIDFD_INFO_EXIT);
    // SAFETY: the structure holds only integers.
    let mut info: libc::pidfd_info = unsafe { std::mem::zeroed() };
    info.mask = wanted;
    // SAFETY: the request's number holds the size of the structure, and the kernel writes no more than that.
    let result = unsafe { libc::ioctl(pidfd.as_raw_fd(), libc::PIDFD_GET_INFO, &mut info) };
    (result == 0 && info.mask & wanted != 0).then_some(info.exit_code)
}
