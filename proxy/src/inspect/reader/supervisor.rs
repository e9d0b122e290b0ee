//! Starts the reader process, puts questions to it, and replaces it when it dies or stalls. Every call here blocks.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, poll};
use rankrun_protocol::Pid;
use rankrun_protocol::stack::{NoStack, ReadFailure};
use serde::de::DeserializeOwned;
use tracing::debug;

use super::child::READER_FLAG;
use super::message::{self, DebugInfo, Question, Reply, Request};
use crate::inspect::permission;
use crate::sys::proc::{self, FileId, Memory, Stat};

/// Time is counted in these steps, so that none is counted while the whole job is suspended.
const STEP_MILLIS: u16 = 100;
/// A reader that has neither run nor gained a page for this long waits for a pipe or a dead file server.
const STALL_TIMEOUT: Duration = Duration::from_secs(3);
/// The most time for one question, which may be the first to need a large program's debug information.
const TIMEOUT: Duration = Duration::from_secs(60);
/// After a timeout, questions fail at once for this long. Otherwise each rank of a sample would wait in its turn.
const BACK_OFF: Duration = Duration::from_secs(5);
/// How long debug information that has failed is left alone. Its file server may come back.
const QUARANTINE: Duration = Duration::from_secs(300);
/// How many readers one question may cost.
const ATTEMPTS: usize = 4;

pub struct Supervisor {
    process: SharedProcess,
    socket: Option<UnixStream>,
    quarantined: HashMap<FileId, Instant>,
    /// Modules that are newly quarantined, of which the user has yet to hear.
    losses: Vec<(String, ReadFailure)>,
    timed_out: Option<Instant>,
}

type SharedProcess = Arc<Mutex<Slot>>;

#[derive(Default)]
struct Slot {
    process: Option<std::process::Child>,
    /// The job is over, and no further reader may start.
    closed: bool,
}

/// Kills the reader when it is dropped, even while the supervisor's thread waits for an answer.
pub struct Killer(SharedProcess);

impl Drop for Killer {
    fn drop(&mut self) {
        let mut slot = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        slot.closed = true;
        if let Some(process) = &mut slot.process {
            let _ = process.kill();
        }
    }
}

impl Supervisor {
    pub fn new() -> (Self, Killer) {
        let process = SharedProcess::default();
        let (quarantined, losses) = Default::default();
        (Self { process: process.clone(), socket: None, quarantined, losses, timed_out: None }, Killer(process))
    }

    /// A supervisor that fails every question at once.
    pub fn unavailable() -> Self {
        Self::new().0
    }

    pub fn take_losses(&mut self) -> impl Iterator<Item = (String, ReadFailure)> {
        self.losses.drain(..)
    }

    /// `thread` is one of the process's that is alive, which the main one need not be.
    pub fn ask<Answer: DeserializeOwned>(
        &mut self,
        pid: Pid,
        thread: Pid,
        question: Question,
    ) -> Result<Answer, NoStack> {
        let memory = Memory::open(thread).map_err(|error| permission::explain(&error))?;
        self.ask_with(pid, &memory, question)
    }

    /// `file` is what the question says must travel with it.
    pub fn ask_with<Answer: DeserializeOwned>(
        &mut self,
        pid: Pid,
        file: &File,
        question: Question,
    ) -> Result<Answer, NoStack> {
        if self.timed_out.is_some_and(|at| at.elapsed() < BACK_OFF) {
            return Err(NoStack::Unreadable(ReadFailure::TimedOut));
        }
        let mut request = Request { pid, question, without_lines: Vec::new() };
        let mut failure = ReadFailure::NotStarted;
        for attempt in 0..ATTEMPTS {
            request.without_lines =
                self.quarantined.iter().filter(|(_, at)| at.elapsed() < QUARANTINE).map(|(file, _)| *file).collect();
            let mut reading = None;
            failure = match self.exchange(&request, file, &mut reading) {
                Ok(answer) => return Ok(answer),
                Err(failure) => failure,
            };
            debug!(%pid, ?failure, "the reader has failed");
            self.end_reader();
            match reading {
                Some(DebugInfo { file, module }) => {
                    if self.quarantined.insert(file, Instant::now()).is_none() {
                        self.losses.push((module, failure));
                    }
                }
                // It may have died of something that was there before this question, such as a signal for the job.
                None if attempt == 0 && failure == ReadFailure::Died => {}
                None => break,
            }
        }
        if failure == ReadFailure::TimedOut {
            self.timed_out = Some(Instant::now());
        }
        Err(NoStack::Unreadable(failure))
    }

