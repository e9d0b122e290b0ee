//! The observer behind `--summary`: the time that each thread spends in each call, and what it sends to whom.

mod traffic;

use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicU32, AtomicU64};

pub use self::traffic::{Flow, PEER_GROUPS};
use crate::c;
use crate::calls::{Call, Invocation, MAX_SITES, MAX_THREADS};

/// A thread that polls again within this many nanoseconds has done nothing but wait in between.
const POLLING_GAP: u64 = 2000;

#[repr(C)]
pub struct Timing {
    /// How many neighbouring ranks of `MPI_COMM_WORLD` count as one receiver. Zero if messages are not counted.
    pub ranks_per_group: AtomicU32,
    pub threads: [ThreadTimes; MAX_THREADS],
}

/// Only its thread writes it. Times are in nanoseconds, and moments are those of [`now`].
#[repr(C)]
pub struct ThreadTimes {
    /// When the thread first called MPI.
    pub began: AtomicU64,
    /// When its current call began, or zero outside MPI.
    pub entered: AtomicU64,
    /// When its last call returned.
    pub left: AtomicU64,
    /// The site of its current or last call.
    pub site: AtomicU32,
    was_polling: AtomicU32,
    /// Not zero if the last call has ended the program's use of MPI.
    pub has_finalized: AtomicU32,
    /// Polls are left out, so that a thread which only drives progress is not taken for the one that does the work.
    pub calls: AtomicU64,
    /// The time of all its calls that have returned.
    pub in_mpi: AtomicU64,
    /// By group of receivers.
    pub sent: [Flow; PEER_GROUPS],
    pub sites: [SiteTime; MAX_SITES],
}

#[repr(C)]
pub struct SiteTime {
    pub calls: AtomicU64,
    pub time: AtomicU64,
}

/// Nanoseconds on a clock that all the processes of a host share. It costs no system call.
#[inline]
pub fn now() -> u64 {
    let mut time = [0; 2];
    // SAFETY: the array has the layout of `struct timespec`.
    unsafe { c::clock_gettime(c::CLOCK_MONOTONIC, &mut time) };
    time[0] as u64 * 1_000_000_000 + time[1] as u64
}

impl Timing {
    /// The one of the first `threads` that has made the most calls. Its times stand for the rank's.
    pub fn main_thread(&self, threads: usize) -> Option<&ThreadTimes> {
        self.threads.iter().take(threads).max_by_key(|thread| thread.calls.load(Relaxed))
    }

    #[inline]
    pub(crate) fn before(&self, invocation: &Invocation) {
        let thread = &self.threads[invocation.thread];
        // The return of `MPI_Init` cannot be seen, but nearly every program asks for its rank straight after it.
        if thread.began.load(Relaxed) == 0 {
            thread.began.store(now(), Relaxed);
        }
        traffic::before(invocation);
        if !is_timed(invocation) {
            return;
        }
        let (mut entered, left, is_poll) = (now(), thread.left.load(Relaxed), invocation.call.is_poll());
        if is_poll && thread.was_polling.load(Relaxed) != 0 && entered.wrapping_sub(left) < POLLING_GAP {
            entered = left;
        }
        thread.was_polling.store(is_poll.into(), Relaxed);
        thread.site.store(invocation.site.0, Relaxed);
        thread.entered.store(entered, Relaxed);
        add(&thread.calls, (!is_poll).into());
        add(&thread.sites[invocation.site.0 as usize % MAX_SITES].calls, 1);
    }

    #[inline]
    pub(crate) fn after(&self, invocation: &Invocation, result: i32) {
        let thread = &self.threads[invocation.thread];
        if is_timed(invocation) {
            let (entered, left) = (thread.entered.load(Relaxed), now());
            // In this order, a reader may miss the call for a moment, but never counts it twice.
            thread.entered.store(0, Relaxed);
            thread.left.store(left, Relaxed);
            add(&thread.sites[invocation.site.0 as usize % MAX_SITES].time, left.saturating_sub(entered));
            add(&thread.in_mpi, left.saturating_sub(entered));
            let has_finalized = matches!(invocation.call, Call::Finalize | Call::Session_finalize);
            thread.has_finalized.store(has_finalized.into(), Relaxed);
        }
        if result == 0 {
            traffic::after(invocation, self.ranks_per_group.load(Relaxed), &thread.sent);
        }
    }
}

/// A nested call's time is part of the outer one's. Asking for a rank or size takes less time than reading the clock.
#[inline]
fn is_timed(invocation: &Invocation) -> bool {
    !invocation.is_nested && !matches!(invocation.call, Call::Comm_rank | Call::Comm_size)
}

/// Cheaper than an atomic addition, and enough for a counter that one thread writes.
#[inline]
fn add(counter: &AtomicU64, amount: u64) {
    counter.store(counter.load(Relaxed).wrapping_add(amount), Relaxed);
}
