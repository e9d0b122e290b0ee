//! Calling the proxy when the rank is about to crash or abort, so that it need not trace a healthy rank.
//!
//! Our handler stands in front of whatever action a signal had. It connects to the proxy's socket, and waits until the
//! proxy has attached and hung up. Then it puts the earlier action back and has the signal delivered again, so that the
//! kernel itself runs that action, with its own flags, mask and stack. A program that survives a fault is thus rid of us.
//!
//! The handler makes its system calls directly, since sanitizers and other tools take over libc's functions.

mod jvm;
mod stacks;
mod sys;

use core::cell::UnsafeCell;
use core::ffi::{c_int, c_long, c_void};
use core::mem::transmute;
use core::ptr::{null, null_mut};
use core::slice;
use core::sync::atomic::{AtomicI64, AtomicUsize, Ordering};

use self::sys::{Action, number, syscall};
use crate::mpi::Mpi;
use crate::{contains, shared};

type Handler = unsafe extern "C" fn(signal: c_int, info: *mut c_void, context: *mut c_void);
type Write = unsafe extern "C" fn(fd: c_int, bytes: *const u8, length: usize) -> isize;
type Exit = unsafe extern "C" fn(code: c_int) -> !;

const FAULTS: [c_int; 4] = [sys::SIGILL, sys::SIGBUS, sys::SIGFPE, sys::SIGSEGV];
/// A proxy that is stopped or starved holds a crash up for no longer than this.
const PATIENCE_SECONDS: c_long = 5;

/// The action that each signal had before ours, by number.
struct Earlier([UnsafeCell<Action>; 12]);

// SAFETY: an entry is written once, before the handler that reads it is installed.
unsafe impl Sync for Earlier {}

static EARLIER: Earlier = Earlier([const { UnsafeCell::new(Action::DEFAULT) }; 12]);
/// A forked child inherits the handlers, but is no rank.
static RANK_PID: AtomicI64 = AtomicI64::new(0);
static WRITE: AtomicUsize = AtomicUsize::new(0);
static EXIT: AtomicUsize = AtomicUsize::new(0);

pub fn install(mpi: Option<&Mpi>) {
    RANK_PID.store(pid(), Ordering::Relaxed);
    stacks::provide();
    stand_in_front(sys::SIGABRT);
    if !jvm::is_loaded() {
        FAULTS.into_iter().for_each(stand_in_front);
        jvm::expect();
    }
    if let Some(mpi) = mpi {
        // SAFETY: the hooks have the signatures of these functions.
        unsafe {
            mpi.library.redirect(c"write", &WRITE, write as *const ());
            mpi.library.redirect(c"exit", &EXIT, exit as *const ());
        }
    }
}

fn stand_in_front(signal: c_int) {
    let earlier = action_of(signal);
    if earlier.handler == sys::SIG_IGN {
        return;
    }
    let flags = sys::SA_SIGINFO | sys::SA_ONSTACK | (earlier.flags & sys::SA_RESTART);
    let ours = Action { handler: handle as Handler as usize, mask: [u64::MAX; 16], flags, restorer: 0 };
    // SAFETY: nothing reads the entry yet, and the handler has the signature that `SA_SIGINFO` asks for.
    unsafe {
        *EARLIER.0[signal as usize].get() = earlier;
        sys::__sigaction(signal, &ours, null_mut());
    }
}

fn step_aside(signal: c_int) {
    if action_of(signal).handler == handle as Handler as usize {
        // SAFETY: the entry was written before our handler was installed.
        unsafe { sys::__sigaction(signal, EARLIER.0[signal as usize].get(), null_mut()) };
    }
}

