//! What the tracer takes from a stopped thread, for the reader to make sense of.

use std::io::IoSliceMut;
use std::ops::Range;

use bytes::Bytes;
use nix::sys::uio::{RemoteIoVec, process_vm_readv};
use rankrun_protocol::stack::Activity;
use rankrun_protocol::{Pid, pid};
use serde::{Deserialize, Serialize};

use super::arch::{RED_ZONE, Registers};

/// Frames beyond this are read later, from the running rank. So far out, they seldom change.
const MOST_COPIED: u64 = 128 << 10;

#[derive(Clone, Serialize, Deserialize)]
pub struct Capture {
    #[serde(with = "pid")]
    pub thread: Pid,
    pub registers: Registers,
    /// What the kernel saw it doing, so never [`Activity::Mpi`].
    pub activity: Activity,
    start: u64,
    stack: Bytes,
}

impl Capture {
    /// Copies nothing outside `stack`. The next mapping may be a file's, and reading that can wait for its server.
    pub fn take(thread: Pid, registers: Registers, activity: Activity, stack: Range<u64>) -> Self {
        let start = registers.sp.saturating_sub(RED_ZONE).max(stack.start);
        let mut bytes = vec![0; stack.end.saturating_sub(start).min(MOST_COPIED) as usize];
        let remote = [RemoteIoVec { base: start as usize, len: bytes.len() }];
        let length = process_vm_readv(thread, &mut [IoSliceMut::new(&mut bytes)], &remote).unwrap_or(0);
        bytes.truncate(length);
        Self { thread, registers, activity, start, stack: bytes.into() }
    }

    /// For a thread that stays stopped while it is read, and so needs no copy.
    pub fn of_held(thread: Pid, registers: Registers) -> Self {
        Self { thread, registers, activity: Activity::Running, start: 0, stack: Bytes::new() }
    }

    /// The copied stack from `address` outwards.
    pub fn from(&self, address: u64) -> &[u8] {
        address.checked_sub(self.start).and_then(|offset| self.stack.get(offset as usize..)).unwrap_or_default()
    }
}

/// Where a call that is under way will return to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ReturnPoint {
    pub address: u64,
    /// Where the stack holds that address, until the call has returned.
    pub slot: u64,
}

/// A signal that can end a process, as a thread was about to receive it.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Fault {
    pub signal: i32,
    pub address: Option<u64>,
    pub registers: Registers,
}

/// A stopped thread that may be the one which is ending its process.
#[derive(Serialize, Deserialize)]
pub struct Suspect {
    #[serde(with = "pid")]
    pub thread: Pid,
    pub registers: Registers,
    /// Its latest faults, oldest first. Their handlers may still be on its stack.
    pub faults: Vec<Fault>,
}
