//! Notices that a rank has entered `MPI_Finalize`, without stopping it.
//!
//! Newer MPICH waits there in a PMI barrier, which the proxy sees. Older MPICH spins, and `libpmix`
//! hides Open MPI's fence until all of a node's ranks are in it. But the function runs only once, so
//! an address within it, anywhere on the stack, shows that it has been called.

use std::collections::HashMap;
use std::ops::Range;

use super::names;
use super::procfs::{FileId, Mapping, Memory, Tid};
use super::read::image;
use super::snapshot::Part;

/// Open MPI's `MPI_Finalize` ends in a jump to the second.
const FUNCTIONS: [&str; 2] = ["PMPI_Finalize", "ompi_mpi_finalize"];
/// Programs call it from near `main`, so only the outer end of the stack is read.
const SEARCHED: u64 = 128 << 10;

#[derive(Default)]
pub struct Finalizing {
    /// Where the functions are in each library's file.
    libraries: HashMap<FileId, Vec<Range<u64>>>,
    ranks: HashMap<Tid, Places>,
}

struct Places {
    stack: Range<u64>,
    functions: Vec<Range<u64>>,
}

impl Finalizing {
    pub fn has_entered(&mut self, pid: u32) -> bool {
        let pid = pid as Tid;
        let Places { stack, functions } = self.ranks.entry(pid).or_insert_with(|| places(pid, &mut self.libraries));
        let read = || Memory::of(pid).ok()?.bytes(stack.start, (stack.end - stack.start) as usize);
        let Some(stack) = (!functions.is_empty()).then(read).flatten() else { return false };
        // A function's first address may be a mere pointer to it.
        let is_within = |word: u64| functions.iter().any(|function| function.start < word && word <= function.end);
        stack.as_chunks().0.iter().any(|&word| is_within(u64::from_ne_bytes(word)))
    }
}

fn places(pid: Tid, libraries: &mut HashMap<FileId, Vec<Range<u64>>>) -> Places {
    let mappings = Mapping::all(pid).unwrap_or_default();
    let stack = mappings.iter().find(|mapping| mapping.path == *"[stack]").map_or(0..0, |stack| stack.range.clone());
    let is_library = |name: &str| names::part_of(name) == Part::Mpi && name.contains("libmpi");
    let mut functions = Vec::new();
    for mapping in mappings.iter().filter(|mapping| mapping.executable && is_library(&mapping.name())) {
        let in_file = libraries.entry(mapping.file).or_insert_with(|| image::functions_in(pid, mapping, &FUNCTIONS));
        let loaded = |offset: u64| mapping.range.start.wrapping_add(offset.wrapping_sub(mapping.offset));
        functions.extend(in_file.iter().map(|function| loaded(function.start)..loaded(function.end)));
    }
    Places { stack: stack.start.max(stack.end.saturating_sub(SEARCHED))..stack.end, functions }
}
