//! The library inside a rank.
//!
//! The proxy has a rank `dlopen` it from a file in memory, while the rank waits in `MPI_Init` for its first reply,
//! and then calls [`rankrun_start`]. The library needs only libc, knows no `mpi.h`, and takes over calls by rewriting
//! function pointers in the MPI library. It never communicates, prints or decides: all that it exchanges with the proxy
//! is in [`Shared`] and [`calls::Records`], which outlive the rank.
//!
//! `build.rs` makes two shared objects of the crate, with `cfg(in_rank)`. The proxy links the ordinary build, for
//! [`IMAGE`], [`OBSERVING_IMAGE`] and the layout of the shared memory.
#![no_std]
#![allow(unsafe_code)]

mod c;
pub mod calls;
pub mod check;
mod crash;
mod library;
mod mpi;
mod object;
mod once;
mod shared;
pub mod timing;
mod variables;
mod yielding;

use core::ffi::{c_int, c_long};
use core::ptr::null_mut;
use core::sync::atomic::{AtomicPtr, Ordering};

pub use self::calls::Call;
pub use self::shared::{Shared, SocketName, VariableList};

/// The shared object.
#[cfg(not(in_rank))]
pub const IMAGE: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/plain/inrank.so"));

/// The same, and it also observes the rank's MPI [`calls`]. Each rank holds a copy, and this one is much larger.
#[cfg(not(in_rank))]
pub const OBSERVING_IMAGE: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/observing/inrank.so"));

/// The name under which the shared object exports [`rankrun_start`].
pub const ENTRY: &str = "rankrun_start";

/// The bits that say which calls are hooked.
pub mod hooks {
    pub const UCX: u32 = 1;
    pub const LIBFABRIC: u32 = 2;
    pub const CH3: u32 = 4;
    pub const TEST_CALLS: u32 = 8;
    pub const GETENV: u32 = 16;
    pub const CALLS: u32 = 1 << 16;
}

static SHARED: AtomicPtr<Shared> = AtomicPtr::new(null_mut());

/// Maps [`Shared`] from `offset` in the file `fd`, and does what it asks for. Returns the [`hooks`] that are in place.
///
/// # Safety
///
/// Call this once, before the MPI library starts its network, with a file that holds a `Shared` at that offset.
#[cfg_attr(in_rank, unsafe(no_mangle))]
pub unsafe extern "C" fn rankrun_start(fd: c_int, offset: c_long) -> u32 {
    let Some(address) = c::map_shared(fd, offset, size_of::<Shared>()) else { return 0 };
    SHARED.store(address.cast(), Ordering::Release);
    let Some(shared) = shared() else { return 0 };
    variables::withdraw(shared);
    let mut installed = 0;
    if shared.may_yield != 0
        && let Some(mpi) = mpi::Mpi::find()
    {
        installed |= yielding::install(&mpi);
    }
    if cfg!(observes)
        && let Some(mpi) = mpi::Mpi::find()
        // SAFETY: the file of the observing image holds the records there.
        && unsafe { calls::install(mpi, fd, offset + calls::RECORDS_OFFSET as c_long) }
    {
        installed |= hooks::CALLS;
    }
    if shared.crash_socket != SocketName::default() {
        crash::install(mpi::Mpi::find().as_ref());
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
