//! Reads every thread of a sampled rank, and makes one stack of them that says what the rank is doing.

use std::hash::{DefaultHasher, Hasher};

use rankrun_protocol::stack::{Activity, CallSite, Frame, Part, Stack, call_site};
use rankrun_protocol::{Pid, symbol};

use super::python;
use super::symbols::{NamedStack, Symbols};
use super::unwind::{Space, Step};
use crate::inspect::arch;
use crate::inspect::capture::{Capture, ReturnPoint};
use crate::inspect::reader::message::{CallKind, MpiCall, RankStack};

/// How much of a stack goes into a [`fingerprint`].
const HASHED: u64 = 64 << 10;
const MOST_LOCKED_THREADS: usize = 4;

struct Thread {
    stack: Stack,
    role: Role,
    call: Option<MpiCall>,
}

/// How much a thread says about its rank, the most telling first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Role {
    InMpi,
    Computing,
    /// The main thread, unless it only waits for others.
    Main,
    WaitsForLock,
    /// Another thread, which sleeps in code of the program.
    Worker,
    WaitsForThreads,
    /// It has none of the program's frames.
    Idle,
}

/// `captures` has the main thread first. Returns `None` if it is empty.
pub fn read(pid: Pid, captures: &[Capture], space: &mut Space<'_>, symbols: &mut Symbols) -> Option<RankStack> {
    let mut threads = Vec::new();
    // The main thread's way into its OpenMP region, which is the team's other threads' way too.
    let mut region_callers = Vec::new();
    for capture in captures {
        let steps = space.unwind(capture);
        let native = symbols.name(&steps, space);
        let is_main = capture.thread == pid;
        let mut frames = native.frames.clone();
        python::substitute(&mut frames, space, (!is_main).then_some(capture.thread));
        let site = call_site(&frames);
        let mut stack = program_stack(&frames, &site, capture.activity);
        let role = role(&stack, &native.frames, &frames[..site.depth], is_main);
        match frames.iter().rposition(is_openmp) {
            Some(runtime) if is_main => region_callers = own_frames(&frames[runtime..]),
            Some(runtime) if runtime + 1 == frames.len() && !stack.frames.is_empty() => {
                stack.frames.extend_from_slice(&region_callers);
            }
            _ => {}
        }
        let call = (role == Role::InMpi).then(|| mpi_call(capture, &stack, &native, &steps, space));
        threads.push(Thread { stack, role, call });
    }
    let computes = threads.iter().any(|thread| thread.role == Role::Computing);
    let calls = threads.iter().filter_map(|thread| thread.call).collect();
    let mut stack = threads.iter().min_by_key(|thread| thread.role)?.stack.clone();
    if !computes {
        stack.locked_threads = locked_threads(threads, &stack);
    }
    Some(RankStack { stack, computes, calls })
}

/// The stack as a user thinks of it.
pub fn program_stack(frames: &[Frame], site: &CallSite, activity: Activity) -> Stack {
    let mut frames = own_frames(&frames[site.depth..]);
    if let Some(running) = frames.first_mut().filter(|_| !site.in_mpi && site.call.is_none()) {
        // The address would keep apart ranks that are in the same loop.
        running.address = None;
    }
    let activity = match activity {
        Activity::Stopped => activity,
        _ if site.in_mpi => Activity::Mpi,
        // It has woken, and waits for a processor.
        _ if site.call.as_ref().is_some_and(|call| call.ends_with("sleep")) => Activity::Sleeping,
        _ => activity,
    };
    Stack { frames, call: site.call.clone(), activity, locked_threads: Vec::new() }
}

fn own_frames(frames: &[Frame]) -> Vec<Frame> {
    frames.iter().filter(|frame| frame.part == Part::Program).cloned().collect()
}

