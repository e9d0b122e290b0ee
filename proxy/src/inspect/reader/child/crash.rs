//! Reads the stack of the thread that is ending its process.

use rankrun_protocol::Pid;
use rankrun_protocol::stack::{Crash, Frame, Part, is_crash_signal, mpi_entry, shorten_paths};

use super::python;
use super::symbols::Symbols;
use super::unwind::{Space, Step};
use crate::inspect::capture::{Capture, Suspect};
use crate::sys::proc::Status;

/// A fault within this distance of the stack pointer is taken for a stack overflow.
const GUARD_REACH: u64 = 64 << 10;

/// A fault whose place is still on a thread's stack.
#[derive(Clone, Copy)]
struct LiveFault {
    depth: usize,
    signal: i32,
    address: Option<u64>,
}

/// There are several suspects after an abort, since its PMI command does not say which thread sent it.
pub fn read(pid: Pid, suspects: &[Suspect], space: &mut Space<'_>, symbols: &mut Symbols) -> Crash {
    let mut stacks = Vec::new();
    for suspect in suspects {
        stacks.push((suspect, space.unwind(&Capture::of_held(suspect.thread, suspect.registers))));
    }
    if stacks.len() > 1 {
        stacks.sort_by_cached_key(|(suspect, steps)| {
            let frames = symbols.name(steps, space).frames;
            let has_faulted = live_fault(suspect, steps).is_some();
            (!frames.iter().any(is_aborting), !has_faulted, mpi_entry(&frames).is_none(), suspect.thread != pid)
        });
    }
    let Some((suspect, steps)) = stacks.first() else { return Crash::default() };
    let first_fault = live_fault(suspect, steps);
    let steps = &steps[first_fault.map_or(0, |fault| fault.depth)..];
    let thread = Some(suspect.thread).filter(|&thread| thread != pid);
    let mut frames = symbols.name(steps, space).frames;
    python::substitute(&mut frames, space, thread);
    shorten_paths(&mut frames);
    let address = first_fault.and_then(|fault| fault.address);
    Crash {
        frames,
        signal: first_fault.map(|fault| fault.signal),
        address,
        stack_overflow: address.is_some_and(|address| is_on_stack(address, steps)),
        thread,
    }
}

/// The thread's first fault that is still on its stack. UCX, PETSc, Fortran and sanitizers catch a
/// fault, print, and end the process from their handler.
fn live_fault(suspect: &Suspect, steps: &[Step]) -> Option<LiveFault> {
    let seen = suspect.faults.iter().find_map(|fault| {
        let at = (fault.registers.pc, fault.registers.sp);
        let depth = steps.iter().position(|step| step.exact && (step.pc, step.sp) == at)?;
        Some(LiveFault { depth, signal: fault.signal, address: fault.address })
    });
    seen.or_else(|| unseen_fault(suspect.thread, steps))
}

/// A fault that came before we had attached. Its handler has interrupted a frame, and runs with its signal blocked.
fn unseen_fault(thread: Pid, steps: &[Step]) -> Option<LiveFault> {
    let depth = 1 + steps.iter().skip(1).position(|step| step.exact)?;
    let status = Status::of(thread)?;
    let blocked: Vec<_> = (1..32).filter(|&signal| is_crash_signal(signal) && status.blocks(signal)).collect();
    if let [signal] = blocked[..] { Some(LiveFault { depth, signal, address: None }) } else { None }
}

/// Every library's way to an abort has the word in it, as in `MPID_Abort` and `ompi_mpi_abort`.
fn is_aborting(frame: &Frame) -> bool {
    frame.part != Part::Runtime && frame.function.as_ref().is_some_and(|name| name.to_lowercase().contains("_abort"))
}

/// A large array on the stack may be touched anywhere between the innermost frame's end and its caller's.
fn is_on_stack(address: u64, steps: &[Step]) -> bool {
    let Some(innermost) = steps.first() else { return false };
    let callers_sp = steps.get(1).map_or(0, |caller| caller.sp);
    (innermost.sp.saturating_sub(GUARD_REACH)..callers_sp.max(innermost.sp.saturating_add(1))).contains(&address)
}
