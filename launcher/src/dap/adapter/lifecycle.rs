//! Starting, restarting and leaving a job.

use std::time::Duration;

use rankrun_protocol::Instant;
use rankrun_protocol::report::Stream;
use serde_json::{Value, json};

use super::{Action, Adapter, SOON};
use crate::dap::debuggee::{Attempt, Debuggee, Event};
use crate::dap::error::{Error, Result, WAIT};
use crate::dap::target::{Arguments, Target};
use crate::debugger::wire::Tell;

/// How long an attached job's gdbs get to let go, and a launcher to end.
pub(super) const LEAVING_LIMIT: Duration = Duration::from_secs(15);
/// The most of the launcher's stderr that is kept to explain a failed start.
const MAX_COMPLAINT: usize = 2000;

/// One job, from the request that names it until it has ended or been left.
#[derive(Default)]
pub(super) struct Connection {
    /// `None` until the job has started its ranks.
    debuggee: Option<Box<Debuggee>>,
    complaint: String,
    leaving: Option<Leaving>,
    /// The editor has been told that the start went well.
    is_announced: bool,
    /// Another job follows this one, so the session goes on after its end.
    is_restarting: bool,
    /// The status of a job that has ended. It is kept from the editor until the user has seen the last findings.
    status: Option<u8>,
}

#[derive(Clone, Copy)]
enum Leaving {
    /// The gdbs of an attached job are taking their breakpoints out, until this deadline.
    Detaching(Instant),
    Closing(Instant),
    Killed,
}

impl Connection {
    pub(super) fn debuggee(&mut self) -> Option<&mut Debuggee> {
        self.debuggee.as_deref_mut().filter(|_| self.leaving.is_none())
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        match self.leaving {
            Some(Leaving::Detaching(deadline) | Leaving::Closing(deadline)) => Some(deadline),
            Some(Leaving::Killed) => None,
            None => self.debuggee.as_ref()?.deadline(),
        }
    }
}

impl Adapter {
    pub(super) fn start(&mut self, target: &Target, attempt: &mut Attempt) -> Result<Value> {
        if !attempt.has_begun {
            if self.connection.is_some() {
                return Err(Error::HasJob);
            }
            attempt.has_begun = true;
            self.open(target.clone());
        }
        self.started(attempt)
    }

    pub(super) fn restart(&mut self, arguments: &Value, attempt: &mut Attempt) -> Result<Value> {
        if !attempt.has_begun {
            let target = match self.target.as_ref().ok_or(Error::NoJob)? {
                target if arguments.is_null() => target.clone(),
                target if target.is_launched() => Target::launch(Arguments(arguments))?,
                _ => Target::attach(Arguments(arguments))?,
            };
            if let Some(connection) = &mut self.connection {
                connection.is_restarting = true;
            }
            self.end_job()?;
            if self.is_exiting {
                return Err(Error::Cancelled);
            }
            attempt.has_begun = true;
            self.emit(Event::continued(1, true));
            self.open(target);
        }
        self.started(attempt)
    }

    pub(super) fn terminate(&mut self) -> Result<Value> {
        self.end_job().map(|()| json!({}))
    }

    pub(super) fn is_starting(&self) -> bool {
        let is_ready = |connection: &Connection| connection.debuggee.as_ref().is_some_and(|it| it.is_ready());
        self.connection.as_ref().is_some_and(|connection| connection.leaving.is_none() && !is_ready(connection))
    }

    /// Ends a launched job, or lets an attached one run on. It waits until that is done.
    pub(super) fn end_job(&mut self) -> Result<()> {
        let is_launched = self.target.as_ref().is_some_and(Target::is_launched);
        let Some(connection) = &mut self.connection else { return Ok(()) };
        let deadline = self.now + LEAVING_LIMIT;
        match (connection.leaving, &mut connection.debuggee) {
            (None, Some(debuggee)) if !is_launched && debuggee.has_gdbs() => {
                debuggee.release_all();
                connection.leaving = Some(Leaving::Detaching(deadline));
            }
            (Some(Leaving::Detaching(at)), Some(debuggee)) if self.now < at && debuggee.has_gdbs() => {}
            (None | Some(Leaving::Detaching(_)), _) => {
                connection.leaving = Some(Leaving::Closing(deadline));
                self.actions.push_back(Action::Close);
            }
            (Some(Leaving::Closing(at)), _) if at <= self.now => {
                connection.leaving = Some(Leaving::Killed);
                self.actions.push_back(Action::Kill);
            }
            _ => {}
        }
        self.flush_job();
        Err(WAIT)
    }

