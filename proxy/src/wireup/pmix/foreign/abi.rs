//! The layouts and numbers of `pmix_common.h` and `pmix_server.h`, which hold from PMIx 3 on.

use std::ffi::{c_char, c_int, c_void};

pub type Status = c_int;
pub const SUCCESS: Status = 0;
pub const ERROR: Status = -1;
pub const NOT_FOUND: Status = -46;
pub const NOT_SUPPORTED: Status = -47;
/// Done already, so no callback follows.
pub const SUCCEEDED_AT_ONCE: Status = -157;

/// Ranks from here up are wildcards of one kind or another.
pub const FIRST_WILDCARD: u32 = u32::MAX - 50;

pub mod kind {
    pub const BOOL: u16 = 1;
    pub const STRING: u16 = 3;
    pub const SIZE: u16 = 4;
    pub const INT: u16 = 6;
    pub const INT32: u16 = 9;
    pub const UINT16: u16 = 13;
    pub const UINT32: u16 = 14;
    pub const PROC: u16 = 22;
    pub const INFO: u16 = 24;
    pub const BYTE_OBJECT: u16 = 27;
    pub const PERSISTENCE: u16 = 30;
    pub const DATA_ARRAY: u16 = 39;
    pub const RANK: u16 = 40;
}

pub type Namespace = [u8; 256];
pub type Key = [u8; 512];

#[repr(C)]
pub struct Proc {
    pub namespace: Namespace,
    pub rank: u32,
}

#[repr(C)]
pub struct Value {
    pub kind: u16,
    pub data: Data,
}

#[repr(C)]
pub union Data {
    pub byte: u8,
    pub u16: u16,
    pub u32: u32,
    pub size: usize,
    pub string: *const c_char,
    pub bytes: ByteObject,
    pub proc: *const Proc,
    pub array: *const DataArray,
    /// The largest member is `pmix_envar_t`.
    pub whole: [usize; 3],
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct ByteObject {
    pub start: *const u8,
    pub length: usize,
}

#[repr(C)]
pub struct DataArray {
    pub kind: u16,
    pub length: usize,
    pub start: *const c_void,
}

#[repr(C)]
pub struct Info {
    pub key: Key,
    pub flags: u32,
    pub value: Value,
}

#[repr(C)]
pub struct Published {
    pub publisher: Proc,
    pub key: Key,
    pub value: Value,
}

#[repr(C)]
pub struct App {
    pub command: *const c_char,
    pub argv: Strings,
    pub env: Strings,
    pub directory: *const c_char,
    pub count: c_int,
    pub info: *const Info,
    pub info_length: usize,
}

/// Ends with a null pointer.
pub type Strings = *const *const c_char;
pub type Context = *mut c_void;

pub type ReleaseFn = unsafe extern "C" fn(Context);
pub type DoneFn = unsafe extern "C" fn(Status, Context);
pub type DataFn = unsafe extern "C" fn(Status, *const u8, usize, Context, Option<ReleaseFn>, Context);
pub type InfoFn = unsafe extern "C" fn(Status, *const Info, usize, Context, Option<ReleaseFn>, Context);
pub type FoundFn = unsafe extern "C" fn(Status, *const Published, usize, Context);
pub type SpawnedFn = unsafe extern "C" fn(Status, *const u8, Context);
pub type OwnDataFn = unsafe extern "C" fn(Status, *const u8, usize, Context);

/// `pmix_server_module_t`: the host's functions, in the header's order, with null for those it lacks.
/// Each release appends some, and `libpmix` copies as many as it knows.
pub type Module = [*const (); 64];

/// A C string in a buffer of fixed size, cut short if it has to be.
pub fn fixed<const N: usize>(text: &[u8]) -> [u8; N] {
    let mut buffer = [0; N];
    let length = text.len().min(N - 1);
    buffer[..length].copy_from_slice(&text[..length]);
    buffer
}
