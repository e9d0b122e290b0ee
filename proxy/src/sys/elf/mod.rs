//! The one reader of programs and libraries.
//!
//! Files are read and never mapped, so one that shrinks cannot crash us. A read can still wait for a file server.

mod dependencies;
mod symbols;
pub mod unwind_tables;

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use nix::unistd::Pid;

pub use self::dependencies::Dependencies;
use super::proc::{self, Mapping};

/// An open file that should be a program or a library. If it is not, every question gets an empty answer.
pub struct Elf {
    file: File,
}

impl Elf {
    pub fn open(path: &Path) -> Option<Self> {
        // Opening a pipe or a device could block, or worse.
        if !path.is_file() {
            return None;
        }
        Some(Self { file: File::open(path).ok()? })
    }

    /// The program that the process runs, even if its name has since gone to another file.
    pub fn program_of(pid: Pid) -> Option<Self> {
        Self::open(&proc::path(pid, "exe"))
    }

    /// The very file behind a mapping, also for a process in a container and for a program that has been rebuilt.
    pub fn mapped(pid: Pid, mapping: &Mapping) -> Option<Self> {
        let Range { start, end } = mapping.range;
        // `map_files` always leads to the right file, but takes a privilege.
        let privileged = proc::path(pid, &format!("map_files/{start:x}-{end:x}"));
        let in_its_root = proc::in_root(pid, &mapping.path)?;
        for path in [&privileged, &proc::path(pid, "exe"), &in_its_root, &mapping.path] {
            if path.metadata().is_ok_and(|file| file.ino() == mapping.file.inode)
                && let Some(elf) = Self::open(path)
            {
                return Some(elf);
            }
        }
        // A file in memory, such as our own library for ranks, can be reached only through a descriptor.
        if mapping.name().starts_with("memfd:") {
            let mut descriptors = std::fs::read_dir(proc::path(pid, "fd")).ok()?.flatten().map(|entry| entry.path());
            let is_in_memory =
                |path: &Path| path.read_link().is_ok_and(|link| link.to_string_lossy().starts_with("/memfd:"));
            let is_mapped = |path: &Path| path.metadata().is_ok_and(|file| file.ino() == mapping.file.inode);
            return Self::open(&descriptors.find(|path| is_in_memory(path) && is_mapped(path))?);
        }
        // An overlay file system may number a file in two ways.
        if mapping.deleted { None } else { Self::open(&in_its_root) }
    }

    pub fn file(&self) -> &File {
        &self.file
    }
}
