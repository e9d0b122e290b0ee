//! Stops threads with `ptrace`: briefly for a sample, at the return of an MPI call, or when a followed rank crashes.
//!
//! Nothing here waits. The proxy's loop reaps, and each stop that it passes on moves one thread along.

mod breakpoint;
mod copier;
mod process;
mod thread;

use std::collections::{HashMap, HashSet, VecDeque};
use std::time::Duration;

use nix::sys::ptrace::Options;
use rankrun_protocol::stack::{Activity, CannotTrace, Fatal};
use rankrun_protocol::{Instant, Pid};

use self::copier::Copier;
pub use self::process::ExitWatch;
use self::process::{Phase, Traced};
use super::capture::{Capture, ReturnPoint, Suspect};
use crate::sys::proc::{Stat, Status, SystemCall};
use crate::sys::ptrace::{self, Stop};

/// How long a process's threads are held for one of them that does not stop.
const STOP_TIMEOUT: Duration = Duration::from_secs(5);

pub enum Event {
    /// The answer to [`Tracer::sample`]. There is no capture if the thread ended first.
    Sampled { thread: Pid, capture: Option<Capture> },
    /// The process stands still until [`Tracer::detach`] or [`Tracer::hand_over`].
    Dying { pid: Pid, suspects: Vec<Suspect> },
    /// No thread is traced any more, of a process that was followed or was to be detached.
    Detached { pid: Pid },
}

/// Why a process is followed, which decides what happens while it runs the handler of a fault.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Follow {
    ToTheEnd,
    /// The handler may call `exit`, after which no debugger can attach. So its system calls are watched.
    ForDebugger,
    /// The user has not asked for it. The handler may start a debugger of its own, so we leave if it starts anything.
    Briefly,
}

/// What has become of a call that was given to [`Tracer::watch_return`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Watch {
    Waiting,
    Returned,
    /// The breakpoint could not be set, or has been taken out.
    Unknown,
}

/// Give [`handle_wait`](Self::handle_wait) every status from `waitpid(-1, __WALL)`, on the thread that made every
/// other call. Then [`poll`](Self::poll) until it returns `None`, and also at the [`deadline`](Self::deadline).
#[derive(Default)]
pub struct Tracer {
    processes: HashMap<Pid, Traced>,
    findings: Findings,
}

/// What the stops of all processes lead to.
#[derive(Default)]
struct Findings {
    copier: Copier,
    /// Threads whose watched calls have returned.
    returned: HashSet<Pid>,
    events: VecDeque<Event>,
}

impl Tracer {
    /// Asks for one [`Event::Sampled`], unless it fails.
    pub fn sample(&mut self, pid: Pid, thread: Pid) -> Result<(), CannotTrace> {
        let activity = match Status::of(thread).map(|status| status.state()) {
            Some('S') => Activity::Sleeping,
            Some('D') => Activity::Disk,
            _ => Activity::Running,
        };
        let call = SystemCall::of(thread);
        if let Some(capture) = self.findings.copier.copy_without_stop(pid, thread, call, activity) {
            self.findings.events.push_back(Event::Sampled { thread, capture: Some(capture) });
            return Ok(());
        }
        self.stop_for_sample(pid, thread, activity)
    }

    /// As [`sample`](Self::sample), for samples that come many times a second: a thread that sleeps in a system call
    /// is copied where it lies. It is woken only if the call will go on unnoticed, and only once at each place.
    pub fn glimpse(&mut self, pid: Pid, thread: Pid) -> Result<(), CannotTrace> {
        let call = SystemCall::of(thread);
        let activity = match call.and_then(|_| Stat::of(thread)).map(|stat| stat.state) {
            Some('S') => Activity::Sleeping,
            Some('D') => Activity::Disk,
            Some('T') => Activity::Stopped,
            _ => Activity::Running,
        };
        if let Some(capture) = call.and_then(|call| self.findings.copier.copy_sleeper(pid, thread, call, activity)) {
            self.findings.events.push_back(Event::Sampled { thread, capture: Some(capture) });
            return Ok(());
        }
        match self.stop_for_sample(pid, thread, activity) {
            // The proxy is loading our library into this thread, and will be done in a moment.
            Err(_) if Status::of(thread).and_then(|status| status.tracer()) == Some(nix::unistd::gettid()) => {
                self.findings.events.push_back(Event::Sampled { thread, capture: None });
                Ok(())
            }
            outcome => outcome,
        }
    }

    /// Drops what samples have taught us of processes that have ended.
    pub fn forget_ended(&mut self) {
        self.findings.copier.forget_ended();
    }

    /// Sets a hardware breakpoint where a call returns to. The thread stays traced until that is hit or taken out.
    pub fn watch_return(&mut self, pid: Pid, thread: Pid, point: ReturnPoint) {
        self.findings.returned.remove(&thread);
        if let Ok(Some(traced)) = self.attach(pid, thread) {
            traced.want_breakpoint(thread, Some(point));
            self.stop_for_request(pid, thread);
        }
    }

    pub fn watch_of(&self, pid: Pid, thread: Pid) -> Watch {
        if self.findings.returned.contains(&thread) {
            Watch::Returned
        } else if self.processes.get(&pid).is_some_and(|traced| traced.has_breakpoint(thread)) {
            Watch::Waiting
        } else {
            Watch::Unknown
        }
    }

    pub fn unwatch(&mut self, pid: Pid, thread: Pid) {
        self.findings.returned.remove(&thread);
        if let Some(traced) = self.processes.get_mut(&pid).filter(|traced| traced.has(thread)) {
            traced.want_breakpoint(thread, None);
            self.stop_for_request(pid, thread);
        }
    }

