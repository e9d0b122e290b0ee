//! Every ptrace call of the proxy: brief attaches for a sample, and following ranks for `--backtrace`.
//!
//! Nothing here waits. The proxy's loop reaps, and each stop that it passes on moves one thread along.

pub mod capture;

use std::collections::{HashMap, VecDeque};
use std::time::Duration;

use nix::errno::Errno;
use nix::sys::ptrace::{Options, getevent, getregs, interrupt, seize, setregs};
use nix::unistd::Pid;
use rankrun_protocol::Instant;
use rankrun_protocol::stack::{Activity, Hidden};

use self::capture::{Capture, Dying, Fault};
use super::arch::{self, Registers};
use super::procfs::{Blocked, forbidding_yama_scope};
use crate::sys::procfs::{self, Status, Tid};
use crate::sys::ptrace::{self, Stop};

/// The signals at which a followed rank's stack is taken, if they are about to kill it.
pub const CRASH_SIGNALS: [i32; 7] =
    [libc::SIGSEGV, libc::SIGBUS, libc::SIGFPE, libc::SIGILL, libc::SIGABRT, libc::SIGTRAP, libc::SIGSYS];
const FAULTS_KEPT: usize = 4;
/// How long a rank's threads are held for one of them that does not stop.
const STOP_LIMIT: Duration = Duration::from_secs(5);

pub enum Event {
    /// The answer to [`Tracer::sample`]; `None` if the thread ended first.
    Sampled { tid: Tid, capture: Option<Capture> },
    /// The process stands still until [`Tracer::let_go`] or [`Tracer::hand_over`].
    Dying(Dying),
    /// No thread of a followed process, or of one that was to be let go, is traced any more.
    Free { pid: Tid },
}

#[derive(Default)]
pub struct Tracer {
    processes: HashMap<Tid, Traced>,
    /// See [`Tracer::sample`].
    restarted: HashMap<Tid, Registers>,
    events: VecDeque<Event>,
}

#[derive(Default)]
struct Traced {
    phase: Phase,
    threads: HashMap<Tid, Thread>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Phase {
    /// Each thread is let go as soon as it is copied.
    #[default]
    Sampled,
    /// A leak checker traces its own process, and fails it if we are there. Its system calls are
    /// watched, to leave in time.
    Followed { checks_leaks: bool },
    /// Threads are held, lest another one end the process first and change its status.
    Dying { tid: Tid },
    /// Threads are held until all have stopped, so that none runs on while another is still traced.
    /// A dying thread goes `first`.
    Leaving { first: Option<Tid>, deadline: Option<Instant> },
}

#[derive(Default)]
struct Thread {
    /// A sample is waiting for it, which found it doing this.
    wanted: Option<Activity>,
    /// Where it slept when we interrupted it.
    blocked: Option<Blocked>,
    held: Option<Stop>,
    arrested: bool,
    faults: Vec<Fault>,
}

impl Tracer {
    /// Asks for one [`Event::Sampled`], unless it fails.
    pub fn sample(&mut self, pid: Tid, tid: Tid) -> Result<(), Hidden> {
        let Some(status) = Status::of(tid).filter(|status| !status.is_dead()) else {
            self.events.push_back(Event::Sampled { tid, capture: None });
            return Ok(());
        };
        let activity = match status.state() {
            'S' => Activity::Sleeping,
            'D' => Activity::Disk,
            _ => Activity::Running,
        };
        let blocked = Blocked::of(tid);
        // Restarting a call such as `epoll_wait` restarts its timeout, which regular samples would
        // put off for ever. A thread that is still in that call needs no second stop.
        let same_call = |known: &&Registers| blocked.is_some_and(|call| (call.pc, call.sp) == (known.pc, known.sp));
        if let Some(&registers) = self.restarted.get(&tid).filter(same_call) {
            self.events.push_back(Event::Sampled { tid, capture: Some(Capture::take(tid, registers, activity)) });
            return Ok(());
        }
        self.restarted.remove(&tid);
        let is_ours = self.processes.get(&pid).is_some_and(|traced| traced.threads.contains_key(&tid));
        if !is_ours && !attach(tid, Options::PTRACE_O_TRACEEXIT)? {
            self.events.push_back(Event::Sampled { tid, capture: None });
            return Ok(());
        }
        let thread = self.processes.entry(pid).or_default().threads.entry(tid).or_default();
        (thread.wanted, thread.blocked) = (Some(activity), blocked);
        if let Some(stop) = thread.held {
            self.copy(pid, tid, stop);
        } else {
            // If this fails the thread is ending, and its status is on the way.
            let _ = interrupt(Pid::from_raw(tid));
        }
        Ok(())
    }

