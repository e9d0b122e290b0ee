//! From a thread's registers to the addresses of its callers.

use std::collections::HashMap;
use std::fs::File;
use std::path::Path;
use std::rc::Rc;

use framehop::FrameAddress;
use rankrun_protocol::Pid;

use super::image::Image;
use crate::inspect::arch::{self, Cache, Registers};
use crate::inspect::capture::Capture;
use crate::sys::proc::{self, FileId, Mapping, Memory};

/// The number of frames in an 8 MB stack that has overflowed with the smallest frames there are.
const DEEPEST: usize = 512 << 10;
/// A stack of more frames is shortened.
const LONG: usize = 40;
const KEPT_OUTERMOST: usize = 8;

/// The files of all ranks, each loaded when a stack first passes through it.
#[derive(Default)]
pub struct Images {
    loaded: HashMap<FileId, Rc<Image>>,
    rules: Cache,
}

/// One process's address space.
pub struct Space<'a> {
    /// One of its threads that is alive.
    pub thread: Pid,
    pub mappings: Vec<Mapping>,
    pub memory: Memory,
    images: &'a mut Images,
}

/// An address, and where it is in its file.
pub struct Location {
    pub image: Rc<Image>,
    pub address: u64,
    /// What loading the file added to its addresses.
    pub bias: u64,
}

/// A frame before it has a name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Step {
    pub pc: u64,
    pub sp: u64,
    /// `pc` is the instruction that was interrupted, and not one that a call returns to.
    pub exact: bool,
    /// Callers that [`shorten`] left out.
    pub omitted: u32,
}

impl Step {
    /// An address within the frame's current instruction.
    pub fn instruction(&self) -> u64 {
        self.pc.saturating_sub(u64::from(!self.exact))
    }
}

impl Images {
    /// The file that `descriptor` leads to, or the one at `path` below it if that is a folder.
    pub fn of_file(&mut self, descriptor: &File, path: &Path) -> Rc<Image> {
        let mut reachable = proc::path_of(descriptor);
        if reachable.is_dir() {
            reachable.push(path.strip_prefix("/").unwrap_or(path));
        }
        let image = Image::of_file(&reachable, path);
        // The symbols are cached by descriptor, so each file must be opened once and stay open.
        if image.path().is_none() {
            Rc::new(image)
        } else {
            self.loaded.entry(image.id).or_insert(Rc::new(image)).clone()
        }
    }
}

impl<'a> Space<'a> {
    pub fn new(thread: Pid, mappings: Vec<Mapping>, memory: Memory, images: &'a mut Images) -> Self {
        Self { thread, mappings, memory, images }
    }

    /// A word of the captured thread's stack.
    pub fn word(&mut self, capture: &Capture, address: u64) -> Option<u64> {
        words(capture, &mut self.memory)(address)
    }

    fn code_at(&self, address: u64) -> Option<&Mapping> {
        let mapping = self.mappings.get(self.mappings.partition_point(|mapping| mapping.range.end <= address))?;
        (mapping.executable && mapping.range.contains(&address)).then_some(mapping)
    }

    pub fn locate(&mut self, code: u64) -> Option<Location> {
        let mapping = self.code_at(code).filter(|mapping| mapping.file.inode != 0 || mapping.path == *"[vdso]")?;
        let (file, offset) = (mapping.file, mapping.offset + (code - mapping.range.start));
        if !self.images.loaded.contains_key(&file) {
            let image = Image::load(self.thread, mapping, &self.mappings, &self.memory);
            // A rank that has just ended yields nothing, and that failure must not be cached.
            image.address_at(offset)?;
            self.images.loaded.insert(file, Rc::new(image));
        }
        let image = Rc::clone(&self.images.loaded[&file]);
        let address = image.address_at(offset)?;
        Some(Location { image, address, bias: code.wrapping_sub(address) })
    }

