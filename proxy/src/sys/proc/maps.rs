//! `/proc/PID/maps`: what a process has in its address space.

use std::ffi::OsStr;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::{fs, io};

use nix::unistd::Pid;
use serde::{Deserialize, Serialize};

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

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct FileId {
    pub device: (u32, u32),
    pub inode: u64,
}

impl FileId {
    pub fn of(file: &fs::File) -> Option<Self> {
        let metadata = file.metadata().ok()?;
        Some(Self { device: (libc::major(metadata.dev()), libc::minor(metadata.dev())), inode: metadata.ino() })
    }
}

impl Mapping {
    /// In order of address.
    pub fn all(pid: Pid) -> io::Result<Vec<Self>> {
        Ok(fs::read(super::path(pid, "maps"))?.split(|&byte| byte == b'\n').filter_map(Self::parse).collect())
    }

    /// The file's name, without its directory.
    pub fn name(&self) -> String {
        self.path.file_name().unwrap_or_default().to_string_lossy().into_owned()
    }

    /// Whether this is the code of a library whose name starts with `prefix`.
    pub fn is_code_of(&self, prefix: &str) -> bool {
        self.executable && self.path.file_name().is_some_and(|name| name.as_bytes().starts_with(prefix.as_bytes()))
    }

    /// Older versions of glibc name the file after their version.
    pub fn is_c_library(&self) -> bool {
        self.is_code_of("libc.so") || self.is_code_of("libc-2.")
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
