//! System calls that leave `errno` alone, for a child that shares it with a parent that is running.
#![allow(unsafe_code)]

use std::arch::asm;
use std::ffi::c_long;

use nix::errno::Errno;

/// # Safety
///
/// As for the call itself: pointers among `args` must be valid for what the kernel does with them.
pub unsafe fn syscall(number: c_long, [a, b, c, d]: [usize; 4]) -> Result<usize, Errno> {
    let result: isize;
    // SAFETY: the kernel's calling convention, with every register that it changes declared.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        asm!("syscall", inlateout("rax") number => result, in("rdi") a, in("rsi") b, in("rdx") c, in("r10") d,
            lateout("rcx") _, lateout("r11") _, options(nostack));
    }
    // SAFETY: as above.
    #[cfg(target_arch = "aarch64")]
    unsafe {
        asm!("svc 0", in("x8") number, inlateout("x0") a => result, in("x1") b, in("x2") c, in("x3") d,
            options(nostack));
    }
    if (-4095..0).contains(&result) { Err(Errno::from_raw(-result as i32)) } else { Ok(result as usize) }
}
