//! From addresses to functions and source lines.

use blazesym::symbolize::source::{self, Elf};
use blazesym::symbolize::{CodeInfo, Input, Symbolizer};
use rankrun_protocol::stack::{Frame, Part, Source};
use rankrun_protocol::symbol;

use super::unwind::{Location, Space, Step, shorten};
use crate::inspect::arch::{self, Callee};

/// A frame, and the stack pointer and next instruction that it had.
pub struct Named {
    pub frame: Frame,
    pub sp: u64,
    pub pc: u64,
}

pub struct Symbols(Symbolizer);

impl Default for Symbols {
    fn default() -> Self {
        // Files are known by descriptors that stay open, so they never change under their names.
        Self(Symbolizer::builder().enable_auto_reload(false).enable_demangling(false).build())
    }
}

impl Symbols {
    /// Innermost first, with inlined calls, and without the start-up code that called `main`.
    pub fn name(&self, steps: &[Step], space: &mut Space<'_>) -> Vec<Named> {
        let mut named: Vec<Named> = Vec::new();
        for step in shorten(steps) {
            let location = space.locate(step.instruction());
            let mut frames = match &location {
                Some(location) => self.frames_at(location, location.address),
                None => vec![Frame { address: Some(step.pc), part: Part::Runtime, ..Frame::default() }],
            };
            if let Some(location) = location.filter(|location| !step.exact && location.image.part == Part::Program)
                && let Some(callee) = named.last_mut().filter(|callee| callee.frame.module != location.image.name)
            {
                let lost = self.recover_call(&step, &location, &mut callee.frame, space);
                named.extend(lost.map(|frame| Named { frame, sp: step.sp, pc: step.pc }));
            }
            frames.last_mut().into_iter().for_each(|outermost| outermost.omitted = step.omitted);
            named.extend(frames.into_iter().map(|frame| Named { frame, sp: step.sp, pc: step.pc }));
        }
        drop_start_up(&mut named);
        count_repeats(&mut named);
        named
    }

    /// A function that ends in a call leaves the stack before that call returns, so the call
    /// instruction knows better what was called. Either corrects the name of the library's frame,
    /// or returns the frame that the program itself lost.
    fn recover_call(&self, step: &Step, at: &Location, callee: &mut Frame, space: &mut Space<'_>) -> Option<Frame> {
        match arch::callee(step.pc, &mut space.memory)? {
            Callee::Slot(slot) => {
                let name = &symbol::plain(&demangled(at.image.import(slot.wrapping_sub(at.bias))?), None);
                let is_mpi = |name: &str| symbol::mpi_call(name, Part::Mpi, false).is_some();
                match callee.part {
                    Part::Program => {}
                    Part::Mpi if !is_mpi(name) && callee.function.as_deref().is_some_and(is_mpi) => {}
                    // glibc's headers rename `scanf` and its like.
                    _ => {
                        callee.function =
                            Some(name.trim_start_matches("__isoc99_").trim_start_matches("__isoc23_").into())
                    }
                }
                // MPI's last act may be to call the C library.
                if callee.part == Part::Runtime && is_mpi(name) {
                    callee.part = Part::Mpi;
                }
                None
            }
            Callee::Function(start) => {
                let frame = self.frames_at(at, start.wrapping_sub(at.bias)).pop()?;
                frame.function.is_some().then_some(Frame { source: None, address: None, ..frame })
            }
        }
    }

