//! The lock round a rank's tables, and what the rank keeps to itself.
//!
//! The library may hold a lock of its own while it runs a callback that calls MPI. So the holder of ours never calls
//! the library, except to read a status.

use core::cell::UnsafeCell;
use core::mem::MaybeUninit;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicU32, AtomicU64, AtomicUsize, fence};

use super::buffers::Buffers;
use super::index::{Index, Pool};
use super::names::Names;
use super::objects::Objects;
use super::records::{Checks, Communicator, Incident, MAX_CHANNELS, MAX_FIRSTS, MAX_OPERATIONS, Operation, gaps};
use super::shapes::Shapes;
use super::trace::Tracer;
use crate::c;
use crate::calls::{Abi, Invocation, SiteId};

/// One more than the index of the thread that holds the lock, or zero.
static HOLDER: AtomicUsize = AtomicUsize::new(0);
static PRIVATE: Guarded = Guarded(UnsafeCell::new(MaybeUninit::zeroed()));

/// Only the lock's holder changes these, but a call that completes requests reads them without it.
pub static SERIAL: AtomicU64 = AtomicU64::new(0);
pub static OPEN_RECEIVES: AtomicU32 = AtomicU32::new(0);

struct Guarded(UnsafeCell<MaybeUninit<Private>>);

// SAFETY: only the lock's holder uses it.
unsafe impl Sync for Guarded {}

/// It holds only integers and flags, and begins as zeros.
pub struct Private {
    pub objects: Objects,
    pub names: Names,
    pub shapes: Shapes,
    pub buffers: Buffers,
    pub tracer: Tracer,
    pub operations: Pool<MAX_OPERATIONS>,
    pub requests: Index<MAX_OPERATIONS>,
    pub channels: Index<MAX_CHANNELS>,
    pub firsts: Index<MAX_FIRSTS>,
    pub rounds: u32,
}

/// The held lock, during one call.
pub struct Checker {
    pub checks: &'static Checks,
    pub abi: &'static Abi,
    pub own: &'static mut Private,
    pub site: u32,
    pub thread: u16,
    pub is_nested: bool,
}

impl Checks {
    /// `None` in a signal handler that has interrupted the holder.
    #[inline(always)]
    pub(super) fn lock(&'static self, call: &Invocation) -> Option<Checker> {
        // Where the program itself keeps its threads apart, the cost of an atomic exchange is saved.
        if self.is_serial.load(Relaxed) != 0 && HOLDER.load(Acquire) == 0 {
            HOLDER.store(call.thread + 1, Relaxed);
        } else {
            self.wait_for_lock(call.thread)?;
        }
        self.version.store(self.version.load(Relaxed).wrapping_add(1), Relaxed);
        fence(Release);
        // SAFETY: zeros are a valid `Private`, and this thread now holds the lock.
        let own = unsafe { (*PRIVATE.0.get()).assume_init_mut() };
        let SiteId(site) = call.site;
        Some(Checker { checks: self, abi: call.abi, own, site, thread: call.thread as u16, is_nested: call.is_nested })
    }

    fn wait_for_lock(&self, thread: usize) -> Option<()> {
        while let Err(holder) = HOLDER.compare_exchange(0, thread + 1, Acquire, Relaxed) {
            if holder == thread + 1 {
                self.add_gap(gaps::LOST_COUNT);
                return None;
            }
            c::sched_yield();
        }
        Some(())
    }

    #[cold]
    pub(super) fn add_gap(&self, gap: u32) {
        self.gaps.fetch_or(gap, Relaxed);
    }
}

impl Drop for Checker {
    #[inline(always)]
    fn drop(&mut self) {
        self.checks.version.store(self.checks.version.load(Relaxed).wrapping_add(1), Release);
        HOLDER.store(0, Release);
    }
}

impl Checker {
    #[cold]
    pub fn report(&mut self, kind: u16, site: u32, other: Option<u32>) {
        self.add_incident(Incident { kind, site, other: other.map_or(0, |site| site + 1), ..Incident::default() });
    }

    pub fn add_incident(&mut self, incident: Incident) {
        if !self.checks.incidents.iter().any(|known| known == incident) {
            self.checks.incidents.push(incident);
        }
    }

    /// `None` if the entry has gone to another communicator since the operation began.
    #[inline(always)]
    pub fn communicator_of(&self, operation: &Operation) -> Option<Communicator> {
        let communicator = self.checks.communicators.at(operation.slot).get();
        (communicator.name == operation.communicator && operation.communicator != 0).then_some(communicator)
    }

    /// It is no longer known which of the communicator's messages have been sent or received.
    #[inline(always)]
    pub fn stop_counting(&mut self, operation: &Operation) {
        if self.communicator_of(operation).is_some() {
            self.checks.communicators.at(operation.slot).update(|it| it.flags |= Communicator::UNCOUNTED);
        }
    }

    /// Takes an entry in the table of operations, which the caller must fill.
    #[inline(always)]
    pub fn allocate(&mut self, operation: &Operation) -> Option<u32> {
        let index = self.own.operations.take();
        if index.is_none() {
            self.checks.add_gap(gaps::MESSAGES);
            self.stop_counting(operation);
        }
        index
    }

    #[inline(always)]
    pub fn release(&mut self, index: u32) {
        self.checks.operations.at(index).update(|operation| operation.kind = 0);
        self.own.operations.give_back(index);
    }

    #[inline(always)]
    pub fn activate(&mut self, operation: &mut Operation) {
        operation.serial = self.next_serial();
        operation.flags |= Operation::ACTIVE;
        // A callback may still communicate after the one that told us of `MPI_Finalize`.
        if self.is_nested {
            self.checks.finalized_at.store(0, Relaxed);
        }
    }

    #[inline(always)]
    pub fn next_serial(&mut self) -> u64 {
        let serial = SERIAL.load(Relaxed) + 1;
        SERIAL.store(serial, Relaxed);
        serial
    }

    /// An operation of the current call, on no communicator.
    #[inline(always)]
    pub fn operation(&self, kind: u16) -> Operation {
        let flags = if self.is_nested { Operation::NESTED } else { 0 };
        Operation { kind, flags, site: self.site, ..Operation::default() }
    }
}