    /// Traces every thread, present and future, to catch a crash.
    ///
    /// Until [`rule_out_leak_check`](Self::rule_out_leak_check), each system call stops the process, which is slow.
    pub fn follow(&mut self, pid: Pid, how: Follow) -> Result<(), CannotTrace> {
        let outcome = self.processes.entry(pid).or_insert_with(|| Traced::new(pid)).follow(how);
        if self.processes[&pid].is_empty() {
            self.processes.remove(&pid);
        }
        outcome
    }

    /// Whether a thread runs the handler of a fault, and does not merely sleep there.
    pub fn is_busy_with_fault(&self, pid: Pid) -> bool {
        self.processes.get(&pid).is_some_and(Traced::is_busy_with_fault)
    }

    pub fn rule_out_leak_check(&mut self, pid: Pid) {
        if let Some(Traced { phase: Phase::Followed { may_check_leaks, .. }, .. }) = self.processes.get_mut(&pid) {
            *may_check_leaks = false;
        }
    }

    /// Has a followed process count as dying as soon as it calls `exit` with a status that is not 0.
    pub fn watch_exit(&mut self, pid: Pid, watch: ExitWatch) {
        if let Some(traced) = self.processes.get_mut(&pid) {
            traced.watch_exit(watch);
        }
    }

    /// Stops a followed process as if it were dying. If this returns true, `Dying` or `Detached` will follow.
    pub fn stop_for_abort(&mut self, pid: Pid, now: Instant) -> bool {
        let Some(traced) = self.processes.get_mut(&pid).filter(|traced| traced.phase != Phase::Sampled) else {
            return false;
        };
        traced.stop_for_abort(now);
        self.advance(pid, now);
        true
    }

    /// Stops tracing the process, which runs none of its own code before that is done. [`Event::Detached`] follows.
    pub fn detach(&mut self, pid: Pid, now: Instant) {
        self.processes.entry(pid).or_insert_with(|| Traced::new(pid)).leave(now);
        self.advance(pid, now);
    }

    /// Detaches from a dying process, and leaves it stopped if it has crashed. `found` is a thread whose stack shows
    /// an error or the handler of a signal. Returns the thread and the cause, or `None` if the process has not crashed
    /// or cannot be kept. A debugger should send the thread a signal again.
    pub fn hand_over(&mut self, pid: Pid, found: Option<(Pid, Fatal)>, now: Instant) -> Option<(Pid, Fatal)> {
        let kept = self.processes.get_mut(&pid).and_then(|traced| traced.keep_alive(found));
        self.detach(pid, now);
        kept
    }

    /// `waitpid` also reports the threads of traced ranks, and processes that are no children of ours.
    pub fn handle_wait(&mut self, thread: Pid, status: i32, now: Instant) {
        let known = self.processes.iter().find(|(_, traced)| traced.has(thread)).map(|(pid, _)| *pid);
        let stop = Stop::of(status);
        if known.is_none() && matches!(stop, None | Some(Stop::Signal(_))) {
            return;
        }
        // A new thread can stop before we hear of it from its parent.
        let pid = known.or_else(|| Status::of(thread)?.process());
        let Some(traced) = pid.and_then(|pid| self.processes.get_mut(&pid)) else {
            ptrace::detach(thread, 0);
            return;
        };
        match stop {
            Some(stop) => traced.handle_stop(thread, stop, &mut self.findings, now),
            None => traced.forget(thread, &mut self.findings),
        }
        let pid = traced.pid;
        self.advance(pid, now);
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.processes.values().filter_map(Traced::deadline).min()
    }

    pub fn poll(&mut self, now: Instant) -> Option<Event> {
        let is_overdue = |traced: &&Traced| traced.deadline().is_some_and(|deadline| deadline <= now);
        while let Some(overdue) = self.processes.values().find(is_overdue) {
            self.advance(overdue.pid, now);
        }
        self.findings.events.pop_front()
    }

    fn stop_for_sample(&mut self, pid: Pid, thread: Pid, activity: Activity) -> Result<(), CannotTrace> {
        if let Some(traced) = self.attach(pid, thread)? {
            traced.want_sample(thread, activity);
            self.stop_for_request(pid, thread);
        } else {
            self.findings.events.push_back(Event::Sampled { thread, capture: None });
        }
        Ok(())
    }

    /// `None` if the thread has ended.
    fn attach(&mut self, pid: Pid, thread: Pid) -> Result<Option<&mut Traced>, CannotTrace> {
        let is_ours = self.processes.get(&pid).is_some_and(|traced| traced.has(thread));
        let is_followed = self.processes.get(&pid).is_some_and(|traced| traced.phase != Phase::Sampled);
        let options = Options::PTRACE_O_TRACEEXIT | Options::PTRACE_O_TRACESYSGOOD;
        if !is_ours && !thread::seize(thread, options, is_followed)? {
            return Ok(None);
        }
        Ok(Some(self.processes.entry(pid).or_insert_with(|| Traced::new(pid))))
    }

    fn stop_for_request(&mut self, pid: Pid, thread: Pid) {
        if let Some(traced) = self.processes.get_mut(&pid) {
            traced.stop_for_request(thread, &mut self.findings);
        }
    }

    fn advance(&mut self, pid: Pid, now: Instant) {
        let Some(traced) = self.processes.get_mut(&pid) else { return };
        traced.advance(&mut self.findings, now);
        if traced.is_empty() {
            if traced.phase != Phase::Sampled {
                self.findings.copier.forget(pid);
                self.findings.events.push_back(Event::Detached { pid });
            }
            self.processes.remove(&pid);
        }
    }
}
