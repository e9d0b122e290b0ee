//! Putting the stubs in place of MPI's functions.
//!
//! A function is replaced where it is defined: its entry in the table of dynamic symbols is made to lead to the stub.
//! That serves the objects that are loaded later, calls that are bound lazily, and `dlsym`. The pointers that the
//! loader has filled in already are then rewritten. No name is added, so a weak reference to a function that the
//! library lacks stays null.
//!
//! Only the MPI library's own functions get hooks. Fortran bindings and profiling tools, here called layers, stay in
//! front of those and get markers. So each call is observed once, as it reaches the library.

use core::ffi::{c_int, c_long};
use core::ops::Range;
use core::sync::atomic::Ordering::Relaxed;

use super::names::Names;
use super::python::Python;
use super::stubs::{self, HOOKS, MARKERS};
use super::{Abi, Records, threads};
use crate::library::Library;
use crate::mpi::Mpi;
use crate::object::Object;
use crate::once::Once;

const MOST_LAYERS: usize = 8;

static SETUP: Once<Setup> = Once::new();

/// What the hooks need to know of this process.
pub struct Setup {
    pub abi: Abi,
    pub python: Option<Python>,
    /// The code of each layer.
    layers: [Option<Range<usize>>; MOST_LAYERS],
}

impl Setup {
    #[inline]
    pub fn get() -> Option<&'static Self> {
        SETUP.get()
    }

    #[inline]
    pub fn is_in_layer(&self, address: usize) -> bool {
        self.layers.iter().map_while(Option::as_ref).any(|layer| layer.contains(&address))
    }
}

/// Returns whether every call will be seen.
///
/// # Safety
///
/// The file `fd` must hold [`Records`] at that offset.
pub unsafe fn install(mpi: Mpi, fd: c_int, offset: c_long) -> bool {
    // SAFETY: the caller vouches for the file.
    if unsafe { Records::map(fd, offset) }.is_none() || !threads::prepare() {
        return false;
    }
    let (names, library) = (Names::new(), mpi.library.object);
    let Some(ours) = Object::containing(install as *const () as usize) else { return false };
    bind_own_calls(&mpi.library, &names);
    let defines_calls = |object: &Object| object.exports().any(|it| names.parse(it.name.to_bytes()).is_some());
    let is_layer = |object: &Object| *object != library && *object != ours && defines_calls(object);
    let mut found = Object::all().filter(is_layer);
    let layers: [_; MOST_LAYERS] = core::array::from_fn(|_| found.next());
    SETUP.set(Setup { abi: Abi::of(mpi.library), python: Python::find(), layers: layers.map(|layer| layer?.code()) });

    if !replace_definitions(&library, true, &names) {
        return false;
    }
    // Without its markers, a layer's calls are still seen. Only their sites are wrong.
    for layer in layers.iter().flatten() {
        replace_definitions(layer, false, &names);
    }
    let mut callers = Object::all().filter(|object| *object != library && *object != ours);
    callers.all(|caller| replace_bound_pointers(&caller, &ours, &names))
}

/// The library calls its own functions too, as for files. Bound now, those calls never come to a hook.
fn bind_own_calls(library: &Library, names: &Names) {
    for (name, slot) in library.object.imports().filter(|(name, _)| names.parse(name.to_bytes()).is_some()) {
        if let Some(function) = library.target(&library.object, slot, name).filter(|&it| it != slot.load(Relaxed)) {
            // SAFETY: the loader would bind the slot to the same function.
            unsafe { library.object.replace(slot, function as *const ()) };
        }
    }
}

fn replace_definitions(object: &Object, is_library: bool, names: &Names) -> bool {
    let mut is_complete = true;
    let is_writable = object.edit_exports(|| {
        for export in object.exports() {
            let Some(name) = names.parse(export.name.to_bytes()) else { continue };
            let pool = if is_library && !name.is_fortran { &HOOKS } else { &MARKERS };
            match pool.find_or_add(name, export.address()) {
                // SAFETY: the table is writable now, and the stub passes every call on to this very function.
                Some(stub) => unsafe { export.set_address(stub) },
                None => is_complete = false,
            }
        }
    });
    is_writable && is_complete
}

fn replace_bound_pointers(caller: &Object, ours: &Object, names: &Names) -> bool {
    for (symbol, slot) in caller.imports().chain(caller.import_pointers()) {
        let Some(name) = names.parse(symbol.to_bytes()) else { continue };
        let bound = slot.load(Relaxed);
        let stub = if ours.has_code_at(bound) && !stubs::is_stub(bound) {
            // The slot leads to a hook that yields, which calls the library itself and so must be behind ours.
            HOOKS.find_or_add(name, bound)
        } else {
            HOOKS.find(name, bound).or_else(|| MARKERS.find(name, bound))
        };
        // SAFETY: the stub passes every call on to the function that the slot holds.
        if stub.is_some_and(|stub| !unsafe { caller.replace(slot, stub as *const ()) }) {
            return false;
        }
    }
    true
}
