//! The dynamic loader's list of what a process has loaded, read from that process's memory as a debugger reads it.
//!
//! No file is opened, so this also works in a container. The memory is a user's, so every walk has a bound.

use std::collections::HashMap;
use std::ffi::OsString;
use std::fs;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::PathBuf;

use memchr::memmem;
use object::elf::{self, gnu_hash};
use rankrun_protocol::Pid;

use crate::sys::proc::{self, Memory};

const MOST_OBJECTS: usize = 2000;
const MOST_ENTRIES: u64 = 1000;
const MOST_VARIABLES: u64 = 10_000;
const LONGEST_STRING: u64 = 4096;
const MOST_STRING_BYTES: u64 = 16 << 20;
const PROGRAM_HEADER_SIZE: u64 = 56;
const SYMBOL_SIZE: u64 = 24;

pub struct LinkMap {
    memory: Memory,
    objects: Vec<Object>,
}

struct Object {
    /// The address of its `struct link_map`, which is also its handle.
    handle: u64,
    /// Empty for the program itself.
    path: PathBuf,
}

impl LinkMap {
    /// `None` for a static program, and for one that runs under valgrind, whose own static program the kernel shows.
    pub fn read(pid: Pid) -> Option<Self> {
        let mut map = Self { memory: Memory::new(Memory::open(pid).ok()?), objects: Vec::new() };
        let debug = map.program_dynamic_section(pid).and_then(|section| map.entry(section, elf::DT_DEBUG.0 as u64))?;
        // `struct r_debug` has the list's head second. A `link_map` has base, name, dynamic section and next.
        let mut handle = map.word(debug, 1)?;
        while handle != 0 && map.objects.len() < MOST_OBJECTS {
            let path = map.word(handle, 1).and_then(|name| map.string(name))?;
            map.objects.push(Object { handle, path: OsString::from_vec(path).into() });
            handle = map.word(handle, 3)?;
        }
        Some(map)
    }

    /// Call after the process has run.
    pub fn forget_cached_memory(&mut self) {
        self.memory.forget_cached_pages();
    }

    pub fn has_mpi(&self) -> bool {
        self.objects.iter().any(Object::is_mpi)
    }

    /// Our library is opened through a descriptor, and a process loses it at an `exec`.
    pub fn has_our_library(&mut self) -> bool {
        let handles: Vec<_> =
            self.objects.iter().filter(|it| it.path.starts_with("/proc")).map(|it| it.handle).collect();
        handles.into_iter().any(|handle| self.symbol_in(handle, rankrun_inrank::ENTRY).is_some())
    }

    /// Whether anything but the MPI library names `MPI_Comm_spawn`, in C or in Fortran.
    pub fn mentions_spawn(&mut self) -> bool {
        let handles: Vec<_> = self.objects.iter().filter(|it| !it.is_mpi()).map(|object| object.handle).collect();
        let mut strings = handles.into_iter().filter_map(|handle| self.strings(handle));
        strings.any(|strings| memmem::find(&strings, b"omm_spawn").is_some())
    }

    /// Here and below, `library` is the beginning of a file name.
    pub fn path_of(&self, library: &str) -> Option<PathBuf> {
        self.objects.iter().find(|object| object.is_named(library)).map(|object| object.path.clone())
    }

    /// The variables as they are now, which `/proc` does not show.
    pub fn environment(&mut self) -> Option<HashMap<String, String>> {
        // A program that uses `environ` itself holds the only live copy.
        let own = self.symbol_in(self.objects.first()?.handle, "__environ");
        let array = own.or_else(|| self.symbol("libc.so.6", "__environ")).and_then(|pointer| self.word(pointer, 0))?;
        let mut variables = HashMap::new();
        for index in 0..MOST_VARIABLES {
            let entry = self.word(array, index)?;
            if entry == 0 {
                return Some(variables);
            }
            let entry = self.string(entry)?;
            if let Some((name, value)) = String::from_utf8_lossy(&entry).split_once('=') {
                variables.insert(name.to_owned(), value.to_owned());
            }
        }
        None
    }

    /// The string to which the pointer at `index` in the library's exported `array` leads.
    pub fn string_in(&mut self, library: &str, array: &str, index: u64) -> Option<OsString> {
        let pointer = self.symbol(library, array).and_then(|array| self.word(array, index))?;
        self.string(pointer).map(OsString::from_vec)
    }

    /// The address of a function or variable that the library exports.
    pub fn symbol(&mut self, library: &str, name: &str) -> Option<u64> {
        let handle = self.objects.iter().find(|object| object.is_named(library))?.handle;
        self.symbol_in(handle, name)
    }

