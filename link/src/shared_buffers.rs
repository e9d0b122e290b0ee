//! Memory that the launcher shares with the proxy that it forks.
//!
//! That proxy reads a flood of output into these buffers, and its link carries only where the bytes are. This saves
//! the two copies through the link's socket, which are a third of the processor time of such a job.
#![allow(unsafe_code)]

use std::cell::UnsafeCell;
use std::num::NonZeroUsize;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use bytes::Bytes;
use nix::sys::mman::{MapFlags, ProtFlags, mmap_anonymous, munmap};

const SIZE: usize = 256 << 10;
/// Together they hold more than credit lets a job have on its way.
const COUNT: usize = 16;

/// Where in the shared memory a payload starts, and its length, as two little-endian `u32`.
pub type Reference = [u8; 8];

#[repr(C)]
struct Memory {
    buffers: [UnsafeCell<[u8; SIZE]>; COUNT],
    /// How many leases each buffer has, in both processes together and in references between them.
    leases: [AtomicU32; COUNT],
}

#[derive(Debug)]
struct Mapping(NonNull<Memory>);

// SAFETY: a buffer is written only through its first lease, before any other exists, and the counts are atomic.
unsafe impl Send for Mapping {}
// SAFETY: as for `Send`.
unsafe impl Sync for Mapping {}

/// A process that is forked from the owner shares the buffers. No page is used until it is written.
#[derive(Clone, Debug)]
pub struct SharedBuffers(Arc<Mapping>);

/// Keeps one buffer from being used again.
struct Lease {
    buffers: SharedBuffers,
    index: usize,
}

/// A buffer that nobody else uses, and that may therefore be written.
pub struct SharedBuffer(Lease);

impl SharedBuffers {
    pub fn new() -> nix::Result<Self> {
        let length = const { NonZeroUsize::new(size_of::<Memory>()).unwrap() };
        let access = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
        // SAFETY: the kernel chooses the address, so no other mapping is replaced.
        let start = unsafe { mmap_anonymous(None, length, access, MapFlags::MAP_SHARED) }?;
        Ok(Self(Arc::new(Mapping(start.cast()))))
    }

    /// The first free buffer, which is the most likely to be in the processor's cache.
    pub fn take(&self) -> Option<SharedBuffer> {
        let acquire = |leases: &AtomicU32| leases.compare_exchange(0, 1, Ordering::Acquire, Ordering::Relaxed).is_ok();
        let index = self.memory().leases.iter().position(acquire)?;
        Some(SharedBuffer(Lease { buffers: self.clone(), index }))
    }

    /// If `payload` lies in a buffer, keeps that buffer until the peer has [redeemed](Self::redeem) the reference
    /// and dropped the bytes.
    pub(crate) fn lend(&self, payload: &Bytes) -> Option<Reference> {
        let start = payload.as_ptr().addr().checked_sub(self.0.0.addr().get())?;
        self.memory().leases.get(start / SIZE)?.fetch_add(1, Ordering::Release);
        Some((start as u64 | (payload.len() as u64) << 32).to_le_bytes())
    }

    /// The bytes that the peer lent. Returns `None` for a reference that it cannot have made.
    pub(crate) fn redeem(&self, reference: Reference) -> Option<Bytes> {
        let both = u64::from_le_bytes(reference);
        let (start, length) = (both as u32 as usize, (both >> 32) as usize);
        let (index, offset) = (start / SIZE, start % SIZE);
        if self.memory().leases.get(index)?.load(Ordering::Acquire) == 0 || length > SIZE - offset {
            return None;
        }
        Some(Bytes::from_owner(Lease { buffers: self.clone(), index }).slice(offset..offset + length))
    }

    fn memory(&self) -> &Memory {
        // SAFETY: the mapping lives as long as `self`, and began as zeroes, which are a valid `Memory`.
        unsafe { self.0.0.as_ref() }
    }
}

impl SharedBuffer {
    pub fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: this is the buffer's only lease.
        unsafe { &mut *self.0.buffers.memory().buffers[self.0.index].get() }
    }

    /// Ends the writing, and gives the first `length` bytes.
    pub fn freeze(self, length: usize) -> Bytes {
        Bytes::from_owner(self.0).slice(..length)
    }
}

impl AsRef<[u8]> for Lease {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: nobody writes to a buffer from its `freeze` until its last lease is dropped.
        unsafe { &*self.buffers.memory().buffers[self.index].get() }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.buffers.memory().leases[self.index].fetch_sub(1, Ordering::Release);
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: every lease holds the mapping, so none is left in this process.
        let _ = unsafe { munmap(self.0.cast(), size_of::<Memory>()) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_buffer_is_used_again_only_when_both_ends_have_dropped_it() {
        let buffers = SharedBuffers::new().unwrap();
        let mut taken: Vec<_> = std::iter::from_fn(|| buffers.take()).collect();
        assert_eq!(taken.len(), COUNT);
        let mut last = taken.pop().unwrap();
        last.bytes()[..6].copy_from_slice(b"abcdef");
        let reference = buffers.lend(&last.freeze(6).slice(2..5)).unwrap();
        assert!(buffers.take().is_none());
        let received = buffers.redeem(reference).unwrap();
        assert_eq!(received, "cde");
        assert!(buffers.take().is_none());
        drop(received);
        assert!(buffers.take().is_some());
    }

    #[test]
    fn other_memory_is_not_lent_and_a_false_reference_is_refused() {
        let buffers = SharedBuffers::new().unwrap();
        let _first = buffers.take();
        assert_eq!(buffers.lend(&Bytes::from(vec![7; 100])), None);
        for (start, length) in [(1, SIZE), (SIZE, 1), (COUNT * SIZE, 1)] {
            assert_eq!(buffers.redeem((start as u64 | (length as u64) << 32).to_le_bytes()), None);
        }
    }
}