    /// Traces every thread, present and future, without stopping any.
    pub fn follow(&mut self, pid: Tid, checks_leaks: bool) -> Result<(), Hidden> {
        // A thread that is seized already, for a sample, gets its options at its stop.
        let traced = self.processes.entry(pid).or_default();
        traced.phase = Phase::Followed { checks_leaks };
        let mut outcome = Ok(());
        // One that we have not seized yet may be starting another.
        let mut known = usize::MAX;
        while known != traced.threads.len() {
            known = traced.threads.len();
            for tid in procfs::threads(pid) {
                match (!traced.threads.contains_key(&tid)).then(|| attach(tid, following())) {
                    Some(Ok(true)) => drop(traced.threads.insert(tid, Thread::default())),
                    Some(Err(hidden)) if tid == pid => outcome = Err(hidden),
                    _ => {}
                }
            }
        }
        if checks_leaks {
            traced.interrupt_all();
        }
        if traced.threads.is_empty() {
            self.processes.remove(&pid);
        }
        outcome
    }

    /// Treats the main thread as dying where it stands, unless another is first. Returns false if it has ended.
    pub fn arrest(&mut self, pid: Tid) -> bool {
        let Some(thread) = self.processes.get_mut(&pid).and_then(|traced| traced.threads.get_mut(&pid)) else {
            return false;
        };
        thread.arrested = true;
        thread.held.is_some() || interrupt(Pid::from_raw(pid)).is_ok()
    }

    /// Stops tracing the process, which runs none of its own code before that is done.
    /// [`Event::Free`] follows.
    pub fn let_go(&mut self, pid: Tid, now: Instant) {
        let traced = self.processes.entry(pid).or_default();
        let first = match traced.phase {
            Phase::Leaving { .. } => return,
            Phase::Dying { tid } => Some(tid),
            _ => None,
        };
        traced.phase = Phase::Leaving { first, deadline: Some(now + STOP_LIMIT) };
        traced.interrupt_all();
        self.settle(pid);
    }

    /// Lets a dying process go with SIGSTOP in place of its fatal signal, which is returned with
    /// its thread. A process that is already exiting cannot be kept, and is just let go.
    pub fn hand_over(&mut self, pid: Tid, now: Instant) -> Option<(Tid, i32)> {
        let traced = self.processes.get_mut(&pid)?;
        let Phase::Dying { tid } = traced.phase else { return None };
        let kept = match traced.threads.get_mut(&tid).and_then(|thread| thread.held.as_mut()) {
            Some(Stop::Signal(signal)) => Some((tid, std::mem::replace(signal, libc::SIGSTOP))),
            _ => None,
        };
        self.let_go(pid, now);
        kept
    }

    /// Takes any status that `waitpid` returned.
    pub fn handle_wait(&mut self, tid: Tid, status: i32, now: Instant) {
        let known = self.processes.iter().find(|(_, traced)| traced.threads.contains_key(&tid)).map(|(pid, _)| *pid);
        let Some(stop) = Stop::of(status) else {
            self.restarted.remove(&tid);
            if let Some(pid) = known {
                self.forget(pid, tid);
                self.settle(pid);
            }
            return;
        };
        if known.is_none() && matches!(stop, Stop::Signal(_)) {
            return;
        }
        // A new thread can stop before we hear of it from its parent.
        match known.or_else(|| Status::of(tid)?.process().filter(|pid| self.processes.contains_key(pid))) {
            Some(pid) => self.handle_stop(pid, tid, stop, now),
            None => drop(ptrace::detach(Pid::from_raw(tid), 0)),
        }
    }

