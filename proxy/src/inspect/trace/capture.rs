//! What is copied from a thread in the moment that it is stopped.

use std::io::IoSliceMut;

use nix::sys::uio::{RemoteIoVec, process_vm_readv};
use nix::unistd::Pid;
use rankrun_protocol::stack::Activity;

use crate::inspect::arch::{RED_ZONE, Registers};
use crate::sys::procfs::Tid;

/// Frames beyond this are read later, from the running rank; so far out, they seldom change.
const COPIED: usize = 128 << 10;

pub struct Capture {
    pub tid: Tid,
    pub registers: Registers,
    /// What the kernel saw it doing, so never [`Activity::Mpi`].
    pub activity: Activity,
    start: u64,
    stack: Vec<u8>,
}

impl Capture {
    pub fn take(tid: Tid, registers: Registers, activity: Activity) -> Self {
        let start = registers.sp.saturating_sub(RED_ZONE);
        let mut stack = vec![0; COPIED];
        let remote = [RemoteIoVec { base: start as usize, len: COPIED }];
        let length = process_vm_readv(Pid::from_raw(tid), &mut [IoSliceMut::new(&mut stack)], &remote).unwrap_or(0);
        stack.truncate(length);
        stack.shrink_to_fit();
        Self { tid, registers, activity, start, stack }
    }

    /// The copied stack from `address` outwards.
    pub fn from(&self, address: u64) -> &[u8] {
        address.checked_sub(self.start).and_then(|offset| self.stack.get(offset as usize..)).unwrap_or_default()
    }
}

/// A signal that can end a process, as a thread was about to receive it.
#[derive(Clone, Copy, Debug)]
pub struct Fault {
    pub signal: i32,
    pub address: Option<u64>,
    pub registers: Registers,
}

/// A thread that is ending its process, held while its stack is read.
pub struct Dying {
    pub pid: Tid,
    pub capture: Capture,
    /// Its latest faults, oldest first. Their handlers may still be on its stack.
    pub faults: Vec<Fault>,
}
