//! The line of a Python script from which mpi4py was called. The return address would only name mpi4py itself.
//!
//! The interpreter is asked through its stable interface, so no version needs code of its own. That takes the
//! interpreter's lock, which is safe only under mpi4py: it holds that lock just before and after each call anyway.
//! Another library may hold a lock of its own meanwhile, so its calls keep their addresses.

use core::ffi::{CStr, c_char, c_int, c_void};
use core::mem::transmute;
use core::ops::Range;

use super::sites::{self, Place, Sites};
use super::{Call, SiteId};
use crate::library::Library;

type Reference = *mut c_void;

/// Declares the interpreter's functions as the fields of a struct, and looks them up.
macro_rules! interface {
    ($($field:ident = $name:literal: fn($($argument:ty),*) $(-> $result:ty)?;)*) => {
        struct Interface {
            $($field: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
        }

        impl Interface {
            fn of(module: &Library) -> Option<Self> {
                // SAFETY: each function has this signature in every version that has it.
                Some(Self { $($field: unsafe {
                    transmute::<usize, unsafe extern "C" fn($($argument),*) $(-> $result)?>(module.binding($name)?)
                },)* })
            }
        }
    };
}

interface! {
    is_initialized = c"Py_IsInitialized": fn() -> c_int;
    thread_state = c"PyGILState_GetThisThreadState": fn() -> *mut c_void;
    lock = c"PyGILState_Ensure": fn() -> c_int;
    unlock = c"PyGILState_Release": fn(c_int);
    exception = c"PyErr_Occurred": fn() -> Reference;
    clear_exception = c"PyErr_Clear": fn();
    frame = c"PyEval_GetFrame": fn() -> Reference;
    code_of = c"PyFrame_GetCode": fn(Reference) -> Reference;
    line_of = c"PyFrame_GetLineNumber": fn(Reference) -> c_int;
    attribute = c"PyObject_GetAttrString": fn(Reference, *const c_char) -> Reference;
    encode = c"PyUnicode_EncodeFSDefault": fn(Reference) -> Reference;
    bytes_of = c"PyBytes_AsString": fn(Reference) -> *const c_char;
    release = c"Py_DecRef": fn(Reference);
}

pub struct Python {
    /// The code of mpi4py's module.
    mpi4py: Range<usize>,
    api: Interface,
}

impl Python {
    /// `None` unless mpi4py is loaded, into Python 3.9 or later.
    pub fn find() -> Option<Self> {
        let module = Library::named(b"mpi4py/MPI.").next()?;
        Some(Self { mpi4py: module.object.code()?, api: Interface::of(&module)? })
    }

    /// `None` if no script has made the call.
    #[inline]
    pub fn site(&self, sites: &Sites, call: Call, return_address: usize) -> Option<SiteId> {
        let api = &self.api;
        // SAFETY: the first two functions need no lock, and the others are called with it.
        unsafe {
            if !self.mpi4py.contains(&return_address) || (api.is_initialized)() == 0 || (api.thread_state)().is_null() {
                return None;
            }
            let state = (api.lock)();
            // An exception that is on its way must not be lost to one of ours.
            let site = if (api.exception)().is_null() { self.current_site(sites, call) } else { None };
            (api.unlock)(state);
            site
        }
    }

    /// # Safety
    ///
    /// The thread must hold the interpreter's lock.
    unsafe fn current_site(&self, sites: &Sites, call: Call) -> Option<SiteId> {
        let api = &self.api;
        // SAFETY: the frame is running, so it and its code stay alive. The names are read before they are released.
        unsafe {
            let frame = Some((api.frame)()).filter(|frame| !frame.is_null())?;
            let (code, line) = ((api.code_of)(frame), (api.line_of)(frame).max(0) as u32);
            let key = sites::script_key(call, code as usize, line);
            let known = sites::find(key);
            if known.is_some() || sites.is_full() {
                (api.release)(code);
                return known;
            }
            let names = [c"co_filename", c"co_name"].map(|name| self.encoded(code, name));
            let site = names[0].zip(names[1]).map(|(file, function)| {
                let text = |bytes| CStr::from_ptr((api.bytes_of)(bytes)).to_bytes();
                sites.add(key, call, Place::Script { file: text(file), function: text(function), line })
            });
            names.into_iter().flatten().for_each(|bytes| (api.release)(bytes));
            // A site keeps its code alive, or other code could get the same address, and so the same key.
            if site.is_none_or(|site| site == SiteId::UNKNOWN) {
                (api.release)(code);
            }
            site
        }
    }

    /// A new reference to the bytes of an attribute that is a string.
    ///
    /// # Safety
    ///
    /// The thread must hold the interpreter's lock, and `object` must be alive.
    unsafe fn encoded(&self, object: Reference, name: &CStr) -> Option<Reference> {
        let api = &self.api;
        // SAFETY: the caller vouches for the lock and the object. Releasing a null reference does nothing.
        unsafe {
            let text = (api.attribute)(object, name.as_ptr());
            let bytes = if text.is_null() { text } else { (api.encode)(text) };
            (api.release)(text);
            (api.clear_exception)();
            (!bytes.is_null()).then_some(bytes)
        }
    }
}
