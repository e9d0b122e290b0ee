//! What each of the user's commands does to the ranks in focus.

use std::collections::BTreeMap;
use std::time::Instant;

use rankrun_pmi::Process;
use rankrun_protocol::Ranks;
use rankrun_protocol::debug::{Order, Request, Tool};

use super::{Action, Console};
use crate::debugger::command::{self, Command, Kind};
use crate::debugger::inferior::{Activity, Inferior};
use crate::debugger::round::Round;
use crate::debugger::view::{self, Aside};
use crate::debugger::wire::Farewell;
use crate::debugger::wording;

/// The most ranks in focus. Each has a gdb, and a share of the launcher's memory.
const MAX_FOCUS: usize = 4096;

impl Console {
    pub(super) fn read(&mut self, line: &str, now: Instant) {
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

    pub(super) fn execute(&mut self, command: Command, now: Instant) {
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
    pub(super) fn interrupt(&mut self, now: Instant) {
        self.for_focus(Inferior::interrupt);
        let starting = self.inferiors.values().any(|inferior| inferior.activity() == Activity::Starting);
        match &mut self.round {
            Some(round) => round.interrupt(starting),
            None => self.round = Some(Round::new(self.focus.clone(), self.options.interactive, now)),
        }
    }

    pub(super) fn complete(&mut self, line: &str) {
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

    pub(super) fn finish_completion(&mut self, now: Instant) {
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

    fn for_focus(&mut self, act: impl Fn(&mut Inferior)) {
        self.inferiors
            .iter_mut()
            .filter(|(process, _)| self.focus.contains(**process))
            .for_each(|(_, inferior)| act(inferior));
    }
}
