//! What is remembered from the beginning of a call to its end.

use core::ffi::c_void;
use core::mem::MaybeUninit;
use core::ptr::null_mut;

use super::records::Communicator;
use crate::c;

/// Enough for a call with 16 requests.
const INLINE_WORDS: usize = 80;

/// It lies in the hook's frame, and an exception may pass through that, so it has no destructor.
pub struct Visit {
    pub(super) is_ignored: bool,
    /// [`Caller::site`](super::Caller::site) before this call.
    pub(super) outer_site: u32,
    /// The indices of the call's own operations.
    pub(super) operations: [Option<u32>; 2],
    /// The index of the object that it frees.
    pub(super) freed: Option<u32>,
    /// The index of the communicator of which it is a collective, and that communicator's name and count.
    pub(super) collective: Option<(u32, u64, u64)>,
    /// Operations with a higher serial number began during the call, on another thread.
    pub(super) serial: u64,
    /// A copy of the call's requests, since it overwrites those that complete.
    pub(super) requests: &'static [u64],
    allocated: *mut c_void,
    inline: MaybeUninit<[u64; INLINE_WORDS]>,
}

impl Visit {
    #[inline(always)]
    pub(crate) fn new() -> Self {
        Self {
            is_ignored: false,
            outer_site: 0,
            operations: [None; 2],
            freed: None,
            collective: None,
            serial: 0,
            requests: &[],
            allocated: null_mut(),
            inline: MaybeUninit::uninit(),
        }
    }

    /// Memory that lasts until [`finish`](Self::finish), if the visit is not moved. Call it once at most.
    #[inline(always)]
    pub(super) fn scratch(&mut self, words: usize) -> Option<*mut u64> {
        if words <= INLINE_WORDS {
            return Some(self.inline.as_mut_ptr().cast());
        }
        self.allocated = c::malloc(words * size_of::<u64>());
        (!self.allocated.is_null()).then_some(self.allocated.cast())
    }

    #[inline(always)]
    pub(super) fn finish(&mut self) {
        if !self.allocated.is_null() {
            // SAFETY: it came from `malloc`, and is not used again.
            unsafe { c::free(self.allocated) };
        }
    }

    /// The communicator of the collective, unless its entry has gone to another since.
    pub(super) fn parent(&self, checker: &super::checker::Checker) -> Option<Communicator> {
        let (slot, name, _) = self.collective?;
        Some(checker.checks.communicators.at(slot).get()).filter(|parent| parent.name == name)
    }
}
