//! The machine code that stands in for MPI's functions.
//!
//! A stub learns which function it stands for only from its own address, so there are two pools of equal stubs. A hook
//! gathers the arguments and has [`hook::observe`] make the call. A marker stands in front of a Fortran binding or a
//! profiling tool: it has [`hook::mark_caller`] note the return address, and then jumps on.

use core::arch::naked_asm;
use core::ffi::c_int;
use core::mem::transmute;
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicBool, AtomicU16, AtomicUsize};

use super::names::Name;
use super::table::MAX_ARITY;
use super::{Call, hook};

const POOL_SIZE: usize = 2048;
const STUB_SIZE: usize = if cfg!(target_arch = "aarch64") { 8 } else { 12 };

pub static HOOKS: Pool = Pool::new(false);
pub static MARKERS: Pool = Pool::new(true);

pub struct Pool {
    is_of_markers: bool,
    used: AtomicUsize,
    targets: &'static [Target; POOL_SIZE],
}

/// These are apart from the pools so that they are all zeros, and take no room in the file.
static TARGETS: [[Target; POOL_SIZE]; 2] = [const { [const { Target::new() }; POOL_SIZE] }; 2];

/// The function that a stub stands for.
pub struct Target {
    pub address: AtomicUsize,
    call: AtomicU16,
    pub is_large: AtomicBool,
}

impl Target {
    const fn new() -> Self {
        Self { address: AtomicUsize::new(0), call: AtomicU16::new(0), is_large: AtomicBool::new(false) }
    }

    pub fn call(&self) -> Call {
        Call::ALL[usize::from(self.call.load(Relaxed))]
    }
}

impl Pool {
    const fn new(is_of_markers: bool) -> Self {
        Self { is_of_markers, used: AtomicUsize::new(0), targets: &TARGETS[is_of_markers as usize] }
    }

    /// `None` if the pool is used up.
    pub fn find_or_add(&self, name: Name, address: usize) -> Option<usize> {
        if let Some(stub) = self.find(name, address) {
            return Some(stub);
        }
        let index = self.used.fetch_add(1, Relaxed);
        let target = self.targets.get(index)?;
        target.address.store(address, Relaxed);
        target.call.store(name.call as u16, Relaxed);
        target.is_large.store(name.is_large, Relaxed);
        Some(self.start() + index * STUB_SIZE)
    }

    /// The stub for the function at `address`.
    pub fn find(&self, name: Name, address: usize) -> Option<usize> {
        // A library may give one address to functions that do the same, such as `MPI_Send` and `MPI_Rsend`.
        let is_wanted = |target: &Target| {
            target.address.load(Relaxed) == address
                && (target.call(), target.is_large.load(Relaxed)) == (name.call, name.is_large)
        };
        let index = self.targets.iter().take(self.used.load(Relaxed)).position(is_wanted)?;
        Some(self.start() + index * STUB_SIZE)
    }

    /// `address` may lie anywhere in the stub.
    #[inline]
    pub fn target_of(&self, address: usize) -> Option<&'static Target> {
        self.targets.get(address.wrapping_sub(self.start()) / STUB_SIZE)
    }

    fn start(&self) -> usize {
        if self.is_of_markers { markers as *const () as usize } else { hooks as *const () as usize }
    }
}

pub fn is_stub(address: usize) -> bool {
    HOOKS.target_of(address).or(MARKERS.target_of(address)).is_some()
}

/// The library's own function, if `address` is that of its hook.
pub fn behind(address: usize) -> usize {
    HOOKS.target_of(address).map_or(address, |target| target.address.load(Relaxed))
}

/// # Safety
///
/// `address` must be that of an MPI function, which `arguments` begin with suitable values for.
#[inline(always)]
pub unsafe fn call(address: usize, arguments: &[usize; MAX_ARITY]) -> c_int {
    type Word = usize;
    type Function =
        unsafe extern "C" fn(Word, Word, Word, Word, Word, Word, Word, Word, Word, Word, Word, Word, Word) -> c_int;
    let [a, b, c, d, e, f, g, h, i, j, k, l, m] = *arguments;
    // SAFETY: every argument of MPI's is an integer or a pointer, and a function ignores those that it does not have.
    unsafe { transmute::<usize, Function>(address)(a, b, c, d, e, f, g, h, i, j, k, l, m) }
}

