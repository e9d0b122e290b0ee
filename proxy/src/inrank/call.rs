//! Calling functions in a traced thread that we have stopped in `read`, or at the program's entry point.
//!
//! The thread is inside libc's `read`, an ordinary function. Its caller so expects the floating-point and vector
//! registers to change, and only the general ones need saving. At the entry point, too, only those hold anything. A
//! called function returns to address zero. The fault there stops the thread, and we never deliver it.

use std::io::IoSlice;

use libc::user_regs_struct;
use nix::sys::ptrace::{getregs, setregs};
use nix::sys::uio::{RemoteIoVec, process_vm_writev};
use rankrun_protocol::Pid;

/// Functions may keep values this far below the stack pointer on x86-64.
const RED_ZONE: u64 = 128;

#[derive(Clone, Copy)]
pub enum Argument<'a> {
    Number(u64),
    /// A call takes at most one.
    Text(&'a str),
}

pub struct StoppedThread {
    pub id: Pid,
    saved: Box<user_regs_struct>,
}

impl StoppedThread {
    /// `None` unless the thread's stack pointer is `sp`, where it was seen to sleep. It may have run a signal handler
    /// since, and then it could hold any lock.
    pub fn at(id: Pid, sp: u64) -> Option<Self> {
        getregs(id)
            .ok()
            .filter(|saved| arch::stack_pointer(saved) == sp)
            .map(|saved| Self { id, saved: Box::new(saved) })
    }

    /// `None` unless the thread has just run a trap at `address`. It will go on from that address.
    pub fn at_trap(id: Pid, address: u64) -> Option<Self> {
        Some(Self { id, saved: Box::new(arch::before_trap(getregs(id).ok()?, address)?) })
    }

    /// Sets the thread up to run `function` when it is resumed.
    pub fn prepare_call(&self, function: u64, arguments: [Argument<'_>; 3]) -> nix::Result<()> {
        // From the lowest address: a word of padding, the return address, and the text.
        let mut frame = vec![0; 16];
        for argument in arguments {
            if let Argument::Text(text) = argument {
                frame.extend(text.bytes().chain([0]));
            }
        }
        let bottom = arch::stack_pointer(&self.saved).saturating_sub(RED_ZONE + frame.len() as u64) & !15;
        process_vm_writev(
            self.id,
            &[IoSlice::new(&frame)],
            &[RemoteIoVec { base: bottom as usize, len: frame.len() }],
        )?;
        let words = arguments.map(|argument| match argument {
            Argument::Number(number) => number,
            Argument::Text(_) => bottom + 16,
        });
        setregs(self.id, arch::entering(*self.saved, function, words, bottom))
    }

    /// At a SIGSEGV: the function's result, if its return is what faulted.
    pub fn result(&self) -> Option<u64> {
        arch::result(&getregs(self.id).ok()?)
    }

    /// The kernel then restarts the `read`, as after any stop.
    pub fn restore(&self) -> nix::Result<()> {
        setregs(self.id, *self.saved)
    }
}

#[cfg(target_arch = "x86_64")]
mod arch {
    use libc::user_regs_struct;

    pub fn stack_pointer(registers: &user_regs_struct) -> u64 {
        registers.rsp
    }

    pub fn entering(saved: user_regs_struct, rip: u64, [rdi, rsi, rdx]: [u64; 3], bottom: u64) -> user_regs_struct {
        // Without the number of a system call in `orig_rax`, the kernel does not try to restart one.
        user_regs_struct { rip, rdi, rsi, rdx, rsp: bottom + 8, rax: 0, orig_rax: u64::MAX, ..saved }
    }

    pub fn before_trap(registers: user_regs_struct, rip: u64) -> Option<user_regs_struct> {
        (registers.rip == rip + 1).then_some(user_regs_struct { rip, ..registers })
    }

    pub fn result(registers: &user_regs_struct) -> Option<u64> {
        (registers.rip == 0).then_some(registers.rax)
    }
}

#[cfg(target_arch = "aarch64")]
mod arch {
    use libc::user_regs_struct;

    const LINK_REGISTER: usize = 30;

    pub fn stack_pointer(registers: &user_regs_struct) -> u64 {
        registers.sp
    }

    pub fn entering(saved: user_regs_struct, pc: u64, arguments: [u64; 3], bottom: u64) -> user_regs_struct {
        let mut regs = saved.regs;
        regs[..3].copy_from_slice(&arguments);
        regs[LINK_REGISTER] = 0;
        user_regs_struct { regs, pc, sp: bottom, ..saved }
    }

    pub fn before_trap(registers: user_regs_struct, pc: u64) -> Option<user_regs_struct> {
        (registers.pc == pc).then_some(registers)
    }

    pub fn result(registers: &user_regs_struct) -> Option<u64> {
        (registers.pc == 0).then_some(registers.regs[0])
    }
}
