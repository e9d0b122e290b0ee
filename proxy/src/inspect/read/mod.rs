//! Turns captured threads into stacks with names. This is the slow part, and has a thread of its own.

pub mod image;
mod python;
mod returns;
mod symbols;
mod unwind;

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hasher};
use std::io;

use rankrun_pmi::Process;
use rankrun_protocol::stack::{Activity, Backtrace, Crash, Frame, Hidden, Part, Sight, Snapshot, Stack};
use rankrun_protocol::symbol;

use self::returns::{Place, Return};
use self::symbols::{Named, Symbols};
use self::unwind::{Images, Space};
use super::trace::capture::{Capture, Dying};
use super::{arch, procfs};
use crate::sys::procfs::{Status, Tid};

/// A fault this near the stack pointer is the stack's own.
const GUARD_REACH: u64 = 64 << 10;
/// How much of a stack goes into a [`fingerprint`].
const HASHED: u64 = 64 << 10;

/// What one sample got from a rank. It has ended if there are no threads.
pub struct Taken {
    pub process: Process,
    pub pid: Tid,
    pub threads: Result<Vec<Capture>, Hidden>,
}

#[derive(Default)]
pub struct Reader {
    images: Images,
    symbols: Symbols,
    /// Of each rank's previous sample; see [`fingerprint`].
    fingerprints: HashMap<Process, u64>,
    /// From the MPI call that it showed.
    returns: HashMap<Process, Return>,
}

/// One thread's share in its rank's [`Sight`].
struct Thread {
    stack: Stack,
    fingerprint: Option<u64>,
    returns_to: Option<Place>,
    /// It is running, and not in an idle loop of its runtime.
    computes: bool,
}

impl Reader {
    pub fn snapshot(&mut self, ranks: Vec<Taken>) -> Snapshot {
        let mut snapshot = Snapshot::default();
        for Taken { process, pid, threads } in ranks {
            let previous = self.fingerprints.remove(&process);
            let watched = self.returns.remove(&process);
            let returned = watched.as_ref().is_some_and(Return::has_happened);
            let threads = threads.and_then(|captures| self.threads(pid, &captures));
            let any_computes = threads.iter().flatten().any(|thread| thread.computes);
            // MPI may be called from any thread. Among equals the main one wins, which comes first.
            let interest = |thread: &Thread| (thread.stack.activity != Activity::Mpi, !thread.computes);
            let sight = match threads.map(|threads| threads.into_iter().min_by_key(interest)) {
                Ok(Some(Thread { stack, fingerprint, returns_to, .. })) => {
                    let changed = previous.zip(fingerprint).is_some_and(|(previous, now)| previous != now);
                    if stack.activity == Activity::Mpi && (changed || returned || any_computes) {
                        snapshot.advanced.insert(process);
                    }
                    self.fingerprints.extend(fingerprint.map(|fingerprint| (process, fingerprint)));
                    let watched = watched.filter(|watched| !returned && Some(watched.place) == returns_to);
                    self.returns.extend(watched.or_else(|| Return::watch(returns_to?)).map(|it| (process, it)));
                    Sight::Stack(stack)
                }
                Ok(None) => Sight::Ended,
                Err(hidden) => Sight::Hidden(hidden),
            };
            snapshot.add(process, sight);
        }
        snapshot
    }

    /// No sample is likely to follow, and a debugger may want the ranks' debug registers.
    pub fn rest(&mut self) {
        self.returns.clear();
    }

    fn threads(&mut self, pid: Tid, captures: &[Capture]) -> Result<Vec<Thread>, Hidden> {
        let Some(first) = captures.first() else { return Ok(Vec::new()) };
        let mut space = match Space::open(first.tid, &mut self.images) {
            Ok(space) if procfs::is_valgrind(&space.mappings) => return Err(Hidden::Valgrind),
            Ok(space) if !space.mappings.is_empty() => space,
            Err(error) if Status::of(first.tid).is_some_and(|status| !status.is_dead()) => {
                return Err(unreadable(&error));
            }
            _ => return Ok(Vec::new()),
        };
        let thread = |capture: &Capture| {
            let steps = space.unwind(capture);
            let mut named = self.symbols.name(&steps, &mut space);
            let computes = capture.activity == Activity::Running && is_in_own_code(&named);
            show_python(&mut named, &mut space, (capture.tid != pid).then_some(capture.tid as u32));
            let (stack, callers) = program_part(&named, capture.activity);
            let in_mpi = stack.activity == Activity::Mpi;
            let fingerprint =
                callers.first().zip(steps.last()).and_then(|(first, last)| fingerprint(capture, first.sp, last.sp));
            let blocks = in_mpi && !stack.call.as_deref().is_some_and(symbol::is_polling);
            // A call that was inlined shares its caller's frame, and has no return of its own.
            let callee = named[..named.len() - callers.len()].last();
            let caller = callers.first().filter(|caller| blocks && callee.is_some_and(|callee| callee.sp < caller.sp));
            let returns_to = caller.map(|caller| (capture.tid, caller.pc));
            Thread { fingerprint: fingerprint.filter(|_| blocks), returns_to, computes: computes && !in_mpi, stack }
        };
        Ok(captures.iter().map(thread).collect())
    }

