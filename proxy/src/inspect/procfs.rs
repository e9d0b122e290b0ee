//! What `/proc` shows a tracer of a thread: its system call, its mappings and its memory.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use crate::sys::procfs::{Tid, yama_scope};

/// The system call that a thread sleeps in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Blocked {
    pub number: i64,
    pub first_argument: u64,
    pub sp: u64,
    pub pc: u64,
}

impl Blocked {
    pub fn of(tid: Tid) -> Option<Self> {
        let text = fs::read_to_string(format!("/proc/{tid}/syscall")).ok()?;
        let hex = |word: &str| u64::from_str_radix(word.strip_prefix("0x")?, 16).ok();
        let [number, first, .., sp, pc] = text.split_whitespace().collect::<Vec<_>>()[..] else { return None };
        Some(Self { number: number.parse().ok()?, first_argument: hex(first)?, sp: hex(sp)?, pc: hex(pc)? })
    }
}

/// Yama's setting, if it is one that keeps a process from tracing its own children.
pub fn forbidding_yama_scope() -> Option<u8> {
    yama_scope().filter(|&scope| scope > 1)
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mapping {
    pub range: Range<u64>,
    pub executable: bool,
    pub offset: u64,
    pub file: FileId,
    /// As the process named it; empty or like `[vdso]` if there is no file.
    pub path: PathBuf,
    pub deleted: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct FileId {
    pub device: (u32, u32),
    pub inode: u64,
}

impl Mapping {
    /// In order of address.
    pub fn all(tid: Tid) -> io::Result<Vec<Self>> {
        Ok(fs::read(format!("/proc/{tid}/maps"))?.split(|&byte| byte == b'\n').filter_map(Self::parse).collect())
    }

    fn parse(line: &[u8]) -> Option<Self> {
        let mut fields = line.splitn(6, |&byte| byte == b' ');
        let mut word = || str::from_utf8(fields.next()?).ok();
        let hex = |word| u64::from_str_radix(word, 16).ok();
        let (start, end) = word()?.split_once('-')?;
        let (executable, offset) = (word()?.contains('x'), hex(word()?)?);
        let (major, minor) = word()?.split_once(':')?;
        let file = FileId { device: (hex(major)? as u32, hex(minor)? as u32), inode: word()?.parse().ok()? };
        let path = fields.next().unwrap_or_default().trim_ascii_start();
        let former = path.strip_suffix(b" (deleted)");
        let path = OsStr::from_bytes(former.unwrap_or(path)).into();
        Some(Self { range: hex(start)?..hex(end)?, executable, offset, file, path, deleted: former.is_some() })
    }

    pub fn name(&self) -> String {
        self.path.file_name().unwrap_or_default().to_string_lossy().into_owned()
    }
}

/// Whether the process is valgrind, running a program on its simulated processor.
pub fn is_valgrind(mappings: &[Mapping]) -> bool {
    mappings.iter().any(|mapping| mapping.executable && mapping.name().starts_with("vgpreload_core"))
}

/// A process's memory, read while it runs.
pub struct Memory {
    file: File,
    pages: HashMap<u64, Option<Vec<u8>>>,
}

impl Memory {
    const PAGE: u64 = 4096;
    const MOST_PAGES: usize = 256;

    pub fn of(tid: Tid) -> io::Result<Self> {
        Ok(Self { file: File::open(format!("/proc/{tid}/mem"))?, pages: HashMap::new() })
    }

    pub fn bytes(&self, address: u64, length: usize) -> Option<Vec<u8>> {
        let mut bytes = vec![0; length];
        self.file.read_exact_at(&mut bytes, address).ok().map(|()| bytes)
    }

    /// A small value, through a cache of pages.
    pub fn array<const N: usize>(&mut self, address: u64) -> Option<[u8; N]> {
        let within = (address % Self::PAGE) as usize;
        if within + N > Self::PAGE as usize {
            return self.bytes(address, N)?.try_into().ok();
        }
        let page = address - within as u64;
        if !self.pages.contains_key(&page) {
            if self.pages.len() == Self::MOST_PAGES {
                self.pages.clear();
            }
            self.pages.insert(page, self.bytes(page, Self::PAGE as usize));
        }
        self.pages[&page].as_ref()?[within..].first_chunk().copied()
    }

    pub fn word(&mut self, address: u64) -> Option<u64> {
        self.array(address).map(u64::from_ne_bytes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mapping_keeps_its_path_whatever_is_in_it() {
        let mapping = Mapping::parse(b"55d0-55e0 r-xp 00001000 fe:0a 42      /my dir/\xffa.out (deleted)").unwrap();
        assert_eq!(mapping.path.as_os_str().as_bytes(), b"/my dir/\xffa.out");
        assert_eq!((mapping.range, mapping.offset, mapping.file.inode), (0x55d0..0x55e0, 0x1000, 42));
        assert!(mapping.executable && mapping.deleted);
        assert_eq!(Mapping::parse(b"1000-2000 rw-p 00000000 00:00 0 ").unwrap().name(), "");
    }

    #[test]
    fn fuzz_mappings() {
        let sample = "55d0c0000000-55d0c0021000 r-xp 00002000 fd:01 1234    /opt/my app/cg (deleted)";
        rankrun_fuzz::run([sample], |input| Mapping::parse(input.bytes).map(|mapping| (mapping.name(), mapping)));
    }
}
