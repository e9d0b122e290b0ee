//! One program or library, shared by all the ranks that have it mapped.
//!
//! Files are reached through `/proc/PID`, so that a rank in a container, and a program that has
//! been rebuilt since it started, yield the file that is really running.

use std::cell::OnceCell;
use std::collections::HashMap;
use std::fs::File;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use framehop::{ExplicitModuleSectionInfo, Module, Unwinder as _};
use object::elf::{FileHeader64, PT_GNU_EH_FRAME, PT_LOAD};
use object::read::elf::{ElfFile64, FileHeader, ProgramHeader};
use object::{
    NativeEndian, Object, ObjectSection, ObjectSymbol, ObjectSymbolTable, ReadCache, ReadRef, RelocationTarget,
};
use rankrun_protocol::stack::Part;
use rankrun_protocol::symbol;

use crate::inspect::arch::Unwinder;
use crate::inspect::procfs::{Mapping, Memory};
use crate::sys::procfs::Tid;

/// The most that is copied from a rank's memory in place of a file that is gone.
const LARGEST_COPY: u64 = 64 << 20;

type Elf<'data> = ElfFile64<'data, NativeEndian, &'data ReadCache<&'data File>>;

/// Addresses here are the file's own, as `nm` prints them.
pub struct Image {
    pub name: String,
    pub part: Part,
    pub unwinder: Unwinder,
    file: Option<File>,
    segments: Vec<Segment>,
    imports: OnceCell<HashMap<u64, String>>,
}

struct Segment {
    in_file: Range<u64>,
    address: u64,
}

impl Image {
    pub fn load(tid: Tid, mapping: &Mapping, all: &[Mapping], memory: &Memory) -> Self {
        let file = open(tid, mapping);
        let tables = match &file {
            Some(file) => tables(&ReadCache::new(file)),
            None => tables(&copy_of_file(mapping, all, memory)[..]),
        };
        let (segments, sections) = tables.unwrap_or_default();
        let mut unwinder = Unwinder::new();
        let base = sections.base_svma;
        unwinder.add_module(Module::new(String::new(), base..u64::MAX, base, sections));
        let name = short_name(mapping.name());
        Self { part: symbol::part_of(&name), name, unwinder, file, segments, imports: OnceCell::new() }
    }

    /// The address of the byte at `offset` in the file.
    pub fn address_at(&self, offset: u64) -> Option<u64> {
        let segment = self.segments.iter().find(|segment| segment.in_file.contains(&offset))?;
        segment.address.checked_add(offset - segment.in_file.start)
    }

    /// A name for the file that holds for as long as this does.
    pub fn path(&self) -> Option<PathBuf> {
        Some(format!("/proc/self/fd/{}", self.file.as_ref()?.as_raw_fd()).into())
    }

    /// The function whose address the dynamic linker puts in `slot`.
    pub fn import(&self, slot: u64) -> Option<&str> {
        let imports = self.imports.get_or_init(|| with_elf(self.file.as_ref(), imports).unwrap_or_default());
        imports.get(&slot).map(String::as_str)
    }

    /// The addresses of exported variables.
    pub fn exports<const N: usize>(&self, names: [&str; N]) -> [Option<u64>; N] {
        let find = |elf: &Elf<'_>| {
            let named = |name| elf.dynamic_symbols().find(|symbol| symbol.name() == Ok(name) && symbol.is_definition());
            Some(names.map(|name| named(name).map(|symbol| symbol.address())))
        };
        with_elf(self.file.as_ref(), find).unwrap_or([None; N])
    }
}

/// Whether LeakSanitizer is in the process, alone or as a part of AddressSanitizer.
pub fn has_leak_checker(pid: Tid, mappings: &[Mapping]) -> bool {
    let is_library =
        |name: String| ["libasan", "liblsan", "libhwasan", "libclang_rt"].iter().any(|l| name.starts_with(l));
    let is_linked_in = |elf: &Elf<'_>| {
        let mut symbols = elf.dynamic_symbols().chain(elf.symbols());
        symbols.find(|symbol| symbol.name() == Ok("__lsan_do_leak_check")).map(drop)
    };
    mappings.iter().any(|mapping| mapping.executable && is_library(mapping.name()))
        || with_elf(File::open(format!("/proc/{pid}/exe")).ok().as_ref(), is_linked_in).is_some()
}

/// Every leak checker does, also one whose symbols are stripped.
pub fn replaces_malloc(pid: Tid, mappings: &[Mapping]) -> bool {
    let defines =
        |elf: &Elf<'_>| elf.dynamic_symbols().find(|it| it.is_definition() && it.name() == Ok("malloc")).map(drop);
    mappings.iter().any(|mapping| mapping.executable && mapping.name().starts_with("libtcmalloc"))
        || with_elf(File::open(format!("/proc/{pid}/exe")).ok().as_ref(), defines).is_some()
}

/// The offsets in a mapped file at which it has the exported functions of these names.
pub fn functions_in(tid: Tid, mapping: &Mapping, names: &[&str]) -> Vec<Range<u64>> {
    let find = |elf: &Elf<'_>| {
        // In one read: the cache would keep a piece of the file for each name.
        let strings = elf.section_by_name(".dynstr")?.data().ok()?;
        let named = elf.dynamic_symbols().filter(|symbol| {
            let name = strings.get(symbol.elf_symbol().st_name.get(NativeEndian) as usize..).unwrap_or_default();
            names.iter().any(|wanted| name.strip_prefix(wanted.as_bytes()).is_some_and(|rest| rest.starts_with(&[0])))
        });
        let in_file = named.filter_map(|symbol| {
            let section = elf.section_by_index(symbol.section_index()?).ok()?;
            let start = section.file_range()?.0.checked_add(symbol.address().checked_sub(section.address())?)?;
            Some(start..start.checked_add(symbol.size())?)
        });
        Some(in_file.collect())
    };
    with_elf(open(tid, mapping).as_ref(), find).unwrap_or_default()
}

