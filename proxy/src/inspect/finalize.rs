//! Notices that a rank has entered `MPI_Finalize`, without stopping it.
//!
//! Newer MPICH waits there in a PMI barrier, which the proxy sees. Older MPICH spins, and `libpmix`
//! hides Open MPI's fence until all of a node's ranks are in it. But the function runs only once, so
//! an address within it, anywhere on the stack, shows that it has been called.

use std::collections::HashMap;
use std::io::IoSliceMut;
use std::ops::Range;
use std::time::Duration;

use nix::sys::uio::{RemoteIoVec, process_vm_readv};
use nix::unistd::Pid;
use rankrun_protocol::stack::Part;
use rankrun_protocol::{Instant, symbol};

use super::procfs::{FileId, Mapping};
use super::read::image;
use crate::sys::procfs::Tid;

/// Open MPI's `MPI_Finalize` ends in a jump to the second.
const FUNCTIONS: [&str; 2] = ["PMPI_Finalize", "ompi_mpi_finalize"];
/// Programs call it from near `main`, so the outer end of the stack is read. Large arrays in `main` put the
/// call near the deepest point that `MPI_Init` reached, so the inner end is read too.
const OUTER_END: u64 = 128 << 10;
const INNER_END: u64 = 256 << 10;
/// The time between checks on a silent node, and on one whose ranks keep printing.
const SILENT: Duration = Duration::from_secs(5);
const TALKATIVE: Duration = Duration::from_secs(60);

/// When the next check is due, if one is. Output puts it off, since ranks that are stuck seldom print.
#[derive(Default)]
pub struct Schedule(Option<Range<Instant>>);

impl Schedule {
    pub fn after(last: Instant) -> Self {
        Self(Some(last + SILENT..last + TALKATIVE))
    }

    pub fn at(time: Instant) -> Self {
        Self(Some(time..time))
    }

    pub fn handle_output(&mut self, now: Instant) {
        self.0.iter_mut().for_each(|span| span.start = span.end.min(now + SILENT).max(span.start));
    }

    pub fn due(&self) -> Option<Instant> {
        self.0.as_ref().map(|span| span.start)
    }
}

#[derive(Default)]
pub struct Finalizing {
    /// Where the functions are in each library's file.
    libraries: HashMap<FileId, Vec<Range<u64>>>,
    ranks: HashMap<Tid, Places>,
    buffer: Vec<u8>,
}

struct Places {
    stack: [RemoteIoVec; 2],
    functions: Vec<Range<u64>>,
}

impl Finalizing {
    pub fn has_entered(&mut self, pid: Pid) -> bool {
        let pid = pid.as_raw();
        let Places { stack, functions } = self.ranks.entry(pid).or_insert_with(|| places(pid, &mut self.libraries));
        self.buffer.resize((OUTER_END + INNER_END) as usize, 0);
        let read = || process_vm_readv(Pid::from_raw(pid), &mut [IoSliceMut::new(&mut self.buffer)], stack).ok();
        let Some(length) = (!functions.is_empty()).then(read).flatten() else { return false };
        // A function's first address may be a mere pointer to it.
        let is_within = |word: u64| functions.iter().any(|function| function.start < word && word <= function.end);
        self.buffer[..length].as_chunks().0.iter().any(|&word| is_within(u64::from_ne_bytes(word)))
    }
}

fn places(pid: Tid, libraries: &mut HashMap<FileId, Vec<Range<u64>>>) -> Places {
    let mappings = Mapping::all(pid).unwrap_or_default();
    let stack = mappings.iter().find(|mapping| mapping.path == *"[stack]").map_or(0..0, |stack| stack.range.clone());
    let is_library = |name: &str| symbol::part_of(name) == Part::Mpi && name.contains("libmpi");
    let mut functions = Vec::new();
    for mapping in mappings.iter().filter(|mapping| mapping.executable && is_library(&mapping.name())) {
        let in_file = libraries.entry(mapping.file).or_insert_with(|| image::functions_in(pid, mapping, &FUNCTIONS));
        let loaded = |offset: u64| mapping.range.start.wrapping_add(offset.wrapping_sub(mapping.offset));
        functions.extend(in_file.iter().map(|function| loaded(function.start)..loaded(function.end)));
    }
    let outer = stack.start.max(stack.end.saturating_sub(OUTER_END))..stack.end;
    let inner = stack.start..outer.start.min(stack.start + INNER_END);
    let remote = |part: Range<u64>| RemoteIoVec { base: part.start as usize, len: (part.end - part.start) as usize };
    Places { stack: [outer, inner].map(remote), functions }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn output_puts_a_check_off_but_not_for_ever() {
        let due = |mut schedule: Schedule, output| {
            schedule.handle_output(Instant::from_secs(output));
            schedule.due().map(|due| due.since_start().as_secs())
        };
        assert_eq!([0, 4, 58].map(|output| due(Schedule::after(Instant::ZERO), output)), [Some(5), Some(9), Some(60)]);
        assert_eq!([due(Schedule::at(Instant::from_secs(30)), 29), due(Schedule::default(), 1)], [Some(30), None]);
    }
}
