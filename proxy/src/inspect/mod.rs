//! The stacks of this node's ranks: sampled on request, and taken at a crash under `--backtrace`.
//!
//! Threads are stopped and copied on the proxy's main thread, which alone may trace them. A thread
//! of our own unwinds the copies and reads symbols, so that the loop stays free.

mod arch;
pub mod finalize;
pub mod gdb;
pub(crate) mod procfs;
mod read;
mod series;
mod trace;
pub mod tripwire;

use std::collections::{HashMap, VecDeque};
use std::io;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use mio::Waker;
use nix::unistd::Pid;
use rankrun_pmi::Process;
use rankrun_protocol::Instant;
use rankrun_protocol::stack::{Backtrace, Hidden, Request, Samples, Snapshot};

use self::procfs::Mapping;
use self::read::{Reader, Taken};
use self::series::Series;
pub use self::series::Target;
pub use self::trace::CRASH_SIGNALS;
use self::trace::Tracer;
use self::trace::capture::Dying;
use crate::sys::procfs::Tid;

/// How long a crashed rank is kept from dying while its symbols are read.
const READING_LIMIT: Duration = Duration::from_secs(20);
/// Longer than the pause between two samples of `--hang-after`.
const IDLE: Duration = Duration::from_secs(15);

/// Create it when it is first needed, on the thread that reaps.
///
/// Give [`handle_wait`](Self::handle_wait) every status from `waitpid(-1, __WALL)`. Call
/// [`poll`](Self::poll) until it returns `None`: after any other call, when the waker has
/// fired, and at the [`deadline`](Self::deadline).
pub struct Stacks {
    tracer: Tracer,
    /// They take turns. The launcher bounds their number, by sharing an answer among those who ask.
    requests: Vec<Series>,
    followed: HashMap<Tid, Followed>,
    backtraces: HashMap<Process, Backtrace>,
    /// Processes for which an [`Event::LetGo`] is owed.
    leaving: Vec<Tid>,
    /// Followed processes that have turned out not to be their ranks' programs.
    superseded: Vec<Tid>,
    events: VecDeque<Event>,
    work: mpsc::Sender<Work>,
    done: mpsc::Receiver<Done>,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Event {
    Sampled {
        id: u32,
        samples: Samples,
    },
    /// A followed rank has been let go or has ended, and its backtrace, if any, is ready.
    Unfollowed(Process),
    /// The answer to [`Stacks::let_go`]: a debugger can attach now.
    LetGo {
        pid: Pid,
    },
    /// Under [`OnCrash::HandOver`], `thread` was about to die of `signal`. It got SIGSTOP instead,
    /// and nothing is attached. It may be in a handler that raised the signal again, as UCX's does.
    HandedOver {
        process: Process,
        pid: Pid,
        thread: u32,
        signal: i32,
    },
}

/// What becomes of a followed rank once its crash is recorded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OnCrash {
    Die,
    HandOver,
}

struct Followed {
    process: Process,
    on_crash: OnCrash,
    /// Such a check traces its own process at the exit, and fails it if we are there.
    may_check_leaks: bool,
    /// It is dying, and is held until its stack is read or this time has come.
    held_until: Option<Instant>,
    handed_over: Option<(Tid, i32)>,
}

enum Work {
    Sample(u32, Vec<Taken>),
    Crash(Dying),
}

enum Done {
    Sample(u32, Snapshot),
    Crash(Tid, Backtrace),
}

impl Stacks {
    pub fn new(waker: Arc<Waker>) -> io::Result<Self> {
        let (work, to_do) = mpsc::channel();
        let (finished, done) = mpsc::channel();
        std::thread::Builder::new().name("stacks".to_owned()).spawn(move || {
            let mut reader = Reader::default();
            let next = |reader: &mut Reader| {
                to_do.recv_timeout(IDLE).ok().or_else(|| {
                    reader.rest();
                    to_do.recv().ok()
                })
            };
            while let Some(work) = next(&mut reader) {
                let done = match work {
                    Work::Sample(id, ranks) => Done::Sample(id, reader.snapshot(ranks)),
                    Work::Crash(dying) => Done::Crash(dying.pid, reader.backtrace(dying)),
                };
                if finished.send(done).is_err() || waker.wake().is_err() {
                    break;
                }
            }
        })?;
        let (tracer, requests, followed, backtraces, leaving, superseded, events) = Default::default();
        Ok(Self { tracer, requests, followed, backtraces, leaving, superseded, events, work, done })
    }

