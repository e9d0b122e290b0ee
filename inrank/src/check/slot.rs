//! Records that the rank writes and the proxy reads, with no lock between the two.

use core::cell::UnsafeCell;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicU32, AtomicU64, fence};

/// A rank that was killed while it wrote a record never finishes it, so a reader must give up.
const READ_ATTEMPTS: usize = 100;

/// # Safety
///
/// Every bit pattern must be a valid value, so that a rank which scribbles on its records cannot harm the proxy.
pub unsafe trait Plain: Copy {}

/// Inside the rank, only the holder of the checker's lock may use one.
#[repr(C)]
pub struct Slot<T> {
    /// Odd while the value is being written.
    stamp: AtomicU64,
    value: UnsafeCell<T>,
}

// SAFETY: the rank's threads take turns, and the proxy discards a value that changed while it was copied.
unsafe impl<T: Plain> Sync for Slot<T> {}

impl<T: Plain> Slot<T> {
    /// For the proxy. `None` if the rank kept writing it.
    pub fn read(&self) -> Option<T> {
        (0..READ_ATTEMPTS).find_map(|_| {
            let stamp = self.stamp.load(Acquire);
            // SAFETY: even a torn value is valid.
            let value = unsafe { self.value.get().read_volatile() };
            fence(Acquire);
            (stamp.is_multiple_of(2) && self.stamp.load(Relaxed) == stamp).then_some(value)
        })
    }

    #[inline(always)]
    pub(super) fn get(&self) -> T {
        // SAFETY: no other thread writes it, since this one holds the lock.
        unsafe { *self.value.get() }
    }

    /// As [`get`](Self::get), without a copy.
    ///
    /// # Safety
    ///
    /// The slot must not be updated while the result is in use.
    #[inline(always)]
    pub(super) unsafe fn peek(&self) -> &T {
        // SAFETY: this thread holds the lock, and the caller vouches for the rest.
        unsafe { &*self.value.get() }
    }

    #[inline(always)]
    pub(super) fn update<R>(&self, change: impl FnOnce(&mut T) -> R) -> R {
        let stamp = self.stamp.load(Relaxed);
        self.stamp.store(stamp.wrapping_add(1), Relaxed);
        fence(Release);
        // SAFETY: this thread holds the lock, and no `change` uses its own slot.
        let result = change(unsafe { &mut *self.value.get() });
        self.stamp.store(stamp.wrapping_add(2), Release);
        result
    }
}

/// Pages cost memory only once they are touched, so a table is filled from its start, and read no further.
#[repr(C)]
pub struct Table<T, const N: usize> {
    used: AtomicU32,
    slots: [Slot<T>; N],
}

impl<T: Plain, const N: usize> Table<T, N> {
    pub fn iter(&self) -> impl Iterator<Item = T> {
        self.slots.iter().take(self.used.load(Acquire) as usize).filter_map(Slot::read)
    }

    pub fn is_full(&self) -> bool {
        self.used.load(Relaxed) as usize >= N
    }

    /// Indices wrap round, so a table can serve as a ring.
    #[inline(always)]
    pub fn at(&self, index: u32) -> &Slot<T> {
        &self.slots[index as usize % N]
    }

    #[inline(always)]
    pub(super) fn put(&self, index: u32, value: T) {
        self.at(index).update(|old| *old = value);
        self.extend_to(index);
    }

    /// The entry at `index` has been filled in its place.
    #[inline(always)]
    pub(super) fn extend_to(&self, index: u32) {
        let used = index % N as u32 + 1;
        if used > self.used.load(Relaxed) {
            self.used.store(used, Release);
        }
    }

    /// `None` if the table is full.
    pub(super) fn push(&self, value: T) -> Option<u32> {
        let index = Some(self.used.load(Relaxed)).filter(|_| !self.is_full())?;
        self.put(index, value);
        Some(index)
    }
}
