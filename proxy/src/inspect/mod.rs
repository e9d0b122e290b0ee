//! Looks into this node's ranks: samples of their stacks, the stack at a crash, and debuggers.
//!
//! The [`tracer`] stops threads and copies their stacks, on the proxy's own thread, which alone may trace them. All
//! that touches a user's files happens in the [`reader`], a child process. The [`sampler`], [`profiler`],
//! [`crashes`] and [`long_wait`] each use those two for one purpose, and the [`Inspector`] connects them.

mod arch;
mod capture;
mod crash_socket;
mod crashes;
pub mod debugging;
pub mod gdb;
mod long_wait;
mod permission;
mod profiler;
pub(crate) mod reader;
mod sampler;
mod spot_check;
pub mod stop_on_pmi_write;
mod tracer;

use std::collections::{HashMap, VecDeque};
use std::os::fd::BorrowedFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use mio::{Registry, Waker};
use rankrun_inrank::SocketName;
use rankrun_pmi::{NodeId, Process};
use rankrun_protocol::message::{Milestone, Up};
use rankrun_protocol::note::HostNote;
use rankrun_protocol::query::QueryId;
use rankrun_protocol::report::FailureKind;
use rankrun_protocol::script::Script;
use rankrun_protocol::spec::{CrashStacks, DebugPlan, Settings};
use rankrun_protocol::stack::{Backtrace, Fatal, ReadFailure, Request, Samples};
use rankrun_protocol::top::{Overview, Site, View};
use rankrun_protocol::{Instant, Pid};

use self::crash_socket::CrashSocket;
use self::crashes::{Crashes, OnCrash};
use self::long_wait::LongWait;
use self::profiler::Profiler;
pub use self::profiler::{Pace, on_our_clock};
pub use self::reader::child::{READER_FLAG, run as run_reader};
use self::reader::{Done, Reader, Work};
use self::sampler::Sampler;
use self::spot_check::SpotCheck;
use self::tracer::{ExitWatch, Tracer};
use crate::outbox::Outbox;
use crate::ranks::{LocalRank, Ranks, Slot};

/// Traces nothing and starts nothing until a job needs it to.
///
/// Give [`handle_wait`](Self::handle_wait) every status from `waitpid(-1, __WALL)`. On each turn of the loop, call
/// [`work`](Self::work) and then [`poll`](Self::poll) until it returns `None`. Come back when the waker has fired,
/// and at the [`next_deadline`](Self::next_deadline).
pub struct Inspector {
    wants_backtraces: bool,
    follows: bool,
    /// Whether a rank is followed only once it has called on the crash socket, or aborted.
    follows_briefly: bool,
    crash_socket: Option<CrashSocket>,
    has_crash_calls: bool,
    any_initialized: bool,
    tracer: Tracer,
    reader: Reader,
    sampler: Sampler,
    profiler: Profiler,
    spot_check: SpotCheck,
    crashes: Crashes,
    long_wait: LongWait,
    /// Calls of `MPI_Abort` that are not reported yet, since the caller is being read or debugged.
    aborts: HashMap<Process, FailureKind>,
    /// Processes for which an [`Event::Released`] is owed.
    releasing: Vec<Pid>,
    events: VecDeque<Event>,
}

#[derive(Debug, PartialEq)]
pub enum Event {
    /// The answer to [`Inspector::sample`].
    Sampled { id: QueryId, samples: Samples },
    /// The answer to [`Inspector::spot_check`].
    Spotted { process: Process, site: Site },
    /// The rank has called `MPI_Abort`, and any stack of it has been read. It is time to end it.
    Aborted { process: Process, kind: FailureKind },
    /// The answer to [`Inspector::release`]: a debugger can attach now.
    Released { pid: Pid },
    /// Under `--gdb-on-crash`, `thread` was about to end the process, which is stopped and has nothing attached.
    /// If the cause is a signal, the thread may be in its handler.
    HandedOver { process: Process, pid: Pid, thread: Pid, cause: Fatal },
    /// The answer to [`Inspector::read_script`].
    Script { pid: Pid, thread: Pid, script: Script },
}

