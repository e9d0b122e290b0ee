//! Keeps other users away from the TCP port of `libpmix`, which believes the user id that a client claims.
//!
//! The library offers no hook for that. But the binary exports this `accept`, which the loader prefers
//! to the C library's. Our own sockets use `accept4`, and never come here.

use std::ffi::c_int;
use std::net::TcpStream;
use std::os::fd::{FromRawFd, IntoRawFd};

use nix::errno::Errno;
use nix::unistd::geteuid;

use crate::sys::tcp_owner;

/// Has the linker keep the function, which no code of ours calls.
#[used]
static KEPT: unsafe extern "C" fn(c_int, *mut libc::sockaddr, *mut libc::socklen_t) -> c_int = accept;

#[unsafe(no_mangle)]
unsafe extern "C" fn accept(listener: c_int, address: *mut libc::sockaddr, length: *mut libc::socklen_t) -> c_int {
    // SAFETY: the caller's own arguments go to the call that it meant.
    let fd = unsafe { libc::accept4(listener, address, length, 0) };
    if fd < 0 {
        return fd;
    }
    // SAFETY: the descriptor is new, and ours until we return it.
    let caller = unsafe { TcpStream::from_raw_fd(fd) };
    if !is_stranger(&caller) {
        return caller.into_raw_fd();
    }
    drop(caller);
    tracing::debug!("turned another user away from the PMIx port");
    // After any other error, some releases stop listening.
    Errno::EAGAIN.set();
    -1
}

/// Where the kernel cannot be asked, the job's random namespace is the only guard.
fn is_stranger(caller: &TcpStream) -> bool {
    let (Ok(theirs), Ok(ours)) = (caller.peer_addr(), caller.local_addr()) else { return false };
    let is_ours = |owner: tcp_owner::Owner| owner.uid == geteuid().as_raw();
    theirs.is_ipv4() && tcp_owner::of(theirs, ours).is_ok_and(|owner| !owner.is_some_and(is_ours))
}