    pub fn backtrace(&mut self, Dying { pid, capture, faults }: Dying) -> Backtrace {
        let mut space = match Space::open(capture.tid, &mut self.images) {
            Ok(space) => space,
            Err(error) => return Backtrace::Hidden(unreadable(&error)),
        };
        let steps = space.unwind(&capture);
        // UCX, Fortran and sanitizers catch a fault, print, and end the process from their handler.
        let first_fault = faults.iter().find_map(|fault| {
            let at = (fault.registers.pc, fault.registers.sp);
            Some((steps.iter().position(|step| step.exact && (step.pc, step.sp) == at)?, fault))
        });
        let steps = &steps[first_fault.map_or(0, |(depth, _)| depth)..];
        let mut named = self.symbols.name(steps, &mut space);
        let thread = (capture.tid != pid).then_some(capture.tid as u32);
        show_python(&mut named, &mut space, thread);
        let address = first_fault.and_then(|(_, fault)| fault.address);
        let caller_sp = steps.get(1).map_or(0, |caller| caller.sp);
        // A large array on the stack may be touched anywhere between this frame's end and its caller's.
        let stack =
            steps.first().map(|step| step.sp.saturating_sub(GUARD_REACH)..caller_sp.max(step.sp.saturating_add(1)));
        Backtrace::Taken(Crash {
            frames: named.into_iter().map(|named| named.frame).collect(),
            signal: first_fault.map(|(_, fault)| fault.signal),
            address,
            stack_overflow: stack.zip(address).is_some_and(|(stack, address)| stack.contains(&address)),
            thread,
        })
    }
}

fn unreadable(error: &io::Error) -> Hidden {
    match error.kind() {
        io::ErrorKind::PermissionDenied => Hidden::Forbidden { yama: procfs::forbidding_yama_scope() },
        _ => Hidden::Failed { problem: error.to_string() },
    }
}

/// Idle OpenMP threads spin, in their runtime, below frames of the program.
fn is_in_own_code(named: &[Named]) -> bool {
    let is_openmp = |named: &Named| ["libgomp", "libomp", "libiomp"].iter().any(|l| named.frame.module.starts_with(l));
    let is_own = |named: &Named| named.frame.part == Part::Program || symbol::is_python(&named.frame.module);
    named.iter().take_while(|named| !is_openmp(named)).any(is_own)
}

/// Puts Python's frames in place of the interpreter's.
fn show_python(named: &mut Vec<Named>, space: &mut Space<'_>, thread: Option<u32>) {
    let Some(interpreter) = named.iter().position(|named| symbol::is_python(&named.frame.module)) else { return };
    if let Some(frames) = python::frames(space, thread) {
        named.truncate(interpreter);
        named.extend(frames.into_iter().map(|frame| Named { frame, sp: 0, pc: 0 }));
    }
}

/// The stack as a user thinks of it, and the frames that called MPI or the runtime.
fn program_part(named: &[Named], activity: Activity) -> (Stack, &[Named]) {
    let call_of = |frame: &Frame| symbol::mpi_call(frame.function.as_deref()?, frame.part, frame.source.is_some());
    let entry = named.iter().enumerate().rev().find_map(|(depth, named)| Some((depth, call_of(&named.frame)?)));
    let entry = entry.filter(|(depth, call)| !(symbol::is_reduction(call) && is_called_back(named, *depth)));
    let innermost_own = named.iter().position(|named| named.frame.part == Part::Program);
    let (callers, call, in_mpi) = match (entry, innermost_own) {
        (Some((depth, call)), _) => (&named[depth + 1..], Some(call.clone()), !symbol::is_local_call(&call)),
        (None, Some(depth)) => {
            let called = named[..depth].last().map(|named| &named.frame);
            let in_mpi = called.is_some_and(|frame| frame.part == Part::Mpi);
            (&named[depth..], called.filter(|_| !in_mpi).and_then(|frame| frame.function.clone()), in_mpi)
        }
        (None, None) => (&named[..0], None, false),
    };
    let own = callers.iter().rev().filter(|named| named.frame.part == Part::Program);
    let mut frames: Vec<_> = own.map(|named| named.frame.clone()).collect();
    if let Some(running) = frames.last_mut().filter(|_| !in_mpi && call.is_none()) {
        // It would keep apart ranks that are in the same loop.
        running.address = None;
    }
    let activity = match activity {
        Activity::Stopped => activity,
        _ if in_mpi => Activity::Mpi,
        // It has woken, and waits for a processor.
        _ if call.as_ref().is_some_and(|call| call.ends_with("sleep")) => Activity::Sleeping,
        _ => activity,
    };
    (Stack { frames, call, activity }, callers)
}

/// Whether the library's frame at `depth` has led back into the code that called it.
fn is_called_back(named: &[Named], depth: usize) -> bool {
    let (inner, [library, caller, ..]) = named.split_at(depth) else { return false };
    let is_callers = |named: &Named| named.frame.part == Part::Program && named.frame.module == caller.frame.module;
    library.frame.part == Part::Mpi && inner.iter().any(is_callers)
}

/// A hash of the callers' variables, which stay as they are until the MPI call returns. It tells a
/// loop that is always found in one call from a call that never ends.
fn fingerprint(capture: &Capture, innermost_sp: u64, outermost_sp: u64) -> Option<u64> {
    let start = innermost_sp.checked_sub(arch::SAVED_FOR_CALLER)?;
    let mut hasher = DefaultHasher::new();
    hasher.write(capture.from(start).get(..outermost_sp.checked_sub(start)?.min(HASHED) as usize)?);
    Some(hasher.finish())
}
