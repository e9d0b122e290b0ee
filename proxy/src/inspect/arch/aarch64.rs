//! aarch64.

use framehop::aarch64::{CacheAarch64, PtrAuthMask, UnwindRegsAarch64, UnwinderAarch64};
use framehop::{FrameAddress, Unwinder as _};
use libc::user_regs_struct;
use nix::sys::ptrace::{getregs, setregs};
use rankrun_protocol::Pid;

use super::{Callee, Registers, can_be_repeated};
use crate::sys::proc::{Memory, SystemCall};
use crate::sys::ptrace::set_register_set;

pub type Unwinder = UnwinderAarch64<Vec<u8>>;
pub type Cache = CacheAarch64;

/// How far below the stack pointer a function may keep values.
pub const RED_ZONE: u64 = 0;
/// Saved registers lie at the far end of a frame here, not next to the caller's.
pub const SAVED_FOR_CALLER: u64 = 0;

/// Above a user address's 48 bits is its signature, under pointer authentication.
const ADDRESS_BITS: u64 = u64::MAX >> 16;
/// The system calls that start a process or a thread.
pub const STARTING_CALLS: &[i64] = &[libc::SYS_clone, libc::SYS_clone3];

/// System calls that wait, and that newer processors lack.
pub const OLDER_WAITS: &[i64] = &[];

pub fn registers(raw: &user_regs_struct) -> Registers {
    Registers { pc: raw.pc, sp: raw.sp, fp: raw.regs[29], lr: raw.regs[30] }
}

/// Of a function that is about to begin.
pub fn first_argument(raw: &user_regs_struct) -> u64 {
    raw.regs[0]
}

/// The number and first argument of the system call that a thread is stopped in.
pub fn system_call(thread: Pid) -> Option<(i64, u64)> {
    getregs(thread).ok().map(|raw| (raw.regs[8] as i64, raw.regs[0]))
}

/// Skips the system call that a thread is about to make, and puts the thread back in front of it.
pub fn postpone_system_call(thread: Pid) -> nix::Result<()> {
    const NT_ARM_SYSTEM_CALL: usize = 0x404;
    set_register_set(thread, NT_ARM_SYSTEM_CALL, &(-1i32).to_ne_bytes())?;
    let raw = getregs(thread)?;
    setregs(thread, user_regs_struct { pc: raw.pc - 4, ..raw })
}

/// The instruction `svc #0`.
pub const SYSTEM_CALL: &[u8] = &[0x01, 0x00, 0x00, 0xd4];
pub const INSTRUCTION_ALIGNMENT: usize = 4;

/// The registers with which a thread makes a system call, given that instruction at `pc`.
pub fn before_system_call(raw: user_regs_struct, pc: u64, number: i64, arguments: [u64; 2]) -> user_regs_struct {
    /// Set just after a branch through a register, when only a landing pad may come next.
    const BRANCH_TYPE: u64 = 3 << 10;
    let mut regs = raw.regs;
    regs[..2].copy_from_slice(&arguments);
    regs[8] = number as u64;
    user_regs_struct { regs, pc, pstate: raw.pstate & !BRANCH_TYPE, ..raw }
}

/// Sets or clears a stopped thread's first two hardware breakpoints.
pub fn set_breakpoints(thread: Pid, addresses: [Option<u64>; 2]) -> nix::Result<()> {
    const NT_ARM_HW_BREAK: usize = 0x402;
    /// All four bytes of an instruction, in user mode. The lowest bit enables it.
    const CONTROL: u64 = (0xf << 5) | (2 << 1);
    // The kernel's `user_hwdebug_state`: a header, and then an address and a control word for each breakpoint.
    let [first, second] = addresses.map(|address| [address.unwrap_or(0), CONTROL | u64::from(address.is_some())]);
    let state = [0, first[0], first[1], second[0], second[1]];
    set_register_set(thread, NT_ARM_HW_BREAK, state.map(u64::to_le_bytes).as_flattened())
}

/// The address that a return address on the stack stands for.
pub fn code_address(saved: u64) -> u64 {
    saved & ADDRESS_BITS
}

