//! Making way for a JVM, which faults all the time, and writes no crash log if it finds another handler.
//!
//! A JVM ends a real crash with `abort`, so the handler for SIGABRT is all that we need. One that is loaded after
//! `MPI_Init` looks for the three functions of Java's `libjsig`, and calls the first before it installs its handlers.
//! We export them too. The real `libjsig` is preloaded or linked, so it is found first.

use core::ffi::{c_int, c_void};

use super::sys;
use crate::object::Object;
use crate::{c, contains};

pub fn is_loaded() -> bool {
    Object::all().any(|object| contains(object.name().to_bytes(), b"/libjvm."))
}

/// Lets a JVM that is loaded later find the functions below.
pub fn expect() {
    if let Some(ours) = Object::containing(expect as fn() as usize) {
        // SAFETY: with `RTLD_NOLOAD` nothing is loaded, and no code runs.
        unsafe { c::dlopen(ours.name().as_ptr(), c::RTLD_LAZY | c::RTLD_NOLOAD | sys::RTLD_GLOBAL) };
    }
}

#[cfg_attr(in_rank, unsafe(export_name = "JVM_begin_signal_setting"))]
#[cfg_attr(not(in_rank), expect(dead_code))]
extern "C" fn begin_signal_setting() {
    super::FAULTS.into_iter().for_each(super::step_aside);
}

#[cfg_attr(in_rank, unsafe(export_name = "JVM_end_signal_setting"))]
#[cfg_attr(not(in_rank), expect(dead_code))]
extern "C" fn end_signal_setting() {}

/// With no answer, the JVM uses the action that it has replaced itself.
#[cfg_attr(in_rank, unsafe(export_name = "JVM_get_signal_action"))]
#[cfg_attr(not(in_rank), expect(dead_code))]
extern "C" fn signal_action(_signal: c_int) -> *const c_void {
    core::ptr::null()
}
