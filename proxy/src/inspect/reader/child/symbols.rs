//! From addresses to functions and source lines.

use std::borrow::Cow;
use std::collections::HashMap;
use std::os::unix::net::UnixStream;
use std::path::{Component, PathBuf};
use std::rc::Rc;

use blazesym::symbolize::source::{self, Elf};
use blazesym::symbolize::{CodeInfo, Input, Sym, Symbolizer};
use rankrun_protocol::stack::{Frame, Part, Source};
use rankrun_protocol::symbol;

use super::demangle::demangle;
use super::image::Image;
use super::unwind::{Location, Space, Step, shorten};
use crate::inspect::arch::{self, Callee};
use crate::inspect::reader::message::{self, DebugInfo, Reply};
use crate::sys::proc::FileId;

const MOST_CACHED_ADDRESSES: usize = 1 << 16;

/// A thread's frames, innermost first. `steps` says for each where it is, which inlined calls have in common.
pub struct NamedStack {
    pub frames: Vec<Frame>,
    pub steps: Vec<Step>,
}

pub struct Symbols {
    /// Files whose debug information must be left alone.
    pub without_lines: Vec<FileId>,
    symbolizer: Symbolizer,
    /// By file, address, and whether lines were wanted.
    cache: HashMap<(FileId, u64, bool), Vec<Frame>>,
    proxy: Rc<UnixStream>,
}

impl Symbols {
    pub fn new(proxy: Rc<UnixStream>) -> Self {
        // Files are known by descriptors that stay open, so they never change under their names.
        let symbolizer = Symbolizer::builder().enable_auto_reload(false).enable_demangling(false).build();
        Self { without_lines: Vec::new(), symbolizer, cache: HashMap::new(), proxy }
    }

    /// Includes inlined calls, and leaves out our own hooks and the start-up code that called `main`.
    pub fn name(&mut self, steps: &[Step], space: &mut Space<'_>) -> NamedStack {
        let mut named: Vec<(Frame, Step)> = Vec::new();
        for step in shorten(steps) {
            let location = space.locate(step.instruction());
            if let Some(ours) = location.as_ref().filter(|it| symbol::is_our_library(&it.image.name)) {
                match named.last_mut() {
                    Some((callee, _)) => callee.omitted += step.omitted,
                    // The hook's caller will give this frame the name of the function that it meant to call.
                    None => named.push((Frame { part: Part::Runtime, ..nameless(&ours.image, ours.address) }, step)),
                }
                continue;
            }
            let mut frames = match &location {
                Some(location) => self.frames_at(&location.image, location.address),
                None => vec![Frame { address: Some(step.pc), part: Part::Runtime, ..Frame::default() }],
            };
            if let Some(location) = location.filter(|_| !step.exact)
                && let Some((callee, _)) = named.last_mut().filter(|(callee, _)| callee.module != location.image.name)
                && let Some(lost) = self.recover_call(&step, &location, callee, space)
            {
                named.push((lost, step));
            }
            if let Some(outermost) = frames.last_mut() {
                outermost.omitted = step.omitted;
            }
            named.extend(frames.into_iter().map(|frame| (frame, step)));
        }
        count_repeats(&mut named);
        let (mut frames, mut steps): (Vec<_>, Vec<_>) = named.into_iter().unzip();
        frames.truncate(depth_without_start_up(&frames));
        steps.truncate(frames.len());
        NamedStack { frames, steps }
    }

    /// The frame of a call instruction. Where calls were inlined, it is the innermost that is not from a system header.
    pub fn caller_at(&mut self, image: &Image, address: u64) -> Frame {
        // Files that could not be opened have no id, and so must not meet in the cache.
        let mut frames = if image.path().is_some() { self.frames_at(image, address) } else { Vec::new() };
        let own = frames.iter().position(|frame| frame.part == image.part);
        own.map_or_else(|| nameless(image, address), |own| frames.swap_remove(own))
    }

    /// A function that ends in a call leaves the stack before that call returns, so the caller's call instruction
    /// knows better what was called. This corrects the name of a library's frame, or returns a frame of the program
    /// that was lost.
    fn recover_call(&mut self, step: &Step, at: &Location, callee: &mut Frame, space: &mut Space<'_>) -> Option<Frame> {
        let from_program = at.image.part == Part::Program;
        // Python's and Fortran's bindings count as MPI's own, and make the calls that the program means.
        if at.image.part == Part::Runtime {
            return None;
        }
        match arch::callee(step.pc, &mut space.memory)? {
            Callee::Slot(slot) => {
                let name = &symbol::plain(&demangle(at.image.import(slot.wrapping_sub(at.bias))?), None);
                let is_mpi = |name: &str| symbol::mpi_call(name, Part::Mpi, false).is_some();
                match callee.part {
                    Part::Program => {}
                    _ if !is_mpi(name) && !from_program => {}
                    Part::Mpi if !is_mpi(name) && callee.function.as_deref().is_some_and(is_mpi) => {}
                    // glibc's headers rename `scanf` and its like.
                    _ => {
                        let name = name.trim_start_matches("__isoc99_").trim_start_matches("__isoc23_");
                        callee.function = Some(name.into());
                    }
                }
                // An MPI function may end in a tail call into the C library.
                if callee.part == Part::Runtime && is_mpi(name) {
                    callee.part = Part::Mpi;
                }
                None
            }
            Callee::Function(start) if from_program => {
                let frame = self.frames_at(&at.image, start.wrapping_sub(at.bias)).pop()?;
                frame.function.is_some().then_some(Frame { source: None, address: None, ..frame })
            }
            Callee::Function(_) => None,
        }
    }

