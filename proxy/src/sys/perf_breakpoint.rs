//! A hardware breakpoint that the kernel's performance counters set. It neither stops the thread nor changes its
//! memory: the kernel counts one hit, and switches it off.
#![allow(unsafe_code)]

use std::fs::File;
use std::io::Read;
use std::os::fd::{AsRawFd, FromRawFd};

use rankrun_protocol::Pid;

/// The start of the kernel's `perf_event_attr`, which the `libc` crate lacks.
#[repr(C)]
#[derive(Default)]
struct Attributes {
    kind: u32,
    size: u32,
    config: u64,
    period: u64,
    formats: [u64; 2],
    flags: u64,
    wakeup: u32,
    access: u32,
    address: u64,
    length: u64,
}

const BREAKPOINT: u32 = 5;
const EXECUTE: u32 = 4;
const INSTRUCTION_LENGTH: u64 = if cfg!(target_arch = "aarch64") { 4 } else { 8 };
const DISABLED: u64 = 1;
const USER_CODE_ONLY: u64 = (1 << 5) | (1 << 6);
const CLOSE_ON_EXEC: libc::c_ulong = 8;
const ENABLE_FOR_HITS: u32 = 0x2402;

/// It takes one of the thread's few debug registers until it is dropped.
pub struct PerfBreakpoint {
    counter: File,
}

impl PerfBreakpoint {
    /// `None` where `kernel.perf_event_paranoid` or a container forbids it.
    pub fn set(thread: Pid, address: u64) -> Option<Self> {
        let attributes = Attributes {
            kind: BREAKPOINT,
            size: size_of::<Attributes>() as u32,
            period: 1,
            flags: DISABLED | USER_CODE_ONLY,
            access: EXECUTE,
            address,
            length: INSTRUCTION_LENGTH,
            ..Attributes::default()
        };
        // SAFETY: the kernel reads `size` bytes of the structure, and the descriptor that it returns is ours alone.
        let counter = unsafe {
            let fd = libc::syscall(libc::SYS_perf_event_open, &attributes, thread.as_raw(), -1, -1, CLOSE_ON_EXEC);
            (fd >= 0).then(|| File::from_raw_fd(fd as i32))?
        };
        // SAFETY: the request takes an integer.
        let enabled = unsafe { libc::ioctl(counter.as_raw_fd(), ENABLE_FOR_HITS as _, 1) } == 0;
        enabled.then_some(Self { counter })
    }

    pub fn was_hit(&self) -> bool {
        let mut hits = [0; 8];
        (&self.counter).read_exact(&mut hits).is_ok() && hits != [0; 8]
    }
}