impl Inspector {
    pub fn new(settings: &Settings, waker: Arc<Waker>) -> Self {
        let hands_over = settings.debug == Some(DebugPlan::OnCrash);
        let wants_backtraces = settings.crash_stacks == CrashStacks::Traced;
        Self {
            wants_backtraces,
            follows: wants_backtraces || hands_over,
            follows_briefly: settings.crash_stacks == CrashStacks::WhenCalled && !hands_over,
            crash_socket: None,
            has_crash_calls: false,
            any_initialized: false,
            tracer: Tracer::default(),
            reader: Reader::new(waker),
            sampler: Sampler::default(),
            profiler: Profiler::default(),
            spot_check: SpotCheck::default(),
            crashes: Crashes::new(if hands_over { OnCrash::HandOver } else { OnCrash::Die }),
            long_wait: LongWait::new(settings.finalize_probe),
            aborts: HashMap::new(),
            releasing: Vec::new(),
            events: VecDeque::new(),
        }
    }

    /// [`Event::Sampled`] follows, unless the request is cancelled.
    pub fn sample(&mut self, id: QueryId, request: Request, now: Instant) {
        self.sampler.request(id, request, now);
    }

    /// Answers `rankrun top`, and samples the ranks for a while so that the next answer is up to date.
    pub fn overview(&mut self, view: &View, node: NodeId, ranks: &Ranks, now: Instant) -> Overview {
        self.profiler.overview(view, node, ranks, now)
    }

    /// [`Event::Spotted`] follows if the rank's stack can be had.
    pub fn spot_check(&mut self, process: Process, pid: Pid) {
        self.spot_check.request(process, pid, &mut self.tracer);
    }

    pub fn cancel(&mut self, id: QueryId) {
        self.sampler.cancel(id);
    }

    /// A rank has sent PMI `init`, which has not been answered yet. `socket` is our end of its connection.
    pub fn handle_init(&mut self, rank: &LocalRank, socket: Option<BorrowedFd<'_>>, outbox: &mut Outbox) {
        if !std::mem::replace(&mut self.any_initialized, true) {
            outbox.push(Up::Reached(Milestone::Initialized));
        }
        self.long_wait.handle_init(rank.started);
        if let (true, Some(socket), Some(pid)) = (self.follows, socket, rank.pid()) {
            stop_on_pmi_write::arm(socket, pid);
        }
    }

    /// Watches a rank for a crash, if the job asks for that and no debugger has the rank.
    pub fn follow(&mut self, process: Process, pid: Pid, is_debugged: bool) {
        if self.follows && is_debugged {
            self.crashes.leave_to_debugger(process);
        } else if self.follows {
            self.crashes.follow(process, pid, &mut self.tracer, &mut self.reader);
        }
    }

    /// Where a rank is to call before it crashes or aborts, unless the job has no need of that.
    pub fn crash_socket(&mut self, registry: &Registry) -> Option<SocketName> {
        if self.follows_briefly && self.crash_socket.is_none() {
            self.crash_socket = CrashSocket::open(registry).ok();
        }
        self.crash_socket.as_ref().map(|socket| socket.name)
    }

    /// A rank could not be traced to give it our library, so it will not call before it crashes.
    pub fn handle_untraceable(&mut self, process: Process, pid: Pid) {
        if self.follows_briefly {
            self.crashes.note_refusal(process, pid);
        }
    }

    pub fn handle_crash_socket(&mut self) {
        self.has_crash_calls = true;
    }

    /// The ranks that have called, each of which waits until its connection is dropped.
    pub fn take_crash_calls(&mut self, ranks: &Ranks) -> Vec<(Slot, UnixStream)> {
        let has_calls = std::mem::take(&mut self.has_crash_calls);
        let calls = self.crash_socket.iter().filter(|_| has_calls).flat_map(CrashSocket::calls);
        let slot_of = |pid| ranks.iter().find(|(_, rank)| rank.is_running() && rank.program == Some(pid));
        calls.filter_map(|(pid, connection)| Some((slot_of(pid)?.0, connection))).collect()
    }