    /// Innermost first, and as far as the stack makes sense.
    pub fn unwind(&mut self, capture: &Capture) -> Vec<Step> {
        let mut steps = Vec::new();
        let mut next = Some((capture.registers, true));
        while let Some((frame, exact)) = next.filter(|_| steps.len() < DEEPEST) {
            let step = Step { pc: frame.pc, sp: frame.sp, exact, omitted: 0 };
            next = if arch::is_signal_return(frame.pc, &mut self.memory) {
                // framehop cannot follow these frames' rules, which read memory.
                let outer = arch::interrupted(frame.sp, &mut words(capture, &mut self.memory));
                outer.filter(|outer| outer.pc != frame.pc).map(|outer| (outer, true))
            } else {
                steps.push(step);
                let caller = self.caller(step, frame, capture);
                let is_further = |caller: &Registers| caller.sp > frame.sp || (exact && caller.sp == frame.sp);
                caller
                    .filter(|caller| is_further(caller) && self.code_at(caller.pc).is_some())
                    .map(|caller| (caller, false))
            };
        }
        steps
    }

    fn caller(&mut self, step: Step, frame: Registers, capture: &Capture) -> Option<Registers> {
        let is_code = self.code_at(step.instruction()).is_some();
        let location = self.locate(step.instruction());
        let word = &mut words(capture, &mut self.memory);
        if !is_code {
            // A call through a bad pointer.
            return arch::caller_at_entry(frame, word);
        }
        // Generated code has no tables, and an empty unwinder follows its frame pointers.
        let no_tables = arch::Unwinder::new();
        let (unwinder, bias) = location.as_ref().map_or((&no_tables, 0), |at| (&at.image.unwinder, at.bias));
        let address = match step.pc.wrapping_sub(bias) {
            pc if step.exact => FrameAddress::from_instruction_pointer(pc),
            pc => FrameAddress::from_return_address(pc)?,
        };
        arch::caller(unwinder, &mut self.images.rules, address, frame, word)
    }
}

fn words<'a>(capture: &'a Capture, memory: &'a mut Memory) -> impl FnMut(u64) -> Option<u64> + 'a {
    |address| capture.from(address).first_chunk().copied().map(u64::from_ne_bytes).or_else(|| memory.word(address))
}

/// Drops the repeats of a deep recursion, and then the middle of what is still too long.
pub fn shorten(steps: &[Step]) -> Vec<Step> {
    if steps.len() <= LONG {
        return steps.to_vec();
    }
    let mut seen = HashMap::<u64, u32>::new();
    let mut kept: Vec<Step> = Vec::new();
    for &step in steps {
        let times = seen.entry(step.pc).and_modify(|times| *times += 1).or_insert(1);
        match kept.last_mut() {
            Some(callee) if *times > 2 => callee.omitted += 1,
            _ => kept.push(step),
        }
    }
    if kept.len() > LONG {
        let middle = LONG - KEPT_OUTERMOST..kept.len() - KEPT_OUTERMOST;
        let dropped: u32 = kept.drain(middle.clone()).map(|step| 1 + step.omitted).sum();
        kept[middle.start - 1].omitted += dropped;
    }
    kept
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shortened(addresses: impl Iterator<Item = u64>) -> Vec<(u64, u32)> {
        let steps: Vec<_> = addresses.map(|pc| Step { pc, sp: 0, exact: false, omitted: 0 }).collect();
        shorten(&steps).iter().map(|step| (step.pc, step.omitted)).collect()
    }

    #[test]
    fn mutual_recursion_shows_twice_and_is_then_counted() {
        let stack = [1].into_iter().chain([2, 3].into_iter().cycle().take(1000)).chain([4]);
        assert_eq!(shortened(stack), [(1, 0), (2, 0), (3, 0), (2, 0), (3, 996), (4, 0)]);
    }

    #[test]
    fn a_long_stack_keeps_both_ends_and_counts_the_rest() {
        let kept = shortened(0..100);
        assert_eq!((kept.len(), kept[0], kept[31], kept[32], kept[39]), (40, (0, 0), (31, 60), (92, 0), (99, 0)));
    }
}
