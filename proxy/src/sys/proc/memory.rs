//! `/proc/PID/mem`: a process's memory, read while it runs.
//!
//! A read waits for the file behind a page that is not resident, so it can block for as long as a file server does.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use nix::unistd::Pid;

const PAGE: u64 = 4096;
const MOST_CACHED_PAGES: usize = 256;

pub struct Memory {
    file: File,
    pages: HashMap<u64, Option<Vec<u8>>>,
}

impl Memory {
    /// Takes the same permission as `ptrace` does. Whoever is handed the file needs none.
    pub fn open(pid: Pid) -> io::Result<File> {
        File::open(super::path(pid, "mem"))
    }

    /// `file` comes from [`Memory::open`].
    pub fn new(file: File) -> Self {
        Self { file, pages: HashMap::new() }
    }

    pub fn bytes(&self, address: u64, length: usize) -> Option<Vec<u8>> {
        let mut bytes = vec![0; length];
        self.file.read_exact_at(&mut bytes, address).ok().map(|()| bytes)
    }

    /// Call after the process has run.
    pub fn forget_cached_pages(&mut self) {
        self.pages.clear();
    }

    /// Reads a small value, through a cache of pages.
    pub fn array<const N: usize>(&mut self, address: u64) -> Option<[u8; N]> {
        let within = (address % PAGE) as usize;
        if within + N > PAGE as usize {
            return self.bytes(address, N)?.try_into().ok();
        }
        let page = address - within as u64;
        if !self.pages.contains_key(&page) {
            if self.pages.len() == MOST_CACHED_PAGES {
                self.pages.clear();
            }
            self.pages.insert(page, self.bytes(page, PAGE as usize));
        }
        self.pages[&page].as_ref()?[within..].first_chunk().copied()
    }

    pub fn word(&mut self, address: u64) -> Option<u64> {
        self.array(address).map(u64::from_ne_bytes)
    }
}
