//! One program or library, shared by all the ranks that have it mapped.

use std::cell::{OnceCell, RefCell};
use std::collections::HashMap;
use std::path::{Path, PathBuf};

use framehop::{ExplicitModuleSectionInfo, Module, Unwinder as _};
use rankrun_protocol::stack::Part;
use rankrun_protocol::{Pid, symbol};

use crate::inspect::arch::Unwinder;
use crate::sys::elf::Elf;
use crate::sys::elf::unwind_tables::{Segment, UnwindTables};
use crate::sys::proc::{self, FileId, Mapping, Memory};

/// The most that is copied from a rank's memory in place of a file that is gone.
const LARGEST_COPY: u64 = 64 << 20;

/// Addresses here are the file's own, as `nm` prints them.
pub struct Image {
    pub id: FileId,
    pub name: String,
    pub part: Part,
    pub unwinder: Unwinder,
    elf: Option<Elf>,
    segments: Vec<Segment>,
    imports: OnceCell<HashMap<u64, String>>,
    exports: RefCell<HashMap<&'static str, Option<u64>>>,
}

impl Image {
    pub fn load(thread: Pid, mapping: &Mapping, all: &[Mapping], memory: &Memory) -> Self {
        let elf = Elf::mapped(thread, mapping);
        let tables = match &elf {
            Some(elf) => UnwindTables::of_file(elf),
            None => UnwindTables::of_copy(&copy_of_file(mapping, all, memory)),
        };
        Self::new(mapping.file, mapping.name(), elf, tables)
    }

    /// The file that lies at `reachable` for us, and that a rank knew as `path`.
    pub fn of_file(reachable: &Path, path: &Path) -> Self {
        let elf = Elf::open(reachable);
        let id = elf.as_ref().and_then(|elf| FileId::of(elf.file())).unwrap_or_default();
        // A library is loaded by a link's name, while a stack shows the name of the file.
        let real = elf.as_ref().and_then(|elf| proc::path_of(elf.file()).read_link().ok()).filter(|it| it.exists());
        let name = real.as_deref().unwrap_or(path).file_name().unwrap_or_default().to_string_lossy().into_owned();
        let tables = elf.as_ref().and_then(UnwindTables::of_file);
        Self::new(id, name, elf, tables)
    }

    fn new(id: FileId, name: String, elf: Option<Elf>, tables: Option<UnwindTables>) -> Self {
        let UnwindTables { segments, eh_frame, eh_frame_hdr } = tables.unwrap_or_default();
        let base_svma = segments.first().map_or(0, |segment| segment.address);
        let (eh_frame_svma, eh_frame) = eh_frame.map(|section| (section.addresses, section.bytes)).unzip();
        let (eh_frame_hdr_svma, eh_frame_hdr) = eh_frame_hdr.map(|section| (section.addresses, section.bytes)).unzip();
        let sections = ExplicitModuleSectionInfo {
            base_svma,
            eh_frame_svma,
            eh_frame,
            eh_frame_hdr_svma,
            eh_frame_hdr,
            ..Default::default()
        };
        let mut unwinder = Unwinder::new();
        unwinder.add_module(Module::new(String::new(), base_svma..u64::MAX, base_svma, sections));
        let name = short_name(name);
        let (imports, exports) = Default::default();
        Self { id, part: symbol::part_of(&name), name, unwinder, elf, segments, imports, exports }
    }

    /// The address of the byte at `offset` in the file.
    pub fn address_at(&self, offset: u64) -> Option<u64> {
        let segment = self.segments.iter().find(|segment| segment.in_file.contains(&offset))?;
        segment.address.checked_add(offset - segment.in_file.start)
    }

    /// A path that leads to the file for as long as this image lives.
    pub fn path(&self) -> Option<PathBuf> {
        Some(proc::path_of(self.elf.as_ref()?.file()))
    }

    /// The function whose address the dynamic linker puts in `slot`.
    pub fn import(&self, slot: u64) -> Option<&str> {
        let elf = self.elf.as_ref()?;
        self.imports.get_or_init(|| elf.imports()).get(&slot).map(String::as_str)
    }

    /// The address of an exported variable.
    pub fn export(&self, name: &'static str) -> Option<u64> {
        *self.exports.borrow_mut().entry(name).or_insert_with(|| self.elf.as_ref()?.export(name))
    }
}

/// `libmpich.so.12` for `libmpich.so.12.2.2`.
fn short_name(mut name: String) -> String {
    if let Some(version) = name.find(".so.").map(|at| at + ".so.".len()) {
        name.truncate(name[version..].find('.').map_or(name.len(), |dot| version + dot));
    }
    name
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
