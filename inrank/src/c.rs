//! What the library uses of libc. The values are the same on x86-64 and aarch64, and glibc 2.17 has every function.

use core::ffi::{c_char, c_int, c_long, c_uint, c_void};

pub const PROT_READ: c_int = 1;
pub const PROT_WRITE: c_int = 2;
pub const PROT_EXEC: c_int = 4;
const MAP_SHARED: c_int = 1;
pub const MADV_DONTDUMP: c_int = 16;
pub const CLOCK_MONOTONIC: c_int = 1;
pub const PATH_MAX: usize = 4096;
pub const RTLD_LAZY: c_int = 1;
pub const RTLD_NOLOAD: c_int = 4;

/// The beginning of `struct dl_phdr_info`.
#[repr(C)]
pub struct LoadedObject {
    pub base: usize,
    pub name: *const c_char,
    pub segments: *const Segment,
    pub segment_count: u16,
}

/// `Elf64_Phdr`.
#[repr(C)]
pub struct Segment {
    pub kind: u32,
    pub flags: u32,
    pub offset: usize,
    pub address: usize,
    pub physical_address: usize,
    pub file_size: usize,
    pub memory_size: usize,
    pub alignment: usize,
}

pub type Visitor = unsafe extern "C" fn(&LoadedObject, usize, *mut c_void) -> c_int;

#[link(name = "c")]
unsafe extern "C" {
    pub safe fn abort() -> !;
    pub safe fn getpagesize() -> c_int;
    pub safe fn malloc(size: usize) -> *mut c_void;
    pub safe fn sched_yield() -> c_int;
    pub fn clock_gettime(clock: c_int, time: &mut [c_long; 2]) -> c_int;
    pub fn dl_iterate_phdr(visit: Visitor, data: *mut c_void) -> c_int;
    pub fn free(memory: *mut c_void);
    pub fn getenv(name: *const c_char) -> *const c_char;
    pub fn madvise(at: *mut c_void, size: usize, advice: c_int) -> c_int;
    pub fn mmap(at: *mut c_void, size: usize, access: c_int, flags: c_int, fd: c_int, offset: c_long) -> *mut c_void;
    pub fn mprotect(at: *mut c_void, size: usize, access: c_int) -> c_int;
    pub fn realpath(path: *const c_char, resolved: *mut c_char) -> *mut c_char;
    fn syscall(number: c_long, ...) -> c_long;
    pub fn unsetenv(name: *const c_char) -> c_int;
}

#[link(name = "dl")]
unsafe extern "C" {
    pub fn dlerror() -> *const c_char;
    pub fn dlopen(path: *const c_char, flags: c_int) -> *mut c_void;
    pub fn dlsym(handle: *mut c_void, name: *const c_char) -> *mut c_void;
}

#[link(name = "pthread")]
unsafe extern "C" {
    pub fn pthread_key_create(key: *mut c_uint, destructor: extern "C" fn(*mut c_void)) -> c_int;
    pub fn pthread_getspecific(key: c_uint) -> *mut c_void;
    pub fn pthread_setspecific(key: c_uint, value: *const c_void) -> c_int;
}

/// Maps a part of a file for reading and writing, for good.
pub fn map_shared(fd: c_int, offset: c_long, size: usize) -> Option<*mut c_void> {
    // SAFETY: this makes a new mapping, and touches no other.
    let address = unsafe { mmap(core::ptr::null_mut(), size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, offset) };
    (address as isize != -1).then_some(address)
}

pub fn thread_id() -> u32 {
    const GETTID: c_long = if cfg!(target_arch = "aarch64") { 178 } else { 186 };
    // SAFETY: the call has no arguments and no effect.
    unsafe { syscall(GETTID) as u32 }
}

/// Whether this process can read the byte at `address`. That is not so for the memory of a GPU.
#[cold]
pub fn can_read(address: u64) -> bool {
    const PROCESS_VM_READV: c_long = if cfg!(target_arch = "aarch64") { 270 } else { 310 };
    let mut byte = 0u8;
    let (local, remote, one) = ([&raw mut byte as u64, 1], [address, 1], 1u64);
    // SAFETY: each array has the layout of `struct iovec`, and the kernel writes only our byte.
    unsafe {
        syscall(PROCESS_VM_READV, u64::from(thread_id()), &raw const local, one, &raw const remote, one, 0u64) == 1
    }
}
