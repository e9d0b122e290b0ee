//! aarch64.

use framehop::aarch64::{CacheAarch64, PtrAuthMask, UnwindRegsAarch64, UnwinderAarch64};
use framehop::{FrameAddress, Unwinder as _};
use libc::user_regs_struct;
use nix::sys::ptrace::{getregs, read, setregs};
use rankrun_protocol::Pid;

use super::{Call, Callee, Registers, can_be_repeated};
use crate::sys::proc::{Memory, Status, SystemCall};
use crate::sys::ptrace::{Stop, set_register_set};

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

const NO_CALL: i64 = -1;
/// At a stop for a system call, the kernel lends this register to say whether the call has ended, and ignores changes.
const HAS_RETURNED: usize = 7;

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
    set_system_call(thread, NO_CALL)?;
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

/// The system call from which a stopped thread has just returned.
///
/// Its result has replaced its first argument. The kernel keeps a copy, which `/proc` shows only while the thread counts
/// as being in a call, so we make it count as that for a moment.
pub fn returned_call(thread: Pid, stop: Stop, raw: &user_regs_struct) -> Option<Call> {
    let mut word = |address: u64| read(thread, address as _).ok().map(i64::cast_unsigned);
    let number = raw.regs[8] as i64;
    if !word(raw.pc.checked_sub(4)?)?.to_le_bytes().starts_with(SYSTEM_CALL) {
        return None;
    }
    let seen = match stop {
        Stop::SystemCall if raw.regs[HAS_RETURNED] == 0 => None,
        Stop::SystemCall => SystemCall::of(thread),
        _ if may_have_left_handler(raw, &mut word) => None,
        _ => {
            set_system_call(thread, number).ok()?;
            let seen = SystemCall::of(thread);
            set_system_call(thread, NO_CALL).ok().and(seen)
        }
    };
    let first = seen.filter(|seen| seen.number == number)?.first_argument;
    Some(Call { number, arguments: [first, raw.regs[1], raw.regs[2], raw.regs[3]] })
}

/// After a signal handler, the kernel's copy is of the handler's last call. The signal's frame then still lies under the
/// stack. One on an alternate stack is missed, which matters only if we stop the thread just as its handler returns.
fn may_have_left_handler(raw: &user_regs_struct, word: &mut impl FnMut(u64) -> Option<u64>) -> bool {
    const FRAME_RECORD: usize = 16;
    let size = size_of::<libc::siginfo_t>() + size_of::<libc::ucontext_t>() + FRAME_RECORD;
    interrupted(raw.sp.saturating_sub(size as u64) & !15, word) == Some(registers(raw))
}

fn set_system_call(thread: Pid, number: i64) -> nix::Result<()> {
    const NT_ARM_SYSTEM_CALL: usize = 0x404;
    set_register_set(thread, NT_ARM_SYSTEM_CALL, &(number as i32).to_ne_bytes())
}

pub fn result(raw: &user_regs_struct) -> i64 {
    raw.regs[0] as i64
}

/// Puts a thread that has just returned from a system call in front of that instruction, to make `call`.
pub fn call_again(thread: Pid, raw: &user_regs_struct, call: Call) -> nix::Result<()> {
    let mut regs = raw.regs;
    regs[..4].copy_from_slice(&call.arguments);
    (regs[4], regs[5], regs[8]) = (0, 0, call.number as u64);
    setregs(thread, user_regs_struct { regs, pc: raw.pc - 4, ..*raw })
}

/// Undoes [`call_again`], with another result. The kernel neither begins nor restarts the call that the thread is at.
pub fn return_from_call(thread: Pid, returned: &user_regs_struct, result: i64) -> user_regs_struct {
    let mut raw = *returned;
    raw.regs[0] = result as u64;
    if let Ok(now) = getregs(thread) {
        raw.regs[HAS_RETURNED] = now.regs[HAS_RETURNED];
    }
    let _ = set_system_call(thread, NO_CALL).and_then(|()| setregs(thread, raw));
    raw
}

/// Makes a system call that our stop cut short begin again. Returns whether there was one.
pub fn restart_interrupted_call(thread: Pid, stop: Stop, raw: &mut user_regs_struct) -> bool {
    // The program must still see the failure that a signal of its own has caused.
    let handler_is_due = |status: Status| {
        let is_due = |signal| signal == stop.signal() || status.is_about_to_get(signal);
        (1..=libc::SIGRTMAX()).any(|signal| status.catches(signal) && is_due(signal))
    };
    if result(raw) != -i64::from(libc::EINTR) || Status::of(thread).is_none_or(handler_is_due) {
        return false;
    }
    let Some(call) = returned_call(thread, stop, raw).filter(|call| can_be_repeated(call.number)) else { return false };
    raw.regs[0] = call.arguments[0];
    raw.pc -= 4;
    true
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
