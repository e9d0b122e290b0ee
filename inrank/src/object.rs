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
const DT_HASH: usize = 4;
const DT_STRTAB: usize = 5;
const DT_SYMTAB: usize = 6;
const DT_RELA: usize = 7;
const DT_RELASZ: usize = 8;
const DT_JMPREL: usize = 23;
const DT_GNU_HASH: usize = 0x6fff_fef5;

/// The relocations that fill a slot of the global offset table: `GLOB_DAT` and `JUMP_SLOT`.
const IMPORTS: [u32; 2] = if cfg!(target_arch = "aarch64") { [1025, 1026] } else { [6, 7] };
/// The relocation that puts a symbol's address in a variable.
const ABSOLUTE: u32 = if cfg!(target_arch = "aarch64") { 257 } else { 1 };
const STT_FUNC: u8 = 2;

/// `Elf64_Sym`.
#[repr(C)]
struct Symbol {
    name: u32,
    info: u8,
    other: u8,
    /// Zero if the object only refers to the symbol.
    section: u16,
    value: AtomicUsize,
    size: usize,
}

/// A function that an object defines for others.
pub struct Export {
    pub name: &'static CStr,
    base: usize,
    symbol: &'static Symbol,
}

impl Export {
    pub fn address(&self) -> usize {
        self.base.wrapping_add(self.symbol.value.load(Ordering::Relaxed))
    }

    /// From now on, the loader finds `function` under this name.
    ///
    /// # Safety
    ///
    /// Call it within [`Object::edit_exports`]. `function` must be fit to be called in place of the exported one.
    pub unsafe fn set_address(&self, function: usize) {
        self.symbol.value.store(function.wrapping_sub(self.base), Ordering::Release);
    }
}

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

impl PartialEq for Object {
    fn eq(&self, other: &Self) -> bool {
        self.segments.as_ptr() == other.segments.as_ptr()
    }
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

    /// From the start of the object's first executable segment to the end of its last.
    pub fn code(&self) -> Option<Range<usize>> {
        let spans = self.segments(PT_LOAD, PF_X).map(|segment| self.span(segment));
        spans.reduce(|all, span| all.start..span.end)
    }

    /// The address as the file has it, and as `nm` prints it.
    pub fn own_address(&self, address: usize) -> usize {
        address.wrapping_sub(self.base)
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

    /// The slots through which the object calls imported functions, each with the function's name.
    pub fn imports(&self) -> impl Iterator<Item = (&'static CStr, &'static AtomicUsize)> {
        self.slots(&IMPORTS, |_| true)
    }

    /// The slots through which the object calls the function `name` of another object.
    pub fn import_slots(&self, name: &CStr) -> impl Iterator<Item = &'static AtomicUsize> {
        // An MPICH may have 13,000 slots for its own symbols, and reading all their names takes a millisecond.
        self.slots(&IMPORTS, |symbol| symbol.section == 0).filter(move |(own, _)| *own == name).map(|(_, slot)| slot)
    }

    /// The variables that began as the address of an imported function, such as the entries of a table of functions.
    pub fn import_pointers(&self) -> impl Iterator<Item = (&'static CStr, &'static AtomicUsize)> {
        self.slots(&[ABSOLUTE], |_| true).filter(|(_, slot)| !self.has_code_at(slot.as_ptr() as usize))
    }

    pub fn exports(&self) -> impl Iterator<Item = Export> {
        let strings = self.table(DT_STRTAB);
        let symbols = self.symbols().unwrap_or_default().iter();
        symbols.filter(|symbol| symbol.section != 0 && symbol.info & 15 == STT_FUNC).filter_map(move |symbol| {
            // SAFETY: the loader compares the same string.
            let name = unsafe { CStr::from_ptr((strings? + symbol.name as usize) as *const c_char) };
            Some(Export { name, base: self.base, symbol })
        })
    }

    /// Makes the table of dynamic symbols writable while `edit` runs. Returns false if the system forbids that.
    pub fn edit_exports(&self, edit: impl FnOnce()) -> bool {
        let Some(table) = self.symbols().map(<[_]>::as_ptr_range) else { return false };
        let (start, end) = (table.start as usize, table.end as usize);
        let Some(segment) = self.segments(PT_LOAD, 0).find(|it| self.span(it).contains(&start)) else { return false };
        let access_if = |flag, access| if segment.flags & flag == 0 { 0 } else { access };
        let usual = c::PROT_READ | access_if(PF_W, c::PROT_WRITE) | access_if(PF_X, c::PROT_EXEC);
        let first_page = start & !(c::getpagesize() as usize - 1);
        // SAFETY: the pages lose no access meanwhile, and end with the protection that the loader gave them.
        let allow = |access| unsafe { c::mprotect(first_page as *mut c_void, end - first_page, access) } == 0;
        if !allow(usual | c::PROT_WRITE) {
            return false;
        }
        edit();
        allow(usual);
        true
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

    /// The slots that relocations of these kinds fill with a chosen symbol's address, each with the symbol's name.
    fn slots(
        &self,
        kinds: &'static [u32],
        is_chosen: fn(&Symbol) -> bool,
    ) -> impl Iterator<Item = (&'static CStr, &'static AtomicUsize)> {
        let symbols = self.table(DT_SYMTAB);
        let relocations = self.relocations(DT_RELA, DT_RELASZ).iter().chain(self.relocations(DT_JMPREL, DT_PLTRELSZ));
        let strings = self.table(DT_STRTAB);
        let is_wanted = move |it: &&Relocation| kinds.contains(&it.kind) && it.address.is_multiple_of(8);
        relocations.filter(is_wanted).filter_map(move |relocation| {
            // SAFETY: the loader has followed the same indices, and has written the slot.
            unsafe {
                let symbol = &*(symbols? as *const Symbol).add(relocation.symbol as usize);
                if !is_chosen(symbol) {
                    return None;
                }
                let name = CStr::from_ptr((strings? + symbol.name as usize) as *const c_char);
                Some((name, &*((self.base + relocation.address) as *const AtomicUsize)))
            }
        })
    }

    /// Only a hash table says how many dynamic symbols there are.
    fn symbols(&self) -> Option<&'static [Symbol]> {
        // SAFETY: the loader searches the same tables.
        let word = |table: usize, index: usize| unsafe { *(table as *const u32).add(index) } as usize;
        let count = match self.table(DT_GNU_HASH) {
            // It has four counts, a filter, the first symbol of each bucket, and a hash for each symbol from the first
            // that is defined. A hash is odd at the end of its bucket.
            Some(table) => {
                let (bucket_count, first_defined) = (word(table, 0), word(table, 1));
                let buckets = table + 16 + 8 * word(table, 2);
                let last_bucket = (0..bucket_count).map(|bucket| word(buckets, bucket)).max().filter(|&it| it > 0)?;
                (last_bucket..).find(|index| word(buckets, bucket_count + index - first_defined) & 1 == 1)? + 1
            }
            None => word(self.table(DT_HASH)?, 1),
        };
        // SAFETY: the table has that many entries.
        Some(unsafe { slice::from_raw_parts(self.table(DT_SYMTAB)? as *const Symbol, count) })
    }

    fn relocations(&self, table: usize, size: usize) -> &'static [Relocation] {
        let Some((address, size)) = self.table(table).zip(self.dynamic(size)) else { return &[] };
        // SAFETY: the loader has read the same table.
        unsafe { slice::from_raw_parts(address as *const Relocation, size / size_of::<Relocation>()) }
    }
}
