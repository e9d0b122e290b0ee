//! What happens at each observed call.

use core::ffi::c_int;
use core::sync::atomic::Ordering::Relaxed;

use super::install::Setup;
use super::stubs::{self, HOOKS, MARKERS};
use super::table::MAX_ARITY;
use super::threads::{Depth, Guard, Thread};
use super::{Abi, Call, Handle, Records, SiteId};
use crate::c;
use crate::check::Visit;

/// One call of an MPI function, as an observer sees it. Arguments are numbered from zero.
pub struct Invocation {
    pub call: Call,
    /// Whether it is the `_c` function, whose counts have 64 bits.
    pub is_large: bool,
    /// An observer may change these before the call. Those past the function's arity are garbage.
    pub arguments: [usize; MAX_ARITY],
    pub site: SiteId,
    /// No other living thread has this index.
    pub thread: usize,
    /// The kernel's id for the thread.
    pub thread_id: u32,
    /// Whether a callback or a plug-in of the library makes it, within another call.
    pub is_nested: bool,
    /// Whether the thread's previous call was left by an exception or `longjmp`, so that its end was not seen.
    pub follows_abandoned: bool,
    pub abi: &'static Abi,
}

impl Invocation {
    #[inline]
    pub fn int(&self, argument: usize) -> i32 {
        self.arguments[argument] as i32
    }

    #[inline]
    pub fn count(&self, argument: usize) -> i64 {
        if self.is_large { self.arguments[argument] as i64 } else { self.int(argument).into() }
    }

    #[inline]
    pub fn handle(&self, argument: usize) -> Handle {
        self.abi.handle(self.arguments[argument])
    }

    #[inline]
    pub fn pointer<T>(&self, argument: usize) -> *mut T {
        self.arguments[argument] as *mut T
    }

    /// # Safety
    ///
    /// The argument must be an array with a count at `index`.
    #[inline]
    pub unsafe fn count_in(&self, argument: usize, index: usize) -> i64 {
        // SAFETY: the caller vouches for the array.
        unsafe {
            if self.is_large {
                self.pointer::<i64>(argument).add(index).read()
            } else {
                self.pointer::<i32>(argument).add(index).read().into()
            }
        }
    }

    /// # Safety
    ///
    /// The argument must be an array with a handle at `index`, or lead to one handle.
    #[inline]
    pub unsafe fn handle_in(&self, argument: usize, index: usize) -> Handle {
        // SAFETY: the caller vouches for the array.
        Handle(unsafe {
            if self.abi.handle_size == 4 {
                self.pointer::<u32>(argument).add(index).read() as usize
            } else {
                self.pointer::<usize>(argument).add(index).read()
            }
        })
    }
}

/// Makes the call that the hook at `stub` stands for, and shows it to the observers.
///
/// An exception from the program's error handler may pass through, so nothing here may need dropping.
pub(super) unsafe extern "C" fn observe(stub: usize, return_slot: &usize, arguments: &[usize; MAX_ARITY]) -> c_int {
    let (Some(target), Some(records), Some(setup)) = (HOOKS.target_of(stub), Records::get(), Setup::get()) else {
        c::abort()
    };
    let (call, function) = (target.call(), target.address.load(Relaxed));
    let Some(thread) = Thread::current(records) else {
        // SAFETY: the caller's own arguments go to the function that it meant.
        return unsafe { stubs::call(function, arguments) };
    };
    let marked = if setup.is_in_layer(*return_slot) { thread.take_mark(call) } else { None };
    let caller = marked.unwrap_or(*return_slot);
    // Python may collect garbage here. The calls that this makes are not nested in ours, so it comes before `enter`.
    let in_script = setup.python.as_ref().and_then(|python| python.site(&records.sites, call, caller));
    let guard = Guard::default();
    let depth = thread.enter(&guard, return_slot);
    let mut invocation = Invocation {
        call,
        is_large: target.is_large.load(Relaxed),
        arguments: *arguments,
        site: in_script.unwrap_or_else(|| records.sites.of_code(call, caller)),
        thread: thread.index(),
        thread_id: thread.id.load(Relaxed),
        is_nested: depth == Depth::Nested,
        follows_abandoned: depth == Depth::Recovered,
        abi: &setup.abi,
    };
    let (is_checked, mut visit) = (records.checks.load(Relaxed) != 0, Visit::new());
    if is_checked {
        records.check.before(&mut invocation, &mut visit);
    }
    let is_timed = records.times.load(Relaxed) != 0;
    if is_timed {
        records.timing.before(&invocation);
    }
    // SAFETY: the caller's arguments, or an observer's in their place, go to the function that it meant.
    let result = unsafe { stubs::call(function, &invocation.arguments) };
    if is_timed {
        records.timing.after(&invocation, result);
    }
    if is_checked {
        records.check.after(&invocation, &mut visit, result);
    }
    thread.leave(depth);
    result
}

/// Notes who calls the binding or tool that the marker at `stub` stands for, and returns that function's address.
pub(super) extern "C" fn mark_caller(stub: usize, caller: usize) -> usize {
    let (Some(target), Some(records), Some(setup)) = (MARKERS.target_of(stub), Records::get(), Setup::get()) else {
        c::abort()
    };
    // A binding that calls a tool must not hide the program's call of that binding.
    if !setup.is_in_layer(caller)
        && let Some(thread) = Thread::current(records)
    {
        thread.mark(target.call(), caller);
    }
    target.address.load(Relaxed)
}
