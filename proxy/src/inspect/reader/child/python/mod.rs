//! The Python frames of a rank's threads, read from the interpreter's memory.
//!
//! Every object's type is checked before it is believed, so a build that we misjudge yields no frames rather than
//! wrong ones.

mod layout;
mod lines;
mod values;

use std::ffi::OsStr;
use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::Path;

use rankrun_protocol::Pid;
use rankrun_protocol::script::{Script, ScriptFrame};
use rankrun_protocol::stack::{Frame, Source};
use rankrun_protocol::symbol::is_python;

use self::layout::{Layout, TABLE_LENGTH};
use self::lines::Lines;
use super::unwind::Space;
use crate::sys::proc::{self, Memory};

const DEEPEST: usize = 1000;
/// The innermost frames that a sample has, and that a debugger gets.
const KEPT: usize = 32;
const KEPT_FOR_DEBUGGER: usize = 256;
const LONGEST_NAME: u64 = 4096;
/// How much of a script is searched for a line, and how much of that line is shown.
const LARGEST_SCRIPT: u64 = 16 << 20;
const LONGEST_LINE: usize = 400;

struct Interpreter<'a> {
    memory: &'a mut Memory,
    layout: Layout,
    runtime: u64,
    code_type: u64,
    string_type: u64,
    /// How many more items of collections may be read.
    budget: usize,
}

/// One of the script's frames, with the addresses of the frame and of its code.
struct Call {
    frame: u64,
    code: u64,
    function: String,
    source: Source,
}

/// Puts Python's frames in place of the interpreter's. `thread` is `None` for the main one.
pub fn substitute(frames: &mut Vec<Frame>, space: &mut Space<'_>, thread: Option<Pid>) {
    if let Some(interpreter) = frames.iter().position(|frame| is_python(&frame.module))
        && let Some(calls) = Interpreter::find(space).and_then(|mut python| python.calls(thread, KEPT))
    {
        frames.truncate(interpreter);
        // A staged script lies in another folder on each host, and is still one file.
        let stage = proc::environment(space.thread).remove(OsStr::new("RANKRUN_STAGE_DIR"));
        for Call { function, mut source, .. } in calls {
            if let Some(name) = stage.as_ref().and_then(|stage| Path::new(&source.file).strip_prefix(stage).ok()) {
                source.file = name.to_string_lossy().into_owned();
            }
            frames.push(Frame {
                function: Some(function),
                source: Some(source),
                module: "python".into(),
                ..Frame::default()
            });
        }
    }
}

/// The frames of a stopped thread with their variables. `None` if the process is no Python that we can read.
pub fn script(space: &mut Space<'_>, thread: Option<Pid>) -> Option<Script> {
    let directory = proc::working_directory(space.thread).unwrap_or_default();
    let mut python = Interpreter::find(space)?;
    let (mut script, mut modules) = (Script::default(), Vec::new());
    for Call { frame, code, function, source } in python.calls(thread, KEPT_FOR_DEBUGGER)? {
        let locals = python.locals(frame, code);
        let globals = python.field(frame, python.layout.variables[0]).unwrap_or(0);
        let module = modules.iter().position(|&known| known == globals).unwrap_or(modules.len());
        if module == modules.len() {
            modules.push(globals);
            script.modules.push(python.globals(globals));
        }
        // Code that came from no file has a name such as `<string>`.
        let path = if source.file.starts_with('<') { source.file.into() } else { directory.join(source.file) };
        let (line, text) = (source.line, line_of(&path, source.line));
        script.frames.push(ScriptFrame { function, path: path.to_string_lossy().into(), line, text, locals, module });
    }
    Some(script)
}

fn line_of(path: &Path, line: u32) -> Option<String> {
    // To open `/dev/stdin` or a pipe would wait, or take someone's input.
    let file = File::open(Some(path).filter(|path| path.is_absolute() && path.is_file())?).ok()?;
    let bytes = BufReader::new(file.take(LARGEST_SCRIPT)).split(b'\n').nth(line.checked_sub(1)? as usize)?.ok()?;
    Some(String::from_utf8_lossy(&bytes).trim_start_matches('\u{feff}').trim_end().chars().take(LONGEST_LINE).collect())
}

