//! Has the ranks' symbols, files and memory read in a child process.
//!
//! Those belong to the user. A file can shrink under a mapping, expand without end, or lie on a server that has
//! stopped answering. The [`child`] bears that, and the [`supervisor`] replaces it when it dies or stalls. A thread
//! of ours waits on the child, so the proxy's loop only ever touches two channels.

pub mod child;
pub mod message;
mod supervisor;

use std::collections::VecDeque;
use std::fs::File;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use mio::Waker;
use rankrun_pmi::Process;
use rankrun_protocol::Pid;
use rankrun_protocol::script::Script;
use rankrun_protocol::stack::{Crash, Frame, NoStack, ReadFailure};
use rankrun_protocol::top::Site;

use self::message::{Addresses, Glimpses, LeakCheck, Question, RankStack};
use self::supervisor::{Killer, Supervisor};
use super::capture::{Capture, Suspect};
use crate::sys::cpu_time;

/// Each piece of work gets one [`Done`] of the same name, in order.
pub enum Work {
    Sample(Vec<Sampled<Vec<Capture>>>),
    /// Each rank has many captures, taken one after another.
    Glimpse(Vec<Sampled<Vec<Capture>>>),
    SpotCheck(Process, Pid, Capture),
    Crash(Pid, Vec<Suspect>),
    LeakCheck(Pid),
    /// Finds the address of the C library's `exit`.
    FindExit(Pid),
    Script {
        pid: Pid,
        thread: Pid,
    },
    /// Finds one of these processes that has entered `MPI_Finalize`.
    FindFinalizing(Vec<Pid>),
    /// The process need not live. The descriptor is of the file, or of the root folder above it.
    Locate(Pid, Arc<File>, Addresses),
}

pub enum Done {
    Sample(Vec<Sampled<Option<RankStack>>>),
    /// With the processor time that it took.
    Glimpse(Vec<Sampled<Glimpses>>, Duration),
    SpotCheck(Process, Option<Site>),
    Crash(Pid, Result<Crash, NoStack>),
    LeakCheck(Pid, Result<LeakCheck, NoStack>),
    FindExit(Pid, Option<u64>),
    Script {
        pid: Pid,
        thread: Pid,
        script: Script,
    },
    FindFinalizing(Option<Pid>),
    /// A frame for each address, or none at all if the reader has failed.
    Locate(Vec<Frame>),
    /// Comes unasked: for a while, this file's frames will have no source lines.
    LostLines {
        module: String,
        failure: ReadFailure,
    },
}

/// One rank's share of a sample. It has ended if `result` is empty.
pub struct Sampled<T> {
    pub process: Process,
    pub pid: Pid,
    pub result: Result<T, NoStack>,
}

/// Costs nothing until it is given work. Call [`poll`](Self::poll) after that, and when the waker has fired.
pub struct Reader {
    waker: Arc<Waker>,
    thread: Option<Thread>,
    /// Answers that needed no thread.
    refused: VecDeque<Done>,
}

struct Thread {
    work: mpsc::Sender<Work>,
    done: mpsc::Receiver<Done>,
    _killer: Killer,
}

impl Reader {
    pub fn new(waker: Arc<Waker>) -> Self {
        Self { waker, thread: None, refused: VecDeque::new() }
    }

    /// The queue has no limit of its own, so callers wait for an answer before they submit the like again.
    pub fn submit(&mut self, work: Work) {
        if self.thread.is_none() {
            self.thread = Thread::start(self.waker.clone()).ok();
        }
        let unsent = match &self.thread {
            Some(thread) => thread.work.send(work).err().map(|error| error.0),
            None => Some(work),
        };
        if let Some(work) = unsent {
            self.refused.push_back(perform(work, &mut Supervisor::unavailable()));
        }
    }

    pub fn poll(&mut self) -> Option<Done> {
        self.poll_refused().or_else(|| self.thread.as_ref()?.done.try_recv().ok())
    }

    /// Only an answer for which the waker will not fire.
    pub fn poll_refused(&mut self) -> Option<Done> {
        self.refused.pop_front()
    }