    fn handle_stop(&mut self, pid: Tid, tid: Tid, stop: Stop, now: Instant) {
        let Some(traced) = self.processes.get_mut(&pid) else { return };
        traced.threads.entry(tid).or_default().held = Some(stop);
        match stop {
            Stop::Clone => traced.adopt_child_of(pid, tid),
            Stop::Exec => {
                let others: Vec<_> = traced.threads.keys().copied().filter(|&other| other != tid).collect();
                others.into_iter().for_each(|other| self.forget(pid, other));
            }
            _ => {}
        }
        self.copy(pid, tid, stop);
        let Some(traced) = self.processes.get_mut(&pid) else { return };
        match traced.phase {
            Phase::Followed { .. } if stop == Stop::SystemCall && begins_leak_check(tid) => self.let_go(pid, now),
            // Nothing is known of the new program until it sends PMI `init`.
            Phase::Followed { .. } if stop == Stop::Exec => self.let_go(pid, now),
            Phase::Followed { checks_leaks } => self.events.extend(traced.watch(pid, tid, stop, checks_leaks)),
            Phase::Sampled => self.detach(pid, tid),
            // The process is being killed, perhaps by us, and there is nothing to wait for.
            Phase::Dying { .. } | Phase::Leaving { .. } if stop == Stop::Exit => self.detach(pid, tid),
            Phase::Dying { .. } | Phase::Leaving { .. } => {}
        }
        self.settle(pid);
    }

    /// Undoes what the stop did to a system call, and serves a sample that waits for this thread.
    fn copy(&mut self, pid: Tid, tid: Tid, stop: Stop) {
        let Some(thread) = self.processes.get_mut(&pid).and_then(|traced| traced.threads.get_mut(&tid)) else { return };
        let Ok(mut raw) = getregs(Pid::from_raw(tid)) else { return };
        let registers = arch::registers(&raw);
        let by_us = matches!(stop, Stop::Interrupt | Stop::Signal(_) | Stop::SystemCall);
        if by_us && arch::restart_interrupted_call(&mut raw, thread.blocked.take()) {
            let _ = setregs(Pid::from_raw(tid), raw);
            self.restarted.insert(tid, registers);
        }
        if let Some(activity) = thread.wanted.take() {
            let activity = if stop == Stop::Group { Activity::Stopped } else { activity };
            let capture = (stop != Stop::Exit).then(|| Capture::take(tid, registers, activity));
            self.events.push_back(Event::Sampled { tid, capture });
        }
    }

    fn detach(&mut self, pid: Tid, tid: Tid) {
        let thread = self.processes.get_mut(&pid).and_then(|traced| traced.threads.get_mut(&tid));
        if thread
            .and_then(|thread| thread.held.take())
            .is_some_and(|stop| ptrace::detach(Pid::from_raw(tid), stop.signal()))
        {
            self.forget(pid, tid);
        }
    }

    fn forget(&mut self, pid: Tid, tid: Tid) {
        let thread = self.processes.get_mut(&pid).and_then(|traced| traced.threads.remove(&tid));
        if thread.is_some_and(|thread| thread.wanted.is_some()) {
            self.events.push_back(Event::Sampled { tid, capture: None });
        }
    }

    /// Lets the threads of a leaving process go once they may, and drops a process that has none.
    fn settle(&mut self, pid: Tid) {
        let Some(traced) = self.processes.get(&pid) else { return };
        let phase = traced.phase;
        if let Phase::Leaving { first, deadline } = phase
            && (deadline.is_none() || traced.threads.values().all(|thread| thread.held.is_some()))
        {
            let mut threads: Vec<_> = traced.threads.keys().copied().collect();
            threads.sort_by_key(|&tid| (Some(tid) != first, tid == pid));
            threads.into_iter().for_each(|tid| self.detach(pid, tid));
        }
        if self.processes[&pid].threads.is_empty() {
            self.processes.remove(&pid);
            self.events.extend((phase != Phase::Sampled).then_some(Event::Free { pid }));
        }
    }

    pub fn deadline(&self) -> Option<Instant> {
        let deadline =
            |traced: &Traced| if let Phase::Leaving { deadline, .. } = traced.phase { deadline } else { None };
        self.processes.values().filter_map(deadline).min()
    }

    pub fn handle_timeout(&mut self, now: Instant) {
        let mut overdue = Vec::new();
        for (pid, traced) in &mut self.processes {
            if let Phase::Leaving { deadline, .. } = &mut traced.phase {
                overdue.extend(deadline.take_if(|deadline| *deadline <= now).map(|_| *pid));
            }
        }
        overdue.into_iter().for_each(|pid| self.settle(pid));
    }

