//! Where a file is loaded, and the tables that say how to find each function's caller.

use std::ops::Range;

use object::elf::{FileHeader64, PT_GNU_EH_FRAME, PT_LOAD, ProgramHeader64};
use object::read::elf::{ElfFile64, FileHeader, ProgramHeader};
use object::{NativeEndian, Object, ObjectSection, ReadCache, ReadRef};

use super::Elf;

/// Addresses here are the file's own, as `nm` prints them.
#[derive(Default)]
pub struct UnwindTables {
    pub segments: Vec<Segment>,
    pub eh_frame: Option<Section>,
    pub eh_frame_hdr: Option<Section>,
}

pub struct Segment {
    pub in_file: Range<u64>,
    pub address: u64,
}

pub struct Section {
    pub addresses: Range<u64>,
    pub bytes: Vec<u8>,
}

impl UnwindTables {
    pub fn of_file(elf: &Elf) -> Option<Self> {
        Self::read(&ReadCache::new(&elf.file))
    }

    /// From the loaded parts of a file, each at its offset. Section headers are not loaded, and are not needed.
    pub fn of_copy(bytes: &[u8]) -> Option<Self> {
        Self::read(bytes)
    }

    fn read<'data>(data: impl ReadRef<'data>) -> Option<Self> {
        let headers = FileHeader64::<NativeEndian>::parse(data).ok()?.program_headers(NativeEndian, data).ok()?;
        let of_type = |kind| headers.iter().filter(move |header| header.p_type(NativeEndian) == kind);
        let segment = |header: &ProgramHeader64<NativeEndian>| {
            let (offset, size) = header.file_range(NativeEndian);
            Segment { in_file: offset..offset.saturating_add(size), address: header.p_vaddr(NativeEndian) }
        };
        let segments: Vec<_> = of_type(PT_LOAD).map(segment).collect();
        let index = of_type(PT_GNU_EH_FRAME)
            .find_map(|header| Some((header.p_vaddr(NativeEndian), header.data(NativeEndian, data).ok()?)));
        let by_section = || {
            let elf = ElfFile64::<NativeEndian, _>::parse(data).ok()?;
            let section = elf.section_by_name(".eh_frame")?;
            Some((section.address(), section.data().ok()?))
        };
        let by_index = || {
            // Every linker writes version 1, and then the table's distance from here in four bytes.
            let (address, &[1, 0x1b, _, _, a, b, c, d, ..]) = index? else { return None };
            let start = address.wrapping_add(4).wrapping_add_signed(i32::from_ne_bytes([a, b, c, d]).into());
            let segment = segments.iter().rfind(|segment| segment.address <= start)?;
            let offset = segment.in_file.start.checked_add(start - segment.address)?;
            Some((start, data.read_bytes_at(offset, segment.in_file.end.checked_sub(offset)?).ok()?))
        };
        let section = |(address, bytes): (u64, &[u8])| Section {
            addresses: address..address.saturating_add(bytes.len() as u64),
            bytes: bytes.to_vec(),
        };
        let eh_frame = by_section().or_else(by_index).map(section);
        Some(Self { segments, eh_frame, eh_frame_hdr: index.map(section) })
    }
}
