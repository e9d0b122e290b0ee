//! Converts our values to those of `libpmix`, and back.

use std::ffi::{CStr, CString, c_char};

use super::abi::{self, kind};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Value {
    Flag(bool),
    U16(u16),
    U32(u32),
    Size(usize),
    Rank(u32),
    Process(Name),
    Processes(Vec<Name>),
    Text(Vec<u8>),
    Bytes(Vec<u8>),
    /// Bytes that are copied to memory from `malloc`, because `libpmix` frees them.
    Allocated(Vec<u8>),
    List(Infos),
    /// Of a type that we do not read.
    Other,
}

pub type Infos = Vec<(String, Value)>;

/// A process as PMIx names it. No rank means all of the namespace.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Name {
    pub namespace: String,
    pub rank: Option<u32>,
}

impl Value {
    pub fn text(text: impl AsRef<[u8]>) -> Self {
        Self::Text(text.as_ref().to_vec())
    }
}

impl Name {
    pub(super) fn to_c(&self) -> abi::Proc {
        abi::Proc { namespace: abi::fixed(self.namespace.as_bytes()), rank: self.rank.unwrap_or(u32::MAX - 1) }
    }

    pub(super) fn from_c(proc: &abi::Proc) -> Self {
        Self { namespace: unfixed(&proc.namespace), rank: (proc.rank < abi::FIRST_WILDCARD).then_some(proc.rank) }
    }
}

/// Owns what the C form of values points to. All of it is on the heap, and stays put as the arena grows.
#[derive(Default)]
pub(super) struct Arena {
    buffers: Vec<Vec<u8>>,
    procs: Vec<Vec<abi::Proc>>,
    lists: Vec<Vec<abi::Info>>,
    arrays: Vec<Vec<abi::DataArray>>,
}

impl Arena {
    /// Returns the start of an array as long as `infos`.
    pub fn infos(&mut self, infos: Infos) -> *const abi::Info {
        let to_c = |(key, value): (String, Value)| abi::Info {
            key: abi::fixed(key.as_bytes()),
            flags: 0,
            value: self.value(value),
        };
        let list = infos.into_iter().map(to_c).collect();
        keep(&mut self.lists, list)
    }

    pub fn value(&mut self, value: Value) -> abi::Value {
        let mut data = abi::Data { whole: [0; 3] };
        let kind = match &value {
            Value::Flag(_) => kind::BOOL,
            Value::U16(_) => kind::UINT16,
            Value::U32(_) => kind::UINT32,
            Value::Size(_) => kind::SIZE,
            Value::Rank(_) => kind::RANK,
            Value::Process(_) => kind::PROC,
            Value::Processes(_) | Value::List(_) => kind::DATA_ARRAY,
            Value::Text(_) => kind::STRING,
            Value::Bytes(_) | Value::Allocated(_) => kind::BYTE_OBJECT,
            Value::Other => 0,
        };
        match value {
            Value::Flag(flag) => data.byte = flag.into(),
            Value::U16(number) => data.u16 = number,
            Value::U32(number) | Value::Rank(number) => data.u32 = number,
            Value::Size(size) => data.size = size,
            Value::Process(name) => data.proc = keep(&mut self.procs, vec![name.to_c()]),
            Value::Processes(names) => {
                let start = keep(&mut self.procs, names.iter().map(Name::to_c).collect()).cast();
                let array = abi::DataArray { kind: kind::PROC, length: names.len(), start };
                data.array = keep(&mut self.arrays, vec![array]);
            }
            Value::Text(text) => {
                let text = CString::new(text).unwrap_or_default().into_bytes_with_nul();
                data.string = keep(&mut self.buffers, text).cast();
            }
            Value::Bytes(bytes) => {
                data.bytes = abi::ByteObject { length: bytes.len(), start: keep(&mut self.buffers, bytes) };
            }
            Value::Allocated(bytes) => data.bytes = allocate(&bytes),
            Value::List(infos) => {
                let array = abi::DataArray { kind: kind::INFO, length: infos.len(), start: self.infos(infos).cast() };
                data.array = keep(&mut self.arrays, vec![array]);
            }
            Value::Other => {}
        }
        abi::Value { kind, data }
    }
}

fn allocate(bytes: &[u8]) -> abi::ByteObject {
    // SAFETY: the copy fills a new allocation of its length, if there is one.
    unsafe {
        let start = libc::malloc(bytes.len()).cast::<u8>();
        let length = if start.is_null() { 0 } else { bytes.len() };
        start.copy_from_nonoverlapping(bytes.as_ptr(), length);
        abi::ByteObject { start, length }
    }
}

/// The pointer is taken as mutable, because `libpmix` writes to some of what it is given.
fn keep<T>(store: &mut Vec<Vec<T>>, mut items: Vec<T>) -> *const T {
    let start = items.as_mut_ptr();
    store.push(items);
    start
}

/// # Safety
/// `start` is null, or points to `length` values that last for `'a`.
pub(super) unsafe fn slice<'a, T>(start: *const T, length: usize) -> &'a [T] {
    // SAFETY: the caller's promise.
    if start.is_null() { &[] } else { unsafe { std::slice::from_raw_parts(start, length) } }
}

/// # Safety
/// `start` is null or a C string.
pub(super) unsafe fn string(start: *const c_char) -> Vec<u8> {
    // SAFETY: the caller's promise.
    if start.is_null() { Vec::new() } else { unsafe { CStr::from_ptr(start) }.to_bytes().to_vec() }
}

/// # Safety
/// `start` is null, or points to C strings that a null pointer follows.
pub(super) unsafe fn strings(start: abi::Strings) -> Vec<Vec<u8>> {
    if start.is_null() {
        return Vec::new();
    }
    // SAFETY: the caller's promise; nothing is read past the null pointer.
    unsafe {
        (0..).map(|index| *start.add(index)).take_while(|item| !item.is_null()).map(|item| string(item)).collect()
    }
}

/// # Safety
/// As for [`slice`], and each value holds what its type says.
pub(super) unsafe fn infos(start: *const abi::Info, length: usize) -> Infos {
    // SAFETY: the caller's promise; each arm reads the member that the type names.
    unsafe {
        let from_c = |abi::Value { kind, data }: &abi::Value| match *kind {
            kind::BOOL => Value::Flag(data.byte != 0),
            kind::PERSISTENCE => Value::U32(data.byte.into()),
            kind::INT | kind::INT32 | kind::UINT32 => Value::U32(data.u32),
            kind::STRING => Value::Text(string(data.string)),
            kind::BYTE_OBJECT => Value::Bytes(slice(data.bytes.start, data.bytes.length).to_vec()),
            _ => Value::Other,
        };
        slice(start, length).iter().map(|info| (unfixed(&info.key), from_c(&info.value))).collect()
    }
}

fn unfixed(buffer: &[u8]) -> String {
    CStr::from_bytes_until_nul(buffer).unwrap_or_default().to_string_lossy().into()
}
