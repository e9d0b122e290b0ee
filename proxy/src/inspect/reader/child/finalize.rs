//! Notices that a rank has entered `MPI_Finalize`, without stopping it.
//!
//! The function runs only once, so an address within it, anywhere on the stack, shows that it has been called.

use std::collections::HashMap;
use std::ops::Range;

use rankrun_protocol::Pid;
use rankrun_protocol::stack::Part;
use rankrun_protocol::symbol;

use crate::sys::elf::Elf;
use crate::sys::proc::{FileId, Mapping, Memory};

/// Open MPI's `MPI_Finalize` ends in a tail call of the second function, so only that one shows on a stack.
const FUNCTIONS: [&str; 2] = ["PMPI_Finalize", "ompi_mpi_finalize"];
/// Programs call it from near `main`, so the outer end of the stack is read.
const OUTER_END: u64 = 128 << 10;
/// Large arrays in `main` put the call near the deepest point that `MPI_Init` reached, so that end is read too.
const INNER_END: u64 = 256 << 10;
/// Ranks come and go in a job that spawns, so what is known of them is forgotten past this many.
const MOST_RANKS: usize = 4096;

#[derive(Default)]
pub struct FinalizeFinder {
    /// Where the functions are in each library's file.
    libraries: HashMap<FileId, Vec<Range<u64>>>,
    ranks: HashMap<Pid, Addresses>,
}

struct Addresses {
    stack_ends: [Range<u64>; 2],
    functions: Vec<Range<u64>>,
}

impl FinalizeFinder {
    pub fn has_entered(&mut self, pid: Pid, memory: &Memory) -> bool {
        if self.ranks.len() > MOST_RANKS {
            self.ranks.clear();
        }
        let Addresses { stack_ends, functions } =
            self.ranks.entry(pid).or_insert_with(|| Addresses::of(pid, &mut self.libraries));
        // A function's first address may be a mere pointer to it.
        let is_within = |word: u64| functions.iter().any(|function| function.start < word && word <= function.end);
        let holds_address = |part: &Range<u64>| {
            let bytes = memory.bytes(part.start, (part.end - part.start) as usize).unwrap_or_default();
            bytes.as_chunks().0.iter().any(|&word| is_within(u64::from_ne_bytes(word)))
        };
        !functions.is_empty() && stack_ends.iter().any(holds_address)
    }
}

impl Addresses {
    fn of(pid: Pid, libraries: &mut HashMap<FileId, Vec<Range<u64>>>) -> Self {
        let mappings = Mapping::all(pid).unwrap_or_default();
        let is_library = |it: &&Mapping| it.is_code_of("libmpi") && symbol::part_of(&it.name()) == Part::Mpi;
        let mut functions = Vec::new();
        for mapping in mappings.iter().filter(is_library) {
            let search = || Elf::mapped(pid, mapping).map_or_else(Vec::new, |elf| elf.function_offsets(&FUNCTIONS));
            let loaded = |offset: u64| mapping.range.start.wrapping_add(offset.wrapping_sub(mapping.offset));
            for function in libraries.entry(mapping.file).or_insert_with(search) {
                functions.push(loaded(function.start)..loaded(function.end));
            }
        }
        let stack = mappings.iter().find(|mapping| mapping.path == *"[stack]").map_or(0..0, |it| it.range.clone());
        let outer = stack.start.max(stack.end.saturating_sub(OUTER_END))..stack.end;
        let inner = stack.start..outer.start.min(stack.start + INNER_END);
        Self { stack_ends: [outer, inner], functions }
    }
}
