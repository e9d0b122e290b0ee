//! Gives `libpmix` the connections that we have admitted, and no others.
//!
//! The library listens on a TCP port of its own, believes the user id that a client claims, and has no call that takes
//! a connected socket. So the binary exports `accept` and `accept4`, which the loader prefers to the C library's. They
//! close whatever connects to that port, and return a connection from our queue in its place. To have them called, we
//! connect to the port once for each connection that we queue.

use std::collections::VecDeque;
use std::ffi::c_int;
use std::io;
use std::net::{SocketAddr, TcpStream};
use std::os::fd::IntoRawFd;
use std::sync::{Mutex, OnceLock, PoisonError};
use std::time::Duration;

use libc::{sockaddr, socklen_t};
use nix::errno::Errno;
use nix::sys::socket::{SockaddrIn, getsockname};

/// Connecting on loopback takes no time unless the library has stopped accepting.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

static ADMITTED: Mutex<VecDeque<TcpStream>> = Mutex::new(VecDeque::new());
/// Where the library listens.
pub(super) static ADDRESS: OnceLock<SocketAddr> = OnceLock::new();

/// Has the linker keep the function, which no code of ours calls.
#[used]
static KEPT: unsafe extern "C" fn(c_int, *mut sockaddr, *mut socklen_t) -> c_int = accept;

pub(super) fn hand_over(caller: TcpStream) -> io::Result<()> {
    ADMITTED.lock().unwrap_or_else(PoisonError::into_inner).push_back(caller);
    TcpStream::connect_timeout(ADDRESS.get().ok_or(io::ErrorKind::NotConnected)?, CONNECT_TIMEOUT)?;
    Ok(())
}

/// Only `libpmix` calls this, since our own sockets use `accept4`.
#[unsafe(no_mangle)]
unsafe extern "C" fn accept(listener: c_int, address: *mut sockaddr, length: *mut socklen_t) -> c_int {
    // SAFETY: the caller's own arguments go to the call that it meant.
    unsafe { replace(libc::syscall(libc::SYS_accept4, listener, address, length, 0) as c_int) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn accept4(listener: c_int, address: *mut sockaddr, length: *mut socklen_t, flags: c_int) -> c_int {
    let is_libpmix =
        |theirs: &SocketAddr| getsockname::<SockaddrIn>(listener).is_ok_and(|it| it.port() == theirs.port());
    let is_libpmix = ADDRESS.get().is_some_and(is_libpmix);
    // SAFETY: as in `accept`.
    unsafe {
        let fd = libc::syscall(libc::SYS_accept4, listener, address, length, flags) as c_int;
        if is_libpmix { replace(fd) } else { fd }
    }
}

/// # Safety
/// `accepted` is negative, or a descriptor that the caller gives up.
unsafe fn replace(accepted: c_int) -> c_int {
    if accepted < 0 {
        return accepted;
    }
    // SAFETY: the caller's promise.
    unsafe { libc::close(accepted) };
    match ADMITTED.lock().unwrap_or_else(PoisonError::into_inner).pop_front() {
        Some(caller) => caller.into_raw_fd(),
        None => {
            // After any other error, some releases stop listening.
            Errno::EAGAIN.set();
            -1
        }
    }
}
