//! x86-64.

use framehop::x86_64::{CacheX86_64, UnwindRegsX86_64, UnwinderX86_64};
use framehop::{FrameAddress, Unwinder as _};
use libc::user_regs_struct;
use nix::sys::ptrace::{getregs, setregs, write_user};
use rankrun_protocol::Pid;

use super::{Call, Callee, Registers, can_be_repeated};
use crate::sys::proc::Memory;
use crate::sys::ptrace::Stop;

pub type Unwinder = UnwinderX86_64<Vec<u8>>;
pub type Cache = CacheX86_64;

/// How far below the stack pointer a function may keep values.
pub const RED_ZONE: u64 = 128;
/// The return address and the registers that a large function saves, just below its caller's frame.
pub const SAVED_FOR_CALLER: u64 = 7 * 8;
/// The system calls that start a process or a thread.
pub const STARTING_CALLS: &[i64] = &[libc::SYS_clone, libc::SYS_clone3, libc::SYS_fork, libc::SYS_vfork];

/// System calls that wait, and that newer processors lack.
pub const OLDER_WAITS: &[i64] = &[libc::SYS_poll, libc::SYS_select];

pub fn registers(raw: &user_regs_struct) -> Registers {
    Registers { pc: raw.rip, sp: raw.rsp, fp: raw.rbp, lr: 0 }
}

/// Of a function that is about to begin.
pub fn first_argument(raw: &user_regs_struct) -> u64 {
    raw.rdi
}

/// The number and first argument of the system call that a thread is stopped in.
pub fn system_call(thread: Pid) -> Option<(i64, u64)> {
    getregs(thread).ok().map(|raw| (raw.orig_rax as i64, raw.rdi))
}

/// Skips the system call that a thread is about to make, and puts the thread back in front of it.
pub fn postpone_system_call(thread: Pid) -> nix::Result<()> {
    let raw = getregs(thread)?;
    setregs(thread, user_regs_struct { rax: raw.orig_rax, orig_rax: u64::MAX, rip: raw.rip - 2, ..raw })
}

/// The instruction `syscall`.
pub const SYSTEM_CALL: &[u8] = &[0x0f, 0x05];
pub const INSTRUCTION_ALIGNMENT: usize = 1;

/// The registers with which a thread makes a system call, given that instruction at `rip`.
pub fn before_system_call(raw: user_regs_struct, rip: u64, number: i64, [rdi, rsi]: [u64; 2]) -> user_regs_struct {
    user_regs_struct { rip, rdi, rsi, rax: number as u64, orig_rax: u64::MAX, ..raw }
}

/// Sets or clears a stopped thread's first two hardware breakpoints.
pub fn set_breakpoints(thread: Pid, addresses: [Option<u64>; 2]) -> nix::Result<()> {
    const CONTROL: usize = 7;
    let write = |register: usize, value: u64| {
        write_user(thread, (std::mem::offset_of!(libc::user, u_debugreg) + 8 * register) as _, value as _)
    };
    let mut enabled = 0;
    for (register, address) in addresses.into_iter().enumerate() {
        if let Some(address) = address {
            write(register, address)?;
            enabled |= 1 << (2 * register);
        }
    }
    write(CONTROL, enabled)
}

/// The address that a return address on the stack stands for.
pub fn code_address(saved: u64) -> u64 {
    saved
}

/// The system call that a thread was in when it stopped.
pub fn returned_call(_thread: Pid, _stop: Stop, raw: &user_regs_struct) -> Option<Call> {
    let call = Call { number: raw.orig_rax as i64, arguments: [raw.rdi, raw.rsi, raw.rdx, raw.r10] };
    (call.number >= 0).then_some(call)
}

pub fn result(raw: &user_regs_struct) -> i64 {
    raw.rax as i64
}

/// Puts a thread that has just returned from a system call in front of that instruction, to make `call`.
pub fn call_again(thread: Pid, raw: &user_regs_struct, call: Call) -> nix::Result<()> {
    let (rax, [rdi, rsi, rdx, r10], rip) = (call.number as u64, call.arguments, raw.rip - SYSTEM_CALL.len() as u64);
    setregs(thread, user_regs_struct { rax, rip, rdi, rsi, rdx, r10, r8: 0, r9: 0, orig_rax: u64::MAX, ..*raw })
}

/// Undoes [`call_again`], with another result. The kernel neither begins nor restarts the call that the thread is at.
pub fn return_from_call(thread: Pid, returned: &user_regs_struct, result: i64) -> user_regs_struct {
    let raw = user_regs_struct { rax: result as u64, ..*returned };
    let _ = setregs(thread, user_regs_struct { orig_rax: u64::MAX, ..raw });
    raw
}

/// Makes a system call that our stop cut short begin again. Returns whether there was one.
pub fn restart_interrupted_call(_thread: Pid, _stop: Stop, raw: &mut user_regs_struct) -> bool {
    /// The kernel's own code for "again, unless a signal handler runs".
    const ERESTARTNOHAND: i64 = 514;
    let interrupted = raw.rax as i64 == -i64::from(libc::EINTR) && can_be_repeated(raw.orig_rax as i64);
    if interrupted {
        raw.rax = -ERESTARTNOHAND as u64;
    }
    interrupted
}

