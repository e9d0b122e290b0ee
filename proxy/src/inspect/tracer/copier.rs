//! Copies threads' stacks, and remembers what makes the next copy cheaper.

use std::collections::HashMap;
use std::ops::Range;

use rankrun_protocol::Pid;
use rankrun_protocol::stack::Activity;

use crate::inspect::arch::{self, Registers};
use crate::inspect::capture::Capture;
use crate::sys::proc::{Mapping, Status, SystemCall};

const MOST_PLACES: usize = 1024;

#[derive(Default)]
pub struct Copier(HashMap<Pid, Known>);

#[derive(Default)]
struct Known {
    mappings: Vec<Range<u64>>,
    /// The threads whose system calls we have restarted, with their registers at the time.
    restarted: HashMap<Pid, Registers>,
    /// The registers of threads that we woke, by their program counter and stack pointer.
    sleepers: HashMap<(u64, u64), Registers>,
}

impl Copier {
    pub fn copy(&mut self, pid: Pid, thread: Pid, registers: Registers, activity: Activity) -> Capture {
        let Known { mappings, sleepers, .. } = self.0.entry(pid).or_default();
        if activity != Activity::Running {
            if sleepers.len() == MOST_PLACES {
                sleepers.clear();
            }
            sleepers.insert((registers.pc, registers.sp), registers);
        }
        let holds_stack = |range: &&Range<u64>| range.contains(&registers.sp);
        if !mappings.iter().any(|range| holds_stack(&range)) {
            *mappings = Mapping::all(thread).unwrap_or_default().into_iter().map(|mapping| mapping.range).collect();
        }
        Capture::take(thread, registers, activity, mappings.iter().find(holds_stack).cloned().unwrap_or(0..0))
    }

    pub fn note_restart(&mut self, pid: Pid, thread: Pid, registers: Registers) {
        self.0.entry(pid).or_default().restarted.insert(thread, registers);
    }

    /// Restarting a call such as `epoll_wait` restarts its timeout, which regular samples would put off for ever. So
    /// a thread that is still in the call that we restarted is copied without a second stop.
    pub fn copy_without_stop(
        &mut self,
        pid: Pid,
        thread: Pid,
        call: Option<SystemCall>,
        activity: Activity,
    ) -> Option<Capture> {
        let restarted = &mut self.0.get_mut(&pid)?.restarted;
        let registers = *restarted.get(&thread)?;
        if call.is_some_and(|call| (call.pc, call.sp) == (registers.pc, registers.sp)) {
            return Some(self.copy(pid, thread, registers, activity));
        }
        restarted.remove(&thread);
        None
    }

    /// Returns `None` if the thread should be stopped, to learn the registers that `/proc` leaves out. Without those,
    /// a stack can be followed only as far as the first function that uses a frame pointer.
    pub fn copy_sleeper(&mut self, pid: Pid, thread: Pid, call: SystemCall, activity: Activity) -> Option<Capture> {
        let known = self.0.get(&pid).and_then(|known| known.sleepers.get(&(call.pc, call.sp))).copied();
        if known.is_none() && activity == Activity::Sleeping && arch::goes_on_unnoticed(call.number) {
            return None;
        }
        let registers = known.unwrap_or(Registers { pc: call.pc, sp: call.sp, ..Registers::default() });
        Some(self.copy(pid, thread, registers, activity))
    }

    pub fn forget(&mut self, pid: Pid) {
        self.0.remove(&pid);
    }

    pub fn forget_ended(&mut self) {
        self.0.retain(|&pid, known| {
            known.restarted.retain(|&thread, _| Status::of(thread).is_some());
            Status::of(pid).is_some()
        });
    }
}
