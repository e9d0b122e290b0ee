//! The Python frames of a rank's threads, read from the interpreter's memory.
//!
//! CPython's structures are fixed within a minor version. Every object's type is checked before it
//! is believed, so another version or a special build yields no frames rather than wrong ones.

use std::ffi::OsStr;
use std::path::Path;

use rankrun_protocol::Pid;
use rankrun_protocol::stack::{Frame, Source};
use rankrun_protocol::symbol::is_python;

use super::unwind::Space;
use crate::sys::proc::{self, Memory};

const DEEPEST: usize = 1000;
const KEPT: usize = 32;
/// `ob_type` in every object, and `next` in a thread's state.
const TYPE: u64 = 8;
const NEXT_THREAD: u64 = 8;
/// Since 3.11, one of these fields in a thread's state is `native_thread_id`.
const THREAD_ID: [u64; 4] = [144, 152, 160, 168];
/// `ob_size` in bytes and `length` in a string.
const LENGTH: u64 = 16;

/// Offsets of fields, from the headers of each version.
struct Layout {
    /// From `_PyRuntime` to the first interpreter, and on to its newest thread.
    to_threads: [u64; 2],
    /// From a thread to its innermost frame.
    to_frame: &'static [u64],
    /// In a frame: its caller, its code, and its position there.
    frame: [u64; 3],
    /// In a code object: its file, its name, its first line, and its table of lines.
    code: [u64; 4],
    lines: Lines,
    /// Where the characters of an ASCII string begin, and those of any other.
    text: [u64; 2],
}

#[derive(Clone, Copy)]
enum Lines {
    /// 3.9: a position counts bytes; the table has the steps from one line's start to the next.
    Steps,
    /// 3.10: a position counts instructions; the table has the length of each line.
    Lengths,
    /// Since 3.11: a position points at an instruction, which begin this far into the code object.
    Locations(u64),
}

#[rustfmt::skip]
fn layout(minor: u8) -> Option<Layout> {
    let (to_threads, to_frame, frame, code, lines, text): (_, &[u64], _, _, _, _) = match minor {
        9  => ([32, 8],     &[24],    [24, 32, 104], [104, 112, 40, 120], Lines::Steps,          [48, 72]),
        10 => ([32, 8],     &[24],    [24, 32, 96],  [104, 112, 40, 120], Lines::Lengths,        [48, 72]),
        11 => ([40, 16],    &[56, 8], [48, 32, 56],  [112, 120, 72, 136], Lines::Locations(184), [48, 72]),
        12 => ([40, 72],    &[56, 0], [8, 0, 56],    [112, 120, 68, 136], Lines::Locations(192), [40, 56]),
        13 => ([632, 7344], &[72],    [8, 0, 56],    [112, 120, 68, 136], Lines::Locations(200), [40, 56]),
        14 => ([808, 7344], &[72],    [8, 0, 56],    [112, 120, 68, 136], Lines::Locations(208), [40, 56]),
        _ => return None,
    };
    Some(Layout { to_threads, to_frame, frame, code, lines, text })
}

struct Interpreter<'a> {
    memory: &'a mut Memory,
    layout: Layout,
    code_type: u64,
    string_type: u64,
}

/// Puts Python's frames in place of the interpreter's. `thread` is `None` for the main one.
pub fn substitute(frames: &mut Vec<Frame>, space: &mut Space<'_>, thread: Option<Pid>) {
    if let Some(interpreter) = frames.iter().position(|frame| is_python(&frame.module))
        && let Some(mut script) = script_frames(space, thread)
    {
        // A staged script lies in another folder on each host, and is still one file.
        if let Some(stage) = proc::environment(space.thread).remove(OsStr::new("RANKRUN_STAGE_DIR")) {
            for source in script.iter_mut().filter_map(|frame| frame.source.as_mut()) {
                if let Ok(name) = Path::new(&source.file).strip_prefix(&stage) {
                    source.file = name.to_string_lossy().into_owned();
                }
            }
        }
        frames.truncate(interpreter);
        frames.extend(script);
    }
}

/// Innermost first. `None` if the process is no Python that we can read.
fn script_frames(space: &mut Space<'_>, thread: Option<Pid>) -> Option<Vec<Frame>> {
    let code = space.mappings.iter().filter(|mapping| mapping.executable && is_python(&mapping.name()));
    let code: Vec<_> = code.map(|mapping| mapping.range.end - 4096).collect();
    code.into_iter().find_map(|code| {
        let at = space.locate(code)?;
        let names = ["_PyRuntime", "PyCode_Type", "PyUnicode_Type", "Py_Version"];
        let [runtime, code_type, string_type, version] =
            names.map(|name| Some(at.image.export(name)?.wrapping_add(at.bias)));
        let minor = match version {
            Some(version) => (space.memory.word(version)? >> 16) as u8,
            None => at.image.name.split_once("python3.")?.1.split('.').next()?.parse().ok()?,
        };
        let (layout, memory) = (layout(minor)?, &mut space.memory);
        Interpreter { memory, layout, code_type: code_type?, string_type: string_type? }.frames(runtime?, thread)
    })
}

