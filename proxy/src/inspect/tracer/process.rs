//! A traced process, whose phase decides what becomes of each thread that stops.

use std::collections::HashMap;

use nix::sys::ptrace::{Options, getevent, setoptions};
use nix::sys::signal::{Signal, kill};
use rankrun_protocol::stack::{Activity, CannotTrace, Fatal, is_crash_signal};
use rankrun_protocol::{Instant, Pid};

use super::thread::{Thread, seize};
use super::{Event, Findings, Follow, STOP_TIMEOUT};
use crate::inspect::arch;
use crate::inspect::capture::ReturnPoint;
use crate::sys::proc::{self, Status};
use crate::sys::ptrace::{self, Stop};

/// Forks are not followed, so that a rank may run a debugger or `strace` of its own.
const FOLLOWING: Options = Options::PTRACE_O_TRACECLONE
    .union(Options::PTRACE_O_TRACEEXEC)
    .union(Options::PTRACE_O_TRACEEXIT)
    .union(Options::PTRACE_O_TRACESYSGOOD);

pub struct Traced {
    pub pid: Pid,
    pub phase: Phase,
    exit_watch: ExitWatch,
    threads: HashMap<Pid, Thread>,
}

/// How a process that a debugger may want is stopped before it exits with an error. The kernel's own stop at the exit
/// comes too late, since nothing can attach then.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ExitWatch {
    Off,
    /// Each system call stops the process, until the address of `exit` is known.
    SystemCalls,
    Breakpoint(u64),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Phase {
    /// Each thread is detached as soon as it is copied, unless it has a breakpoint or a transfer to finish.
    Sampled,
    Followed {
        /// A leak checker traces its own process, and fails it if we are there. So system calls are watched, to
        /// detach in time.
        may_check_leaks: bool,
        how: Follow,
    },
    /// It has asked to abort, and we wait for all its threads to stop.
    Aborting { deadline: Instant },
    /// Threads are held, or another one could end the process first and change its status.
    Dying { thread: Pid },
    /// Threads are held until all have stopped, so that none runs on while another is still traced. A dying thread
    /// goes `first`. Once the deadline has passed, each is detached as it stops.
    Leaving { first: Option<Pid>, deadline: Option<Instant> },
}

impl Traced {
    pub fn new(pid: Pid) -> Self {
        Self { pid, phase: Phase::Sampled, exit_watch: ExitWatch::Off, threads: HashMap::new() }
    }

    pub fn has(&self, thread: Pid) -> bool {
        self.threads.contains_key(&thread)
    }

    pub fn is_empty(&self) -> bool {
        self.threads.is_empty()
    }

    pub fn has_breakpoint(&self, thread: Pid) -> bool {
        self.threads.get(&thread).is_some_and(|thread| thread.breakpoint.is_wanted())
    }

    pub fn is_busy_with_fault(&self) -> bool {
        self.threads.values().any(Thread::is_busy_with_fault)
    }

    pub fn want_sample(&mut self, thread: Pid, activity: Activity) {
        self.thread(thread).sample = Some(activity);
    }

    pub fn want_breakpoint(&mut self, thread: Pid, point: Option<ReturnPoint>) {
        self.thread(thread).breakpoint.want(point);
    }

    /// Brings about the stop at which a thread's sample is taken or its breakpoint is changed.
    pub fn stop_for_request(&mut self, thread: Pid, findings: &mut Findings) {
        let (pid, thread) = (self.pid, self.thread(thread));
        match thread.held {
            Some(stop) => thread.handle_stop(pid, stop, findings),
            // This fails only if the thread is ending, and then `waitpid` will report its exit.
            None => _ = nix::sys::ptrace::interrupt(thread.id),
        }
    }

    pub fn follow(&mut self, how: Follow) -> Result<(), CannotTrace> {
        self.phase = Phase::Followed { may_check_leaks: true, how };
        let mut outcome = Ok(());
        // A thread that we have not seized yet may be starting another, so this goes on until it finds no more.
        let mut known = usize::MAX;
        while known != self.threads.len() {
            known = self.threads.len();
            for thread in proc::threads(self.pid) {
                // One that is seized already gets its options at its next stop.
                if self.has(thread) {
                    continue;
                }
                match seize(thread, FOLLOWING, true) {
                    Ok(true) => _ = self.thread(thread),
                    Err(reason) if thread == self.pid => outcome = Err(reason),
                    _ => {}
                }
            }
        }
        self.interrupt_all();
        outcome
    }

