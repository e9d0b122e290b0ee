//! Making a rank that waits give up the processor.
//!
//! MPICH waits by polling its shared memory and its network in turn, even on one host. A hook on the network's poll so
//! runs in every blocking call and every `MPI_Test`, in any language. Each hook passes the call on, returns its result,
//! and adds nothing but `sched_yield`.

mod ch3;
mod libfabric;
mod test_calls;
mod ucx;

use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::Relaxed;

use crate::mpi::Mpi;
use crate::{c, hooks, shared};

/// This many polls take about as long as a switch to another process. The hooks cannot see traffic in MPICH's own
/// shared memory, so with fewer polls a rank would often yield while it has messages to read.
const POLLS_PER_YIELD: u32 = 16;

/// Threads may lose each other's counts, which only delays a yield.
static IDLE_POLLS: AtomicU32 = AtomicU32::new(0);

pub fn install(mpi: &Mpi) -> u32 {
    let mut installed = 0;
    if mpi.has_device(b"ch4") && ucx::install(&mpi.library) {
        installed |= hooks::UCX;
    }
    if mpi.has_device(b"ofi") && libfabric::install(&mpi.library) {
        installed |= hooks::LIBFABRIC;
    }
    if mpi.has_device(b"ch3") && ch3::install(mpi) {
        installed |= hooks::CH3;
    }
    if mpi.is_intel() && test_calls::install(&mpi.library) {
        installed |= hooks::TEST_CALLS;
    }
    installed
}

/// Counts a poll that found nothing, and returns whether it yielded.
#[inline]
fn handle_idle_poll() -> bool {
    if shared().is_none_or(|shared| shared.yields.load(Relaxed) == 0) {
        return false;
    }
    let polls = (IDLE_POLLS.load(Relaxed) + 1) % POLLS_PER_YIELD;
    IDLE_POLLS.store(polls, Relaxed);
    if polls == 0 {
        c::sched_yield();
    }
    polls == 0
}
