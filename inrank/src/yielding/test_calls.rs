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

/// The hooks' parameters are the row, and the place of the argument through which zero says that nothing is ready.
const CALLS: [(&CStr, Call); 8] = [
    (c"PMPI_Test", hook::<0, 1>),
    (c"PMPI_Testany", hook::<1, 3>),
    (c"PMPI_Testall", hook::<2, 2>),
    (c"PMPI_Testsome", hook::<3, 2>),
    (c"PMPI_Iprobe", hook::<4, 3>),
    (c"PMPI_Improbe", hook::<5, 3>),
    (c"PMPI_Request_get_status", hook::<6, 1>),
    (c"PMPI_Win_test", hook::<7, 1>),
];

static ORIGINALS: [AtomicUsize; CALLS.len()] = [const { AtomicUsize::new(0) }; CALLS.len()];

pub fn install(mpi: &Library) -> bool {
    let mut installed = false;
    for ((profiling_name, hook), original) in CALLS.into_iter().zip(&ORIGINALS) {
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

unsafe extern "C" fn hook<const ROW: usize, const FLAG: usize>(
    a: usize,
    b: usize,
    c: usize,
    d: usize,
    e: usize,
    f: usize,
) -> c_int {
    // SAFETY: the caller's own arguments go to the function that it meant.
    let error = unsafe { transmute::<usize, Call>(ORIGINALS[ROW].load(Ordering::Relaxed))(a, b, c, d, e, f) };
    // SAFETY: a call that has succeeded has written its flag there.
    if error == 0 && unsafe { *([a, b, c, d][FLAG] as *const c_int) } == 0 {
        handle_idle_poll();
    }
    error
}