    pub fn watch_exit(&mut self, watch: ExitWatch) {
        if let Phase::Followed { .. } = self.phase {
            self.exit_watch = watch;
            self.interrupt_all();
        }
    }

    pub fn stop_for_abort(&mut self, now: Instant) {
        if let Phase::Followed { .. } = self.phase {
            self.phase = Phase::Aborting { deadline: now + STOP_TIMEOUT };
            self.interrupt_all();
        }
    }

    pub fn leave(&mut self, now: Instant) {
        let first = match self.phase {
            Phase::Leaving { .. } => return,
            Phase::Dying { thread } => Some(thread),
            _ => None,
        };
        self.phase = Phase::Leaving { first, deadline: Some(now + STOP_TIMEOUT) };
        self.interrupt_all();
    }

    /// Arranges that a dying process stops when it is detached. See [`Tracer::hand_over`](super::Tracer::hand_over).
    pub fn keep_alive(&mut self, found: Option<(Pid, Fatal)>) -> Option<(Pid, Fatal)> {
        if let Phase::Dying { thread } = self.phase
            && let Some(Thread { held: Some(Stop::Signal(fatal)), .. }) = self.threads.get_mut(&thread)
            && is_crash_signal(*fatal)
        {
            return Some((thread, Fatal::Signal(std::mem::replace(fatal, libc::SIGSTOP))));
        }
        let (thread, cause) = found?;
        match self.threads.get(&thread)?.held? {
            Stop::Exit => return None,
            Stop::SystemCall if is_failing_exit(thread) => arch::postpone_system_call(thread).ok()?,
            _ => {}
        }
        if let Fatal::Signal(signal) = cause {
            // The thread is in the signal's handler, which blocks it.
            ptrace::unblock(thread, signal).ok()?;
        }
        kill(self.pid, Signal::SIGSTOP).ok()?;
        found
    }

    pub fn handle_stop(&mut self, thread: Pid, stop: Stop, findings: &mut Findings, now: Instant) {
        let pid = self.pid;
        self.thread(thread).handle_stop(pid, stop, findings);
        match stop {
            Stop::Clone => self.adopt_child_of(thread),
            Stop::Exec => {
                for other in self.ids().into_iter().filter(|&other| other != thread) {
                    self.forget(other, findings);
                }
            }
            _ => {}
        }
        match self.phase {
            Phase::Sampled
                if stop != Stop::Exit && (self.has_breakpoint(thread) || self.threads[&thread].is_transferring()) =>
            {
                self.thread(thread).resume(false);
            }
            Phase::Sampled => self.detach(thread, findings),
            Phase::Followed { .. } if stop == Stop::SystemCall && begins_leak_check(thread) => self.leave(now),
            Phase::Followed { how: Follow::Briefly, .. }
                if stop == Stop::SystemCall && self.threads[&thread].is_in_handler() && starts_task(thread) =>
            {
                self.leave(now);
            }
            // Nothing is known of the new program until it sends PMI `init`.
            Phase::Followed { .. } if stop == Stop::Exec => self.leave(now),
            Phase::Followed { may_check_leaks, how } => {
                self.handle_followed_stop(thread, may_check_leaks, how, findings);
            }
            // The process is being killed, perhaps by us, and there is nothing to wait for.
            Phase::Dying { .. } | Phase::Leaving { .. } if stop == Stop::Exit => self.detach(thread, findings),
            Phase::Aborting { .. } | Phase::Dying { .. } | Phase::Leaving { .. } => {}
        }
    }

