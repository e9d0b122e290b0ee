//! An ELF object as the dynamic loader has laid it out in this process. Nothing here reads a file or needs the table
//! of local symbols, so stripped libraries are served too.

use core::ffi::{CStr, c_char, c_int, c_void};
use core::ops::Range;
use core::slice;
use core::sync::atomic::{AtomicUsize, Ordering};

use crate::c::{self, LoadedObject, Segment};

const PT_LOAD: u32 = 1;
const PT_DYNAMIC: u32 = 2;
const PT_GNU_EH_FRAME: u32 = 0x6474_e550;
const PT_GNU_RELRO: u32 = 0x6474_e552;
const PF_X: u32 = 1;
const PF_W: u32 = 2;

const DT_PLTRELSZ: usize = 2;
const DT_STRTAB: usize = 5;
const DT_SYMTAB: usize = 6;
const DT_RELA: usize = 7;
const DT_RELASZ: usize = 8;
const DT_JMPREL: usize = 23;

/// The relocations that fill a slot of the global offset table: `GLOB_DAT` and `JUMP_SLOT`.
const IMPORTS: [u32; 2] = if cfg!(target_arch = "aarch64") { [1025, 1026] } else { [6, 7] };
const SYMBOL_SIZE: usize = 24;

/// `Elf64_Rela`.
#[repr(C)]
struct Relocation {
    address: usize,
    kind: u32,
    symbol: u32,
    addend: isize,
}

/// It must stay loaded while this is in use, as an MPI library and its dependencies do.
#[derive(Clone, Copy)]
pub struct Object {
    base: usize,
    name: *const c_char,
    segments: &'static [Segment],
}

impl Object {
    /// The loader's lock is not held between the items, so the caller may use `dlopen`.
    pub fn all() -> impl Iterator<Item = Self> {
        (0..).map_while(Self::nth)
    }

    pub fn containing(code: usize) -> Option<Self> {
        Self::all().find(|object| object.has_code_at(code))
    }

    fn nth(index: usize) -> Option<Self> {
        type Search = (usize, Option<Object>);
        unsafe extern "C" fn visit(loaded: &LoadedObject, _: usize, search: *mut c_void) -> c_int {
            // SAFETY: this is the pointer that `nth` has passed.
            let (to_skip, found) = unsafe { &mut *search.cast::<Search>() };
            if *to_skip > 0 {
                *to_skip -= 1;
                return 0;
            }
            // SAFETY: the loader keeps the headers for as long as the object is loaded.
            let segments = unsafe { slice::from_raw_parts(loaded.segments, loaded.segment_count.into()) };
            *found = Some(Object { base: loaded.base, name: loaded.name, segments });
            1
        }
        let mut search: Search = (index, None);
        // SAFETY: `visit` expects this data, which outlives the call.
        unsafe { c::dl_iterate_phdr(visit, (&raw mut search).cast()) };
        search.1
    }

    pub fn name(&self) -> &CStr {
        // SAFETY: the loader gives every object a name, if only an empty one.
        unsafe { CStr::from_ptr(self.name) }
    }

    pub fn has_code_at(&self, address: usize) -> bool {
        self.segments(PT_LOAD, PF_X).any(|segment| self.span(segment).contains(&address))
    }

