//! What differs between processors: registers, signal frames, and how a call reads.

#[cfg_attr(target_arch = "x86_64", path = "x86_64.rs")]
#[cfg_attr(target_arch = "aarch64", path = "aarch64.rs")]
mod native;
mod transfer;

pub use native::*;
use serde::{Deserialize, Serialize};
pub use transfer::Transfer;

/// As much of a thread as unwinding needs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Registers {
    pub pc: u64,
    pub sp: u64,
    pub fp: u64,
    /// The link register, where there is one.
    pub lr: u64,
}

/// A system call, with as many arguments as those that we repeat depend on.
#[derive(Clone, Copy, Debug)]
pub struct Call {
    pub number: i64,
    pub arguments: [u64; 4],
}

/// Where a call instruction leads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Callee {
    Function(u64),
    /// To an imported function, whose address the dynamic linker keeps here.
    Slot(u64),
}

/// Whether the kernel takes this system call up again after a stop, with the time that was left of it.
pub fn goes_on_unnoticed(number: i64) -> bool {
    use libc::{SYS_clock_nanosleep, SYS_futex, SYS_nanosleep, SYS_ppoll, SYS_pselect6, SYS_wait4, SYS_waitid};
    [SYS_nanosleep, SYS_clock_nanosleep, SYS_futex, SYS_ppoll, SYS_pselect6, SYS_wait4, SYS_waitid].contains(&number)
        || OLDER_WAITS.contains(&number)
}

/// Whether a system call that failed with `EINTR` did nothing, and can simply be made again.
fn can_be_repeated(number: i64) -> bool {
    number >= 0 && ![libc::SYS_close, libc::SYS_connect, libc::SYS_rt_sigreturn].contains(&number)
}
