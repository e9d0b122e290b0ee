//! MPICH's ch4 device on libfabric, which it polls with `fi_cq_read`.
//!
//! That is an inline call through the provider's `struct fi_ops_cq`. MPICH builds libfabric in by default, with every
//! name hidden, so these tables are recognised by their shape: their own size, and then seven functions, of which
//! `read` is the first. The tables for endpoints, counters and address vectors have the same shape and are hooked too.
//! That does no harm, since their first functions also take at most six integers and return one.
//!
//! A provider that libfabric loads later from a file of its own is not hooked.

use core::mem::transmute;
use core::sync::atomic::{AtomicUsize, Ordering};

use super::handle_idle_poll;
use crate::library::Library;
use crate::object::Object;

type Operation = unsafe extern "C" fn(usize, usize, usize, usize, usize, usize) -> isize;

const TABLE_WORDS: usize = 8;
/// What `read` returns for an empty queue.
const MINUS_EAGAIN: isize = -11;

/// A libfabric with all its providers has fewer distinct first functions than this.
const CAPACITY: usize = 96;
static ORIGINALS: [AtomicUsize; CAPACITY] = [const { AtomicUsize::new(0) }; CAPACITY];

macro_rules! hooks {
    ($($row:literal)*) => {
        [$([
            hook::<{ $row * 8 }>, hook::<{ $row * 8 + 1 }>, hook::<{ $row * 8 + 2 }>, hook::<{ $row * 8 + 3 }>,
            hook::<{ $row * 8 + 4 }>, hook::<{ $row * 8 + 5 }>, hook::<{ $row * 8 + 6 }>, hook::<{ $row * 8 + 7 }>,
        ]),*]
    };
}
/// A hook learns which function it stands for only from its own address, so there is one for each original.
static HOOKS: [[Operation; 8]; CAPACITY / 8] = hooks!(0 1 2 3 4 5 6 7 8 9 10 11);

pub fn install(library: &Library) -> bool {
    let libfabric = library.symbol(c"fi_fabric").and_then(Object::containing).unwrap_or(library.object);
    let value = |word: &AtomicUsize| word.load(Ordering::Relaxed);
    let mut installed = false;
    for table in libfabric.data().flat_map(|words| words.array_windows::<TABLE_WORDS>()) {
        let [size, functions @ ..] = table;
        if value(size) != size_of_val(table) || !functions.iter().all(|word| libfabric.has_code_at(value(word))) {
            continue;
        }
        let first = value(&functions[0]);
        let mut pairs = ORIGINALS.iter().zip(HOOKS.as_flattened());
        if let Some((original, hook)) = pairs.find(|(original, _)| [first, 0].contains(&value(original))) {
            original.store(first, Ordering::Relaxed);
            // SAFETY: the hook passes on every register that can hold an integer argument or result.
            installed |= unsafe { libfabric.replace(&functions[0], *hook as *const ()) };
        }
    }
    installed
}

unsafe extern "C" fn hook<const INDEX: usize>(a: usize, b: usize, c: usize, d: usize, e: usize, f: usize) -> isize {
    // SAFETY: the caller's own arguments go to the function that it meant.
    let result = unsafe { transmute::<usize, Operation>(ORIGINALS[INDEX].load(Ordering::Relaxed))(a, b, c, d, e, f) };
    if result == MINUS_EAGAIN {
        handle_idle_poll();
    }
    result
}
