//! The debugger console as a state machine without I/O: lines, replies and the time in, actions out.
//!
//! Each command opens a round, and the next prompt comes when the round is over. Answers are
//! held until then, so that they can be folded.

mod commands;

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use rankrun_pmi::{NodeId, Process};
use rankrun_protocol::Ranks;
use rankrun_protocol::debug::{Refusal, Request};
use rankrun_protocol::report::Chunk;

use super::command::{Command, Reader};
use super::inferior::{Activity, Inferior};
use super::round::Round;
use super::view::{self, Aside, Subject};
use super::wire::{Farewell, Roster, Tell};
use super::wording;
use crate::control::choice::Choice;

/// How long news waits for like news from other ranks, at the prompt and during a long command.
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
    /// [`Console::deadline`] has passed.
    Time,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    Send(NodeId, Request),
    Print(String),
    Warn(String),
    /// Read one line.
    Prompt(String),
    Completions(Vec<String>),
    Close(Farewell),
}

#[derive(Clone, Copy, Debug)]
pub struct Options {
    pub subject: Subject,
    pub interactive: bool,
    /// `quit` ends the job.
    pub owns_job: bool,
}

pub struct Console {
    options: Options,
    roster: Roster,
    focus: Ranks,
    inferiors: BTreeMap<Process, Inferior>,
    asides: BTreeMap<Process, Aside>,
    reader: Reader,
    /// What an empty line repeats.
    last_step: Option<Command>,
    round: Option<Round>,
    prompting: bool,
    completing: Option<(Process, Vec<String>)>,
    /// A line that came while a completion was still being worked out.
    deferred: Option<String>,
    news: Vec<(Process, String)>,
    flush_at: Option<Instant>,
    /// When to say that ranks are slow to reach their first stop.
    explain_at: Option<Instant>,
    /// Some rank has had a gdb, or could have one if the user insisted.
    useful: bool,
    /// The console closes once no rank has a gdb.
    closing: bool,
    actions: VecDeque<Action>,
}

