//! A stack as gdb lists it, and the part of it that is the user's.

use rankrun_protocol::debug::Region;
use rankrun_protocol::stack::{Frame, Part, Source, call_site, mpi_entry};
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
        // A handler that has turned a crash into an abort or an exit is of less interest than the crash.
        let start = if self.is_ending_in_handler() { self.signal_frame().map_or(0, |level| level + 1) } else { 0 };
        let callers = start + call_site(&self.0[start..]).depth;
        (callers..self.0.len()).find(|&level| self.0[level].part == Part::Program).unwrap_or(0)
    }

    pub fn line(&self, level: usize) -> Option<u32> {
        Some(self.0.get(level)?.source.as_ref()?.line)
    }

    pub fn frames(&self) -> &[Frame] {
        &self.0
    }

    fn signal_frame(&self) -> Option<usize> {
        self.0.iter().rposition(|frame| frame.function.as_deref() == Some("<signal handler called>"))
    }

    fn is_ending_in_handler(&self) -> bool {
        let handler = &self.0[..self.signal_frame().unwrap_or(0)];
        let exits =
            |frame: &Frame| frame.function.as_deref().is_some_and(|name| matches!(plain(name), "exit" | "Exit"));
        handler.iter().any(exits) || mpi_entry(handler).is_some_and(|entry| entry.call == "MPI_Abort")
    }

    /// What the program's innermost frame called.
    pub fn call(&self) -> Option<String> {
        let level = self.own_level();
        let start = self.signal_frame().filter(|&signal| signal < level).map_or(0, |signal| signal + 1);
        let frames = self.0.get(start..=level)?;
        let called = || frames.iter().nth_back(1)?.function.as_deref().map(|name| plain(name).to_owned());
        call_site(&self.0[start..]).call.filter(|call| call.starts_with("MPI_")).or_else(called)
    }
}

/// The C library's debugging symbols have its inner names, such as `__GI_abort`.
fn plain(function: &str) -> &str {
    function.trim_start_matches("__GI_").trim_start_matches("__libc_").trim_start_matches('_')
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
