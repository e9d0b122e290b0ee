//! The debug adapter as a state machine without I/O. It takes the editor's bytes, the job's news and the time, and
//! gives actions.
//!
//! A request that cannot be answered yet fails with [`Error::NotYet`], and is tried again from its start after every
//! input. So no request holds up the others, and each is written as if all answers were at hand.

mod lifecycle;

use std::collections::VecDeque;
use std::time::Duration;

use rankrun_pmi::NodeId;
use rankrun_protocol::report::{Chunk, Stream};
use rankrun_protocol::{Instant, Ranks, debug};
use serde_json::{Value, json};

use self::lifecycle::Connection;
use super::breakpoints::Breakpoints;
use super::debuggee::{Attempt, Event};
use super::error::{Error, Result, WAIT};
use super::framing::{self, Decoder};
use super::request::{Editor, Request};
use super::target::{Job, Target};
use crate::debugger::wire::Tell;
use crate::render::debugger as render;

/// How often a waiting request is tried though nothing has happened, since its patience may have run out.
const RETRY: Duration = Duration::from_millis(250);
const MAX_WAITING: usize = 10_000;

/// After this long, a request is answered with what is known. Emacs gives up on an adapter after 10 s.
const SOON: Duration = Duration::from_secs(8);
/// After this long, a request that has no such answer fails. gdb may take a while to read a large program's symbols.
const AT_LAST: Duration = Duration::from_secs(60);
/// How long breakpoints wait for a `launch`, which editors send at the same time.
const LAUNCH_MAY_FOLLOW: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, PartialEq)]
pub enum Input {
    Editor(Vec<u8>),
    EditorGone,
    /// The first is the job's layout, and tells that its ranks have been started.
    Job(Tell),
    /// What the launcher of a launched job has written, with the ranks' labels.
    Text(Stream, String),
    /// The output of an attached job.
    Output(Chunk),
    /// The job cannot be started or reached.
    Failed(String),
    /// The connection is over. A launched job has ended with this status.
    Closed(Option<u8>),
}

#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    Write(Vec<u8>),
    Open(Job),
    Send(NodeId, debug::Request),
    /// [`Tell::Pending`] answers.
    AskForPending(Ranks),
    /// Ends a launched job, or leaves an attached one. [`Input::Closed`] follows.
    Close,
    /// Kills a launcher that has not ended after [`Action::Close`].
    Kill,
    Exit,
}

/// Call [`advance`](Self::advance) after any number of inputs and at the [`deadline`](Self::deadline), and then
/// carry out the actions.
#[derive(Default)]
pub struct Adapter {
    decoder: Decoder,
    editor: Editor,
    target: Option<Target>,
    connection: Option<Connection>,
    /// Why the last job never became ready.
    failure: Option<String>,
    is_configured: bool,
    is_exiting: bool,
    breakpoints: Breakpoints,
    waiting: VecDeque<Waiting>,
    now: Instant,
    last_seq: i64,
    actions: VecDeque<Action>,
}

struct Waiting {
    seq: i64,
    command: String,
    request: Request,
    since: Instant,
    attempt: Attempt,
    /// The ids of the breakpoints that it has set.
    breakpoints: Option<Vec<u32>>,
}

impl Adapter {
    pub fn handle(&mut self, input: Input, now: Instant) {
        self.now = now;
        match input {
            Input::Editor(bytes) => {
                for message in self.decoder.feed(&bytes) {
                    self.receive(message);
                }
            }
            Input::EditorGone => self.is_exiting = true,
            Input::Job(tell) => self.handle_tell(tell),
            Input::Text(stream, text) => self.handle_text(stream, text),
            Input::Output(chunk) => self.emit(Event::output(chunk.stream, render::output(&chunk))),
            Input::Failed(why) => self.handle_closed(None, Some(why)),
            Input::Closed(status) => self.handle_closed(status, None),
        }
    }

    pub fn advance(&mut self, now: Instant) {
        self.now = now;
        if self.is_exiting && self.end_job().is_ok() {
            self.retry();
            return self.actions.push_back(Action::Exit);
        }
        self.advance_job();
        while self.retry() {
            self.advance_job();
        }
    }

    pub fn deadline(&self) -> Option<Instant> {
        let is_waiting = !self.waiting.is_empty() || self.is_exiting;
        let of_job = self.connection.as_ref().and_then(Connection::deadline);
        is_waiting.then(|| self.now + RETRY).into_iter().chain(of_job).min()
    }

    pub fn poll_action(&mut self) -> Option<Action> {
        self.actions.pop_front()
    }

    fn receive(&mut self, message: Result<Value>) {
        let message = match message {
            Ok(message) => message,
            Err(error) => return self.respond(0, "", Err(error)),
        };
        let seq = message["seq"].as_i64().unwrap_or(0);
        let command = message["command"].as_str().unwrap_or_default().to_owned();
        match Request::read(&message, self.editor) {
            Ok(Request::Initialize(editor)) => {
                self.editor = editor;
                self.respond(seq, &command, Ok(capabilities()));
                self.emit(Event::new("initialized", json!({})));
            }
            Ok(Request::Cancel(cancelled)) => {
                // A request that has begun to change something must see that through.
                let is_it = |it: &Waiting| Some(it.seq) == cancelled && !it.changes_ranks() && !it.attempt.has_begun;
                if let Some(waiting) = self.waiting.iter().position(is_it).and_then(|at| self.waiting.remove(at)) {
                    self.respond(waiting.seq, &waiting.command, Err(Error::Cancelled));
                }
                self.respond(seq, &command, Ok(json!({})));
            }
            Ok(request) if self.waiting.len() < MAX_WAITING || request == Request::Disconnect => {
                let (since, attempt) = (self.now, Attempt::default());
                self.waiting.push_back(Waiting { seq, command, request, since, attempt, breakpoints: None });
            }
            Ok(_) => self.respond(seq, &command, Err(Error::TooMany)),
            Err(error) => self.respond(seq, &command, Err(error)),
        }
    }

