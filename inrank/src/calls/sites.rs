//! The places from which a rank calls MPI. Each gets a small number at its first call, and is described in terms that
//! stay true when the rank has ended: a file and an address in it, or a line of a script.

use core::ffi::CStr;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicBool, AtomicU8, AtomicU32, AtomicU64};

use super::Call;
use crate::c;
use crate::object::Object;

pub const MAX_SITES: usize = 4096;
const TEXT_SIZE: usize = 1 << 18;
const BUCKETS: usize = 2 * MAX_SITES;

/// A hash table from keys to sites, which only the rank needs. A key is never zero.
static INDEX: [(AtomicU64, AtomicU32); BUCKETS] = [const { (AtomicU64::new(0), AtomicU32::new(0)) }; BUCKETS];
static IS_ADDING: AtomicBool = AtomicBool::new(false);

/// One function called from one place. It means something only within its rank, and is below [`MAX_SITES`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SiteId(pub u32);

impl SiteId {
    /// Stands for all the sites that came when the table was full.
    pub const UNKNOWN: Self = Self(0);
}

#[repr(C)]
pub struct Sites {
    /// The highest id that has been given out.
    last: AtomicU32,
    text_length: AtomicU32,
    entries: [Entry; MAX_SITES],
    /// Names, each ended by a NUL. The one at offset zero is empty.
    text: [AtomicU8; TEXT_SIZE],
}

#[repr(C)]
struct Entry {
    call: AtomicU32,
    file: AtomicU32,
    /// Zero unless the site is in a script.
    function: AtomicU32,
    /// The address or the line.
    position: AtomicU64,
}

pub enum Place<T> {
    /// `file` is empty for the program itself. The address is the file's own, and lies within the call instruction.
    Code {
        file: T,
        address: u64,
    },
    Script {
        file: T,
        function: T,
        line: u32,
    },
}

/// The bytes of a name in the records.
#[derive(Clone)]
pub struct Text<'a>(core::slice::Iter<'a, AtomicU8>);

impl Iterator for Text<'_> {
    type Item = u8;

    fn next(&mut self) -> Option<u8> {
        self.0.next().map(|byte| byte.load(Relaxed)).filter(|&byte| byte != 0)
    }
}

impl Sites {
    /// Every site so far, beginning with [`SiteId::UNKNOWN`].
    pub fn ids(&self) -> impl Iterator<Item = SiteId> + use<> {
        (0..=self.last.load(Acquire).min(MAX_SITES as u32 - 1)).map(SiteId)
    }

    pub fn get(&self, site: SiteId) -> Option<(Call, Place<Text<'_>>)> {
        let entry = self.entries.get(site.0 as usize).filter(|_| (1..=self.last.load(Acquire)).contains(&site.0))?;
        let (file, position) = (self.text_at(entry.file.load(Relaxed)), entry.position.load(Relaxed));
        let place = match entry.function.load(Relaxed) {
            0 => Place::Code { file, address: position },
            function => Place::Script { file, function: self.text_at(function), line: position as u32 },
        };
        Some((Call::from_index(entry.call.load(Relaxed) as u16)?, place))
    }

    #[inline]
    pub(super) fn of_code(&self, call: Call, return_address: usize) -> SiteId {
        // Addresses in user space leave the top bits free.
        let key = return_address as u64 ^ ((call as u64 + 1) << 52);
        find(key).unwrap_or_else(|| self.add_code(key, call, return_address - 1))
    }

    #[cold]
    fn add_code(&self, key: u64, call: Call, address: usize) -> SiteId {
        if self.is_full() {
            return SiteId::UNKNOWN;
        }
        // Code that was compiled at run time is in no file.
        let Some(object) = Object::containing(address) else {
            return self.add(key, call, Place::Code { file: b"[anonymous]", address: address as u64 });
        };
        let (mut file, mut buffer) = (object.name(), [0u8; c::PATH_MAX]);
        let is_relative = file.to_bytes().first().is_some_and(|&first| first != b'/');
        // SAFETY: the name is a C string, and the buffer has the size that the function demands.
        if is_relative && !unsafe { c::realpath(file.as_ptr(), buffer.as_mut_ptr().cast()) }.is_null() {
            file = CStr::from_bytes_until_nul(&buffer).unwrap_or(file);
        }
        self.add(key, call, Place::Code { file: file.to_bytes(), address: object.own_address(address) as u64 })
    }

    pub(super) fn is_full(&self) -> bool {
        self.last.load(Relaxed) as usize >= MAX_SITES - 1
    }

    pub(super) fn add(&self, key: u64, call: Call, place: Place<&[u8]>) -> SiteId {
        while IS_ADDING.swap(true, Acquire) {
            c::sched_yield();
        }
        // Another thread may have added it meanwhile.
        let site = find(key).or_else(|| self.append(key, call, place));
        IS_ADDING.store(false, Release);
        site.unwrap_or(SiteId::UNKNOWN)
    }

    fn append(&self, key: u64, call: Call, place: Place<&[u8]>) -> Option<SiteId> {
        let id = self.last.load(Relaxed).checked_add(1)?;
        let entry = self.entries.get(id as usize)?;
        let (file, function, position) = match place {
            Place::Code { file, address } => (file, &[][..], address),
            Place::Script { file, function, line } => (file, function, line.into()),
        };
        entry.call.store(call as u32, Relaxed);
        entry.file.store(self.intern(file)?, Relaxed);
        entry.function.store(self.intern(function)?, Relaxed);
        entry.position.store(position, Relaxed);
        self.last.store(id, Release);
        let (free_key, free_id) = buckets(key).find(|(key, _)| key.load(Relaxed) == 0)?;
        free_id.store(id, Relaxed);
        free_key.store(key, Release);
        Some(SiteId(id))
    }

    /// The offset of `name` in the text.
    fn intern(&self, name: &[u8]) -> Option<u32> {
        let used = self.text.get(..self.text_length.load(Relaxed).max(1) as usize)?;
        let mut offset = 0;
        for known in used.split_inclusive(|byte| byte.load(Relaxed) == 0) {
            if Text(known.iter()).eq(name.iter().copied()) {
                return Some(offset as u32);
            }
            offset += known.len();
        }
        for (place, &byte) in self.text.get(offset..=offset + name.len())?.iter().zip(name) {
            place.store(byte, Relaxed);
        }
        self.text_length.store((offset + name.len() + 1) as u32, Relaxed);
        Some(offset as u32)
    }

    fn text_at(&self, offset: u32) -> Text<'_> {
        let rest = self.text.get(offset as usize..).unwrap_or_default();
        Text(rest[..rest.len().min(c::PATH_MAX)].iter())
    }
}

/// The key of a line in the function whose code object is at `code`. No key of an address has the top bit.
pub(super) fn script_key(call: Call, code: usize, line: u32) -> u64 {
    (code as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15).wrapping_add(u64::from(line) << 16 | call as u64) | 1 << 63
}

#[inline]
pub(super) fn find(key: u64) -> Option<SiteId> {
    for (found, id) in buckets(key) {
        match found.load(Acquire) {
            0 => break,
            found if found == key => return Some(SiteId(id.load(Relaxed))),
            _ => {}
        }
    }
    None
}

#[inline]
fn buckets(key: u64) -> impl Iterator<Item = &'static (AtomicU64, AtomicU32)> {
    let first = (key.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 40) as usize;
    (0..BUCKETS).map(move |step| &INDEX[(first + step) % BUCKETS])
}
