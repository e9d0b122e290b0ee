//! Lets the thread of `libpmix` see one socket's event at a time.
//!
//! When a client dies, the library completes the fences that waited for it, but only queues their removal. If it
//! finds a second client dead in the same round of events, it completes and frees those fences again, which
//! corrupts our heap. Ctrl-C is enough for that. Its queue runs empty between two waits, so the binary exports the two
//! calls with which libevent waits, as it does `accept`. The kernel serves ready sockets in turn, so none is starved.

use std::cell::Cell;
use std::ffi::c_int;

use libc::{epoll_event, sigset_t, timespec};

/// The size of the kernel's signal set, which is smaller than the C library's.
const SIGNAL_SET_BYTES: usize = 8;

thread_local! {
    static IS_LIMITED: Cell<bool> = const { Cell::new(false) };
}

/// Has the linker keep the function, which no code of ours calls.
#[used]
static KEPT: unsafe extern "C" fn(c_int, *mut epoll_event, c_int, *const timespec, *const sigset_t) -> c_int =
    epoll_pwait2;

/// The limit holds for the rest of this thread's life.
pub(super) fn limit_this_thread() {
    IS_LIMITED.set(true);
}

/// Our own loops make these calls too, and get all their events.
fn limited(room: c_int) -> c_int {
    if IS_LIMITED.get() { room.min(1) } else { room }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn epoll_wait(epoll: c_int, events: *mut epoll_event, room: c_int, timeout: c_int) -> c_int {
    // SAFETY: the caller's own arguments go to the call that it meant, with no more room than it has.
    let count = unsafe { libc::epoll_pwait(epoll, events, limited(room), timeout, std::ptr::null()) };
    if IS_LIMITED.get() && count == 1 {
        // SAFETY: the kernel has just written this event.
        acknowledge_at_once(unsafe { events.read() });
    }
    count
}

/// A client sends several small messages as it finalizes, and its kernel holds the later ones back until we have
/// acknowledged the first. Our kernel would wait 40 ms with that, for a reply that never comes.
fn acknowledge_at_once(event: epoll_event) {
    let (fd, on): (_, *const c_int) = (event.u64 as c_int, &1);
    // SAFETY: this reads one integer. libevent keeps the descriptor in the event, and any but a TCP socket refuses.
    unsafe { libc::setsockopt(fd, libc::IPPROTO_TCP, libc::TCP_QUICKACK, on.cast(), size_of::<c_int>() as u32) };
}

/// libevent prefers this from version 2.2 on.
#[unsafe(no_mangle)]
unsafe extern "C" fn epoll_pwait2(
    epoll: c_int,
    events: *mut epoll_event,
    room: c_int,
    timeout: *const timespec,
    signals: *const sigset_t,
) -> c_int {
    // SAFETY: as in `epoll_wait`.
    unsafe {
        libc::syscall(libc::SYS_epoll_pwait2, epoll, events, limited(room), timeout, signals, SIGNAL_SET_BYTES) as c_int
    }
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsRawFd;
    use std::os::unix::net::UnixStream;

    use mio::unix::SourceFd;
    use mio::{Interest, Poll, Token};

    use super::*;

    #[test]
    fn a_limited_thread_gets_one_event_from_either_call() {
        let (poll, sockets) = (Poll::new().unwrap(), [(); 5].map(|()| UnixStream::pair().unwrap()));
        for (socket, _) in &sockets {
            poll.registry().register(&mut SourceFd(&socket.as_raw_fd()), Token(0), Interest::WRITABLE).unwrap();
        }
        let (epoll, mut events) = (poll.as_raw_fd(), [epoll_event { events: 0, u64: 0 }; 2]);
        // SAFETY: there is room for as many events as are asked for, and each call has some waiting.
        unsafe {
            assert_eq!(epoll_wait(epoll, events.as_mut_ptr(), 2, 0), 2);
            limit_this_thread();
            assert_eq!(epoll_wait(epoll, events.as_mut_ptr(), 2, 0), 1);
            let count = epoll_pwait2(epoll, events.as_mut_ptr(), 2, std::ptr::null(), std::ptr::null());
            // Linux has this call from 5.11 on.
            assert!(count == 1 || nix::errno::Errno::last_raw() == libc::ENOSYS);
        }
    }
}