impl Interpreter<'_> {
    fn field(&mut self, object: u64, offset: u64) -> Option<u64> {
        self.memory.word(object.checked_add(offset)?)
    }

    fn number(&mut self, object: u64, offset: u64) -> Option<i32> {
        self.memory.array(object.checked_add(offset)?).map(i32::from_ne_bytes)
    }

    fn frames(&mut self, runtime: u64, thread: Option<Pid>) -> Option<Vec<Frame>> {
        let newest = self.layout.to_threads.into_iter().try_fold(runtime, |at, offset| self.field(at, offset))?;
        let mut oldest_first = self.chain(newest, NEXT_THREAD).into_iter().rev();
        let state = oldest_first.find(|&state| {
            thread
                .is_none_or(|id| THREAD_ID.iter().any(|&offset| self.field(state, offset) == Some(id.as_raw() as u64)))
        })?;
        let innermost = self.layout.to_frame.iter().try_fold(state, |at, &offset| self.field(at, offset))?;
        let frames = self.chain(innermost, self.layout.frame[0]);
        Some(frames.into_iter().filter_map(|frame| self.frame(frame)).take(KEPT).collect())
    }

    fn chain(&mut self, first: u64, link: u64) -> Vec<u64> {
        std::iter::successors(Some(first), |&at| self.field(at, link)).take_while(|&at| at != 0).take(DEEPEST).collect()
    }

    /// The interpreter's own frames give `None`, and so do those of `python -m mpi4py`.
    fn frame(&mut self, frame: u64) -> Option<Frame> {
        let Layout { frame: [_, code, position], code: [file, name, first_line, table], lines, .. } = self.layout;
        // The low bits are a tag since 3.14.
        let code = self.field(frame, code)? & !3;
        if self.field(code, TYPE)? != self.code_type {
            return None;
        }
        let (path, function) = (self.text(code, file)?, self.text(code, name)?);
        if path.starts_with("<frozen") || path == "<shim>" || path.ends_with("/runpy.py") || path.contains("/mpi4py/") {
            return None;
        }
        let offset = match lines {
            Lines::Steps => self.number(frame, position)?.into(),
            Lines::Lengths => i64::from(self.number(frame, position)?) * 2,
            Lines::Locations(start) => self.field(frame, position)?.wrapping_sub(code.wrapping_add(start)) as i64,
        };
        let table = self.field(code, table)?;
        let length = self.field(table, LENGTH).filter(|&length| length < 1 << 20)?;
        let table = self.memory.bytes(table.checked_add(32)?, length as usize)?;
        let line = i64::from(self.number(code, first_line)?) + lines.after_first(&table, offset)?;
        let source = Some(Source { file: path, line: line.try_into().ok()? });
        Some(Frame { function: Some(function), source, module: "python".to_owned(), ..Frame::default() })
    }

    fn text(&mut self, object: u64, offset: u64) -> Option<String> {
        let string = self.field(object, offset)?;
        if self.field(string, TYPE)? != self.string_type {
            return None;
        }
        let length = self.field(string, LENGTH).filter(|&length| length < 4096)? as usize;
        let state = self.number(string, 32)?;
        let (width, is_compact, is_ascii) = ((state >> 2) as usize & 7, state & 32 != 0, state & 64 != 0);
        if !is_compact || !matches!(width, 1 | 2 | 4) {
            return None;
        }
        let bytes = self.memory.bytes(string + self.layout.text[usize::from(!is_ascii)], length * width)?;
        let code_points =
            bytes.chunks(width).map(|unit| unit.iter().rfold(0, |point, &byte| (point << 8) | u32::from(byte)));
        Some(code_points.map(|point| char::from_u32(point).unwrap_or(char::REPLACEMENT_CHARACTER)).collect())
    }
}

impl Lines {
    /// How many lines after its function's first the instruction at byte `offset` is.
    fn after_first(self, table: &[u8], offset: i64) -> Option<i64> {
        let (mut end, mut line) = (0, 0);
        if let Self::Locations(_) = self {
            // An entry's first byte alone has the top bit set.
            for entry in table.chunk_by(|_, next| next & 0x80 == 0) {
                line += match (entry[0] >> 3) & 15 {
                    kind @ 10..=12 => i64::from(kind - 10),
                    13 | 14 => signed_varint(&entry[1..]),
                    _ => 0,
                };
                end += 2 * (i64::from(entry[0] & 7) + 1);
                if offset < end {
                    return Some(line);
                }
            }
            return None;
        }
        for &[bytes, lines] in table.as_chunks().0 {
            end += i64::from(bytes);
            let step = i64::from(lines as i8);
            match self {
                Self::Steps if offset < end => break,
                Self::Lengths if step == -128 => {}
                _ => line += step,
            }
            if offset < end {
                break;
            }
        }
        Some(line)
    }
}

/// Six bits a byte, least first, while the seventh is set; the lowest bit of all is the sign.
fn signed_varint(bytes: &[u8]) -> i64 {
    let length = bytes.iter().position(|byte| byte & 64 == 0).map_or(0, |last| last + 1).min(6);
    let value = bytes[..length].iter().rfold(0, |value, byte| (value << 6) | i64::from(byte & 63));
    if value & 1 == 1 { -(value >> 1) } else { value >> 1 }
}
