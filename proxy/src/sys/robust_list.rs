//! The one address within another thread's descriptor that the kernel tells without `ptrace`.
#![allow(unsafe_code)]

use nix::unistd::Pid;

/// Where the C library keeps the head of the thread's list of robust mutexes.
pub fn head(thread: Pid) -> Option<u64> {
    let (mut head, mut length) = (0u64, 0usize);
    // SAFETY: the kernel writes one pointer and one size.
    let result = unsafe { libc::syscall(libc::SYS_get_robust_list, thread.as_raw(), &raw mut head, &raw mut length) };
    (result == 0 && head != 0).then_some(head)
}
