//! MPICH's ch3 device, which waits without calling any imported function for millions of turns.
//!
//! In each turn it calls the TCP module's `MPID_nem_tcp_connpoll`, through a table of pointers. While a rank blocks,
//! that function calls `poll` once in 128 turns, or once in four million while it has no connection. Its name is hidden,
//! so we wait for that first `poll`, see which function it came from, and hook that function's entry in the table.
//!
//! In the `sock` channel there is no such table. It blocks in `poll`, or calls it in every turn.

use core::arch::naked_asm;
use core::ffi::{c_int, c_ulong, c_void};
use core::mem::transmute;
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicBool, AtomicUsize};

use super::handle_idle_poll;
use crate::mpi::Mpi;
use crate::object::Object;

type Poll = unsafe extern "C" fn(fds: *mut c_void, count: c_ulong, timeout: c_int) -> c_int;
type NetworkPoll = unsafe extern "C" fn(is_blocking: c_int) -> c_int;

static POLL: AtomicUsize = AtomicUsize::new(0);
static NETWORK_POLL: AtomicUsize = AtomicUsize::new(0);
/// Set until the first `poll` of the `nemesis` channel that does not wait.
static SEEKS_TABLE: AtomicBool = AtomicBool::new(false);

pub fn install(mpi: &Mpi) -> bool {
    SEEKS_TABLE.store(mpi.has_device(b"nemesis"), Relaxed);
    // SAFETY: the hook has the signature of `poll`.
    unsafe { mpi.library.redirect(c"poll", &POLL, poll as *const ()) }
}

/// Adds the return address as a fourth argument, which stable Rust has no other way to read.
#[unsafe(naked)]
unsafe extern "C" fn poll(fds: *mut c_void, count: c_ulong, timeout: c_int) -> c_int {
    #[cfg(target_arch = "x86_64")]
    naked_asm!("mov rcx, [rsp]", "jmp {}", sym poll_from);
    #[cfg(target_arch = "aarch64")]
    naked_asm!("mov x3, x30", "b {}", sym poll_from);
}

unsafe extern "C" fn poll_from(fds: *mut c_void, count: c_ulong, timeout: c_int, caller: usize) -> c_int {
    if timeout == 0 && SEEKS_TABLE.swap(false, Relaxed) {
        hook_table_entry(caller);
    }
    // SAFETY: the caller's own arguments go to the function that it meant.
    let ready = unsafe { transmute::<usize, Poll>(POLL.load(Relaxed))(fds, count, timeout) };
    if timeout == 0 && ready == 0 && NETWORK_POLL.load(Relaxed) == 0 {
        handle_idle_poll();
    }
    ready
}

fn hook_table_entry(caller: usize) {
    let Some(object) = Object::containing(caller) else { return };
    let Some(function) = object.function_around(caller) else { return };
    // The module's table begins with its functions to start, to end and to poll.
    for [start, end, poll] in object.data().flat_map(|words| words.array_windows()) {
        if poll.load(Relaxed) == function && [start, end].iter().all(|word| object.has_code_at(word.load(Relaxed))) {
            NETWORK_POLL.store(function, Relaxed);
            // SAFETY: in `nemesis`, only the module's poll function is in such a table and polls without waiting.
            unsafe { object.replace(poll, network_poll as *const ()) };
        }
    }
}

unsafe extern "C" fn network_poll(is_blocking: c_int) -> c_int {
    // Messages may have come while others ran, so after a yield the module must not skip its look at the sockets.
    let may_skip = if handle_idle_poll() { 0 } else { is_blocking };
    // SAFETY: this is the function that the caller meant, and `MPI_Test` gives it the same zero.
    unsafe { transmute::<usize, NetworkPoll>(NETWORK_POLL.load(Relaxed))(may_skip) }
}