    /// The function at `address`, after those that were inlined into it there.
    fn frames_at(&self, location: &Location, address: u64) -> Vec<Frame> {
        let image = &location.image;
        let nameless =
            Frame { module: image.name.clone(), address: Some(address), part: image.part, ..Frame::default() };
        let look_up = |debug_syms| {
            let source = source::Source::Elf(Elf { debug_syms, ..Elf::new(image.path()?) });
            self.0.symbolize_single(&source, Input::VirtOffset(address)).ok()?.into_sym()
        };
        // The C library's debug files take longer to read than all the rest, for lines that help no user.
        let with_lines = (image.part == Part::Program).then(|| look_up(true)).flatten();
        let Some(symbol) = with_lines.or_else(|| look_up(false)) else { return vec![nameless] };
        let inlined = symbol.inlined.iter().rev().map(|inlined| (&inlined.name, inlined.code_info.as_ref()));
        let frame = |(name, code): (&std::borrow::Cow<'_, str>, Option<&CodeInfo<'_>>)| {
            let source = code.and_then(source_of);
            Frame {
                function: Some(symbol::plain(&demangled(name), source.as_ref().map(|source| source.file.as_str()))),
                address: source.is_none().then_some(address),
                part: if code.is_some_and(is_system_header) { Part::Runtime } else { image.part },
                source,
                ..nameless.clone()
            }
        };
        inlined.chain([(&symbol.name, symbol.code_info.as_deref())]).map(frame).collect()
    }
}

/// The symbolizer's own way takes any name for C++, and makes `float` of a C function `f`.
fn demangled(symbol: &str) -> String {
    let as_rust = || rustc_demangle::try_demangle(symbol).ok().map(|name| format!("{name:#}"));
    let as_cxx = || cpp_demangle::Symbol::new(symbol).ok()?.demangle().ok();
    let is_mangled = symbol.starts_with("_Z") || symbol.starts_with("_R");
    is_mangled.then(|| as_rust().or_else(as_cxx)).flatten().unwrap_or_else(|| symbol.to_owned())
}

fn source_of(code: &CodeInfo<'_>) -> Option<Source> {
    let file = code.to_path().file_name()?.to_string_lossy().into_owned();
    Some(Source { file, line: code.line.filter(|&line| line > 0)? })
}

fn is_system_header(code: &CodeInfo<'_>) -> bool {
    let path = code.to_path();
    path.starts_with("/usr/include") || path.to_string_lossy().contains("/include/c++/")
}

/// A compiler inlines a recursive function into itself, so each frame that [`shorten`] kept may be many calls.
fn count_repeats(named: &mut Vec<Named>) {
    if named.iter().any(|named| named.frame.omitted > 0) {
        named.dedup_by(|Named { frame: caller, .. }, Named { frame: kept, .. }| {
            let repeats = kept.source.is_some() && (&kept.function, &kept.source) == (&caller.function, &caller.source);
            kept.omitted += if repeats { 1 + caller.omitted } else { 0 };
            repeats
        });
    }
}

fn drop_start_up(named: &mut Vec<Named>) {
    let is = |named: &Named, function| named.frame.function.as_deref() == Some(function);
    let is_fortran = |named: &Named| named.frame.source.as_ref().is_some_and(|source| symbol::is_fortran(&source.file));
    match named.iter().rposition(|named| is(named, "main")) {
        // gfortran's `main` only calls the main program.
        Some(main @ 1..) if is_fortran(&named[main]) || is(&named[main - 1], "MAIN__") => named.truncate(main),
        Some(main) => named.truncate(main + 1),
        None => {
            if let [.., libc, _start] = &named[..]
                && is(libc, "__libc_start_main")
            {
                named.pop();
            }
            // The C library starts threads too.
            let libc = named.last().map(|named| &named.frame).filter(|frame| frame.part == Part::Runtime);
            let first = libc.and_then(|libc| named.iter().rposition(|named| named.frame.module != libc.module));
            named.truncate(first.map_or(named.len(), |first| first + 1));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_mangled_names_are_demangled() {
        let symbols = ["f", "Si", "_Reduce", "_ZN4mesh4Grid4cellEi", "_ZN2cg5solve17h0123456789abcdefE"];
        assert_eq!(symbols.map(demangled), ["f", "Si", "_Reduce", "mesh::Grid::cell(int)", "cg::solve"]);
    }
}