impl Console {
    pub fn new(options: Options, roster: Roster, focus: &Choice, now: Instant) -> Self {
        let mut console = Self {
            options,
            roster,
            focus: Ranks::default(),
            inferiors: BTreeMap::new(),
            asides: BTreeMap::new(),
            reader: Reader::default(),
            last_step: None,
            round: None,
            prompting: false,
            completing: None,
            deferred: None,
            news: Vec::new(),
            flush_at: None,
            explain_at: options.owns_job.then_some(now + SLOW_START),
            useful: false,
            closing: false,
            actions: VecDeque::new(),
        };
        console.execute(Command::Focus { choice: focus.clone(), ignore_memory: false }, now);
        console.asides.extend(console.focus.iter().filter(|_| options.owns_job).map(|process| (process, Aside::Held)));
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
            Input::Job(tell) => self.hear(tell),
            Input::Output(chunk) => {
                return self.actions.extend(view::output(&chunk, &self.focus).map(Action::Print));
            }
            Input::JobEnded => {
                self.flush();
                if !self.options.owns_job && !self.closing {
                    self.warn("the job has ended");
                }
                return self.actions.push_back(Action::Close(Farewell::Left));
            }
            Input::Time => {}
        }
        self.advance(now);
    }

    pub fn poll_action(&mut self) -> Option<Action> {
        self.actions.pop_front()
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.round.as_ref().and_then(Round::deadline).into_iter().chain(self.flush_at).chain(self.explain_at).min()
    }

    fn hear(&mut self, tell: Tell) {
        match tell {
            Tell::Roster(roster) => self.roster = roster,
            Tell::Ended(ending) => {
                let ended = &ending.ranks;
                for (_, inferior) in self.inferiors.iter_mut().filter(|(process, _)| ended.contains(**process)) {
                    inferior.ended(&ending.how);
                }
                self.roster.ended.push(ending);
            }
            Tell::Crashed { process, signal } => {
                self.asides.insert(process, Aside::Crashed(signal));
                if !self.inferiors.contains_key(&process) {
                    self.news.push((process, Aside::Crashed(signal).to_string()));
                }
            }
            Tell::Reply(process, reply) => {
                if let Some(inferior) = self.inferiors.get_mut(&process) {
                    inferior.handle(reply);
                    self.useful |= inferior.attached
                        || matches!(inferior.refusal, Some(Refusal::Memory { .. } | Refusal::NeverStopped));
                }
            }
            Tell::Proxy { .. } => {}
        }
    }

    fn advance(&mut self, now: Instant) {
        self.finish_completion(now);
        self.send_orders();
        if self.explain_at.take_if(|at| *at <= now).is_some() {
            let slow = self.in_focus(Inferior::has_no_gdb);
            self.actions.extend((!slow.is_empty()).then(|| Action::Warn(wording::slow_to_stop(&slow))));
        }
        if let Some(round) = &mut self.round
            && round.is_over(&self.inferiors, now)
        {
            self.end_round();
        }
        let has_news = !self.news.is_empty() || self.inferiors.values().any(Inferior::has_news);
        let gather = match &self.round {
            None => Some(GATHER_AT_PROMPT),
            Some(round) => round.is_open_ended(&self.inferiors).then_some(GATHER_IN_ROUND),
        };
        self.flush_at = gather.filter(|_| has_news).map(|gather| self.flush_at.unwrap_or(now + gather));
        if self.flush_at.is_some_and(|when| when <= now) {
            self.flush();
        }
    }

    fn send_orders(&mut self) {
        for (&process, inferior) in self.inferiors.iter_mut().filter(|(_, inferior)| !inferior.orders.is_empty()) {
            let Some(node) = self.roster.node_of(process) else { continue };
            self.actions.extend(inferior.orders.drain(..).map(|order| Action::Send(node, Request::To(process, order))));
        }
    }

    fn end_round(&mut self) {
        let Some(round) = self.round.take() else { return };
        let running = round.still_running(&self.inferiors);
        // The launcher holds ranks for `--gdb`, and one that can have no gdb would keep the others waiting.
        let hopeless = |inferior: &&mut Inferior| !matches!(inferior.refusal, None | Some(Refusal::Memory { .. }));
        if self.useful && self.options.owns_job {
            self.inferiors.values_mut().filter(hopeless).for_each(Inferior::release);
            self.send_orders();
        }
        self.flush();
        if !running.is_empty() {
            let rows = [(self.options.subject.label(&running), "still running".into())];
            self.actions.push_back(Action::Print(super::fold::table(&rows)));
        }
        if self.closing || !self.useful && self.inferiors.is_empty() {
            self.close(if self.useful { Farewell::Left } else { Farewell::Failed });
        } else if !std::mem::replace(&mut self.prompting, true) {
            let name = format!("(rankrun {}) ", self.options.subject.label(&self.focus));
            self.actions.push_back(Action::Prompt(if self.reader.in_block() { "> ".into() } else { name }));
        }
    }

    fn flush(&mut self) {
        self.flush_at = None;
        self.inferiors.values_mut().for_each(Inferior::flush_running);
        let news = std::mem::take(&mut self.news);
        let text = view::stacks(self.options.subject, &mut self.inferiors)
            + &view::answers(self.options.subject, &mut self.inferiors, news);
        if !text.is_empty() {
            self.actions.push_back(Action::Print(text));
        }
        let refusals = view::refusals(self.options.subject, &self.roster, &self.inferiors);
        self.actions.extend(refusals.into_iter().map(Action::Warn));
        for (process, inferior) in self.inferiors.extract_if(.., |_, it| it.activity() == Activity::Closed) {
            match (inferior.ending, inferior.refusal) {
                (Some(how), _) => drop(self.asides.insert(process, Aside::Ended(how))),
                (None, Some(Refusal::Memory { .. })) => {}
                (None, _) => drop(self.asides.remove(&process)),
            }
        }
    }

    fn gone(&self) -> Ranks {
        let seen = self.asides.iter().filter(|(_, aside)| matches!(aside, Aside::Ended(_)));
        Ranks::union([&self.roster.gone(), &seen.map(|(&process, _)| process).collect()])
    }

    fn close(&mut self, farewell: Farewell) {
        self.flush();
        self.actions.push_back(Action::Close(farewell));
    }

    fn in_focus(&self, wanted: impl Fn(&Inferior) -> bool) -> Ranks {
        let chosen =
            self.inferiors.iter().filter(|(process, inferior)| self.focus.contains(**process) && wanted(inferior));
        chosen.map(|(&process, _)| process).collect()
    }

    fn warn(&mut self, text: impl Into<String>) {
        self.actions.push_back(Action::Warn(text.into()));
    }
}

#[cfg(test)]
mod tests;
