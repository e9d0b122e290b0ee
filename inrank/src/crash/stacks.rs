//! A second stack for a thread, since no handler can run on a stack that has overflowed.
//!
//! The thread that calls `MPI_Init` gets one, and so does each that OpenMP starts later. Those are few and long-lived,
//! and their stacks often overflow. Any other thread would pay for ours each time that the program starts one.

use core::ffi::{c_int, c_void};
use core::mem::transmute;
use core::ptr::{null, null_mut};
use core::sync::atomic::{AtomicU32, AtomicUsize, Ordering};

use super::sys::{self, SignalStack, number, syscall};
use crate::library::Library;
use crate::object::Object;
use crate::{c, contains};

type Routine = unsafe extern "C" fn(argument: *mut c_void) -> *mut c_void;
type Create = unsafe extern "C" fn(*mut c_void, *const c_void, Routine, *mut c_void) -> c_int;

/// The program's handlers may ask for this stack too. Its pages cost nothing until they are used.
const SIZE: usize = 1 << 20;
/// GCC's, LLVM's and Intel's.
const OPENMP_LIBRARIES: [&[u8]; 3] = [b"/libgomp", b"/libomp.", b"/libiomp5"];

static PTHREAD_CREATE: AtomicUsize = AtomicUsize::new(0);
/// The key under which a thread keeps its stack, so that its end frees it.
static KEY: AtomicU32 = AtomicU32::new(0);

/// What a new thread was asked to run. It travels at the top of the thread's second stack.
#[derive(Clone, Copy)]
struct Task {
    routine: Routine,
    argument: *mut c_void,
}

pub fn provide() {
    if current().is_none()
        && let Some(stack) = map()
    {
        set(stack, 0);
    }
    let is_openmp = |object: &Object| OPENMP_LIBRARIES.iter().any(|name| contains(object.name().to_bytes(), name));
    let mut libraries = Object::all().filter(is_openmp).filter_map(Library::of).peekable();
    // SAFETY: the key is only written here, before any hook reads it. The hook has the signature of the function.
    unsafe {
        if libraries.peek().is_some() && c::pthread_key_create(KEY.as_ptr(), release) == 0 {
            for library in libraries {
                library.redirect(c"pthread_create", &PTHREAD_CREATE, create as Create as *const ());
            }
        }
    }
}

unsafe extern "C" fn create(id: *mut c_void, options: *const c_void, routine: Routine, argument: *mut c_void) -> c_int {
    // SAFETY: the caller's arguments go to the function that it meant. The mapping is new, and nobody else has it.
    unsafe {
        let create = transmute::<usize, Create>(PTHREAD_CREATE.load(Ordering::Relaxed));
        let Some(stack) = map() else { return create(id, options, routine, argument) };
        task_in(stack).write(Task { routine, argument });
        let error = create(id, options, begin, stack);
        if error != 0 {
            release(stack);
        }
        error
    }
}

/// Its last call becomes a jump, so the thread's stack shows no frame of ours.
unsafe extern "C" fn begin(stack: *mut c_void) -> *mut c_void {
    // SAFETY: `create` has written the task.
    unsafe {
        let task = task_in(stack).read();
        adopt(stack);
        (task.routine)(task.argument)
    }
}

#[inline(never)]
fn adopt(stack: *mut c_void) {
    // A sanitizer has given the thread a stack of its own by now.
    // SAFETY: the key was made before any thread could come here.
    if current().is_none() && unsafe { c::pthread_setspecific(KEY.load(Ordering::Relaxed), stack) } == 0 {
        set(stack, 0);
    } else {
        release(stack);
    }
}

extern "C" fn release(stack: *mut c_void) {
    if current() == Some(stack) {
        set(stack, sys::SS_DISABLE);
    }
    // SAFETY: the mapping is ours, and no thread has it as its stack any more.
    unsafe { sys::munmap(stack, SIZE) };
}

fn task_in(stack: *mut c_void) -> *mut Task {
    stack.wrapping_byte_add(SIZE - size_of::<Task>()).cast()
}

fn map() -> Option<*mut c_void> {
    // SAFETY: this makes a new mapping, and turns its first page into a guard.
    unsafe {
        let start = c::mmap(null_mut(), SIZE, c::PROT_READ | c::PROT_WRITE, sys::MAP_PRIVATE_STACK, -1, 0);
        (start as isize != -1).then(|| {
            c::mprotect(start, c::getpagesize() as usize, 0);
            start
        })
    }
}

/// The calling thread's second stack, whoever has provided it.
fn current() -> Option<*mut c_void> {
    let mut stack = SignalStack { start: null_mut(), flags: 0, size: 0 };
    // SAFETY: the kernel only fills the structure.
    unsafe { syscall(number::SIGALTSTACK, null::<SignalStack>(), &raw mut stack) };
    (stack.flags & sys::SS_DISABLE == 0).then_some(stack.start)
}

fn set(start: *mut c_void, flags: c_int) {
    // SAFETY: the mapping is from `map`, and stays until `release` has taken it from the thread.
    unsafe { syscall(number::SIGALTSTACK, &SignalStack { start, flags, size: SIZE }, null::<SignalStack>()) };
}