/// Each stub leaves its address in a scratch register, and jumps to `$entry`.
macro_rules! pool {
    ($name:ident, $entry:ident) => {
        #[unsafe(naked)]
        unsafe extern "C" fn $name() {
            #[cfg(target_arch = "x86_64")]
            naked_asm!(
                ".cfi_startproc", ".rept {}", "lea r11, [rip]", "jmp {}", ".endr", ".cfi_endproc",
                const POOL_SIZE, sym $entry,
            );
            #[cfg(target_arch = "aarch64")]
            naked_asm!(
                ".cfi_startproc", ".rept {}", "adr x9, .", "b {}", ".endr", ".cfi_endproc",
                const POOL_SIZE, sym $entry,
            );
        }
    };
}
pool!(hooks, enter_hook);
pool!(markers, enter_marker);

/// Copies the arguments from the registers and the caller's stack into one array.
#[unsafe(naked)]
#[rustfmt::skip]
unsafe extern "C" fn enter_hook() {
    #[cfg(target_arch = "x86_64")]
    naked_asm!(
        ".cfi_startproc",
        "push rbp", ".cfi_def_cfa_offset 16", ".cfi_offset rbp, -16",
        "mov rbp, rsp", ".cfi_def_cfa_register rbp",
        // The first push only aligns the stack.
        "push rax",
        "push [rbp + 64]", "push [rbp + 56]", "push [rbp + 48]", "push [rbp + 40]",
        "push [rbp + 32]", "push [rbp + 24]", "push [rbp + 16]",
        "push r9", "push r8", "push rcx", "push rdx", "push rsi", "push rdi",
        "mov rdi, r11", "lea rsi, [rbp + 8]", "mov rdx, rsp",
        "call {}",
        "leave", ".cfi_def_cfa rsp, 8",
        "ret",
        ".cfi_endproc",
        sym hook::observe,
    );
    #[cfg(target_arch = "aarch64")]
    naked_asm!(
        ".cfi_startproc",
        "stp x29, x30, [sp, #-128]!", ".cfi_def_cfa_offset 128", ".cfi_offset x29, -128", ".cfi_offset x30, -120",
        "mov x29, sp",
        "stp x0, x1, [sp, #16]", "stp x2, x3, [sp, #32]", "stp x4, x5, [sp, #48]", "stp x6, x7, [sp, #64]",
        "ldp x0, x1, [sp, #128]", "ldp x2, x3, [sp, #144]", "ldr x4, [sp, #160]",
        "stp x0, x1, [sp, #80]", "stp x2, x3, [sp, #96]", "str x4, [sp, #112]",
        "mov x0, x9", "add x1, sp, #8", "add x2, sp, #16",
        "bl {}",
        "ldp x29, x30, [sp], #128", ".cfi_def_cfa_offset 0", ".cfi_restore x29", ".cfi_restore x30",
        "ret",
        ".cfi_endproc",
        sym hook::observe,
    );
}

/// Keeps the registers that hold arguments, and leaves the stack as it was.
#[unsafe(naked)]
#[rustfmt::skip]
unsafe extern "C" fn enter_marker() {
    #[cfg(target_arch = "x86_64")]
    naked_asm!(
        ".cfi_startproc",
        "push rbp", ".cfi_def_cfa_offset 16", ".cfi_offset rbp, -16",
        "mov rbp, rsp", ".cfi_def_cfa_register rbp",
        "push r9", "push r8", "push rcx", "push rdx", "push rsi", "push rdi",
        "mov rdi, r11", "mov rsi, [rbp + 8]",
        "call {}",
        "pop rdi", "pop rsi", "pop rdx", "pop rcx", "pop r8", "pop r9",
        "pop rbp", ".cfi_def_cfa rsp, 8",
        "jmp rax",
        ".cfi_endproc",
        sym hook::mark_caller,
    );
    #[cfg(target_arch = "aarch64")]
    naked_asm!(
        ".cfi_startproc",
        "stp x29, x30, [sp, #-80]!", ".cfi_def_cfa_offset 80", ".cfi_offset x29, -80", ".cfi_offset x30, -72",
        "mov x29, sp",
        "stp x0, x1, [sp, #16]", "stp x2, x3, [sp, #32]", "stp x4, x5, [sp, #48]", "stp x6, x7, [sp, #64]",
        "mov x0, x9", "mov x1, x30",
        "bl {}",
        // Code that is built with branch protection accepts a jump through this register.
        "mov x16, x0",
        "ldp x0, x1, [sp, #16]", "ldp x2, x3, [sp, #32]", "ldp x4, x5, [sp, #48]", "ldp x6, x7, [sp, #64]",
        "ldp x29, x30, [sp], #80", ".cfi_def_cfa_offset 0", ".cfi_restore x29", ".cfi_restore x30",
        "br x16",
        ".cfi_endproc",
        sym hook::mark_caller,
    );
}