    /// Answered by one [`Event::Sampled`] with this `id`.
    pub fn sample(&mut self, id: u32, request: Request, targets: Vec<Target>, now: Instant) {
        self.requests.push(Series::new(id, request, targets, now));
    }

    /// Takes no further samples for this request. Threads that were already asked to stop are let go as usual.
    pub fn cancel(&mut self, id: u32) {
        self.requests.retain(|series| series.id != id);
    }

    /// Watches a rank for a crash, without stopping it. Call it before PMI `init` is answered.
    pub fn follow(&mut self, process: Process, pid: Pid, on_crash: OnCrash) {
        let pid = pid.as_raw();
        if self.followed.contains_key(&pid) {
            return;
        }
        // Its wrapper was followed until now, and would end with a stack of its own.
        let wrappers = self.followed.iter().filter(|(_, followed)| followed.process == process);
        self.superseded.extend(wrappers.map(|(&wrapper, _)| wrapper));
        let mappings = Mapping::all(pid).unwrap_or_default();
        let checks_leaks = read::image::has_leak_checker(pid, &mappings);
        let outcome = match procfs::is_valgrind(&mappings) {
            true => Err(Hidden::Valgrind),
            false => self.tracer.follow(pid, checks_leaks),
        };
        match outcome {
            Ok(()) => {
                self.backtraces.remove(&process);
                let may_check_leaks = checks_leaks || read::image::replaces_malloc(pid, &mappings);
                self.followed
                    .insert(pid, Followed { process, on_crash, may_check_leaks, held_until: None, handed_over: None });
            }
            Err(hidden) => drop(self.backtraces.insert(process, Backtrace::Hidden(hidden))),
        }
    }

    /// Call it before PMI `finalize` is answered; the answer need not wait, since a rank that is let go runs none
    /// of its code until it is free. Most are followed on: a damaged heap or stack often fails in the last calls
    /// of `free`, or as `main` returns.
    pub fn handle_finalize(&mut self, pid: Pid, now: Instant) {
        if self.followed.get(&(pid.as_raw())).is_some_and(|followed| followed.may_check_leaks) {
            self.unfollow(pid, now);
        }
    }

    fn unfollow(&mut self, pid: Pid, now: Instant) {
        // A dying rank is let go as soon as its stack is read.
        if self.followed.get(&(pid.as_raw())).is_some_and(|followed| followed.held_until.is_none()) {
            self.tracer.let_go(pid.as_raw(), now);
        }
    }

    /// Takes a followed rank's stack as if it had crashed, for one that has asked to abort.
    /// If this returns true, [`Event::Unfollowed`] says when that is done.
    pub fn examine(&mut self, pid: Pid) -> bool {
        self.followed.contains_key(&(pid.as_raw())) && self.tracer.arrest(pid.as_raw())
    }

    /// Frees a process for a debugger, whether or not we are attached. Answered by [`Event::LetGo`].
    pub fn let_go(&mut self, pid: Pid, now: Instant) {
        self.leaving.push(pid.as_raw());
        match self.followed.get(&(pid.as_raw())) {
            Some(followed) => {
                self.backtraces.insert(followed.process, Backtrace::LetGo);
                self.unfollow(pid, now);
            }
            None => self.tracer.let_go(pid.as_raw(), now),
        }
    }

    /// Notes why a rank that was never followed has no stack.
    pub fn leave_to_debugger(&mut self, process: Process) {
        self.backtraces.entry(process).or_insert(Backtrace::LetGo);
    }

    /// What is known of a rank's crash. It is there before the rank's exit status arrives.
    pub fn take_backtrace(&mut self, process: Process) -> Option<Backtrace> {
        self.backtraces.remove(&process)
    }