impl<'a> Interpreter<'a> {
    fn find(space: &'a mut Space<'_>) -> Option<Self> {
        let code = space.mappings.iter().filter(|mapping| mapping.executable && is_python(&mapping.name()));
        let code: Vec<_> = code.map(|mapping| mapping.range.end - 4096).collect();
        let at = code
            .into_iter()
            .filter_map(|code| space.locate(code))
            .find(|at| at.image.export("_PyRuntime").is_some())?;
        let address_of = |name| Some(at.image.export(name)?.wrapping_add(at.bias));
        let (runtime, memory) = (address_of("_PyRuntime")?, &mut space.memory);
        let table: Vec<_> = (0..TABLE_LENGTH as u64).map_while(|entry| memory.word(runtime + 8 * entry)).collect();
        let layout = Layout::from_table(&table).or_else(|| {
            Layout::before_table(match address_of("Py_Version") {
                Some(version) => (memory.word(version)? >> 16) as u8,
                None => at.image.name.split_once("python3.")?.1.split('.').next()?.parse().ok()?,
            })
        })?;
        let (code_type, string_type) = (address_of("PyCode_Type")?, address_of("PyUnicode_Type")?);
        Some(Self { memory, layout, runtime, code_type, string_type, budget: values::MOST_ITEMS_IN_ALL })
    }

    fn field(&mut self, object: u64, offset: u64) -> Option<u64> {
        self.memory.word(object.checked_add(offset)?)
    }

    fn number(&mut self, object: u64, offset: u64) -> Option<i32> {
        self.memory.array(object.checked_add(offset)?).map(i32::from_ne_bytes)
    }

    fn type_of(&mut self, object: u64) -> Option<u64> {
        self.field(object, self.layout.header - 8)
    }

    /// A word of an object, counted from the end of its header. The first is the length of most collections.
    fn member(&mut self, object: u64, index: u64) -> Option<u64> {
        self.field(object, self.layout.header + 8 * index)
    }

    /// The object that a frame's field refers to. The low bits are a tag since 3.14.
    fn reference(&mut self, frame: u64, offset: u64) -> Option<u64> {
        Some(self.field(frame, offset)? & !3)
    }

    /// Innermost first.
    fn calls(&mut self, thread: Option<Pid>, most: usize) -> Option<Vec<Call>> {
        let Layout { to_threads, next_thread, thread_id, to_frame, frame: [caller, ..], .. } = self.layout.clone();
        let newest = to_threads.into_iter().try_fold(self.runtime, |at, offset| self.field(at, offset))?;
        let mut oldest_first = self.chain(newest, next_thread).into_iter().rev();
        let state = oldest_first.find(|&state| {
            thread
                .is_none_or(|id| thread_id.iter().any(|&offset| self.field(state, offset) == Some(id.as_raw() as u64)))
        })?;
        let innermost = to_frame.into_iter().try_fold(state, |at, offset| self.field(at, offset))?;
        let frames = self.chain(innermost, caller);
        Some(frames.into_iter().filter_map(|frame| self.call(frame)).take(most).collect())
    }

    fn chain(&mut self, first: u64, link: u64) -> Vec<u64> {
        std::iter::successors(Some(first), |&at| self.field(at, link)).take_while(|&at| at != 0).take(DEEPEST).collect()
    }

    /// The interpreter's own frames give `None`, and so do those of `python -m mpi4py`.
    fn call(&mut self, frame: u64) -> Option<Call> {
        let Layout { frame: [_, code, position], code: [file, name, first_line, table], lines, .. } = self.layout;
        let code = self.reference(frame, code)?;
        if self.type_of(code)? != self.code_type {
            return None;
        }
        let (path, function) = (self.name(code, file)?, self.name(code, name)?);
        if path.starts_with("<frozen") || path == "<shim>" || path.ends_with("/runpy.py") || path.contains("/mpi4py/") {
            return None;
        }
        let offset = match lines {
            Lines::Steps => self.number(frame, position)?.into(),
            Lines::Lengths => i64::from(self.number(frame, position)?) * 2,
            Lines::Locations(start) => {
                let instruction = self.field(frame, position)?;
                // A frame that has not begun points just before its first instruction.
                let starts = self.copies_of(code).into_iter().chain([code.wrapping_add(start)]);
                starts.map(|start| instruction.wrapping_sub(start) as i64).filter(|&offset| offset >= -2).min()?
            }
        };
        let table = self.field(code, table)?;
        let table = self.bytes(table, 1 << 20)?.items;
        let line = i64::from(self.number(code, first_line)?) + lines.after_first(&table, offset)?;
        Some(Call { frame, code, function, source: Source { file: path, line: line.try_into().ok()? } })
    }

    /// Where the threads of a free-threaded build have their own copies of the code's instructions.
    fn copies_of(&mut self, code: u64) -> Vec<u64> {
        let Some(array) = self.layout.copies.and_then(|offset| self.field(code, offset)) else { return Vec::new() };
        let count = self.field(array, 0).unwrap_or(0).min(DEEPEST as u64);
        (1..=count).filter_map(|index| self.field(array, 8 * index)).collect()
    }

    /// The string that a field of `object` points at.
    fn name(&mut self, object: u64, offset: u64) -> Option<String> {
        let string = self.field(object, offset)?;
        Some(self.text(string, LONGEST_NAME)?.items.into_iter().collect())
    }
}