unsafe extern "C" fn handle(signal: c_int, info: *mut c_void, context: *mut c_void) {
    let Some(earlier) = EARLIER.0.get(signal as usize) else { return };
    // SAFETY: the entry was written before this handler was installed.
    let earlier = unsafe { &*earlier.get() };
    let current = action_of(signal);
    let is_in_front = current.handler == handle as Handler as usize;
    if !is_in_front && earlier.handler != sys::SIG_DFL {
        // A later handler passes signals on to us and must stay in its place, or another thread has just removed us.
        // SAFETY: that function is a handler, and one that takes a single argument ignores the others.
        return unsafe { transmute::<usize, Handler>(earlier.handler)(signal, info, context) };
    }
    keeping_errno(|| {
        // Until the proxy has attached, another thread that crashes must wait here too, and not end the process.
        call_proxy();
        // SAFETY: the action is one that the kernel gave us. The kernel checks the pointer to the signal's details.
        unsafe {
            sys::__sigaction(signal, earlier, null_mut());
            let (thread, number) = (syscall(number::GETTID), c_long::from(signal));
            // Whoever has put us back with `signal` has dropped `SA_SIGINFO`, and then there are no details.
            let has_details = is_in_front && current.flags & sys::SA_SIGINFO != 0;
            if !has_details || syscall(number::RT_TGSIGQUEUEINFO, pid(), thread, number, info) != 0 {
                syscall(number::TGKILL, pid(), thread, number);
            }
        }
    });
}

/// From 4.1 on, MPICH returns from `MPI_Abort` as soon as it has sent the PMI command, so we wait in its place.
unsafe extern "C" fn write(fd: c_int, bytes: *const u8, length: usize) -> isize {
    // SAFETY: the caller's own arguments go to the function that it meant.
    let written = unsafe { transmute::<usize, Write>(WRITE.load(Ordering::Relaxed))(fd, bytes, length) };
    // SAFETY: the kernel has just read these bytes. PMI-2 puts a length of six digits in front of a command.
    if written > 0 && contains(unsafe { slice::from_raw_parts(bytes, written.min(15) as usize) }, b"cmd=abort") {
        keeping_errno(call_proxy);
    }
    written
}

/// MPICH aborts a communicator of one rank by exiting, and sends no command.
unsafe extern "C" fn exit(code: c_int) -> ! {
    if code != 0 {
        call_proxy();
    }
    // SAFETY: the caller's own argument goes to the function that it meant.
    unsafe { transmute::<usize, Exit>(EXIT.load(Ordering::Relaxed))(code) }
}

/// Returns when the proxy has hung up, or at once if it cannot be reached.
fn call_proxy() {
    let Some(shared) = shared().filter(|_| pid() == RANK_PID.load(Ordering::Relaxed)) else { return };
    let address = sys::AbstractAddress { family: sys::AF_UNIX as u16, zero: 0, name: shared.crash_socket };
    // SAFETY: each pointer leads to a structure of the kernel's layout, and the descriptor is our own.
    unsafe {
        let socket = syscall(number::SOCKET, sys::AF_UNIX, sys::SOCK_STREAM_NONBLOCK_CLOEXEC, 0 as c_long);
        if socket < 0 {
            return;
        }
        if syscall(number::CONNECT, socket, &raw const address, size_of_val(&address)) == 0 {
            // A hang-up is reported without being asked for. The kernel counts the time down.
            let (mut watched, mut time) = ([socket as c_int, 0], [PATIENCE_SECONDS, 0]);
            while syscall(number::PPOLL, &raw mut watched, 1usize, &raw mut time, 0usize, 0usize) < 0
                && *sys::__errno_location() == sys::EINTR
            {}
        }
        syscall(number::CLOSE, socket);
    }
}

fn action_of(signal: c_int) -> Action {
    let mut action = Action::DEFAULT;
    // SAFETY: this only fills the structure.
    unsafe { sys::__sigaction(signal, null(), &mut action) };
    action
}

fn pid() -> c_long {
    // SAFETY: the call takes no argument.
    unsafe { syscall(number::GETPID) }
}

fn keeping_errno(work: impl FnOnce()) {
    // SAFETY: this is the thread's own variable.
    unsafe {
        let errno = *sys::__errno_location();
        work();
        *sys::__errno_location() = errno;
    }
}
