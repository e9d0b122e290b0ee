//! What the crash handler uses of libc and the kernel. Only the numbers of system calls differ between processors.

use core::ffi::{c_int, c_long, c_void};

pub const SIGILL: c_int = 4;
pub const SIGABRT: c_int = 6;
pub const SIGBUS: c_int = 7;
pub const SIGFPE: c_int = 8;
pub const SIGSEGV: c_int = 11;
pub const SIG_DFL: usize = 0;
pub const SIG_IGN: usize = 1;
pub const SA_SIGINFO: c_int = 4;
pub const SA_ONSTACK: c_int = 0x0800_0000;
pub const SA_RESTART: c_int = 0x1000_0000;
pub const SS_DISABLE: c_int = 2;
pub const RTLD_GLOBAL: c_int = 0x100;
pub const EINTR: c_int = 4;
pub const AF_UNIX: c_long = 1;
pub const SOCK_STREAM_NONBLOCK_CLOEXEC: c_long = 1 | 0x800 | 0x8_0000;
/// `MAP_PRIVATE`, `MAP_ANONYMOUS`, `MAP_NORESERVE` and `MAP_STACK`.
pub const MAP_PRIVATE_STACK: c_int = 2 | 0x20 | 0x4000 | 0x2_0000;

pub mod number {
    use core::ffi::c_long;

    const fn of(x86_64: c_long, aarch64: c_long) -> c_long {
        if cfg!(target_arch = "aarch64") { aarch64 } else { x86_64 }
    }

    pub const CLOSE: c_long = of(3, 57);
    pub const CONNECT: c_long = of(42, 203);
    pub const GETPID: c_long = of(39, 172);
    pub const GETTID: c_long = of(186, 178);
    pub const PPOLL: c_long = of(271, 73);
    pub const RT_TGSIGQUEUEINFO: c_long = of(297, 240);
    pub const SIGALTSTACK: c_long = of(131, 132);
    pub const SOCKET: c_long = of(41, 198);
    pub const TGKILL: c_long = of(234, 131);
}

/// glibc's `struct sigaction`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Action {
    pub handler: usize,
    pub mask: [u64; 16],
    pub flags: c_int,
    pub restorer: usize,
}

impl Action {
    pub const DEFAULT: Self = Self { handler: SIG_DFL, mask: [0; 16], flags: 0, restorer: 0 };
}

/// `stack_t`.
#[repr(C)]
pub struct SignalStack {
    pub start: *mut c_void,
    pub flags: c_int,
    pub size: usize,
}

/// A `struct sockaddr_un` whose name the kernel has chosen.
#[repr(C)]
pub struct AbstractAddress {
    pub family: u16,
    pub zero: u8,
    pub name: crate::SocketName,
}

#[link(name = "c")]
unsafe extern "C" {
    pub fn __errno_location() -> *mut c_int;
    /// UCX, sanitizers and the JVM's `libjsig` replace `sigaction`, and keep some changes from the kernel.
    pub fn __sigaction(signal: c_int, new: *const Action, old: *mut Action) -> c_int;
    pub fn munmap(start: *mut c_void, size: usize) -> c_int;
    pub fn syscall(number: c_long, ...) -> c_long;
}