    /// Resumes the thread, unless its stop shows that it is ending the process.
    fn handle_followed_stop(&mut self, id: Pid, may_check_leaks: bool, how: Follow, findings: &mut Findings) {
        let exit_watch = self.exit_watch;
        let awaits_exit = exit_watch == ExitWatch::SystemCalls;
        let thread = self.thread(id);
        let is_dying = match thread.held {
            // A handler may deal with the signal, as those of garbage collectors do all the time.
            Some(Stop::Signal(signal)) if is_crash_signal(signal) => {
                thread.record_fault(signal);
                Status::of(id).is_some_and(|status| status.has_default_action(signal))
            }
            Some(Stop::SystemCall) => {
                (thread.is_still_in_handler() || awaits_exit) && how == Follow::ForDebugger && is_failing_exit(id)
            }
            Some(Stop::Interrupt) => thread.exit_status.is_some_and(|status| status != 0),
            Some(Stop::Exit) => is_failing_exit(id),
            _ => false,
        };
        if is_dying && let Some(suspect) = thread.suspect() {
            self.phase = Phase::Dying { thread: id };
            self.interrupt_all();
            findings.events.push_back(Event::Dying { pid: self.pid, suspects: vec![suspect] });
        } else if thread.held == Some(Stop::Exit) {
            // An ended main thread lingers without ever stopping again, so it must not be waited for.
            ptrace::detach(id, 0);
            self.forget(id, findings);
        } else {
            let _ = setoptions(id, FOLLOWING);
            if let ExitWatch::Breakpoint(address) = exit_watch {
                thread.breakpoint.watch_exit(id, thread.exit_status.is_none().then_some(address));
            }
            thread.resume(may_check_leaks || awaits_exit || (how != Follow::ToTheEnd && thread.is_in_handler()));
        }
    }

    /// Takes the step that has waited for every thread to stop, if they have or the time is up.
    pub fn advance(&mut self, findings: &mut Findings, now: Instant) {
        let is_overdue = self.deadline().is_none_or(|deadline| deadline <= now);
        if !is_overdue && self.threads.values().any(|thread| thread.held.is_none()) {
            return;
        }
        match self.phase {
            Phase::Aborting { .. } => {
                let suspects = self.threads.values_mut().filter_map(Thread::suspect).collect();
                self.phase = Phase::Dying { thread: self.pid };
                findings.events.push_back(Event::Dying { pid: self.pid, suspects });
            }
            Phase::Leaving { first, .. } => {
                self.phase = Phase::Leaving { first, deadline: None };
                let mut threads = self.ids();
                threads.sort_by_key(|&thread| (Some(thread) != first, thread == self.pid));
                for thread in threads {
                    self.detach(thread, findings);
                }
            }
            _ => {}
        }
    }

    pub fn deadline(&self) -> Option<Instant> {
        match self.phase {
            Phase::Aborting { deadline } => Some(deadline),
            Phase::Leaving { deadline, .. } => deadline,
            _ => None,
        }
    }

    pub fn forget(&mut self, thread: Pid, findings: &mut Findings) {
        if self.threads.remove(&thread).is_some_and(|thread| thread.sample.is_some()) {
            findings.events.push_back(Event::Sampled { thread, capture: None });
        }
    }

    fn detach(&mut self, thread: Pid, findings: &mut Findings) {
        if self.threads.get_mut(&thread).is_some_and(Thread::detach) {
            self.forget(thread, findings);
        }
    }

    fn thread(&mut self, id: Pid) -> &mut Thread {
        self.threads.entry(id).or_insert_with(|| Thread::new(id))
    }

    fn ids(&self) -> Vec<Pid> {
        self.threads.keys().copied().collect()
    }

    /// The new thread is traced already, and will stop unasked.
    fn adopt_child_of(&mut self, parent: Pid) {
        let Ok(child) = getevent(parent).map(|child| Pid::from_raw(child as i32)) else { return };
        if Status::of(child).is_some_and(|status| status.process() == Some(self.pid) && status.tracer().is_some()) {
            self.thread(child);
        }
    }

    /// Threads that turn out to have ended are dropped.
    fn interrupt_all(&mut self) {
        self.threads.retain(|_, thread| thread.held.is_some() || thread.interrupt());
    }
}

impl Drop for Traced {
    /// Nothing else, not even SIGKILL, moves a thread that is held at its exit.
    fn drop(&mut self) {
        for thread in self.threads.values() {
            ptrace::detach(thread.id, thread.held.map_or(0, Stop::signal));
        }
    }
}

fn is_failing_exit(thread: Pid) -> bool {
    matches!(arch::system_call(thread), Some((libc::SYS_exit_group, 1..)))
}

fn starts_task(thread: Pid) -> bool {
    arch::system_call(thread).is_some_and(|(number, _)| arch::STARTING_CALLS.contains(&number))
}

/// LeakSanitizer stops the world from a task that it starts with `CLONE_UNTRACED`.
fn begins_leak_check(thread: Pid) -> bool {
    matches!(arch::system_call(thread), Some((libc::SYS_clone, flags)) if flags & libc::CLONE_UNTRACED as u64 != 0)
}