fn with_elf<T>(file: Option<&File>, read: impl FnOnce(&Elf<'_>) -> Option<T>) -> Option<T> {
    read(&Elf::parse(&ReadCache::new(file?)).ok()?)
}

fn imports(elf: &Elf<'_>) -> Option<HashMap<u64, String>> {
    let symbols = elf.dynamic_symbol_table()?;
    let named = elf.dynamic_relocations()?.filter_map(|(slot, relocation)| {
        let RelocationTarget::Symbol(index) = relocation.target() else { return None };
        Some((slot, symbols.symbol_by_index(index).ok()?.name().ok()?.to_owned()))
    });
    Some(named.collect())
}

/// `libmpich.so.12` for `libmpich.so.12.2.2`.
fn short_name(mut name: String) -> String {
    if let Some(version) = name.find(".so.").map(|at| at + ".so.".len()) {
        name.truncate(name[version..].find('.').map_or(name.len(), |dot| version + dot));
    }
    name
}

fn open(tid: Tid, mapping: &Mapping) -> Option<File> {
    let relative = mapping.path.strip_prefix("/").ok()?;
    let process = PathBuf::from(format!("/proc/{tid}"));
    let Range { start, end } = mapping.range;
    let in_its_root = process.join("root").join(relative);
    let is_mapped = |path: &&Path| path.metadata().is_ok_and(|file| file.is_file() && file.ino() == mapping.file.inode);
    // `map_files` always leads to the right file, but takes a privilege.
    let candidates =
        [&process.join(format!("map_files/{start:x}-{end:x}")), &process.join("exe"), &in_its_root, &mapping.path];
    let exact = candidates.into_iter().map(PathBuf::as_path).filter(is_mapped).find_map(|path| File::open(path).ok());
    // Overlay file systems may number a file in two ways.
    exact.or_else(|| (!mapping.deleted && in_its_root.is_file()).then(|| File::open(in_its_root).ok())?)
}

/// The loaded parts of a file, put back in their places. They hold enough to unwind through it.
fn copy_of_file(mapping: &Mapping, all: &[Mapping], memory: &Memory) -> Vec<u8> {
    let mut copy = Vec::new();
    let is_part =
        |part: &&Mapping| part.file == mapping.file && part.path == mapping.path && part.path.file_name().is_some();
    for part in all.iter().filter(is_part) {
        let length = part.range.end - part.range.start;
        if part.offset.saturating_add(length) <= LARGEST_COPY
            && let Some(bytes) = memory.bytes(part.range.start, length as usize)
        {
            // The page that two parts share is taken from the first, where it is unchanged.
            let overlap = copy.len().saturating_sub(part.offset as usize).min(bytes.len());
            copy.resize(copy.len().max(part.offset as usize), 0);
            copy.extend_from_slice(&bytes[overlap..]);
        }
    }
    copy
}

/// Finds the unwind tables as the loader does, since section headers are not loaded.
fn tables<'data>(data: impl ReadRef<'data>) -> Option<(Vec<Segment>, ExplicitModuleSectionInfo<Vec<u8>>)> {
    let headers = FileHeader64::<NativeEndian>::parse(data).ok()?.program_headers(NativeEndian, data).ok()?;
    let of_type = |kind| headers.iter().filter(move |header| header.p_type(NativeEndian) == kind);
    let segment = |header: &object::elf::ProgramHeader64<NativeEndian>| {
        let (offset, size) = header.file_range(NativeEndian);
        Segment { in_file: offset..offset.saturating_add(size), address: header.p_vaddr(NativeEndian) }
    };
    let segments: Vec<_> = of_type(PT_LOAD).map(segment).collect();
    let span = |address: u64, bytes: &[u8]| Some(address..address.saturating_add(bytes.len() as u64));
    let index = of_type(PT_GNU_EH_FRAME)
        .find_map(|header| Some((header.p_vaddr(NativeEndian), header.data(NativeEndian, data).ok()?)));
    let by_section = || {
        let elf = ElfFile64::<NativeEndian, _>::parse(data).ok()?;
        let section = elf.section_by_name(".eh_frame")?;
        Some((section.address(), section.data().ok()?))
    };
    let by_index = || {
        // Version 1, then a four-byte offset from here: what every linker writes.
        let (address, &[1, 0x1b, _, _, a, b, c, d, ..]) = index? else { return None };
        let start = address.wrapping_add(4).wrapping_add_signed(i32::from_ne_bytes([a, b, c, d]).into());
        let segment = segments.iter().rfind(|segment| segment.address <= start)?;
        let offset = segment.in_file.start.checked_add(start - segment.address)?;
        Some((start, data.read_bytes_at(offset, segment.in_file.end.checked_sub(offset)?).ok()?))
    };
    let frames = by_section().or_else(by_index);
    let sections = ExplicitModuleSectionInfo {
        base_svma: segments.first()?.address,
        eh_frame_svma: frames.and_then(|(address, bytes)| span(address, bytes)),
        eh_frame: frames.map(|(_, bytes)| bytes.to_vec()),
        eh_frame_hdr_svma: index.and_then(|(address, bytes)| span(address, bytes)),
        eh_frame_hdr: index.map(|(_, bytes)| bytes.to_vec()),
        ..Default::default()
    };
    Some((segments, sections))
}
