//! Intel MPI, whose own setting makes it yield in blocking calls, but not in a loop round `MPI_Test` or `MPI_Iprobe`.
//!
//! It imports nothing that it calls in such a loop, so these calls are hooked where the program and its libraries make
//! them. A call that goes to a profiling tool is left alone, and the tool's own call of the `PMPI_` name is hooked.

use core::ffi::{CStr, c_int};
use core::mem::transmute;
use core::sync::atomic::{AtomicUsize, Ordering};

use super::handle_idle_poll;
use crate::library::Library;
use crate::object::Object;

/// None of these functions has more than six arguments, and all are integers or pointers.
type Call = unsafe extern "C" fn(usize, usize, usize, usize, usize, usize) -> c_int;

/// Each row gives a function, its index, and the place of the argument through which zero says that nothing is ready.
///
/// A hook has the function's name, so that a stack shows a rank that yields there as being in that call. The name is
/// hidden from the loader, which would otherwise give it to mpi4py in place of the real function.
macro_rules! calls {
    ($($name:ident $profiling_name:literal $row:literal $flag:literal;)*) => {
        const CALLS: &[(&CStr, Call)] = &[$(($profiling_name, $name)),*];
        $(
            #[cfg(in_rank)]
            core::arch::global_asm!(concat!(".hidden ", stringify!($name)));

            #[allow(non_snake_case)]
            #[cfg_attr(in_rank, unsafe(no_mangle))]
            unsafe extern "C" fn $name(a: usize, b: usize, c: usize, d: usize, e: usize, f: usize) -> c_int {
                // SAFETY: these are the caller's arguments for the function of this row.
                unsafe { call(&ORIGINALS[$row], $flag, [a, b, c, d, e, f]) }
            }
        )*
    };
}

calls! {
    MPI_Test c"PMPI_Test" 0 1;
    MPI_Testany c"PMPI_Testany" 1 3;
    MPI_Testall c"PMPI_Testall" 2 2;
    MPI_Testsome c"PMPI_Testsome" 3 2;
    MPI_Iprobe c"PMPI_Iprobe" 4 3;
    MPI_Improbe c"PMPI_Improbe" 5 3;
    MPI_Request_get_status c"PMPI_Request_get_status" 6 1;
    MPI_Win_test c"PMPI_Win_test" 7 1;
}

static ORIGINALS: [AtomicUsize; CALLS.len()] = [const { AtomicUsize::new(0) }; CALLS.len()];

pub fn install(mpi: &Library) -> bool {
    let mut installed = false;
    for (&(profiling_name, hook), original) in CALLS.iter().zip(&ORIGINALS) {
        let Some(function) = mpi.symbol(profiling_name) else { continue };
        original.store(function, Ordering::Relaxed);
        for caller in Object::all().filter(|object| !object.has_code_at(function)) {
            for name in [profiling_name, &profiling_name[1..]] {
                for slot in caller.import_slots(name).filter(|slot| mpi.target(&caller, slot, name) == Some(function)) {
                    // SAFETY: the hook passes every argument on to this very function.
                    installed |= unsafe { caller.replace(slot, hook as *const ()) };
                }
            }
        }
    }
    installed
}

#[inline(always)]
unsafe fn call(original: &AtomicUsize, flag: usize, arguments: [usize; 6]) -> c_int {
    let [a, b, c, d, e, f] = arguments;
    // SAFETY: the caller's own arguments go to the function that it meant.
    let error = unsafe { transmute::<usize, Call>(original.load(Ordering::Relaxed))(a, b, c, d, e, f) };
    // SAFETY: a call that has succeeded has written its flag there.
    if error == 0 && unsafe { *(arguments[flag] as *const c_int) } == 0 {
        handle_idle_poll();
    }
    error
}