    /// While ranks are traced, `waitpid` also reports their threads, and processes that are no children of ours.
    pub fn handle_wait(&mut self, pid: i32, status: i32, now: Instant) {
        self.tracer.handle_wait(pid, status, now);
    }

    pub fn deadline(&self) -> Option<Instant> {
        let held = self.followed.values().filter_map(|followed| followed.held_until);
        let may_begin = !self.requests.iter().any(Series::is_taking);
        let steps = self.requests.iter().filter_map(|series| series.deadline(may_begin));
        held.chain(self.tracer.deadline()).chain(steps).min()
    }

    pub fn poll(&mut self, now: Instant) -> Option<Event> {
        std::mem::take(&mut self.superseded).into_iter().for_each(|pid| self.unfollow(Pid::from_raw(pid), now));
        while let Ok(done) = self.done.try_recv() {
            self.handle_done(done, now);
        }
        let is_overdue = |followed: &Followed| followed.held_until.is_some_and(|until| until <= now);
        while let Some((&pid, _)) = self.followed.iter().find(|(_, followed)| is_overdue(followed)) {
            let problem = "its symbols took too long to read".to_owned();
            self.handle_done(Done::Crash(pid, Backtrace::Hidden(Hidden::Failed { problem })), now);
        }
        self.tracer.handle_timeout(now);
        let complete = self.requests.extract_if(.., |series| series.is_complete(now));
        self.events.extend(complete.map(|series| Event::Sampled { id: series.id, samples: series.into_samples() }));
        let taking = self.requests.iter().position(Series::is_taking);
        let turn = taking.or_else(|| self.requests.iter().rposition(|series| series.is_due(now)));
        if let Some(turn) = turn {
            self.requests[turn].take_next(&mut self.tracer, now);
        }
        while let Some(event) = self.tracer.poll() {
            self.handle_traced(event, now);
        }
        if let Some(series) = turn.map(|turn| &mut self.requests[turn])
            && let Some(ranks) = series.finish_sample(now)
        {
            let _ = self.work.send(Work::Sample(series.id, ranks));
        }
        self.events.pop_front()
    }

    fn handle_done(&mut self, done: Done, now: Instant) {
        match done {
            Done::Sample(id, snapshot) => {
                if let Some(series) = self.requests.iter_mut().find(|series| series.id == id) {
                    series.handle_snapshot(snapshot);
                }
            }
            Done::Crash(pid, backtrace) => {
                let Some(followed) = self.followed.get_mut(&pid).filter(|followed| followed.held_until.is_some())
                else {
                    return;
                };
                followed.held_until = None;
                self.backtraces.insert(followed.process, backtrace);
                match followed.on_crash {
                    OnCrash::Die => self.tracer.let_go(pid, now),
                    OnCrash::HandOver => followed.handed_over = self.tracer.hand_over(pid, now),
                }
            }
        }
    }

    fn handle_traced(&mut self, event: trace::Event, now: Instant) {
        match event {
            trace::Event::Sampled { tid, capture } => {
                if let Some(series) = self.requests.iter_mut().find(|series| series.is_taking()) {
                    series.handle_capture(tid, capture);
                }
            }
            trace::Event::Dying(dying) => {
                self.followed.entry(dying.pid).and_modify(|followed| followed.held_until = Some(now + READING_LIMIT));
                let _ = self.work.send(Work::Crash(dying));
            }
            trace::Event::Free { pid } => {
                if let Some(Followed { process, handed_over, .. }) = self.followed.remove(&pid) {
                    self.events.push_back(match handed_over {
                        Some((thread, signal)) => {
                            Event::HandedOver { process, pid: Pid::from_raw(pid), thread: thread as u32, signal }
                        }
                        None => Event::Unfollowed(process),
                    });
                }
                let owed = self.leaving.extract_if(.., |leaving| *leaving == pid);
                self.events.extend(owed.map(|pid| Event::LetGo { pid: Pid::from_raw(pid) }));
            }
        }
    }
}