    /// Kills the child, without waiting for it.
    pub fn stop(&mut self) {
        self.thread = None;
    }
}

impl Thread {
    fn start(waker: Arc<Waker>) -> std::io::Result<Self> {
        let (work, to_do) = mpsc::channel();
        let (finished, done) = mpsc::channel();
        let (mut supervisor, killer) = Supervisor::new();
        std::thread::Builder::new().name("reader".to_owned()).spawn(move || {
            for work in to_do {
                let done = perform(work, &mut supervisor);
                let losses = supervisor.take_losses().map(|(module, failure)| Done::LostLines { module, failure });
                if losses.chain([done]).any(|done| finished.send(done).is_err()) || waker.wake().is_err() {
                    break;
                }
            }
        })?;
        Ok(Self { work, done, _killer: killer })
    }
}

fn perform(work: Work, supervisor: &mut Supervisor) -> Done {
    match work {
        Work::Sample(ranks) => {
            let mut stacks = Vec::new();
            for Sampled { process, pid, result } in ranks {
                stacks.push(Sampled {
                    process,
                    pid,
                    result: result.and_then(|threads| stack(pid, threads, supervisor)),
                });
            }
            Done::Sample(stacks)
        }
        Work::Glimpse(ranks) => glimpse(ranks, supervisor),
        Work::SpotCheck(process, pid, capture) => {
            let answer: Result<Glimpses, _> = supervisor.ask(pid, pid, Question::Glimpses(vec![capture])).flatten();
            Done::SpotCheck(process, answer.ok().and_then(|mut glimpses| glimpses.sites.pop()))
        }
        Work::Crash(pid, suspects) => {
            let thread = suspects.first().map_or(pid, |suspect| suspect.thread);
            Done::Crash(pid, supervisor.ask(pid, thread, Question::Crash(suspects)).flatten())
        }
        Work::Locate(pid, file, addresses) => {
            Done::Locate(supervisor.ask_with(pid, &file, Question::Locate(addresses)).unwrap_or_default())
        }
        Work::LeakCheck(pid) => Done::LeakCheck(pid, supervisor.ask(pid, pid, Question::LeakCheck)),
        Work::FindExit(pid) => Done::FindExit(pid, supervisor.ask(pid, pid, Question::Exit).unwrap_or_default()),
        Work::Script { pid, thread } => {
            let script = supervisor.ask(pid, pid, Question::Script(thread)).unwrap_or_default();
            Done::Script { pid, thread, script }
        }
        Work::FindFinalizing(pids) => Done::FindFinalizing(
            pids.into_iter().find(|&pid| supervisor.ask(pid, pid, Question::InFinalize) == Ok(true)),
        ),
    }
}

fn glimpse(ranks: Vec<Sampled<Vec<Capture>>>, supervisor: &mut Supervisor) -> Done {
    let (before, mut in_child, mut answers) = (cpu_time::of_this_thread(), Duration::ZERO, Vec::new());
    for Sampled { process, pid, result } in ranks {
        let result: Result<Glimpses, _> = result.and_then(|captures| {
            let thread = captures.last().map_or(pid, |capture| capture.thread);
            supervisor.ask(pid, thread, Question::Glimpses(captures)).flatten()
        });
        in_child += result.as_ref().map_or(Duration::ZERO, |glimpses| glimpses.cost);
        answers.push(Sampled { process, pid, result });
    }
    Done::Glimpse(answers, cpu_time::of_this_thread() - before + in_child)
}

fn stack(pid: Pid, threads: Vec<Capture>, supervisor: &mut Supervisor) -> Result<Option<RankStack>, NoStack> {
    let Some(thread) = threads.first().map(|capture| capture.thread) else { return Ok(None) };
    let answer = supervisor.ask(pid, thread, Question::Stack(threads)).flatten();
    let has_ended = || crate::sys::proc::Status::of(thread).is_none_or(|status| status.is_dead());
    if answer.is_err() && has_ended() { Ok(None) } else { answer }
}
