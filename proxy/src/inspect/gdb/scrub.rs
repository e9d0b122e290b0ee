//! Takes out the breakpoints that a killed debugger left in a process, which would die at the next one.
//!
//! A breakpoint is a trap instruction in a page of code that differs from its file. Libraries such
//! as UCX patch code too, so only changes that are nothing but traps are undone.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use nix::unistd::Pid;

use crate::sys::elf::Elf;
use crate::sys::proc::{self, Mapping};
use crate::sys::ptrace::TRAP;

/// Bits of an entry in `/proc/PID/pagemap`.
const IN_USE: u64 = 3 << 62;
const SHARED_WITH_FILE: u64 = 1 << 61;

/// Returns how many there were.
pub fn remove_breakpoints(pid: Pid) -> io::Result<usize> {
    let memory = File::options().read(true).write(true).open(proc::path(pid, "mem"))?;
    let pagemap = File::open(proc::path(pid, "pagemap"))?;
    let page_size = nix::unistd::sysconf(nix::unistd::SysconfVar::PAGE_SIZE)?.unwrap_or(4096) as u64;
    let mut count = 0;
    for mapping in Mapping::all(pid)?.iter().filter(|mapping| mapping.executable) {
        let Some(elf) = Elf::mapped(pid, mapping) else { continue };
        let Range { start, end } = mapping.range;
        let mut entries = vec![0; ((end - start) / page_size * 8) as usize];
        pagemap.read_exact_at(&mut entries, start / page_size * 8)?;
        for (&entry, offset) in entries.as_chunks().0.iter().zip((0..).step_by(page_size as usize)) {
            let entry = u64::from_ne_bytes(entry);
            if entry & IN_USE == 0 || entry & SHARED_WITH_FILE != 0 {
                continue;
            }
            let (mut now, mut original) = (vec![0; page_size as usize], vec![0; page_size as usize]);
            memory.read_exact_at(&mut now, start + offset)?;
            elf.file().read_at(&mut original, mapping.offset + offset)?;
            for trap in traps(&now, &original) {
                memory.write_all_at(&original[trap.clone()], start + offset + trap.start as u64)?;
                count += trap.len() / TRAP.len();
            }
        }
    }
    Ok(count)
}

/// The stretches of changed instructions that hold only traps.
fn traps(now: &[u8], original: &[u8]) -> Vec<Range<usize>> {
    let units: Vec<_> = now.chunks(TRAP.len()).zip(original.chunks(TRAP.len())).collect();
    let (mut found, mut start) = (Vec::new(), 0);
    for run in units.chunk_by(|one, next| (one.0 == one.1) == (next.0 == next.1)) {
        let end = start + run.len() * TRAP.len();
        if run.iter().all(|&(now, original)| now != original && now == TRAP) {
            found.push(start..end);
        }
        start = end;
    }
    found
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_patch_that_happens_to_hold_a_trap_is_left_alone() {
        let (old, new) = (&[1; 4][..TRAP.len()], &[2; 4][..TRAP.len()]);
        let original = [old, old, old, old, old, old, old, TRAP].concat();
        let now = [TRAP, TRAP, old, new, TRAP, new, old, TRAP].concat();
        assert_eq!(traps(&now, &original), [Range { start: 0, end: 2 * TRAP.len() }]);
    }
}
