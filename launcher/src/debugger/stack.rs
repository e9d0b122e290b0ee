//! A stack as gdb lists it, and the part of it that is the user's.

use std::ops::Range;
use std::sync::Arc;

use rankrun_protocol::debug::Region;
use rankrun_protocol::script::{Script, ScriptFrame};
use rankrun_protocol::stack::{Frame, Part, Source, call_site, mpi_entry};
use rankrun_protocol::symbol;

use super::mi::Value;

/// The innermost frames that are looked at.
pub const MAX_FRAMES: usize = 256;

/// Innermost first. An index is gdb's level, until a script's frames have taken the place of its interpreter's.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Stack {
    frames: Vec<Frame>,
    splice: Option<Splice>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
struct Splice {
    script: Arc<Script>,
    /// gdb's levels that the script's frames stand for.
    replaced: Range<usize>,
}

impl Stack {
    /// From the result of `-stack-list-frames`.
    pub(super) fn read(result: &Value, regions: &[Region]) -> Self {
        Self { frames: result.field("stack").items().map(|fields| frame(fields, regions)).collect(), splice: None }
    }

    pub(super) fn of_frame(fields: &Value, regions: &[Region]) -> Self {
        Self { frames: vec![frame(fields, regions)], splice: None }
    }

    pub(super) fn has_interpreter(&self) -> bool {
        self.frames.iter().any(|frame| symbol::is_python(&frame.module))
    }

    /// Puts the script's frames in place of all those from the interpreter's innermost to its outermost.
    /// Returns the levels of those.
    pub(super) fn insert_script(&mut self, script: Script) -> Option<Range<usize>> {
        let is_python = |frame: &Frame| symbol::is_python(&frame.module);
        let (first, last) = (self.frames.iter().position(is_python), self.frames.iter().rposition(is_python));
        let (Some(first), Some(last), false) = (first, last, script.frames.is_empty()) else { return None };
        // An installed package counts as a library, unless it is all that runs.
        let is_installed =
            |frame: &ScriptFrame| frame.path.contains("/lib/python3") || frame.path.contains("/lib64/python3");
        let has_own = !script.frames.iter().all(is_installed);
        let frames = script.frames.iter().map(|frame| Frame {
            function: Some(frame.function.clone()),
            source: Some(Source { file: file_name(&frame.path), line: frame.line }),
            module: "python".into(),
            part: if has_own && is_installed(frame) { Part::Runtime } else { Part::Program },
            ..Frame::default()
        });
        self.frames.splice(first..=last, frames);
        self.splice = Some(Splice { script: script.into(), replaced: first..last + 1 });
        Some(first..last + 1)
    }

    pub fn script(&self) -> Option<&Script> {
        Some(&self.splice.as_ref()?.script)
    }

    pub fn script_frame(&self, index: usize) -> Option<&ScriptFrame> {
        let Splice { script, replaced } = self.splice.as_ref()?;
        script.frames.get(index.checked_sub(replaced.start)?)
    }

    /// `None` for a script's frame.
    pub fn gdb_level(&self, index: usize) -> Option<usize> {
        match &self.splice {
            Some(Splice { script, replaced }) if index >= replaced.start => {
                Some(replaced.end + (index - replaced.start).checked_sub(script.frames.len())?)
            }
            _ => Some(index),
        }
    }

    /// The innermost frame of the program itself, which may be in a library that has no source.
    pub fn program_level(&self) -> usize {
        // A handler that has turned a crash into an abort or an exit is of less interest than the crash.
        let start = if self.is_ending_in_handler() { self.signal_frame().map_or(0, |level| level + 1) } else { 0 };
        let callers = start + call_site(&self.frames[start..]).depth;
        (callers..self.frames.len()).find(|&level| self.frames[level].part == Part::Program).unwrap_or(0)
    }

    /// The innermost frame of the program that has source, and so has the user's variables.
    pub fn own_level(&self) -> usize {
        let (start, is_own) =
            (self.program_level(), |frame: &Frame| frame.part == Part::Program && frame.source.is_some());
        start + self.frames[start..].iter().position(is_own).unwrap_or(0)
    }

    pub fn source(&self, level: usize) -> Option<&Source> {
        self.frames.get(level)?.source.as_ref()
    }

    pub fn line(&self, level: usize) -> Option<u32> {
        Some(self.source(level)?.line)
    }

    pub fn frames(&self) -> &[Frame] {
        &self.frames
    }

    pub(super) fn is_at_exit(&self) -> bool {
        self.frames.first().and_then(|frame| frame.function.as_deref()).is_some_and(|name| plain(name) == "exit")
    }

    pub(super) fn signal_frame(&self) -> Option<usize> {
        self.frames.iter().rposition(|frame| frame.function.as_deref() == Some("<signal handler called>"))
    }

    fn is_ending_in_handler(&self) -> bool {
        let handler = &self.frames[..self.signal_frame().unwrap_or(0)];
        let exits =
            |frame: &Frame| frame.function.as_deref().is_some_and(|name| matches!(plain(name), "exit" | "Exit"));
        handler.iter().any(exits) || mpi_entry(handler).is_some_and(|entry| entry.call == "MPI_Abort")
    }

    /// What the user's own frame called.
    pub fn call(&self) -> Option<String> {
        self.call_from(self.own_level())
    }

    pub fn call_from(&self, level: usize) -> Option<String> {
        let start = self.signal_frame().filter(|&signal| signal < level).map_or(0, |signal| signal + 1);
        let frames = self.frames.get(start..=level)?;
        let called = || frames.iter().nth_back(1)?.function.as_deref().map(|name| symbol::plain(plain(name), None));
        call_site(&self.frames[start..]).call.filter(|call| call.starts_with("MPI_")).or_else(called)
    }
}

/// The compiled modules of Python's own library and of mpi4py, which may have source lines but are not the user's.
fn is_glue_of_python(path: &str) -> bool {
    path.contains("/lib-dynload/") || path.contains("/mpi4py/")
}

fn file_name(path: &str) -> String {
    path.rsplit('/').next().unwrap_or_default().to_owned()
}

/// The C library's debugging symbols have its inner names, such as `__GI_abort`.
fn plain(function: &str) -> &str {
    function.trim_start_matches("__GI_").trim_start_matches("__libc_").trim_start_matches('_')
}

fn frame(fields: &Value, regions: &[Region]) -> Frame {
    let address = fields.text_of("addr").and_then(|text| u64::from_str_radix(text.strip_prefix("0x")?, 16).ok());
    let region = address.and_then(|address| Region::containing(address, regions));
    let module = region.map(|region| file_name(&region.path)).unwrap_or_default();
    let line = fields.text_of("line").and_then(|line| line.parse().ok());
    let source = fields.text_of("file").zip(line).map(|(file, line)| Source { file: file_name(file), line });
    let offset = address.map(|address| address.wrapping_sub(region.and_then(|region| region.base).unwrap_or(0)));
    // Code outside any file is the kernel's, or was reached through a bad pointer.
    let is_runtime = module.is_empty() && source.is_none()
        || fields.text_of("func") == Some("_start")
        || region.is_some_and(|region| is_glue_of_python(&region.path))
        || fields.text_of("fullname").is_some_and(symbol::is_system_header);
    let part = symbol::part_of(&module);
    Frame {
        function: fields.text_of("func").filter(|&name| name != "??").map(|name| without_hash(name).into()),
        address: offset.filter(|_| source.is_none()),
        part: if part == Part::Program && is_runtime { Part::Runtime } else { part },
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
