//! A stack as gdb lists it, and the part of it that is the user's.

use rankrun_protocol::debug::Region;
use rankrun_protocol::stack::{Frame, Part, Source};
use rankrun_protocol::symbol;

use super::mi::Value;

/// The innermost frames that are looked at.
pub const MAX_FRAMES: usize = 256;

/// Innermost first, so that an index is gdb's level.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Stack(Vec<Frame>);

impl Stack {
    /// From the result of `-stack-list-frames`.
    pub(super) fn read(result: &Value, regions: &[Region]) -> Self {
        Self(result.field("stack").items().map(|fields| frame(fields, regions)).collect())
    }

    pub(super) fn of_frame(fields: &Value, regions: &[Region]) -> Self {
        Self(vec![frame(fields, regions)])
    }

    /// The innermost frame of the program itself, where the user's variables are.
    pub fn own_level(&self) -> usize {
        let outside_mpi = self.mpi_call().map_or(0, |(level, _)| level + 1);
        let own = (outside_mpi..self.0.len()).find(|&level| self.0[level].part == Part::Program);
        own.unwrap_or(0)
    }

    pub fn line(&self, level: usize) -> Option<u32> {
        Some(self.0.get(level)?.source.as_ref()?.line)
    }

    pub fn frames(&self) -> &[Frame] {
        &self.0
    }

    fn mpi_call(&self) -> Option<(usize, String)> {
        let call = |frame: &Frame| symbol::mpi_call(frame.function.as_deref()?, frame.part, frame.source.is_some());
        self.0.iter().enumerate().rev().find_map(|(level, frame)| Some((level, call(frame)?)))
    }

    /// What the program's innermost frame called.
    pub fn call(&self) -> Option<String> {
        let called = &self.0[self.own_level().checked_sub(1)?];
        match self.mpi_call() {
            Some((_, call)) => Some(call),
            None if called.function.as_deref() == Some("<signal handler called>") => None,
            // The C library's debugging symbols have its inner names, such as `__GI_abort`.
            None => called.function.as_deref().map(|name| {
                name.trim_start_matches("__GI_").trim_start_matches("__libc_").trim_start_matches('_').into()
            }),
        }
    }
}

fn frame(fields: &Value, regions: &[Region]) -> Frame {
    let file_name = |path: &str| path.rsplit('/').next().unwrap_or_default().to_owned();
    let address = fields.text_of("addr").and_then(|text| u64::from_str_radix(text.strip_prefix("0x")?, 16).ok());
    let region = address.and_then(|address| Region::containing(address, regions));
    let module = region.map(|region| file_name(&region.path)).unwrap_or_default();
    let line = fields.text_of("line").and_then(|line| line.parse().ok());
    let source = fields.text_of("file").zip(line).map(|(file, line)| Source { file: file_name(file), line });
    let offset = address.map(|address| address.wrapping_sub(region.and_then(|region| region.base).unwrap_or(0)));
    Frame {
        function: fields.text_of("func").filter(|&name| name != "??").map(|name| without_hash(name).into()),
        address: offset.filter(|_| source.is_none()),
        // Code outside any file is the kernel's, or was reached through a bad pointer.
        part: if module.is_empty() && source.is_none() { Part::Runtime } else { symbol::part_of(&module) },
        source,
        module,
        omitted: 0,
    }
}

/// gdb keeps the hash at the end of a Rust symbol.
fn without_hash(name: &str) -> &str {
    let is_hash = |hash: &str| hash.len() == 16 && hash.bytes().all(|byte| byte.is_ascii_hexdigit());
    name.rsplit_once("::h").filter(|(_, hash)| is_hash(hash)).map_or(name, |(path, _)| path)
}
