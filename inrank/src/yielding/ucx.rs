//! MPICH's ch4 device on UCX, which it polls through one imported function.

use core::ffi::{c_uint, c_void};
use core::mem::transmute;
use core::sync::atomic::{AtomicUsize, Ordering};

use super::handle_idle_poll;
use crate::library::Library;

type Progress = unsafe extern "C" fn(worker: *mut c_void) -> c_uint;

static PROGRESS: AtomicUsize = AtomicUsize::new(0);

pub fn install(library: &Library) -> bool {
    // SAFETY: the hook has the signature of UCX's header.
    unsafe { library.redirect(c"ucp_worker_progress", &PROGRESS, progress as *const ()) }
}

unsafe extern "C" fn progress(worker: *mut c_void) -> c_uint {
    // SAFETY: the caller's own argument goes to the function that it meant.
    let events = unsafe { transmute::<usize, Progress>(PROGRESS.load(Ordering::Relaxed))(worker) };
    if events == 0 {
        handle_idle_poll();
    }
    events
}
