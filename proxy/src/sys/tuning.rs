//! Requests to the kernel and the allocator that only make us faster. Each may be refused without harm.
#![allow(unsafe_code)]

use std::io::IoSlice;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, fcntl};
use nix::sched::{CpuSet, sched_getaffinity};
use nix::unistd::Pid;

/// Output passes through short-lived buffers. By default glibc hands their pages back to the kernel
/// after each burst, and faults them in again for the next.
pub fn keep_freed_memory() {
    // SAFETY: sets numbers that the allocator reads.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::mallopt(libc::M_TRIM_THRESHOLD, 16 << 20);
        // glibc stops adapting either threshold once one is set, so this one is set too, above the size of a link's
        // buffer.
        libc::mallopt(libc::M_MMAP_THRESHOLD, 1 << 20);
        // The heap of a second thread grows by one system call for each page.
        libc::mallopt(libc::M_ARENA_MAX, 1);
    }
}

/// Call before the first thread. Once there are threads, each doubling of the table of descriptors
/// waits some milliseconds for a grace period in the kernel.
pub fn reserve_descriptors() {
    if let Ok(fd) = fcntl(std::io::stderr().as_fd(), FcntlArg::F_DUPFD_CLOEXEC(1023)) {
        // SAFETY: it was made just now, and is ours to close.
        drop(unsafe { OwnedFd::from_raw_fd(fd) });
    }
}

/// How many processes can run at once where we can. Unlike the standard library's count, it reads no files.
pub fn cores() -> usize {
    let count = |allowed: CpuSet| (0..CpuSet::count()).filter(|&cpu| allowed.is_set(cpu) == Ok(true)).count();
    // This fails where there are more processors than a set holds.
    sched_getaffinity(Pid::from_raw(0)).map_or(CpuSet::count(), count)
}

/// With more room, a busy writer and its reader take longer turns, and can run on two cores at once.
/// Any other kind of file is left as it is.
pub fn widen_pipe(pipe: impl AsFd) {
    const USUAL_LIMIT: i32 = 1 << 20;
    if fcntl(&pipe, FcntlArg::F_GETPIPE_SZ).is_ok_and(|size| size < USUAL_LIMIT) {
        let _ = fcntl(&pipe, FcntlArg::F_SETPIPE_SZ(USUAL_LIMIT));
    }
}

/// Writes what a blocking pipe has room for, without waiting. Fails on what is no pipe, and before Linux 6.4.
pub fn write_to_pipe_now(pipe: impl AsFd, slices: &[IoSlice]) -> nix::Result<usize> {
    // A file may accept the flag and still wait for its server.
    fcntl(&pipe, FcntlArg::F_GETPIPE_SZ)?;
    let (fd, at_its_position) = (libc::c_long::from(pipe.as_fd().as_raw_fd()), -1 as libc::c_long);
    let flags = libc::c_long::from(libc::RWF_NOWAIT);
    // SAFETY: an `IoSlice` is laid out as an `iovec`, and the kernel only reads them. glibc 2.17 has no wrapper.
    let written = unsafe {
        libc::syscall(libc::SYS_pwritev2, fd, slices.as_ptr(), slices.len(), at_its_position, at_its_position, flags)
    };
    Errno::result(written).map(|written| written as usize)
}
