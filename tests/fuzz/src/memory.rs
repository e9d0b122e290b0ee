//! Counts a target's memory, and refuses it more than a limit.
#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

const LIMIT: usize = 1 << 30;

#[derive(Clone, Copy, Default)]
struct Account {
    held: usize,
    allocated: usize,
}

thread_local! {
    /// `None` outside a target, so that other tests in the same binary are left alone.
    static ACCOUNT: Cell<Option<Account>> = const { Cell::new(None) };
}

/// Also returns the sum of what `work` allocated.
pub fn limited<T>(work: impl FnOnce() -> T) -> (T, usize) {
    ACCOUNT.set(Some(Account::default()));
    let result = work();
    (result, ACCOUNT.take().unwrap_or_default().allocated)
}

/// Returns whether a block may change from `old` bytes to `new`.
fn admit(old: usize, new: usize) -> bool {
    let Some(Account { held, allocated }) = ACCOUNT.get() else { return true };
    let held = held.saturating_sub(old).saturating_add(new);
    if held <= LIMIT {
        ACCOUNT.set(Some(Account { held, allocated: allocated + new }));
    }
    held <= LIMIT
}

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: every block comes from `System` and returns to it, and null is how an allocator refuses.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promises are those that `System` asks for.
        if admit(0, layout.size()) { unsafe { System.alloc(layout) } } else { std::ptr::null_mut() }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: as in `alloc`.
        if admit(layout.size(), size) { unsafe { System.realloc(block, layout, size) } } else { std::ptr::null_mut() }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        admit(layout.size(), 0);
        // SAFETY: as in `alloc`.
        unsafe { System.dealloc(block, layout) }
    }
}