    /// The same for a handle that `dlopen` has returned.
    pub fn symbol_in(&mut self, handle: u64, name: &str) -> Option<u64> {
        let hashes = self.table(handle, elf::DT_GNU_HASH.0 as u64)?;
        let symbols = self.table(handle, elf::DT_SYMTAB.0 as u64)?;
        let strings = self.table(handle, elf::DT_STRTAB.0 as u64)?;
        // The hash table has four counts, a filter, the first symbol of each bucket, and a hash for each symbol.
        let (bucket_count, first_symbol) = (self.half_word(hashes, 0)?, self.half_word(hashes, 1)?);
        let buckets = hashes.checked_add(16 + 8 * self.half_word(hashes, 2)?)?;
        let first = self.half_word(buckets, u64::from(gnu_hash(name.as_bytes())).checked_rem(bucket_count)?)?;
        for index in first..first + MOST_ENTRIES {
            let hash = self.half_word(buckets, bucket_count + index.checked_sub(first_symbol)?)?;
            let symbol = symbols.checked_add(index * SYMBOL_SIZE)?;
            let symbol_name = strings.checked_add(self.half_word(symbol, 0)?)?;
            if self.string(symbol_name)? == name.as_bytes() {
                return self.word(handle, 0)?.checked_add(self.word(symbol, 1)?);
            }
            if hash & 1 == 1 {
                break;
            }
        }
        None
    }

    fn program_dynamic_section(&mut self, pid: Pid) -> Option<u64> {
        let [headers, count] = auxiliary_values(pid, [libc::AT_PHDR, libc::AT_PHNUM]);
        let (headers, count) = (headers?, count?.min(MOST_ENTRIES));
        let mut address_of = |kind: u32| {
            let mut all = (0..count).map(|index| headers.wrapping_add(index * PROGRAM_HEADER_SIZE));
            let header = all.find(|&header| self.half_word(header, 0) == Some(kind.into()))?;
            self.word(header, 2)
        };
        let base = headers.checked_sub(address_of(libc::PT_PHDR)?)?;
        base.checked_add(address_of(libc::PT_DYNAMIC)?)
    }

    fn entry(&mut self, section: u64, tag: u64) -> Option<u64> {
        for index in 0..MOST_ENTRIES {
            match self.word(section, 2 * index)? {
                0 => break,
                found if found == tag => return self.word(section, 2 * index + 1),
                _ => {}
            }
        }
        None
    }

    /// glibc adds the base to the entries for tables, unless the section is read-only.
    fn table(&mut self, handle: u64, tag: u64) -> Option<u64> {
        let (base, section) = (self.word(handle, 0)?, self.word(handle, 2)?);
        let address = self.entry(section, tag)?;
        if address < base { base.checked_add(address) } else { Some(address) }
    }

    /// The names of all that the object imports and exports.
    fn strings(&mut self, handle: u64) -> Option<Vec<u8>> {
        let (address, section) = (self.table(handle, elf::DT_STRTAB.0 as u64)?, self.word(handle, 2)?);
        let size = self.entry(section, elf::DT_STRSZ.0 as u64)?;
        self.memory.bytes(address, size.min(MOST_STRING_BYTES) as usize)
    }

    fn word(&mut self, array: u64, index: u64) -> Option<u64> {
        self.memory.word(array.checked_add(8 * index)?)
    }

    fn half_word(&mut self, array: u64, index: u64) -> Option<u64> {
        self.memory.array(array.checked_add(4 * index)?).map(|bytes| u32::from_ne_bytes(bytes).into())
    }

    /// A longer string is cut.
    fn string(&mut self, address: u64) -> Option<Vec<u8>> {
        let mut string = Vec::new();
        for offset in 0..LONGEST_STRING {
            match self.memory.array(address.checked_add(offset)?)? {
                [0] => break,
                [byte] => string.push(byte),
            }
        }
        Some(string)
    }
}

/// What the kernel has told the process at its start, under each of these keys.
pub fn auxiliary_values<const N: usize>(pid: Pid, keys: [u64; N]) -> [Option<u64>; N] {
    let vector = fs::read(proc::path(pid, "auxv")).unwrap_or_default();
    let words: Vec<_> = vector.as_chunks().0.iter().map(|word| u64::from_ne_bytes(*word)).collect();
    keys.map(|key| words.as_chunks().0.iter().find(|[found, _]| *found == key).map(|[_, value]| *value))
}

impl Object {
    fn is_mpi(&self) -> bool {
        self.is_named("libmpi")
    }

    fn is_named(&self, prefix: &str) -> bool {
        self.path.file_name().is_some_and(|name| name.as_bytes().starts_with(prefix.as_bytes()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_function_is_found_where_the_loader_has_put_it() {
        let mut own = LinkMap::read(Pid::this()).unwrap();
        assert_eq!(own.symbol("libc.so.6", "syscall"), Some(libc::syscall as *const () as u64));
        assert_eq!(own.symbol("libc.so.6", "syscal"), None);
        assert_eq!(own.environment().unwrap().get("PATH"), std::env::var("PATH").ok().as_ref());
        assert!(!own.has_mpi() && !own.mentions_spawn());
    }
}