    /// Watches a rank that seems about to end, and lets it go again if it does not.
    pub fn follow_briefly(&mut self, process: Process, pid: Pid, now: Instant) {
        if self.follows_briefly {
            self.crashes.follow_briefly(process, pid, &mut self.tracer, &mut self.reader, now);
        }
    }

    /// The job is ending, so no more stacks are read. Returns the ranks that will now die of their crashes.
    pub fn let_crashes_go(&mut self, now: Instant) -> Vec<Process> {
        let mut crashing = self.crashes.let_all_die(&mut self.tracer, now);
        crashing.retain(|process| !self.aborts.contains_key(process));
        crashing
    }

    /// Call it before PMI `finalize` is answered. The answer need not wait for anything.
    pub fn handle_finalize(&mut self, pid: Pid, now: Instant) {
        self.crashes.handle_finalize(pid, &mut self.tracer, now);
    }

    /// Returns the abort if it can be reported at once. Otherwise [`Event::Aborted`] follows.
    pub fn handle_abort(&mut self, rank: &LocalRank, kind: FailureKind, now: Instant) -> Option<FailureKind> {
        if rank.pid().is_some_and(|pid| self.crashes.handle_abort(pid, &mut self.tracer, now)) {
            self.aborts.entry(rank.process).or_insert(kind);
            return None;
        }
        Some(self.take_abort(rank.process).unwrap_or(kind))
    }

    /// Keeps the abort of a rank that a debugger has.
    pub fn delay_abort(&mut self, process: Process, kind: FailureKind) {
        self.aborts.entry(process).or_insert(kind);
    }

    /// An abort that has not been reported yet. Ask for it when the rank has ended or its debugger has left.
    pub fn take_abort(&mut self, process: Process) -> Option<FailureKind> {
        self.aborts.remove(&process)
    }

    /// The ranks that a debugger has had in the middle of an abort, and that may now wait for ever to be ended.
    pub fn aborts_under_debugger(&self) -> Vec<Process> {
        self.aborts.keys().copied().filter(|&process| !self.crashes.follows_rank(process)).collect()
    }

    /// What is known of a rank's crash, which is there before its exit status arrives. `None` unless that was asked for.
    pub fn take_backtrace(&mut self, process: Process) -> Option<Backtrace> {
        self.crashes.take_backtrace(process).or(self.wants_backtraces.then_some(Backtrace::Missed))
    }

    /// Takes out the breakpoints that samples have set in a process, so that our library can be loaded into it.
    pub fn stop_watching_calls(&mut self, pid: Pid) {
        self.sampler.release(pid, &mut self.tracer);
    }

    /// Frees a process for a debugger, whether or not we are attached. [`Event::Released`] follows.
    pub fn release(&mut self, pid: Pid, now: Instant) {
        self.releasing.push(pid);
        self.sampler.release(pid, &mut self.tracer);
        self.profiler.release(pid, now);
        self.crashes.release(pid, &mut self.tracer, now);
    }

    /// Reads the Python frames of a thread that a debugger holds. [`Event::Script`] follows.
    pub fn read_script(&mut self, pid: Pid, thread: Pid) {
        self.reader.submit(Work::Script { pid, thread });
    }

    pub fn handle_wait(&mut self, thread: Pid, status: i32, now: Instant) {
        self.tracer.handle_wait(thread, status, now);
    }

    pub fn handle_output(&mut self, now: Instant) {
        self.long_wait.handle_output(now);
    }

    pub fn handle_pmi_traffic(&mut self, now: Instant) {
        self.long_wait.handle_pmi_traffic(now);
    }

