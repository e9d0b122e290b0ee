//! The ptrace calls that `nix` lacks, and what a traced thread's wait status means.
//!
//! `nix` has no name for a real-time signal, which must be passed on like any other.
#![allow(unsafe_code)]

use nix::errno::Errno;
use nix::sys::ptrace::{self, Request};
use nix::unistd::Pid;

/// `int3` or `brk #0`.
pub const TRAP: &[u8] = if cfg!(target_arch = "aarch64") { &[0x00, 0x00, 0x20, 0xd4] } else { &[0xcc] };

/// Why a traced thread has stopped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stop {
    /// We interrupted it, or it is new.
    Interrupt,
    /// Its process is stopped by a signal.
    Group,
    /// It is about to receive this.
    Signal(i32),
    SystemCall,
    Clone,
    Exec,
    Exit,
}

impl Stop {
    /// `None` if the status is that of a thread's end.
    pub fn of(status: i32) -> Option<Self> {
        let signal = libc::WIFSTOPPED(status).then(|| libc::WSTOPSIG(status))?;
        Some(match status >> 16 {
            libc::PTRACE_EVENT_STOP if signal == libc::SIGTRAP => Self::Interrupt,
            libc::PTRACE_EVENT_STOP => Self::Group,
            libc::PTRACE_EVENT_CLONE => Self::Clone,
            libc::PTRACE_EVENT_EXEC => Self::Exec,
            libc::PTRACE_EVENT_EXIT => Self::Exit,
            _ if signal == libc::SIGTRAP | 0x80 => Self::SystemCall,
            _ => Self::Signal(signal),
        })
    }

    /// The signal that the thread must get when it goes on, or 0.
    pub fn signal(self) -> i32 {
        if let Self::Signal(signal) = self { signal } else { 0 }
    }
}

/// Lets a thread go on as if it had not stopped, still traced.
pub fn resume(tid: Pid, stop: Stop, until_system_call: bool) {
    let request = match stop {
        Stop::Group => Request::PTRACE_LISTEN,
        _ if until_system_call => Request::PTRACE_SYSCALL,
        _ => Request::PTRACE_CONT,
    };
    restart(request, tid, stop.signal());
}

/// Returns false if the thread has been killed meanwhile, and is therefore still ours.
pub fn detach(tid: Pid, signal: i32) -> bool {
    restart(Request::PTRACE_DETACH, tid, signal)
}

fn restart(request: Request, tid: Pid, signal: i32) -> bool {
    // SAFETY: these requests take a signal number as their data, and touch none of our memory.
    Errno::result(unsafe { libc::ptrace(request as _, tid.as_raw(), 0usize, signal as usize) }).is_ok()
}

/// The memory that the kernel blames for the signal at which the thread is stopped.
pub fn fault_address(tid: Pid) -> Option<u64> {
    let info = ptrace::getsiginfo(tid).ok()?;
    let is_fault =
        matches!(info.si_signo, libc::SIGSEGV | libc::SIGBUS) && (1..libc::SI_KERNEL).contains(&info.si_code);
    // SAFETY: the kernel fills the union's address for these signals and codes.
    is_fault.then(|| unsafe { info.si_addr() } as u64)
}

/// Takes a signal out of a stopped thread's mask.
pub fn unblock(thread: Pid, signal: i32) -> nix::Result<()> {
    const GET_MASK: libc::c_long = 0x420a;
    const SET_MASK: libc::c_long = 0x420b;
    let (thread, mut mask) = (libc::c_long::from(thread.as_raw()), 0u64);
    // SAFETY: the kernel writes as many bytes as it is told that the mask has.
    Errno::result(unsafe { libc::syscall(libc::SYS_ptrace, GET_MASK, thread, size_of::<u64>(), &raw mut mask) })?;
    mask &= !(1 << (signal - 1));
    // SAFETY: the kernel reads as many.
    Errno::result(unsafe { libc::syscall(libc::SYS_ptrace, SET_MASK, thread, size_of::<u64>(), &raw const mask) })?;
    Ok(())
}

/// Writes one of the sets of registers that `<elf.h>` numbers.
#[cfg(target_arch = "aarch64")]
pub fn set_register_set(thread: Pid, set: usize, bytes: &[u8]) -> nix::Result<()> {
    let mut vector = libc::iovec { iov_base: bytes.as_ptr().cast_mut().cast(), iov_len: bytes.len() };
    // SAFETY: the kernel reads the bytes, and writes only the vector's length.
    Errno::result(unsafe { libc::ptrace(libc::PTRACE_SETREGSET as _, thread.as_raw(), set, &raw mut vector) })?;
    Ok(())
}