    /// The initialised variables and the tables of pointers, one slice for each segment.
    pub fn data(&self) -> impl Iterator<Item = &'static [AtomicUsize]> {
        self.segments(PT_LOAD, PF_W).map(|segment| {
            let span = self.span(segment);
            let start = span.start.next_multiple_of(size_of::<usize>());
            // SAFETY: the range is mapped and aligned.
            unsafe { slice::from_raw_parts(start as *const _, span.end.saturating_sub(start) / size_of::<usize>()) }
        })
    }

    /// The slots through which the object calls the function `name`.
    pub fn import_slots(&self, name: &CStr) -> impl Iterator<Item = &'static AtomicUsize> {
        let tables = self.table(DT_SYMTAB).zip(self.table(DT_STRTAB));
        let relocations = self.relocations(DT_RELA, DT_RELASZ).iter().chain(self.relocations(DT_JMPREL, DT_PLTRELSZ));
        relocations.filter(|relocation| IMPORTS.contains(&relocation.kind)).filter_map(move |relocation| {
            let (symbols, strings) = tables?;
            // SAFETY: the loader has followed the same indices. A symbol begins with the offset of its name.
            unsafe {
                let offset = *((symbols + relocation.symbol as usize * SYMBOL_SIZE) as *const u32);
                let is_wanted = CStr::from_ptr((strings + offset as usize) as *const c_char) == name;
                is_wanted.then(|| &*((self.base + relocation.address) as *const AtomicUsize))
            }
        })
    }

    /// Overwrites one of the object's function pointers, even where the loader has made it read-only.
    ///
    /// # Safety
    ///
    /// `function` must be fit to be called in place of the one that `slot` holds.
    pub unsafe fn replace(&self, slot: &AtomicUsize, function: *const ()) -> bool {
        let page_size = c::getpagesize() as usize;
        let page_of = |address: usize| address & !(page_size - 1);
        let page = page_of(slot.as_ptr() as usize);
        let is_protected = self.segments(PT_GNU_RELRO, 0).any(|segment| {
            let start = self.base + segment.address;
            (page_of(start)..page_of(start + segment.memory_size)).contains(&page)
        });
        // SAFETY: the page stays readable, and ends with the protection that the loader gave it.
        let allow = |access| !is_protected || unsafe { c::mprotect(page as *mut c_void, page_size, access) } == 0;
        if !allow(c::PROT_READ | c::PROT_WRITE) {
            return false;
        }
        slot.store(function as usize, Ordering::Release);
        allow(c::PROT_READ);
        true
    }

    /// Where the function that holds `address` begins, by the sorted index that unwinders use.
    pub fn function_around(&self, address: usize) -> Option<usize> {
        /// Version 1, a 32-bit pointer and count, and entries of two 32-bit offsets. Every linker writes these.
        const USUAL_FORMAT: [u8; 4] = [1, 0x1b, 0x03, 0x3b];
        let header = self.span(self.segments(PT_GNU_EH_FRAME, 0).next()?);
        // SAFETY: the segment is mapped, and aligned to four bytes.
        let words = unsafe { slice::from_raw_parts(header.start as *const i32, header.len() / 4) };
        let [format, _, count, entries @ ..] = words else { return None };
        let entries = entries.as_chunks::<2>().0.get(..*count as usize)?;
        let start = |entry: &[i32; 2]| header.start.wrapping_add_signed(entry[0] as isize);
        let index = entries.partition_point(|entry| start(entry) <= address).checked_sub(1)?;
        entries.get(index).map(start).filter(|_| format.to_ne_bytes() == USUAL_FORMAT)
    }

    fn segments(&self, kind: u32, flags: u32) -> impl Iterator<Item = &'static Segment> {
        self.segments.iter().filter(move |segment| segment.kind == kind && segment.flags & flags == flags)
    }

    /// The part of a segment that comes from the file.
    fn span(&self, segment: &Segment) -> Range<usize> {
        self.base + segment.address..self.base + segment.address + segment.file_size
    }

    fn dynamic(&self, tag: usize) -> Option<usize> {
        let span = self.span(self.segments(PT_DYNAMIC, 0).next()?);
        // SAFETY: the segment is a mapped array of pairs of words.
        let entries = unsafe { slice::from_raw_parts(span.start as *const [usize; 2], span.len() / 16) };
        entries.iter().find(|entry| entry[0] == tag).map(|entry| entry[1])
    }

    /// glibc adds the base to these entries, unless the segment is read-only.
    fn table(&self, tag: usize) -> Option<usize> {
        self.dynamic(tag).map(|address| if address < self.base { self.base + address } else { address })
    }

    fn relocations(&self, table: usize, size: usize) -> &'static [Relocation] {
        let Some((address, size)) = self.table(table).zip(self.dynamic(size)) else { return &[] };
        // SAFETY: the loader has read the same table.
        unsafe { slice::from_raw_parts(address as *const Relocation, size / size_of::<Relocation>()) }
    }
}