    /// Keeps `reading` up to date with the debug information that the reader is busy with.
    fn exchange<Answer: DeserializeOwned>(
        &mut self,
        request: &Request,
        memory: &File,
        reading: &mut Option<DebugInfo>,
    ) -> Result<Answer, ReadFailure> {
        if self.socket.is_none() {
            self.socket = self.start_reader().inspect_err(|error| debug!(%error, "cannot start the reader")).ok();
        }
        let reader = self.slot().process.as_ref().map(|process| Pid::from_raw(process.id().cast_signed()));
        let (socket, reader) = self.socket.as_ref().zip(reader).ok_or(ReadFailure::NotStarted)?;
        let failure = |error: io::Error| match error.kind() {
            io::ErrorKind::WouldBlock => ReadFailure::TimedOut,
            _ => ReadFailure::Died,
        };
        message::send_request(socket, request, memory).map_err(failure)?;
        let mut time_left = TIMEOUT;
        loop {
            wait_for_reply(socket, reader, &mut time_left)?;
            match message::receive_reply(socket).map_err(failure)? {
                Reply::Reading(debug_info) => *reading = debug_info,
                Reply::Answer(answer) => return Ok(answer),
            }
        }
    }

    fn start_reader(&self) -> io::Result<UnixStream> {
        if self.slot().closed {
            return Err(io::Error::other("it is no longer wanted"));
        }
        let (ours, theirs) = UnixStream::pair()?;
        ours.set_read_timeout(Some(TIMEOUT))?;
        ours.set_write_timeout(Some(TIMEOUT))?;
        let mut command = Command::new(proc::OWN_BINARY);
        command.arg0("rankrun").arg(READER_FLAG).stdin(OwnedFd::from(theirs));
        // The lock is not held meanwhile, since our own binary may lie on the file server that has stalled.
        let process = command.stdout(Stdio::null()).stderr(Stdio::null()).spawn()?;
        self.slot().process = Some(process);
        Ok(ours)
    }

    /// This waits as long as the reader outlives SIGKILL, so that there is never more than one.
    fn end_reader(&mut self) {
        self.socket = None;
        let process = self.slot().process.take();
        if let Some(mut process) = process {
            let _ = process.kill();
            let _ = process.wait();
        }
    }

    fn slot(&self) -> std::sync::MutexGuard<'_, Slot> {
        self.process.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Supervisor {
    fn drop(&mut self) {
        self.end_reader();
    }
}

fn wait_for_reply(socket: &UnixStream, reader: Pid, time_left: &mut Duration) -> Result<(), ReadFailure> {
    let step = Duration::from_millis(STEP_MILLIS.into());
    let (mut previous, mut stalled) = (None, Duration::ZERO);
    while poll(&mut [PollFd::new(socket.as_fd(), PollFlags::POLLIN)], STEP_MILLIS) != Ok(1) {
        let stat = Stat::of(reader);
        // A reader that waits for a processor is only slow.
        let has_moved = stat != previous || stat.is_some_and(|stat| stat.state == 'R');
        stalled = if has_moved { Duration::ZERO } else { stalled + step };
        previous = stat;
        *time_left = time_left.saturating_sub(step);
        if stalled >= STALL_TIMEOUT || time_left.is_zero() {
            return Err(ReadFailure::TimedOut);
        }
    }
    Ok(())
}