    /// The function at `address`, after those that were inlined into it there.
    fn frames_at(&mut self, image: &Image, address: u64) -> Vec<Frame> {
        // The C library's debug files take longer to read than all the rest, for lines that help no user.
        let with_lines = image.part == Part::Program && !self.without_lines.contains(&image.id);
        let key = (image.id, address, with_lines);
        if let Some(frames) = self.cache.get(&key) {
            return frames.clone();
        }
        let mut frames = None;
        if with_lines {
            self.announce(Some(DebugInfo { file: image.id, module: image.name.clone() }));
            frames = self.look_up(image, address, true);
            self.announce(None);
        }
        let frames = frames.or_else(|| self.look_up(image, address, false));
        let frames = frames.unwrap_or_else(|| vec![nameless(image, address)]);
        if self.cache.len() == MOST_CACHED_ADDRESSES {
            self.cache.clear();
        }
        self.cache.insert(key, frames.clone());
        frames
    }

    fn look_up(&self, image: &Image, address: u64, debug_syms: bool) -> Option<Vec<Frame>> {
        let source = source::Source::Elf(Elf { debug_syms, ..Elf::new(image.path()?) });
        let Sym { name, code_info, inlined, .. } =
            self.symbolizer.symbolize_single(&source, Input::VirtOffset(address)).ok()?.into_sym()?;
        let frame = |(name, code): (&Cow<'_, str>, Option<&CodeInfo<'_>>)| {
            let source = code.and_then(source_of);
            Frame {
                function: Some(symbol::plain(&demangle(name), source.as_ref().map(|source| source.file.as_str()))),
                address: source.is_none().then_some(address),
                part: if code.is_some_and(is_system_header) { Part::Runtime } else { image.part },
                source,
                ..nameless(image, address)
            }
        };
        let inlined = inlined.iter().rev().map(|inlined| (&inlined.name, inlined.code_info.as_ref()));
        Some(inlined.chain([(&name, code_info.as_deref())]).map(frame).collect())
    }

    fn announce(&self, reading: Option<DebugInfo>) {
        // If the proxy has gone, sending the answer will show that.
        let _ = message::send_reply(&self.proxy, &Reply::<()>::Reading(reading));
    }
}

fn nameless(image: &Image, address: u64) -> Frame {
    Frame { module: image.name.clone(), address: Some(address), part: image.part, ..Frame::default() }
}

fn source_of(code: &CodeInfo<'_>) -> Option<Source> {
    // One header may be included by many relative paths, and is still one file.
    let mut path = PathBuf::new();
    for component in code.to_path().components() {
        match component {
            Component::CurDir => {}
            Component::ParentDir if path.file_name().is_some() => _ = path.pop(),
            _ => path.push(component),
        }
    }
    Some(Source { file: path.to_string_lossy().into_owned(), line: code.line.filter(|&line| line > 0)? })
}

fn is_system_header(code: &CodeInfo<'_>) -> bool {
    symbol::is_system_header(&code.to_path().to_string_lossy())
}

/// A compiler inlines a recursive function into itself, so each frame that [`shorten`] kept may be many calls.
fn count_repeats(named: &mut Vec<(Frame, Step)>) {
    if named.iter().any(|(frame, _)| frame.omitted > 0) {
        named.dedup_by(|(caller, _), (kept, _)| {
            let repeats = kept.source.is_some() && (&kept.function, &kept.source) == (&caller.function, &caller.source);
            kept.omitted += if repeats { 1 + caller.omitted } else { 0 };
            repeats
        });
    }
}

/// How many frames are left without those that started the program or the thread.
fn depth_without_start_up(frames: &[Frame]) -> usize {
    let is = |frame: &Frame, function| frame.function.as_deref() == Some(function);
    let is_fortran = |frame: &Frame| frame.source.as_ref().is_some_and(|source| symbol::is_fortran(&source.file));
    match frames.iter().rposition(|frame| is(frame, "main")) {
        // gfortran's `main` only calls the main program.
        Some(main @ 1..) if is_fortran(&frames[main]) || is(&frames[main - 1], "MAIN__") => main,
        Some(main) => main + 1,
        None => {
            let frames = match frames {
                [.., libc, _start] if is(libc, "__libc_start_main") => &frames[..frames.len() - 1],
                _ => frames,
            };
            // A thread has no `main`. It begins in the C library, whose outermost frames are dropped.
            let libc = frames.last().filter(|frame| frame.part == Part::Runtime);
            let first = libc.and_then(|libc| frames.iter().rposition(|frame| frame.module != libc.module));
            first.map_or(frames.len(), |first| first + 1)
        }
    }
}