    /// `in_barrier` says whether any rank here waits in a PMI barrier.
    pub fn work(&mut self, ranks: &Ranks, in_barrier: impl Fn() -> bool, outbox: &mut Outbox, now: Instant) {
        if self.long_wait.advance(ranks, in_barrier, &mut self.reader, now) {
            outbox.push(Up::Reached(Milestone::LongWait));
        }
        self.crashes.forget_retired(ranks);
        self.crashes.advance(&mut self.tracer, now);
        self.sampler.advance(ranks, &mut self.tracer, &mut self.reader, now);
        self.profiler.advance(ranks, &mut self.tracer, now);
        loop {
            if let Some(event) = self.tracer.poll(now) {
                self.handle_traced(event, outbox, now);
            } else if let Some(done) = self.reader.poll() {
                self.handle_read(done, outbox, now);
            } else {
                break;
            }
        }
        self.profiler.submit(&mut self.reader);
        while let Some((id, samples)) = self.sampler.poll(ranks, now) {
            self.events.push_back(Event::Sampled { id, samples });
        }
    }

    pub fn poll(&mut self) -> Option<Event> {
        self.events.pop_front()
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        let parts =
            [self.tracer.deadline(), self.sampler.deadline(), self.crashes.deadline(), self.long_wait.deadline()];
        parts.into_iter().chain([self.profiler.deadline()]).flatten().min()
    }

    /// Lets go of every thread and kills the reader. Call it before the ranks' processes are waited for.
    pub fn stop(&mut self) {
        self.tracer = Tracer::default();
        self.reader.stop();
    }

    fn handle_traced(&mut self, event: tracer::Event, outbox: &mut Outbox, now: Instant) {
        match event {
            tracer::Event::Dying { pid, suspects } => {
                if self.follows_briefly {
                    outbox.push(Up::Reached(Milestone::ReadingCrash));
                }
                self.crashes.handle_dying(pid, suspects, &mut self.reader, now);
            }
            tracer::Event::Sampled { thread, capture } => {
                self.profiler.handle_capture(thread, capture.as_ref());
                self.spot_check.handle_capture(thread, capture.as_ref(), &mut self.reader);
                self.sampler.handle_capture(thread, capture);
            }
            tracer::Event::Detached { pid } => {
                if let Some(followed) = self.crashes.handle_detached(pid) {
                    let process = followed.process;
                    if let Some((thread, cause)) = followed.handed_over {
                        self.events.push_back(Event::HandedOver { process, pid, thread, cause });
                    } else if let Some(kind) = self.take_abort(process) {
                        self.events.push_back(Event::Aborted { process, kind });
                    }
                }
                for pid in self.releasing.extract_if(.., |releasing| *releasing == pid) {
                    self.events.push_back(Event::Released { pid });
                }
            }
        }
    }

    fn handle_read(&mut self, done: Done, outbox: &mut Outbox, now: Instant) {
        match done {
            Done::Sample(stacks) => self.sampler.handle_stacks(stacks, &mut self.tracer, now),
            Done::Glimpse(ranks, cost) => self.profiler.handle_glimpses(ranks, cost, now),
            Done::SpotCheck(process, site) => {
                self.spot_check = SpotCheck::Idle;
                self.events.extend(site.map(|site| Event::Spotted { process, site }));
            }
            Done::Crash(pid, answer) => self.crashes.handle_crash(pid, answer, &mut self.tracer, now),
            Done::LeakCheck(pid, answer) => self.crashes.handle_leak_check(pid, answer, &mut self.tracer, now),
            Done::FindExit(pid, address) => {
                self.tracer.watch_exit(pid, address.map_or(ExitWatch::Off, ExitWatch::Breakpoint));
            }
            Done::Script { pid, thread, script } => self.events.push_back(Event::Script { pid, thread, script }),
            Done::FindFinalizing(found) => self.long_wait.handle_probe(found, now),
            Done::Locate(_) => {}
            Done::LostLines { module, failure } => {
                outbox.note(HostNote::NoSourceLines { module, timed_out: failure == ReadFailure::TimedOut });
            }
        }
    }
}
