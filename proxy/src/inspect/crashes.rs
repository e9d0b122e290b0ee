//! Follows ranks, and has the stack of each one read before it dies.
//!
//! `--backtrace` and `--gdb-on-crash` follow a rank from `MPI_Init` on. By default it is followed only from the first
//! sign of its end, and briefly.

use std::collections::HashMap;
use std::time::Duration;

use rankrun_pmi::Process;
use rankrun_protocol::stack::{Backtrace, CRASH_READING_TIMEOUT, CannotTrace, Crash, Fatal, NoStack, ReadFailure};
use rankrun_protocol::{Instant, Pid};

use super::capture::Suspect;
use super::permission;
use super::reader::message::LeakCheck;
use super::reader::{Reader, Work};
use super::tracer::{ExitWatch, Follow, Tracer};
use crate::ranks::Ranks;
use crate::sys::proc::Mapping;

/// A rank that is followed briefly is let go after this long, unless it is still at work in the handler of its fault.
const BRIEFLY: Duration = Duration::from_secs(1);
/// A handler may also spin until a debugger attaches.
const LONGEST_HANDLER: Duration = Duration::from_secs(10);

/// What becomes of a followed rank once its crash is recorded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OnCrash {
    Die,
    /// It is left stopped, for a debugger.
    HandOver,
}

pub struct Crashes {
    on_crash: OnCrash,
    followed: HashMap<Pid, Followed>,
    /// Followed processes that have turned out not to be their ranks' programs.
    superseded: Vec<Pid>,
    backtraces: HashMap<Process, Backtrace>,
}

pub struct Followed {
    pub process: Process,
    /// The thread that crashed and why, once the process has been left stopped for a debugger.
    pub handed_over: Option<(Pid, Fatal)>,
    is_aborting: bool,
    /// `None` until the reader has answered.
    leak_check: Option<LeakCheck>,
    has_finalized: bool,
    /// It is dying, and is held until its stack is read or this time has come.
    held_until: Option<Instant>,
    brief: Option<Brief>,
}

struct Brief {
    began: Instant,
    next_look: Instant,
}

impl Crashes {
    pub fn new(on_crash: OnCrash) -> Self {
        Self { on_crash, followed: HashMap::new(), superseded: Vec::new(), backtraces: HashMap::new() }
    }

    pub fn follow(&mut self, process: Process, pid: Pid, tracer: &mut Tracer, reader: &mut Reader) {
        let how = if self.on_crash == OnCrash::HandOver { Follow::ForDebugger } else { Follow::ToTheEnd };
        self.begin(process, pid, how, tracer, reader);
        // Right after `exec` the C library is not loaded yet. The rank comes here again from `MPI_Init`.
        let has_c_library = || Mapping::all(pid).unwrap_or_default().iter().any(Mapping::is_c_library);
        if how == Follow::ForDebugger && self.is_followed(pid) && has_c_library() {
            tracer.watch_exit(pid, ExitWatch::SystemCalls);
            reader.submit(Work::FindExit(pid));
        }
    }

    pub fn follow_briefly(
        &mut self,
        process: Process,
        pid: Pid,
        tracer: &mut Tracer,
        reader: &mut Reader,
        now: Instant,
    ) {
        self.begin(process, pid, Follow::Briefly, tracer, reader);
        if let Some(followed) = self.followed.get_mut(&pid) {
            followed.brief = Some(Brief { began: now, next_look: now + BRIEFLY });
        }
    }

    fn begin(&mut self, process: Process, pid: Pid, how: Follow, tracer: &mut Tracer, reader: &mut Reader) {
        if self.followed.contains_key(&pid) {
            return;
        }
        // The rank's wrapper may have been followed until now, and would end with a stack of its own.
        let wrappers = self.followed.iter().filter(|(_, followed)| followed.process == process);
        self.superseded.extend(wrappers.map(|(&wrapper, _)| wrapper));
        let outcome = if permission::is_valgrind(&Mapping::all(pid).unwrap_or_default()) {
            Err(NoStack::Valgrind)
        } else {
            tracer.follow(pid, how).map_err(NoStack::CannotTrace)
        };
        if let Err(reason) = outcome {
            self.backtraces.insert(process, Backtrace::NoStack(reason));
            return;
        }
        self.backtraces.remove(&process);
        let followed = Followed {
            process,
            handed_over: None,
            is_aborting: false,
            leak_check: None,
            has_finalized: false,
            held_until: None,
            brief: None,
        };
        self.followed.insert(pid, followed);
        reader.submit(Work::LeakCheck(pid));
    }

    pub fn handle_leak_check(
        &mut self,
        pid: Pid,
        answer: Result<LeakCheck, NoStack>,
        tracer: &mut Tracer,
        now: Instant,
    ) {
        let Some(followed) = self.followed.get_mut(&pid) else { return };
        match answer {
            Ok(leak_check) => {
                if leak_check != LeakCheck::Yes {
                    tracer.rule_out_leak_check(pid);
                }
                followed.leak_check = Some(leak_check);
                followed.detach_before_leak_check(pid, tracer, now);
            }
            // To follow it safely would slow each of its system calls, so it loses its stack instead.
            Err(reason) => {
                self.backtraces.entry(followed.process).or_insert(Backtrace::NoStack(reason));
                followed.detach(pid, tracer, now);
            }
        }
    }

    /// Most ranks are followed on, since a damaged heap or stack often fails in the last `free`, or as `main` returns.
    pub fn handle_finalize(&mut self, pid: Pid, tracer: &mut Tracer, now: Instant) {
        if let Some(followed) = self.followed.get_mut(&pid) {
            followed.has_finalized = true;
            followed.detach_before_leak_check(pid, tracer, now);
        }
    }

