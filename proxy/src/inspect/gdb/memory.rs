//! Memory as a debugger meets it: where a rank's addresses start, and whether the node has room for gdb.

use std::ops::Range;

use nix::unistd::Pid;
use rankrun_protocol::debug::{Refusal, Region};

use crate::sys::proc::{self, Mapping, Stat};

/// What one gdb grows to with an MPI library's symbols.
const GDB_BYTES: u64 = 100 << 20;

const MAX_REGIONS: usize = 4096;

/// Whether `count` more gdbs would not fit, beside those with the ids in `running`, which may still grow.
pub fn shortage(count: usize, running: impl Iterator<Item = Pid>) -> Option<Refusal> {
    let resident = |pid| Stat::of(pid).map_or(GDB_BYTES, |stat| stat.resident_bytes());
    let needed = count as u64 * GDB_BYTES + running.map(|pid| GDB_BYTES.saturating_sub(resident(pid))).sum::<u64>();
    let available = proc::available_memory()?;
    (needed > available).then_some(Refusal::Memory { needed, available })
}

pub fn regions(pid: Pid) -> Vec<Region> {
    // The stack pointer at `exec`, which is moved at random within its page as well.
    merge(Mapping::all(pid).unwrap_or_default(), Stat::of(pid).map(|stat| stat.stack_start))
}

fn merge(mappings: Vec<Mapping>, stack_start: Option<u64>) -> Vec<Region> {
    let mut regions: Vec<Region> = Vec::new();
    let mut after_file = false;
    for Mapping { range: Range { start, end }, path, .. } in mappings {
        let name = path.to_string_lossy();
        let is_file = name.starts_with('/');
        match regions.last_mut() {
            Some(last) if is_file && last.path == name => last.end = end,
            // What follows a file directly is its zeroed data.
            Some(last) if name.is_empty() && last.end == start && (after_file || last.base.is_none()) => last.end = end,
            _ => {
                let base = if name == "[stack]" { stack_start } else { (!name.is_empty()).then_some(start) };
                regions.push(Region { start, end, base, path: if is_file { name.into() } else { String::new() } });
            }
        }
        after_file = is_file;
    }
    regions.truncate(MAX_REGIONS);
    regions
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_million_gdbs_fit_nowhere() {
        assert!(
            matches!(shortage(1 << 20, std::iter::empty()), Some(Refusal::Memory { needed, .. }) if needed == 100 << 40)
        );
        assert_eq!(shortage(0, std::iter::empty()), None);
    }

    #[test]
    fn code_and_zeroed_data_share_the_base_of_their_file() {
        static ZEROED: std::sync::atomic::AtomicU8 = std::sync::atomic::AtomicU8::new(0);
        let regions = regions(Pid::this());
        let region = |address: usize| regions.iter().find(|it| (it.start..it.end).contains(&(address as u64))).unwrap();
        let code = region(merge as *const () as usize);
        assert_eq!(std::path::Path::new(&code.path), std::env::current_exe().unwrap());
        assert_eq!(region(ZEROED.as_ptr() as usize), code);
    }
}
