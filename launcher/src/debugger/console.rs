//! The debugger console as a state machine without I/O: lines, replies and the time in, actions out.
//!
//! Each command opens a round, and the next prompt comes when the round is over. Answers are
//! held until then, so that they can be folded.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use rankrun_pmi::{NodeId, Process};
use rankrun_proxy::debug::message::{Order, Refusal, Request, Tool};
use rankrun_proxy::report::Chunk;
use rankrun_proxy::stacks::snapshot::Ranks;

use super::choice::Choice;
use super::command::{self, Command, Kind, Reader};
use super::inferior::{Activity, Inferior};
use super::round::Round;
use super::view::{self, Aside, Subject};
use super::wire::{Farewell, Roster, Tell};
use super::wording;

/// The most ranks in focus. Each has a gdb, and a share of the launcher's memory.
const MAX_FOCUS: usize = 4096;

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

    fn read(&mut self, line: &str, now: Instant) {
        self.prompting = false;
        match self.reader.push(line) {
            Err(problem) => self.warn(problem),
            Ok(None) => {}
            Ok(Some(Command::Nothing)) if line.is_empty() && self.options.interactive => {
                self.last_step.clone().into_iter().for_each(|command| self.execute(command, now));
            }
            Ok(Some(command)) => {
                let repeats = matches!(command, Command::Gdb { kind, background: false, .. } if kind.resumes());
                self.last_step = repeats.then(|| command.clone());
                self.execute(command, now);
            }
        }
        self.round.get_or_insert_with(|| Round::new(Ranks::default(), self.options.interactive, now));
    }

    fn execute(&mut self, command: Command, now: Instant) {
        // A gdb that is still busy with an earlier command must not hold this one up.
        let stuck = self.in_focus(|inferior| matches!(inferior.activity(), Activity::Starting | Activity::Busy));
        let mut round = Round::new(self.focus.without(&stuck), self.options.interactive, now);
        match command {
            Command::Nothing => {}
            Command::Help => self.actions.push_back(Action::Print(command::HELP.into())),
            Command::List => {
                let list = view::list(self.options.subject, &self.roster, &self.inferiors, &self.asides);
                self.actions.push_back(Action::Print(list));
            }
            Command::Focus { choice, ignore_memory } => match self.roster.resolve(&choice) {
                Ok(focus) if focus.len() > MAX_FOCUS => self.warn(format!("at most {MAX_FOCUS} ranks can be in focus")),
                Ok(focus) => {
                    round.members = focus.clone();
                    self.attach(focus, ignore_memory);
                }
                Err(problem) => self.warn(problem),
            },
            Command::Backtrace => self.give(true, Inferior::backtrace),
            Command::Gdb { text, kind, background } => {
                let awaited = self.in_focus(|inferior| !background && inferior.accepts(kind.resumes()));
                round.await_stops(awaited, true);
                self.give_command(&text, kind);
            }
            Command::Wait(limit) => {
                round.await_stops(self.in_focus(|inferior| inferior.activity() == Activity::Running), false);
                round.limit(limit.map(|limit| now + limit));
            }
            Command::Interrupt => self.for_focus(Inferior::interrupt),
            Command::Detach => {
                round.members = self.focus.clone();
                self.for_focus(Inferior::release);
                self.let_held_go();
                self.closing = self.inferiors.keys().all(|&process| self.focus.contains(process));
                self.news.extend(self.in_focus(|_| true).iter().map(|process| (process, "detached".into())));
            }
            Command::Quit if self.options.owns_job => return self.close(Farewell::EndJob),
            Command::Quit => {
                self.inferiors.values_mut().for_each(Inferior::release);
                round.members = self.inferiors.keys().copied().collect();
                self.closing = true;
            }
        }
        self.round = Some(round);
    }

    fn attach(&mut self, focus: Ranks, ignore_memory: bool) {
        let mut by_node = BTreeMap::<_, Vec<_>>::new();
        for process in focus.without(&self.gone()).iter() {
            if let (false, Some(node)) = (self.inferiors.contains_key(&process), self.roster.node_of(process)) {
                self.inferiors.insert(process, Inferior::default());
                by_node.entry(node).or_default().push(process);
            }
        }
        for (node, processes) in by_node {
            self.actions.push_back(Action::Send(node, Request::Start { processes, tool: Tool::Gdb, ignore_memory }));
        }
        if self.inferiors.keys().all(|&process| !focus.contains(process)) {
            self.warn(format!("{} ended already", wording::ranks(&focus)));
        }
        self.focus = focus;
    }

    fn give_command(&mut self, text: &str, kind: Kind) {
        let breakpoints = self.inferiors.values().map(|inferior| inferior.breakpoints).max().unwrap_or(0);
        let any_let_go = kind == Kind::Continue && self.let_held_go();
        if any_let_go || kind.resumes() && !self.in_focus(|_| true).is_empty() {
            // Those that still run are only waited for.
            return self.for_focus(|inferior| {
                if inferior.accepts(false) {
                    inferior.command(text, kind, breakpoints);
                }
            });
        }
        self.give(kind == Kind::Breakpoint, |inferior| inferior.command(text, kind, breakpoints));
    }

    /// Starts the ranks in focus that wait for a gdb which there was no room for. Returns whether there were any.
    fn let_held_go(&mut self) -> bool {
        let is_held = |process: &Process, aside: &mut Aside| {
            *aside == Aside::Held && self.focus.contains(*process) && !self.inferiors.contains_key(process)
        };
        let held: Vec<_> = self.asides.extract_if(.., is_held).map(|(process, _)| process).collect();
        for &process in &held {
            let node = self.roster.node_of(process);
            self.actions.extend(node.map(|node| Action::Send(node, Request::To(process, Order::Release))));
            self.news.push((process, "running, not attached".into()));
        }
        !held.is_empty()
    }

    /// Gives a task to each rank in focus that can take it, and has the others say why not.
    fn give(&mut self, may_pause: bool, task: impl Fn(&mut Inferior)) {
        let gone = self.gone();
        for process in self.focus.iter() {
            match self.inferiors.get_mut(&process) {
                Some(inferior) if inferior.accepts(may_pause) => task(inferior),
                Some(inferior) if inferior.activity() == Activity::Running => {
                    inferior.say("running; interrupt stops it")
                }
                Some(inferior) => inferior.say("gdb is busy"),
                None => self.news.push((process, if gone.contains(process) { "gone" } else { "not attached" }.into())),
            }
        }
    }

    /// The first Ctrl-C stops the ranks. If that does not bring the prompt back, the second does.
    fn interrupt(&mut self, now: Instant) {
        self.for_focus(Inferior::interrupt);
        let starting = self.inferiors.values().any(|inferior| inferior.activity() == Activity::Starting);
        match &mut self.round {
            Some(round) => round.interrupt(starting),
            None => self.round = Some(Round::new(self.focus.clone(), self.options.interactive, now)),
        }
    }

    fn complete(&mut self, line: &str) {
        let own = command::OWN_COMMANDS.iter().filter(|name| name.starts_with(line)).map(|name| name.to_string());
        let able = self.in_focus(|inferior| inferior.accepts(false)).iter().next();
        match able.filter(|_| self.completing.is_none()) {
            Some(process) => {
                self.inferiors.entry(process).and_modify(|inferior| inferior.complete(line));
                self.completing = Some((process, own.collect()));
            }
            None => self.actions.push_back(Action::Completions(own.collect())),
        }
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

    fn finish_completion(&mut self, now: Instant) {
        let is_done = |(process, _): &mut (Process, _)| {
            self.inferiors.get(process).is_none_or(|inferior| inferior.activity() != Activity::Busy)
        };
        let Some((process, mut matches)) = self.completing.take_if(is_done) else { return };
        matches.extend(
            self.inferiors.get_mut(&process).and_then(|inferior| inferior.completions.take()).unwrap_or_default(),
        );
        self.actions.push_back(Action::Completions(matches));
        if let Some(line) = self.deferred.take() {
            self.read(&line, now);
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

    fn for_focus(&mut self, act: impl Fn(&mut Inferior)) {
        self.inferiors
            .iter_mut()
            .filter(|(process, _)| self.focus.contains(**process))
            .for_each(|(_, inferior)| act(inferior));
    }

    fn warn(&mut self, text: impl Into<String>) {
        self.actions.push_back(Action::Warn(text.into()));
    }
}

#[cfg(test)]
mod tests;
