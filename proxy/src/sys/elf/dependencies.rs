//! What a file asks of the dynamic loader.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use object::elf::{self, FileHeader64};
use object::read::elf::{Dyn, FileHeader, ProgramHeader};
use object::{NativeEndian, ReadCache, ReadRef};

use super::Elf;

const MACHINE: u16 = if cfg!(target_arch = "aarch64") { elf::EM_AARCH64.0 } else { elf::EM_X86_64.0 };

/// The directories are as the file has them, with `$ORIGIN` unexpanded.
#[derive(Debug, Default, PartialEq)]
pub struct Dependencies {
    pub needed: Vec<OsString>,
    pub rpath: Vec<PathBuf>,
    pub runpath: Vec<PathBuf>,
}

impl Elf {
    /// `None` unless the file is dynamically linked, and for this processor.
    pub fn dependencies(&self) -> Option<Dependencies> {
        // Only program headers are read, since a stripped file may have no others.
        let data = &ReadCache::new(&self.file);
        let header = FileHeader64::<NativeEndian>::parse(data).ok()?;
        let endian = header.endian().ok().filter(|&endian| header.e_machine(endian).0 == MACHINE)?;
        let segments = header.program_headers(endian, data).ok()?;
        let entries = segments.iter().find_map(|segment| segment.dynamic(endian, data).ok()?)?;
        let values =
            |tag| entries.iter().filter(move |entry| entry.d_tag(endian) == tag).map(move |entry| entry.d_val(endian));

        let address = values(elf::DT_STRTAB).next()?;
        let strings = segments.iter().filter(|segment| segment.p_type(endian) == elf::PT_LOAD).find_map(|segment| {
            let within = address.checked_sub(segment.p_vaddr(endian)).filter(|&at| at < segment.p_filesz(endian))?;
            segment.p_offset(endian).checked_add(within)
        })?;
        let end = data.len().ok()?;
        let string =
            |offset: u64| data.read_bytes_at_until(strings.checked_add(offset)?..end, 0).ok().map(OsStr::from_bytes);
        let directories = |tag| values(tag).filter_map(string).flat_map(std::env::split_paths).collect();
        Some(Dependencies {
            needed: values(elf::DT_NEEDED).filter_map(string).map(OsStr::to_owned).collect(),
            rpath: directories(elf::DT_RPATH),
            runpath: directories(elf::DT_RUNPATH),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fuzz_programs() {
        // The least that names a library: a header, two segments, four dynamic entries, and their strings.
        let header = [0x1_0102_464c_457f, 0, 3 | u64::from(MACHINE) << 16 | 1 << 32, 0, 64, 0, 56 << 48, 2];
        let segments = [1, 0, 0, 0, 270, 270, 8, 2, 176, 176, 0, 64, 64, 8];
        let words = [&header[..], &segments, &[5, 240, 1, 1, 29, 9, 0, 0]].concat();
        let program = words.into_iter().flat_map(u64::to_le_bytes).chain(*b"\0libx.so\0$ORIGIN/lib:/opt\0");
        rankrun_fuzz::run([program.collect::<Vec<_>>()], |input| Elf::open(input.path)?.dependencies());
    }
}
