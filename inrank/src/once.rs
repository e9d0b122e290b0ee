//! A value that is set once and then read by any thread, which `core` lacks.

use core::cell::UnsafeCell;
use core::mem::MaybeUninit;
use core::sync::atomic::{AtomicBool, Ordering};

pub struct Once<T> {
    is_claimed: AtomicBool,
    is_set: AtomicBool,
    value: UnsafeCell<MaybeUninit<T>>,
}

// SAFETY: the value is written before `is_set` lets anyone read it. The pointers in our values lead to the loader's
// data, which any thread may read.
unsafe impl<T> Sync for Once<T> {}

impl<T> Once<T> {
    pub const fn new() -> Self {
        let value = UnsafeCell::new(MaybeUninit::uninit());
        Self { is_claimed: AtomicBool::new(false), is_set: AtomicBool::new(false), value }
    }

    /// Only the first value counts.
    pub fn set(&self, value: T) {
        if !self.is_claimed.swap(true, Ordering::Relaxed) {
            // SAFETY: no other thread has claimed the cell, and none reads it yet.
            unsafe { (*self.value.get()).write(value) };
            self.is_set.store(true, Ordering::Release);
        }
    }

    #[inline]
    pub fn get(&self) -> Option<&T> {
        // SAFETY: the value has been written, and never is again.
        self.is_set.load(Ordering::Acquire).then(|| unsafe { (*self.value.get()).assume_init_ref() })
    }
}
