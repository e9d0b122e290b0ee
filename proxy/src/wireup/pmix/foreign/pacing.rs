//! Lets the thread of `libpmix` see one socket's event at a time.
//!
//! When a client dies, the library completes the fences that waited for it, but only queues their removal. If it
//! finds a second client dead in the same round of events, it completes and frees those fences again, which
//! corrupts our heap. Ctrl-C is enough for that. Its queue runs empty between two waits, so the binary exports this
//! `epoll_wait`, as it does `accept`. The kernel serves ready sockets in turn, so none is starved.

use std::cell::Cell;
use std::ffi::c_int;

thread_local! {
    static IS_PACED: Cell<bool> = const { Cell::new(false) };
}

/// For the rest of this thread's life.
pub(super) fn pace_this_thread() {
    IS_PACED.set(true);
}

/// Our own loops come here too, and are passed through.
#[unsafe(no_mangle)]
unsafe extern "C" fn epoll_wait(epoll: c_int, events: *mut libc::epoll_event, room: c_int, timeout: c_int) -> c_int {
    let room = if IS_PACED.get() { room.min(1) } else { room };
    // SAFETY: the caller's own arguments go to the call that it meant, with no more room than it has.
    unsafe { libc::epoll_pwait(epoll, events, room, timeout, std::ptr::null()) }
}
