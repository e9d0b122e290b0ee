//! The debugger console as a state machine without I/O. It takes lines, replies and the time, and gives actions.
//!
//! Each command opens a round, and the next prompt comes when the round is over. Answers are
//! held until then, so that they can be folded.

mod commands;

use std::collections::VecDeque;
use std::time::Duration;

use rankrun_pmi::{NodeId, Process};
use rankrun_protocol::debug::Request;
use rankrun_protocol::report::Chunk;
use rankrun_protocol::{Instant, Ranks};

use super::command::{Command, Reader};
use crate::debugger::wire::{Parting, Tell};
use crate::debugger::{Engine, Round, Subject};
use crate::job::choice::Choice;
use crate::job::layout::Layout;
use crate::render::debugger as render;

/// How long a report waits for equal ones from other ranks, at the prompt and during a long command.
const GATHER_AT_PROMPT: Duration = Duration::from_millis(300);
const GATHER_IN_ROUND: Duration = Duration::from_secs(3);

const SLOW_START: Duration = Duration::from_secs(10);

#[derive(Clone, Debug, PartialEq)]
pub enum Input {
    Line(String),
    End,
    Interrupt,
    /// Ctrl-C at the prompt.
    LineDropped,
    /// The line so far; [`Action::Completions`] answers.
    Complete(String),
    Job(Tell),
    /// For a console that is not on the job's own terminal.
    Output(Chunk),
    JobEnded,
    /// [`DebugConsole::deadline`] has passed.
    Deadline,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    Send(NodeId, Request),
    /// [`Tell::Pending`] answers.
    AskForPending(Ranks),
    Print(String),
    Warn(String),
    /// Read one line.
    Prompt(String),
    Completions(Vec<String>),
    Close(Parting),
}

#[derive(Clone, Copy, Debug)]
pub struct Options {
    pub subject: Subject,
    pub interactive: bool,
    /// `quit` ends the job.
    pub owns_job: bool,
}

pub struct DebugConsole {
    options: Options,
    engine: Engine,
    focus: Ranks,
    reader: Reader,
    /// What an empty line repeats.
    last_step: Option<Command>,
    round: Option<Round>,
    prompting: bool,
    completing: Option<(Process, Vec<String>)>,
    /// The prompt waits for the launcher's answer to `pending`.
    awaits_pending: bool,
    /// A line that came while a completion was still being worked out.
    deferred: Option<String>,
    flush_at: Option<Instant>,
    /// When to say that ranks are slow to reach their first stop.
    explain_at: Option<Instant>,
    /// The console closes once no rank has a gdb.
    closing: bool,
    actions: VecDeque<Action>,
}

impl DebugConsole {
    pub fn new(options: Options, layout: Layout, focus: &Choice, now: Instant) -> Self {
        let mut console = Self {
            options,
            engine: Engine::new(layout),
            focus: Ranks::default(),
            reader: Reader::default(),
            last_step: None,
            round: None,
            prompting: false,
            completing: None,
            awaits_pending: false,
            deferred: None,
            flush_at: None,
            explain_at: options.owns_job.then_some(now + SLOW_START),
            closing: false,
            actions: VecDeque::new(),
        };
        console.execute(Command::Focus { choice: focus.clone(), ignore_memory: false }, now);
        if options.owns_job {
            console.engine.note_held(&console.focus);
        }
        console.advance(now);
        console
    }

    pub fn handle(&mut self, input: Input, now: Instant) {
        match input {
            Input::Line(line) if self.completing.is_some() => self.deferred = Some(line),
            Input::Line(line) => self.read(&line, now),
            Input::End => {
                self.prompting = false;
                self.execute(Command::Quit, now);
            }
            Input::Interrupt => self.interrupt(now),
            Input::LineDropped => {
                (self.reader, self.prompting) = (Reader::default(), false);
                self.interrupt(now);
            }
            Input::Complete(line) => self.complete(&line),
            Input::Job(Tell::Pending(calls)) => {
                if std::mem::take(&mut self.awaits_pending) {
                    self.actions.push_back(Action::Print(render::pending(&self.focus, calls.as_deref())));
                }
            }
            Input::Job(tell) => self.engine.handle(tell),
            Input::Output(chunk) => {
                if chunk.ranks.iter().any(|rank| self.focus.contains(Process { world: chunk.world, rank })) {
                    self.actions.push_back(Action::Print(render::output(&chunk)));
                }
                return;
            }
            Input::JobEnded => {
                self.flush();
                if !self.options.owns_job && !self.closing {
                    self.warn("the job has ended");
                }
                return self.actions.push_back(Action::Close(Parting::Left));
            }
            Input::Deadline => {}
        }
        self.advance(now);
    }

    pub fn poll_action(&mut self) -> Option<Action> {
        self.actions.pop_front()
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.round.as_ref().and_then(Round::deadline).into_iter().chain(self.flush_at).chain(self.explain_at).min()
    }

    fn advance(&mut self, now: Instant) {
        self.finish_completion(now);
        self.send_requests();
        if self.explain_at.take_if(|at| *at <= now).is_some() {
            let slow = self.engine.awaiting_gdb(&self.focus);
            if !slow.is_empty() {
                self.warn(render::slow_to_stop(&slow));
            }
        }
        if let Some(round) = &mut self.round
            && !self.awaits_pending
            && round.is_over(&self.engine, now)
        {
            self.end_round();
        }
        let gather = match &self.round {
            None => Some(GATHER_AT_PROMPT),
            Some(round) => round.is_open_ended(&self.engine).then_some(GATHER_IN_ROUND),
        };
        self.flush_at =
            gather.filter(|_| self.engine.has_reports()).map(|gather| self.flush_at.unwrap_or(now + gather));
        if self.flush_at.is_some_and(|when| when <= now) {
            self.flush();
        }
    }

    fn send_requests(&mut self) {
        while let Some((node, request)) = self.engine.poll_request() {
            self.actions.push_back(Action::Send(node, request));
        }
    }

    fn end_round(&mut self) {
        let Some(round) = self.round.take() else { return };
        let running = round.still_running(&self.engine);
        let usable = self.engine.is_usable();
        if usable && self.options.owns_job {
            self.engine.release_refused();
            self.send_requests();
        }
        self.flush();
        if !running.is_empty() {
            self.actions.push_back(Action::Print(render::still_running(self.options.subject, &running)));
        }
        if self.closing || !usable && self.engine.all_attached().is_empty() {
            self.close(if usable { Parting::Left } else { Parting::Failed });
        } else if !self.prompting {
            self.prompting = true;
            let prompt =
                if self.reader.in_block() { "> ".into() } else { render::prompt(self.options.subject, &self.focus) };
            self.actions.push_back(Action::Prompt(prompt));
        }
    }

    /// Shows all that the engine has to report.
    fn flush(&mut self) {
        self.flush_at = None;
        let reports = self.engine.take_reports();
        let text = render::reports(self.options.subject, &reports);
        if !text.is_empty() {
            self.actions.push_back(Action::Print(text));
        }
        for (refusal, ranks) in &reports.refusals {
            self.warn(render::refusal(refusal, self.options.subject, ranks, self.engine.layout()));
        }
    }

    fn close(&mut self, parting: Parting) {
        self.flush();
        self.actions.push_back(Action::Close(parting));
    }

    fn warn(&mut self, text: impl Into<String>) {
        self.actions.push_back(Action::Warn(text.into()));
    }
}

#[cfg(test)]
mod tests;
