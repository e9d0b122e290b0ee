//! The library inside a rank.
//!
//! The proxy has a rank `dlopen` it from a file in memory, while the rank waits in `MPI_Init` for its first reply,
//! and then calls [`rankrun_start`]. The library needs only libc, knows no `mpi.h`, and takes over calls by rewriting
//! function pointers in the MPI library. It never communicates, prints or decides: all that it exchanges with the proxy
//! is in [`Shared`], which outlives the rank.
//!
//! The crate is compiled twice. `build.rs` makes the shared object, with `cfg(in_rank)`. The proxy links the ordinary
//! build, for [`IMAGE`] and the layout of [`Shared`].
#![no_std]
#![allow(unsafe_code)]

mod c;
mod library;
mod mpi;
mod object;
mod shared;
mod variables;
mod yielding;

use core::ffi::{c_int, c_long};
use core::ptr::null_mut;
use core::sync::atomic::{AtomicPtr, Ordering};

pub use self::shared::{Shared, VariableList};

/// The shared object.
#[cfg(not(in_rank))]
pub const IMAGE: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/inrank.so"));

/// The name under which the shared object exports [`rankrun_start`].
pub const ENTRY: &str = "rankrun_start";

/// The bits that say which calls are hooked.
pub mod hooks {
    pub const UCX: u32 = 1;
    pub const LIBFABRIC: u32 = 2;
    pub const CH3: u32 = 4;
    pub const TEST_CALLS: u32 = 8;
    pub const GETENV: u32 = 16;
}

static SHARED: AtomicPtr<Shared> = AtomicPtr::new(null_mut());

/// Maps [`Shared`] from `offset` in the file `fd`, and does what it asks for. Returns the [`hooks`] that are in place.
///
/// # Safety
///
/// Call this once, before the MPI library starts its network, with a file that holds a `Shared` at that offset.
#[cfg_attr(in_rank, unsafe(no_mangle))]
pub unsafe extern "C" fn rankrun_start(fd: c_int, offset: c_long) -> u32 {
    // SAFETY: this makes a new mapping, and touches no other.
    let address =
        unsafe { c::mmap(null_mut(), size_of::<Shared>(), c::PROT_READ | c::PROT_WRITE, c::MAP_SHARED, fd, offset) };
    if address as isize == -1 {
        return 0;
    }
    SHARED.store(address.cast(), Ordering::Release);
    let Some(shared) = shared() else { return 0 };
    variables::withdraw(shared);
    let mut installed = 0;
    if shared.may_yield != 0
        && let Some(mpi) = mpi::Mpi::find()
    {
        installed |= yielding::install(&mpi);
    }
    if variables::supply(shared) {
        installed |= hooks::GETENV;
    }
    // SAFETY: this only forgets the failures of our own searches, which the program must not find later.
    unsafe { c::dlerror() };
    installed
}

fn shared() -> Option<&'static Shared> {
    // SAFETY: the pointer is null, or leads to a mapping that is never removed.
    unsafe { SHARED.load(Ordering::Acquire).as_ref() }
}

fn contains(text: &[u8], word: &[u8]) -> bool {
    text.windows(word.len()).any(|window| window == word)
}

#[cfg(in_rank)]
#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    c::abort()
}
