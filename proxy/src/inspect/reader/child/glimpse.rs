//! Finds where each of many samples of one rank was, for `rankrun top`.

use std::collections::HashMap;
use std::fs::File;
use std::time::{Duration, Instant};

use rankrun_protocol::stack::{Activity, NoStack, Part, call_site};
use rankrun_protocol::top::Site;
use rankrun_protocol::{Pid, symbol};

use super::symbols::Symbols;
use super::unwind::{Images, Space};
use super::{python, threads};
use crate::inspect::capture::Capture;
use crate::inspect::reader::message::Glimpses;
use crate::sys::cpu_time;
use crate::sys::proc::{Mapping, Memory};

/// Reading a process's mappings costs more than a second's samples of it do, so they are kept for this long.
const MAPPINGS_KEPT: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Glimpser {
    mappings: HashMap<Pid, (Instant, Vec<Mapping>)>,
    /// This process's processor time at the previous answer.
    used: Duration,
}

impl Glimpser {
    pub fn read(
        &mut self,
        pid: Pid,
        captures: &[Capture],
        memory: File,
        images: &mut Images,
        symbols: &mut Symbols,
    ) -> Result<Glimpses, NoStack> {
        self.mappings.retain(|_, (read, _)| read.elapsed() < MAPPINGS_KEPT);
        let thread = captures.last().map_or(pid, |capture| capture.thread);
        let is_known = |mappings: &[Mapping], code| mappings.iter().any(|it| it.executable && it.range.contains(&code));
        let (read, mut space) = match self.mappings.remove(&pid) {
            Some((read, mappings)) if captures.iter().all(|capture| is_known(&mappings, capture.registers.pc)) => {
                (read, Space::new(thread, mappings, Memory::new(memory), images))
            }
            _ => (Instant::now(), super::open(thread, memory, images)?),
        };
        let mut glimpses = Glimpses::default();
        for capture in captures {
            let steps = space.unwind(capture);
            let mut frames = symbols.name(&steps, &mut space).frames;
            glimpses.is_script |= frames.iter().any(|frame| symbol::is_python(&frame.module));
            python::substitute(&mut frames, &mut space, (capture.thread != pid).then_some(capture.thread));
            let mut stack = threads::program_stack(&frames, &call_site(&frames), capture.activity);
            // The way back to the program can be lost, as when a sleeping thread's frame pointer is not known.
            let is_lost = stack.frames.is_empty() && stack.activity != Activity::Stopped;
            if is_lost && frames.iter().any(|frame| frame.part == Part::Mpi) {
                stack.activity = Activity::Mpi;
            }
            glimpses.sites.push(Site::of(&stack));
            glimpses.last = Some(stack);
        }
        self.mappings.insert(pid, (read, space.mappings));
        let used = cpu_time::of_this_thread();
        glimpses.cost = used - std::mem::replace(&mut self.used, used);
        Ok(glimpses)
    }
}