/// The caller of the frame at `address`, which is `frame.pc` as the unwinder's file numbers it.
pub fn caller(
    unwinder: &Unwinder,
    cache: &mut Cache,
    address: FrameAddress,
    frame: Registers,
    word: &mut impl FnMut(u64) -> Option<u64>,
) -> Option<Registers> {
    let mut regs = UnwindRegsX86_64::new(frame.pc, frame.sp, frame.fp);
    let pc = unwinder.unwind_frame(address, &mut regs, cache, &mut |address| word(address).ok_or(())).ok()??;
    let mut sp = regs.sp();
    // For wide vectors GCC realigns the stack, and saves the old pointer among the registers. framehop
    // cannot follow that rule and takes the frame pointer, which leads to a copy of the return address.
    if sp == frame.fp.wrapping_add(16) && sp.is_multiple_of(32) {
        let saved: Vec<_> = (1..=6).filter_map(|slot| word(frame.fp.wrapping_sub(8 * slot))).collect();
        let mut is_original = |old: &u64| (1..=128).contains(&old.wrapping_sub(sp)) && word(old - 8) == Some(pc);
        // In a recursion an outer call has the same return address, and a stale pointer may lead to that one. The
        // caller's frame then lies in between, whereas realigning leaves only a gap.
        let skips_caller = |old: &u64| (sp..*old).contains(&regs.bp());
        sp = saved.into_iter().find(|old| is_original(old) && !skips_caller(old)).unwrap_or(sp);
    }
    Some(Registers { pc, sp, fp: regs.bp(), lr: 0 })
}

/// The caller of a function that has not run an instruction yet.
pub fn caller_at_entry(frame: Registers, word: &mut impl FnMut(u64) -> Option<u64>) -> Option<Registers> {
    Some(Registers { pc: word(frame.sp)?, sp: frame.sp.checked_add(8)?, ..frame })
}

/// Whether `pc` is where signal handlers return to: `mov $15, %rax; syscall`.
pub fn is_signal_return(pc: u64, memory: &mut Memory) -> bool {
    memory.array(pc) == Some([0x48, 0xc7, 0xc0, 0x0f, 0, 0, 0, 0x0f, 0x05])
}

/// What the signal interrupted, from the context that the kernel left at `sp`.
pub fn interrupted(sp: u64, word: &mut impl FnMut(u64) -> Option<u64>) -> Option<Registers> {
    let saved = sp.checked_add(std::mem::offset_of!(libc::ucontext_t, uc_mcontext) as u64)?;
    let mut register = |index: i32| word(saved.checked_add(8 * index as u64)?);
    Some(Registers { pc: register(libc::REG_RIP)?, sp: register(libc::REG_RSP)?, fp: register(libc::REG_RBP)?, lr: 0 })
}

/// Reads the call that will return to `return_address`, unless it goes through a register.
pub fn callee(return_address: u64, memory: &mut Memory) -> Option<Callee> {
    let after = |next: u64, offset: [u8; 4]| next.wrapping_add_signed(i32::from_le_bytes(offset).into());
    let target = match memory.array(return_address.checked_sub(6)?)? {
        [0xff, 0x15, a, b, c, d] => return Some(Callee::Slot(after(return_address, [a, b, c, d]))),
        [_, 0xe8, a, b, c, d] => after(return_address, [a, b, c, d]),
        _ => return None,
    };
    // A stub is `jmp *slot(%rip)`, perhaps behind `endbr64` and `bnd`.
    let stub: [u8; 11] = memory.array(target)?;
    let jump = stub.strip_prefix(&[0xf3, 0x0f, 0x1e, 0xfa]).unwrap_or(&stub);
    let jump = jump.strip_prefix(&[0xf2]).unwrap_or(jump);
    Some(match *jump {
        [0xff, 0x25, a, b, c, d, ..] => {
            Callee::Slot(after(target + (stub.len() - jump.len()) as u64 + 6, [a, b, c, d]))
        }
        _ => Callee::Function(target),
    })
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use super::*;

    const RETURN: u64 = 0x40_1000;
    const FRAME: u64 = 0x7000 - 16;

    /// The caller's stack pointer, for a frame that holds `pointer` and has its return address just below that too.
    fn caller_sp(callers_frame: u64, pointer: u64) -> u64 {
        let stack =
            HashMap::from([(FRAME - 8, pointer), (FRAME, callers_frame), (FRAME + 8, RETURN), (pointer - 8, RETURN)]);
        let frame = Registers { pc: RETURN, sp: FRAME - 32, fp: FRAME, lr: 0 };
        let address = FrameAddress::from_return_address(frame.pc).unwrap();
        caller(&Unwinder::new(), &mut Cache::new(), address, frame, &mut |at| stack.get(&at).copied()).unwrap().sp
    }

    #[test]
    fn a_realigned_frame_leads_to_the_stack_pointer_that_it_saved() {
        assert_eq!(caller_sp(0x7050, 0x7030), 0x7030);
    }

    #[test]
    fn a_stale_pointer_into_a_recursion_skips_no_frame() {
        for outer_call in [0x7030, 0x7060] {
            assert_eq!(caller_sp(0x7020, outer_call), 0x7000);
        }
    }
}