    pub fn poll(&mut self) -> Option<Event> {
        self.events.pop_front()
    }
}

impl Drop for Tracer {
    /// Nothing else, not even SIGKILL, moves a thread that is held at its exit.
    fn drop(&mut self) {
        for (&tid, thread) in self.processes.values().flat_map(|traced| &traced.threads) {
            ptrace::detach(Pid::from_raw(tid), thread.held.map_or(0, Stop::signal));
        }
    }
}

impl Traced {
    /// Resumes a followed thread, unless its stop shows that it is ending the process.
    fn watch(&mut self, pid: Tid, tid: Tid, stop: Stop, checks_leaks: bool) -> Option<Event> {
        let thread = self.threads.get_mut(&tid)?;
        let raw = || getregs(Pid::from_raw(tid)).ok();
        let last_moment = match stop {
            // A handler may deal with it, as those of garbage collectors do all the time.
            Stop::Signal(signal) if CRASH_SIGNALS.contains(&signal) => raw().filter(|raw| {
                thread.faults.drain(..thread.faults.len().saturating_sub(FAULTS_KEPT - 1));
                thread.faults.push(Fault {
                    signal,
                    address: ptrace::fault_address(Pid::from_raw(tid)),
                    registers: arch::registers(raw),
                });
                Status::of(tid).is_some_and(|status| status.has_default_action(signal))
            }),
            Stop::Exit => raw().filter(|raw| matches!(arch::system_call(raw), (libc::SYS_exit_group, 1..))),
            _ => thread.arrested.then(raw).flatten(),
        };
        if let Some(raw) = last_moment {
            let capture = Capture::take(tid, arch::registers(&raw), Activity::Running);
            let dying = Dying { pid, capture, faults: std::mem::take(&mut thread.faults) };
            self.phase = Phase::Dying { tid };
            self.interrupt_all();
            return Some(Event::Dying(dying));
        }
        thread.held = None;
        if stop == Stop::Exit {
            // An ended main thread lingers without ever stopping again, so it must not be waited for.
            ptrace::detach(Pid::from_raw(tid), 0);
            self.threads.remove(&tid);
        } else {
            let _ = nix::sys::ptrace::setoptions(Pid::from_raw(tid), following());
            ptrace::resume(Pid::from_raw(tid), stop, checks_leaks);
        }
        None
    }

    /// The new thread is traced already, and will stop unasked.
    fn adopt_child_of(&mut self, pid: Tid, parent: Tid) {
        let Ok(child) = getevent(Pid::from_raw(parent)).map(|child| child as Tid) else { return };
        if Status::of(child).is_some_and(|status| status.process() == Some(pid) && status.tracer().is_some()) {
            self.threads.entry(child).or_default();
        }
    }

    fn interrupt_all(&mut self) {
        self.threads.retain(|&tid, thread| {
            thread.held.is_some() || {
                thread.blocked = Blocked::of(tid);
                interrupt(Pid::from_raw(tid)).is_ok()
            }
        });
    }
}

/// Forks are not followed, so that a rank may run a debugger or `strace` of its own.
fn following() -> Options {
    Options::PTRACE_O_TRACECLONE
        | Options::PTRACE_O_TRACEEXEC
        | Options::PTRACE_O_TRACEEXIT
        | Options::PTRACE_O_TRACESYSGOOD
}

/// Returns false if the thread has ended.
fn attach(tid: Tid, options: Options) -> Result<bool, Hidden> {
    let Err(errno) = seize(Pid::from_raw(tid), options) else { return Ok(true) };
    let Some(status) = Status::of(tid).filter(|status| !status.is_dead()) else { return Ok(false) };
    match (status.tracer(), errno) {
        (Some(tracer), _) if tracer == nix::unistd::gettid().as_raw() => Ok(true),
        (Some(tracer), _) => {
            let by = Status::of(tracer).map_or_else(|| "a debugger".to_owned(), |tracer| tracer.name().to_owned());
            Err(Hidden::Traced { by })
        }
        (None, Errno::ESRCH) => Ok(false),
        (None, _) => Err(Hidden::Forbidden { yama: forbidding_yama_scope() }),
    }
}

/// LeakSanitizer stops the world from a task that it starts with `CLONE_UNTRACED`.
fn begins_leak_check(tid: Tid) -> bool {
    let call = getregs(Pid::from_raw(tid)).map(|raw| arch::system_call(&raw));
    matches!(call, Ok((libc::SYS_clone, flags)) if flags & libc::CLONE_UNTRACED as u64 != 0)
}