    /// Returns whether the process is followed, and so is stopped to have its stack read.
    pub fn handle_abort(&mut self, pid: Pid, tracer: &mut Tracer, now: Instant) -> bool {
        let Some(followed) = self.followed.get_mut(&pid) else { return false };
        followed.is_aborting = true;
        tracer.stop_for_abort(pid, now)
    }

    pub fn handle_dying(&mut self, pid: Pid, suspects: Vec<Suspect>, reader: &mut Reader, now: Instant) {
        if let Some(followed) = self.followed.get_mut(&pid) {
            followed.held_until = Some(now + CRASH_READING_TIMEOUT);
            reader.submit(Work::Crash(pid, suspects));
        }
    }

    /// Takes the reader's answer, and lets the process die or hands it over.
    pub fn handle_crash(&mut self, pid: Pid, answer: Result<Crash, NoStack>, tracer: &mut Tracer, now: Instant) {
        let Some(followed) = self.followed.get_mut(&pid).filter(|followed| followed.held_until.is_some()) else {
            return;
        };
        followed.held_until = None;
        match self.on_crash {
            OnCrash::Die => tracer.detach(pid, now),
            OnCrash::HandOver => {
                let crash = answer.as_ref().ok();
                let cause = crash.and_then(|crash| crash.signal.map(Fatal::Signal).or(Fatal::of_ending(&crash.frames)));
                let cause = cause.or(followed.is_aborting.then_some(Fatal::Abort));
                let thread = crash.and_then(|crash| crash.thread).unwrap_or(pid);
                followed.handed_over = tracer.hand_over(pid, cause.map(|cause| (thread, cause)), now);
            }
        }
        self.backtraces.insert(followed.process, answer.map_or_else(Backtrace::NoStack, Backtrace::Taken));
    }

    /// Gives up on the stacks that are not read yet. Returns the ranks that were dying, or had given a sign of it.
    pub fn let_all_die(&mut self, tracer: &mut Tracer, now: Instant) -> Vec<Process> {
        let mut dying = Vec::new();
        for (&pid, followed) in &mut self.followed {
            if followed.held_until.take().is_some() || followed.brief.is_some() {
                tracer.detach(pid, now);
                dying.push(followed.process);
            }
        }
        dying
    }

    /// Returns what was known of the process, if it was followed.
    pub fn handle_detached(&mut self, pid: Pid) -> Option<Followed> {
        self.followed.remove(&pid)
    }

    /// Stops tracing a process for a debugger's sake, whether or not it is followed.
    pub fn release(&mut self, pid: Pid, tracer: &mut Tracer, now: Instant) {
        match self.followed.get(&pid) {
            Some(followed) => {
                self.backtraces.insert(followed.process, Backtrace::LetGo);
                followed.detach(pid, tracer, now);
            }
            None => tracer.detach(pid, now),
        }
    }

    /// Notes why a rank that was never followed has no stack.
    pub fn leave_to_debugger(&mut self, process: Process) {
        self.backtraces.entry(process).or_insert(Backtrace::LetGo);
    }

    /// Notes that the kernel keeps us out of a rank, if it does, so that a report does not suggest `--backtrace` in vain.
    pub fn note_refusal(&mut self, process: Process, pid: Pid) {
        if let Err(reason @ CannotTrace::Forbidden { .. }) = permission::check(pid) {
            self.backtraces.insert(process, Backtrace::NoStack(NoStack::CannotTrace(reason)));
        }
    }

    pub fn is_followed(&self, pid: Pid) -> bool {
        self.followed.contains_key(&pid)
    }

    pub fn follows_rank(&self, process: Process) -> bool {
        self.followed.values().any(|followed| followed.process == process)
    }

    /// A rank that succeeds may leave an entry that nobody takes, and a job can spawn ranks without end.
    pub fn forget_retired(&mut self, ranks: &Ranks) {
        self.backtraces.retain(|&process, _| ranks.find(process).is_some());
    }

    pub fn take_backtrace(&mut self, process: Process) -> Option<Backtrace> {
        self.backtraces.remove(&process)
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.followed
            .values()
            .filter_map(|followed| followed.held_until.or(followed.brief.as_ref().map(|brief| brief.next_look)))
            .min()
    }

    pub fn advance(&mut self, tracer: &mut Tracer, now: Instant) {
        for pid in self.superseded.drain(..) {
            if let Some(followed) = self.followed.get(&pid) {
                followed.detach(pid, tracer, now);
            }
        }
        for (&pid, followed) in self.followed.iter_mut().filter(|(_, followed)| followed.held_until.is_none()) {
            let Some(brief) = followed.brief.as_mut().filter(|brief| brief.next_look <= now) else { continue };
            if now < brief.began + LONGEST_HANDLER && tracer.is_busy_with_fault(pid) {
                brief.next_look = now + BRIEFLY;
            } else {
                followed.brief = None;
                tracer.detach(pid, now);
            }
        }
        let is_overdue = |followed: &Followed| followed.held_until.is_some_and(|until| until <= now);
        while let Some((&pid, _)) = self.followed.iter().find(|(_, followed)| is_overdue(followed)) {
            self.handle_crash(pid, Err(NoStack::Unreadable(ReadFailure::TimedOut)), tracer, now);
        }
    }
}

impl Followed {
    fn detach(&self, pid: Pid, tracer: &mut Tracer, now: Instant) {
        // A dying process is detached as soon as its stack is read.
        if self.held_until.is_none() {
            tracer.detach(pid, now);
        }
    }

    fn detach_before_leak_check(&self, pid: Pid, tracer: &mut Tracer, now: Instant) {
        if self.has_finalized && matches!(self.leak_check, Some(LeakCheck::Yes | LeakCheck::Perhaps)) {
            self.detach(pid, tracer, now);
        }
    }
}
