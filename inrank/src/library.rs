//! A loaded library, and taking over the functions that it imports.

use core::ffi::{CStr, c_void};
use core::ptr::null_mut;
use core::sync::atomic::{AtomicUsize, Ordering};

use crate::object::Object;
use crate::{c, contains};

pub struct Library {
    pub object: Object,
    /// It is never closed, so the library stays loaded and our hooks stay valid.
    handle: *mut c_void,
}

impl Library {
    /// Those with `word` in their path. A search by symbol would miss one that was loaded privately, as mpi4py does.
    pub fn named(word: &[u8]) -> impl Iterator<Item = Self> {
        Object::all().filter(|object| contains(object.name().to_bytes(), word)).filter_map(Self::of)
    }

    pub fn of(object: Object) -> Option<Self> {
        // SAFETY: with `RTLD_NOLOAD` nothing is loaded, and no code runs.
        let handle = unsafe { c::dlopen(object.name().as_ptr(), c::RTLD_LAZY | c::RTLD_NOLOAD) };
        (!handle.is_null()).then_some(Self { object, handle })
    }

    /// The address of `name` in the library or in one that it needs.
    pub fn symbol(&self, name: &CStr) -> Option<usize> {
        symbol(self.handle, name)
    }

    /// The address that the library itself gets for `name`, which the program or a tool may define too.
    pub fn binding(&self, name: &CStr) -> Option<usize> {
        symbol(null_mut(), name).or_else(|| self.symbol(name))
    }

    /// The function that `caller` reaches through its `slot` for `name`.
    pub fn target(&self, caller: &Object, slot: &AtomicUsize, name: &CStr) -> Option<usize> {
        // Before the first call a slot may lead to the loader, which would overwrite our hook. After that it may lead
        // to another tool's hook, which must stay in the chain.
        let bound = Some(slot.load(Ordering::Relaxed)).filter(|&address| !caller.has_code_at(address));
        bound.or_else(|| self.binding(name)).filter(|&address| address != 0)
    }

    /// Sends the library's calls of the imported function `name` to `hook`, and leaves that function's address in
    /// `original`. Calls from the program and from other libraries are not affected.
    ///
    /// # Safety
    ///
    /// `hook` must have the signature of `name`.
    pub unsafe fn redirect(&self, name: &CStr, original: &AtomicUsize, hook: *const ()) -> bool {
        let mut redirected = false;
        for slot in self.object.import_slots(name) {
            if let Some(address) = self.target(&self.object, slot, name) {
                original.store(address, Ordering::Relaxed);
                // SAFETY: the caller vouches for the signature.
                redirected |= unsafe { self.object.replace(slot, hook) };
            }
        }
        redirected
    }
}

/// A null handle searches the global scope.
fn symbol(handle: *mut c_void, name: &CStr) -> Option<usize> {
    // SAFETY: the handle is null or open, and the name is a C string.
    let address = unsafe { c::dlsym(handle, name.as_ptr()) };
    (!address.is_null()).then_some(address as usize)
}