    pub(super) fn handle_tell(&mut self, tell: Tell) {
        let (Some(connection), Some(target)) = (&mut self.connection, &self.target) else { return };
        match (&mut connection.debuggee, tell) {
            (Some(debuggee), tell) => debuggee.handle(tell),
            (None, Tell::Layout(layout)) if connection.leaving.is_none() => {
                connection.debuggee = Some(Box::new(Debuggee::new(layout, target, self.editor, self.now)));
            }
            (None, _) => {}
        }
    }

    pub(super) fn handle_text(&mut self, stream: Stream, text: String) {
        if let Some(connection) = self.connection.as_mut().filter(|_| stream == Stream::Stderr) {
            connection.complaint += &text;
            let excess = connection.complaint.len().saturating_sub(MAX_COMPLAINT);
            connection.complaint.drain(..connection.complaint.ceil_char_boundary(excess));
        }
        self.emit(Event::output(stream, text));
    }

    pub(super) fn handle_closed(&mut self, status: Option<u8>, failure: Option<String>) {
        if let Some(connection) = &mut self.connection
            && let Some(debuggee) = connection.debuggee()
        {
            debuggee.finish();
            if status.is_some() && debuggee.has_findings() {
                connection.status = status;
                return;
            }
        }
        self.flush_job();
        let Some(connection) = self.connection.take() else { return };
        let is_ready = connection.debuggee.as_ref().is_some_and(|debuggee| debuggee.is_ready());
        let known = failure.or(connection.debuggee.and_then(|debuggee| debuggee.failure));
        if let Some(why) = known.as_ref().filter(|_| connection.is_announced) {
            self.emit(Event::warning(why));
        }
        if !is_ready {
            let complaint = Some(connection.complaint.trim().to_owned()).filter(|text| !text.is_empty());
            self.failure = Some(known.or(complaint).unwrap_or("the job has ended".into()));
        }
        if connection.is_restarting || !connection.is_announced && !is_ready {
            return;
        }
        if let Some(status) = status.filter(|_| connection.leaving.is_none()) {
            self.emit(Event::new("exited", json!({"exitCode": status})));
        }
        self.emit(Event::new("terminated", json!({})));
    }

    pub(super) fn advance_job(&mut self) {
        let Some(connection) = &mut self.connection else { return };
        let mut changes = Vec::new();
        if let Some(debuggee) = connection.debuggee() {
            debuggee.advance(&self.breakpoints, self.is_configured, self.now);
            if std::mem::take(&mut debuggee.has_placed_breakpoints) {
                changes = self.breakpoints.changes(&debuggee.installed(), self.editor);
            }
        }
        let is_over = connection.debuggee().is_some_and(|debuggee| debuggee.is_over());
        let has_findings = connection.debuggee().is_some_and(|debuggee| debuggee.has_findings());
        if is_over || connection.leaving.is_some() {
            let _ = self.end_job();
        } else if let Some(status) = connection.status.filter(|_| !has_findings) {
            self.handle_closed(Some(status), None);
        }
        for breakpoint in changes {
            self.emit(Event::new("breakpoint", json!({"reason": "changed", "breakpoint": breakpoint})));
        }
        self.flush_job();
    }

    /// Passes on what the debuggee has for the editor and for the nodes.
    pub(super) fn flush_job(&mut self) {
        let Some(debuggee) = self.connection.as_mut().and_then(|it| it.debuggee.as_mut()) else { return };
        while let Some((node, request)) = debuggee.poll_request() {
            self.actions.push_back(Action::Send(node, request));
        }
        self.actions.extend(debuggee.poll_pending_request().map(Action::AskForPending));
        for event in std::mem::take(&mut debuggee.events) {
            self.emit(event);
        }
    }

    fn open(&mut self, target: Target) {
        self.actions.push_back(Action::Open(target.job.clone()));
        (self.target, self.connection, self.failure) = (Some(target), Some(Connection::default()), None);
    }

    /// A job may wait in a queue or for a slow host. It is then said to have started, and a failure ends the session.
    fn started(&mut self, attempt: &Attempt) -> Result<Value> {
        if let Some(failure) = self.failure.take() {
            return Err(Error::Other(failure));
        }
        let is_pending = self.is_starting() || self.connection.as_ref().is_some_and(|it| it.leaving.is_some());
        if is_pending && attempt.waited < SOON {
            return Err(WAIT);
        }
        if let Some(connection) = &mut self.connection {
            connection.is_announced = true;
        }
        Ok(json!({}))
    }
}
