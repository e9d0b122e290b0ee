//! What is kept for each thread that calls MPI. Stable Rust has no thread-local storage without `std`, so this uses a
//! key of the C library's.

use core::ffi::c_void;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicBool, AtomicU16, AtomicU32, AtomicUsize};

use super::{Call, Records};
use crate::c;

/// The most threads of a rank that are observed at one time.
pub const MAX_THREADS: usize = 256;

static KEY: AtomicU32 = AtomicU32::new(0);
static THREADS: [Thread; MAX_THREADS] = [const { Thread::new() }; MAX_THREADS];

/// Only its own thread uses it, and no two share a cache line.
#[repr(align(64))]
pub struct Thread {
    is_taken: AtomicBool,
    pub id: AtomicU32,
    /// The address of the outermost call's [`Guard`], or zero outside MPI.
    guard: AtomicUsize,
    /// Where that call's return address lies on the stack, and its value.
    return_slot: AtomicUsize,
    return_address: AtomicUsize,
    /// The program's last call of a binding or tool, until that has reached the library.
    marked_call: AtomicU16,
    marked_caller: AtomicUsize,
}

/// Lies in the frame of a thread's outermost call. It holds its own address for as long as that frame is whole.
#[derive(Default)]
pub struct Guard(AtomicUsize);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Depth {
    Outermost,
    /// Outermost, after a call that was left by an exception or `longjmp`.
    Recovered,
    Nested,
}

pub fn prepare() -> bool {
    extern "C" fn release(thread: *mut c_void) {
        // SAFETY: the key only ever holds an element of `THREADS`.
        let thread = unsafe { &*thread.cast::<Thread>() };
        thread.is_taken.store(false, Release);
    }
    // SAFETY: the function writes one key there.
    unsafe { c::pthread_key_create(KEY.as_ptr(), release) == 0 }
}

impl Thread {
    const fn new() -> Self {
        Self {
            is_taken: AtomicBool::new(false),
            id: AtomicU32::new(0),
            guard: AtomicUsize::new(0),
            return_slot: AtomicUsize::new(0),
            return_address: AtomicUsize::new(0),
            marked_call: AtomicU16::new(0),
            marked_caller: AtomicUsize::new(0),
        }
    }

    #[inline]
    pub fn current(records: &Records) -> Option<&'static Self> {
        // SAFETY: the key only ever holds an element of `THREADS`.
        unsafe { c::pthread_getspecific(KEY.load(Relaxed)).cast::<Self>().as_ref() }.or_else(|| Self::take(records))
    }

    #[cold]
    fn take(records: &Records) -> Option<&'static Self> {
        let Some(thread) = THREADS.iter().find(|thread| !thread.is_taken.swap(true, Acquire)) else {
            records.missed_calls.store(1, Relaxed);
            return None;
        };
        thread.guard.store(0, Relaxed);
        thread.id.store(c::thread_id(), Relaxed);
        records.threads.fetch_max(thread.index() as u32 + 1, Release);
        // SAFETY: the key is ours.
        unsafe { c::pthread_setspecific(KEY.load(Relaxed), (&raw const *thread).cast()) };
        Some(thread)
    }

    pub fn index(&self) -> usize {
        (&raw const *self as usize - THREADS.as_ptr() as usize) / size_of::<Self>()
    }

    /// A count of open calls would stay wrong for ever after an exception from an error handler. So a call is nested
    /// only if the outer call's frame is above it on the stack, and has not been overwritten.
    #[inline]
    pub fn enter(&self, guard: &Guard, return_slot: &usize) -> Depth {
        let (outer, own) = (self.guard.load(Relaxed), &raw const *guard as usize);
        // SAFETY: both addresses are in this thread's stack, above the current frame.
        let holds = |address: usize, value: usize| unsafe { (address as *const usize).read_volatile() } == value;
        if own < outer
            && holds(outer, outer)
            && holds(self.return_slot.load(Relaxed), self.return_address.load(Relaxed))
        {
            return Depth::Nested;
        }
        guard.0.store(own, Relaxed);
        self.guard.store(own, Relaxed);
        self.return_slot.store(&raw const *return_slot as usize, Relaxed);
        self.return_address.store(*return_slot, Relaxed);
        if outer == 0 { Depth::Outermost } else { Depth::Recovered }
    }

    #[inline]
    pub fn leave(&self, depth: Depth) {
        if depth != Depth::Nested {
            self.guard.store(0, Relaxed);
        }
    }

    pub fn mark(&self, call: Call, caller: usize) {
        self.marked_call.store(call as u16, Relaxed);
        self.marked_caller.store(caller, Relaxed);
    }

    /// A binding may make other calls first, such as for the datatype of an array section. Those have no mark.
    pub fn take_mark(&self, call: Call) -> Option<usize> {
        let caller = self.marked_caller.load(Relaxed);
        if caller == 0 || self.marked_call.load(Relaxed) != call as u16 {
            return None;
        }
        self.marked_caller.store(0, Relaxed);
        Some(caller)
    }
}
