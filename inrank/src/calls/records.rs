//! The memory in which a rank's calls are recorded. It outlives the rank.

use core::ffi::{c_int, c_long};
use core::ptr::null_mut;
use core::sync::atomic::{AtomicPtr, AtomicU32, Ordering};

use super::Sites;
use crate::c;
use crate::check::Checks;
use crate::timing::Timing;

/// How far after [`Shared`](crate::Shared) the records lie in the file. This is a multiple of every page size.
pub const RECORDS_OFFSET: u64 = 1 << 16;

static RECORDS: AtomicPtr<Records> = AtomicPtr::new(null_mut());

/// It begins as zeros and holds nothing but integers, so a rank that scribbles on it cannot harm the proxy.
///
/// It is large and sparse. A page costs memory once either side has touched it, so each array has a count of the
/// entries in use, and the proxy reads no further.
#[repr(C)]
pub struct Records {
    /// Not zero under `--check`.
    pub checks: AtomicU32,
    /// Not zero if calls are timed.
    pub times: AtomicU32,
    /// No thread has had this index or a higher one.
    pub threads: AtomicU32,
    /// Not zero if a thread's calls went unseen, because too many threads called MPI.
    pub missed_calls: AtomicU32,
    pub sites: Sites,
    pub timing: Timing,
    pub check: Checks,
}

impl Records {
    /// # Safety
    ///
    /// The file must hold `Records` at that offset.
    pub(super) unsafe fn map(fd: c_int, offset: c_long) -> Option<&'static Self> {
        let address = c::map_shared(fd, offset, size_of::<Self>())?;
        // SAFETY: this only keeps the mapping out of core files, whose writing would fill every page of it.
        unsafe { c::madvise(address, size_of::<Self>(), c::MADV_DONTDUMP) };
        RECORDS.store(address.cast(), Ordering::Release);
        Self::get()
    }

    pub(crate) fn get() -> Option<&'static Self> {
        // SAFETY: the pointer is null, or leads to a mapping that is never removed.
        unsafe { RECORDS.load(Ordering::Acquire).as_ref() }
    }
}