/// Makes a system call that our stop cut short begin again. Returns whether there was one.
///
/// Its result has overwritten its first argument, which must therefore have been read `before`.
pub fn restart_interrupted_call(raw: &mut user_regs_struct, before: Option<SystemCall>) -> bool {
    let failed = raw.regs[0] as i64 == -i64::from(libc::EINTR);
    let Some(call) = before.filter(|call| failed && (call.pc, call.sp) == (raw.pc, raw.sp)) else { return false };
    if !can_be_repeated(call.number) {
        return false;
    }
    raw.regs[0] = call.first_argument;
    raw.pc -= 4;
    true
}

/// A transfer that our stop cut short cannot be finished here, since its result has replaced its first argument.
pub enum Transfer {}

impl Transfer {
    pub fn go_on(_thread: Pid, _raw: &user_regs_struct) -> Option<Self> {
        None
    }

    pub fn end(self, _thread: Pid, _second: Option<&user_regs_struct>) -> (user_regs_struct, bool) {
        match self {}
    }
}

/// The caller of the frame at `address`, which is `frame.pc` as the unwinder's file numbers it.
pub fn caller(
    unwinder: &Unwinder,
    cache: &mut Cache,
    address: FrameAddress,
    frame: Registers,
    word: &mut impl FnMut(u64) -> Option<u64>,
) -> Option<Registers> {
    let mut regs = UnwindRegsAarch64::new_with_ptr_auth_mask(PtrAuthMask(ADDRESS_BITS), frame.lr, frame.sp, frame.fp);
    let pc = unwinder.unwind_frame(address, &mut regs, cache, &mut |address| word(address).ok_or(())).ok()??;
    Some(Registers { pc: pc & ADDRESS_BITS, sp: regs.sp(), fp: regs.fp(), lr: regs.lr() })
}

/// The caller of a function that has not run an instruction yet.
pub fn caller_at_entry(frame: Registers, _word: &mut impl FnMut(u64) -> Option<u64>) -> Option<Registers> {
    Some(Registers { pc: frame.lr & ADDRESS_BITS, ..frame })
}

fn instruction(address: u64, memory: &mut Memory) -> Option<u32> {
    memory.array(address).map(u32::from_le_bytes)
}

/// Whether `pc` is where signal handlers return to: `mov x8, #139; svc #0`.
pub fn is_signal_return(pc: u64, memory: &mut Memory) -> bool {
    instruction(pc, memory) == Some(0xd280_1168) && instruction(pc + 4, memory) == Some(0xd400_0001)
}

/// What the signal interrupted, from the context that the kernel left at `sp`.
pub fn interrupted(sp: u64, word: &mut impl FnMut(u64) -> Option<u64>) -> Option<Registers> {
    let x0 = size_of::<libc::siginfo_t>() + std::mem::offset_of!(libc::ucontext_t, uc_mcontext.regs);
    // The stack pointer and the program counter follow x30.
    let mut register = |index: u64| word(sp.checked_add(x0 as u64 + 8 * index)?);
    Some(Registers { fp: register(29)?, lr: register(30)?, sp: register(31)?, pc: register(32)? })
}

/// Reads the call that will return to `return_address`, unless it goes through a register.
pub fn callee(return_address: u64, memory: &mut Memory) -> Option<Callee> {
    const BTI: u32 = 0xd503_245f;
    let signed = |value: u32, bits: u32| i64::from((value << (32 - bits)) as i32 >> (32 - bits));
    let at = return_address.checked_sub(4)?;
    let branch = instruction(at, memory).filter(|branch| branch >> 26 == 0b10_0101)?;
    let target = at.wrapping_add_signed(signed(branch, 26) * 4);
    // A stub begins `adrp x16, page; ldr x17, [x16, offset]`.
    let stub = if instruction(target, memory)? == BTI { target + 4 } else { target };
    let (page, load) = (instruction(stub, memory)?, instruction(stub + 4, memory)?);
    if page & 0x9f00_001f != 0x9000_0010 || load & 0xffc0_03ff != 0xf940_0211 {
        return Some(Callee::Function(target));
    }
    let pages = signed((((page >> 5) & 0x7_ffff) << 2) | ((page >> 29) & 3), 21);
    Some(Callee::Slot((stub & !0xfff).wrapping_add_signed(pages << 12) + u64::from((load >> 10) & 0xfff) * 8))
}