    /// Tries each waiting request. Returns whether that may let another go on.
    fn retry(&mut self) -> bool {
        let (mut needed, mut is_blocked, mut has_moved) = (Vec::new(), false, false);
        for mut waiting in std::mem::take(&mut self.waiting) {
            // Requests that change the ranks take turns, in the order in which they came.
            if is_blocked && waiting.changes_ranks() {
                self.waiting.push_back(waiting);
                continue;
            }
            let before = (waiting.attempt.has_begun, waiting.breakpoints.is_some());
            waiting.attempt.waited = self.now - waiting.since;
            match self.serve(&mut waiting) {
                Err(Error::NotYet(queries)) if waiting.attempt.waited < AT_LAST || waiting.attempt.is_unlimited => {
                    needed.extend(queries);
                    is_blocked |= waiting.changes_ranks();
                    has_moved |= before != (waiting.attempt.has_begun, waiting.breakpoints.is_some());
                    self.waiting.push_back(waiting);
                }
                result => {
                    self.respond(waiting.seq, &waiting.command, result);
                    has_moved = true;
                }
            }
            self.flush_job();
        }
        if let Some(debuggee) = self.connection.as_mut().and_then(Connection::debuggee) {
            has_moved |= debuggee.ask(needed);
        }
        self.flush_job();
        has_moved
    }

    fn serve(&mut self, waiting: &mut Waiting) -> Result<Value> {
        let is_patient = waiting.attempt.waited < SOON;
        match &waiting.request {
            Request::Start(target) => self.start(target, &mut waiting.attempt),
            Request::Restart(arguments) => self.restart(arguments, &mut waiting.attempt),
            Request::Terminate => self.terminate(),
            Request::Disconnect => {
                self.is_exiting = true;
                self.end_job().map(|()| json!({}))
            }
            Request::ConfigurationDone if is_patient && self.is_starting() => Err(WAIT),
            Request::ConfigurationDone => {
                self.is_configured = true;
                Ok(json!({}))
            }
            Request::SetBreakpoints { file, breakpoints } => {
                let ids = waiting.breakpoints.get_or_insert_with(|| self.breakpoints.replace(file, breakpoints));
                let may_start =
                    self.is_starting() || self.target.is_none() && waiting.attempt.waited < LAUNCH_MAY_FOLLOW;
                let debuggee = self.connection.as_mut().and_then(Connection::debuggee);
                let ranks = debuggee.map(|debuggee| debuggee.installed()).unwrap_or_default();
                if is_patient && (may_start || !ranks.iter().all(|rank| rank.is_current(&self.breakpoints))) {
                    return Err(WAIT);
                }
                Ok(json!({"breakpoints": self.breakpoints.tell(ids, &ranks, self.editor)}))
            }
            Request::Threads => match self.connection.as_mut().and_then(Connection::debuggee) {
                Some(debuggee) => debuggee.threads(&waiting.attempt),
                None => Ok(json!({"threads": []})),
            },
            Request::Ranks(_) if self.is_starting() => Err(if is_patient { WAIT } else { Error::Starting }),
            Request::Ranks(request) => {
                let debuggee = self.connection.as_mut().and_then(Connection::debuggee).ok_or(Error::NoJob)?;
                debuggee.serve(request, &mut waiting.attempt, self.now)
            }
            Request::Initialize(_) | Request::Cancel(_) | Request::SetExceptionBreakpoints => Ok(json!({})),
        }
    }

    fn respond(&mut self, seq: i64, command: &str, result: Result<Value>) {
        let mut message =
            json!({"type": "response", "request_seq": seq, "command": command, "success": result.is_ok()});
        match result {
            Ok(body) => message["body"] = body,
            Err(error) => {
                message["message"] = error.to_string().into();
                // The text is a variable, since braces in the format itself would be read as placeholders.
                let is_loud = matches!(command, "launch" | "attach" | "restart");
                let details = json!({"id": 1, "format": "{_why}", "variables": {"_why": message["message"]}, "showUser": is_loud});
                message["body"] = json!({"error": details});
            }
        }
        self.write(message);
    }

    fn emit(&mut self, event: Event) {
        self.write(json!({"type": "event", "event": event.name, "body": event.body}));
    }

    fn write(&mut self, mut message: Value) {
        self.last_seq += 1;
        message["seq"] = self.last_seq.into();
        self.actions.push_back(Action::Write(framing::encode(&message)));
    }
}

impl Waiting {
    fn changes_ranks(&self) -> bool {
        match &self.request {
            Request::SetBreakpoints { .. } | Request::ConfigurationDone => true,
            Request::Ranks(request) => self.attempt.changes_ranks(request),
            _ => false,
        }
    }
}

fn capabilities() -> Value {
    let supported = [
        "supportsCancelRequest",
        "supportsCompletionsRequest",
        "supportsConditionalBreakpoints",
        "supportsConfigurationDoneRequest",
        "supportsDelayedStackTraceLoading",
        "supportsEvaluateForHovers",
        "supportsExceptionInfoRequest",
        "supportsFunctionBreakpoints",
        "supportsHitConditionalBreakpoints",
        "supportsLogPoints",
        "supportsRestartRequest",
        "supportsSetExpression",
        "supportsSetVariable",
        "supportsSingleThreadExecutionRequests",
        "supportsTerminateRequest",
    ];
    supported.into_iter().map(|name| (name, true)).collect()
}

#[cfg(test)]
mod tests;
