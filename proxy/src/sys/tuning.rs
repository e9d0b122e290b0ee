//! Requests to the kernel and the allocator that only make us faster. Each may be refused without harm.
#![allow(unsafe_code)]

use std::os::fd::{AsFd, FromRawFd, OwnedFd};

use nix::fcntl::{FcntlArg, fcntl};

/// Output passes through short-lived buffers. By default glibc hands their pages back to the kernel
/// after each burst, and faults them in again for the next.
pub fn keep_freed_memory() {
    // SAFETY: sets numbers that the allocator reads.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::mallopt(libc::M_TRIM_THRESHOLD, 16 << 20);
        // Setting one stops the other from adapting.
        libc::mallopt(libc::M_MMAP_THRESHOLD, 200 << 10);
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

/// With more room, a busy writer and its reader take longer turns, and can run on two cores at once.
/// Does nothing to what is no pipe.
pub fn widen_pipe(pipe: impl AsFd) {
    const USUAL_LIMIT: i32 = 1 << 20;
    if fcntl(&pipe, FcntlArg::F_GETPIPE_SZ).is_ok_and(|size| size < USUAL_LIMIT) {
        let _ = fcntl(&pipe, FcntlArg::F_SETPIPE_SZ(USUAL_LIMIT));
    }
}
