//! Keeping rankrun's settings for the MPI library out of the environment that the rank's children inherit.

use core::ffi::{CStr, c_char};
use core::mem::transmute;
use core::sync::atomic::{AtomicUsize, Ordering};

use crate::library::Library;
use crate::{Shared, c, shared};

type GetEnv = unsafe extern "C" fn(name: *const c_char) -> *const c_char;

static GETENV: AtomicUsize = AtomicUsize::new(0);

/// The MPI library has read these by now. A value that the program has changed since is the user's, and stays.
pub fn withdraw(shared: &Shared) {
    for (name, value) in shared.withdrawn.iter() {
        // SAFETY: the name is a C string, and so is any result. `unsetenv` frees nothing that another thread may read.
        unsafe {
            let current = c::getenv(name.as_ptr());
            if !current.is_null() && CStr::from_ptr(current) == value {
                c::unsetenv(name.as_ptr());
            }
        }
    }
}

/// Open MPI's lowest layer and libfabric read each parameter through `getenv`, when they first need it.
pub fn supply(shared: &Shared) -> bool {
    let mut installed = false;
    if shared.supplied.iter().next().is_some() {
        for library in Library::named(b"/libopen-pal").chain(Library::named(b"/libfabric.")) {
            // SAFETY: the hook has the signature of `getenv`.
            installed |= unsafe { library.redirect(c"getenv", &GETENV, getenv as *const ()) };
        }
    }
    installed
}

unsafe extern "C" fn getenv(name: *const c_char) -> *const c_char {
    // SAFETY: the caller's own argument, a C string, goes to the function that it meant.
    let (value, name) =
        unsafe { (transmute::<usize, GetEnv>(GETENV.load(Ordering::Relaxed))(name), CStr::from_ptr(name)) };
    match shared().and_then(|shared| shared.supplied.iter().find(|(own, _)| *own == name)) {
        Some((_, supplied)) if value.is_null() => supplied.as_ptr(),
        _ => value,
    }
}