/// `called` are the library's frames inside the program's last call.
fn role(stack: &Stack, native: &[Frame], called: &[Frame], is_main: bool) -> Role {
    let calls = |is: fn(&str) -> bool| called.iter().any(|frame| frame.function.as_deref().is_some_and(is));
    // An idle OpenMP thread spins in its runtime, which the program's frames have called.
    let is_own = |frame: &Frame| frame.part == Part::Program || symbol::is_python(&frame.module);
    let is_in_own_code = native.iter().take_while(|frame| !is_openmp(frame)).any(is_own);
    match stack.activity {
        Activity::Mpi => Role::InMpi,
        Activity::Running if is_in_own_code => Role::Computing,
        _ if stack.frames.is_empty() => Role::Idle,
        _ if calls(symbol::takes_lock) => Role::WaitsForLock,
        _ if calls(symbol::waits_for_threads) || called.iter().any(is_openmp) => Role::WaitsForThreads,
        _ if is_main => Role::Main,
        _ => Role::Worker,
    }
}

fn is_openmp(frame: &Frame) -> bool {
    ["libgomp", "libomp", "libiomp"].iter().any(|library| frame.module.starts_with(library))
}

/// The different places at which threads wait for a lock, other than the one that is `shown` already.
fn locked_threads(threads: Vec<Thread>, shown: &Stack) -> Vec<Stack> {
    let locked = threads.into_iter().filter(|thread| thread.role == Role::WaitsForLock);
    // Whether such a thread spins or sleeps would only keep apart ranks that are in the same place.
    let mut stacks: Vec<_> = locked.map(|thread| Stack { activity: Activity::Sleeping, ..thread.stack }).collect();
    stacks.retain(|stack| stack.frames != shown.frames);
    stacks.sort();
    stacks.dedup();
    stacks.truncate(MOST_LOCKED_THREADS);
    stacks
}

fn mpi_call(capture: &Capture, stack: &Stack, native: &NamedStack, steps: &[Step], space: &mut Space<'_>) -> MpiCall {
    let kind = match stack.call.as_deref() {
        Some("MPI_Finalize") => CallKind::Finalize,
        Some(call) if symbol::is_polling(call) => CallKind::Polling,
        _ => CallKind::Blocking,
    };
    let caller = caller_of_mpi(native);
    MpiCall {
        thread: capture.thread,
        kind,
        fingerprint: caller.zip(steps.last()).and_then(|(caller, last)| fingerprint(capture, caller.sp, last.sp)),
        returns_to: caller.and_then(|caller| return_point(capture, caller, steps, space)),
    }
}

/// The frame that the MPI call will return to.
fn caller_of_mpi(native: &NamedStack) -> Option<Step> {
    let depth = match call_site(&native.frames) {
        CallSite { depth, in_mpi: true, .. } => depth,
        // The call has no name, and the program's frames are Python's.
        _ => native.frames.iter().rposition(|frame| frame.part == Part::Mpi)? + 1,
    };
    let (callee, caller) = (native.steps.get(depth.checked_sub(1)?)?, native.steps.get(depth)?);
    // A call that was inlined shares its caller's frame, and has no return of its own.
    Some(*caller).filter(|caller| callee.sp < caller.sp)
}

/// Looks for the return address in the callee's frame, where its place depends on the processor.
fn return_point(capture: &Capture, caller: Step, steps: &[Step], space: &mut Space<'_>) -> Option<ReturnPoint> {
    let callee = steps.iter().rfind(|step| step.sp < caller.sp)?;
    let mut slots = (callee.sp..caller.sp).rev().skip(7).step_by(8).take(HASHED as usize / 8);
    let slot = slots.find(|&slot| space.word(capture, slot).map(arch::code_address) == Some(caller.pc))?;
    Some(ReturnPoint { address: caller.pc, slot })
}

/// Hashes the callers' frames. That tells most loops that are always found in one call from a call that never ends.
fn fingerprint(capture: &Capture, innermost_sp: u64, outermost_sp: u64) -> Option<u64> {
    let start = innermost_sp.checked_sub(arch::SAVED_FOR_CALLER)?;
    let mut hasher = DefaultHasher::new();
    hasher.write(capture.from(start).get(..outermost_sp.checked_sub(start)?.min(HASHED) as usize)?);
    Some(hasher.finish())
}
