//! What each of the user's commands does to the ranks in focus.

use rankrun_protocol::{Instant, Ranks};

use super::{Action, DebugConsole};
use crate::debug_console::command::{self, Command, MAX_FOCUS};
use crate::debugger::wire::Parting;
use crate::debugger::{Activity, Round, Subject};
use crate::render::{debugger as render, words};

impl DebugConsole {
    pub(super) fn read(&mut self, line: &str, now: Instant) {
        self.prompting = false;
        match self.reader.push(line) {
            Err(problem) => self.warn(problem),
            Ok(None) => {}
            Ok(Some(Command::Nothing)) if line.is_empty() && self.options.interactive => {
                if let Some(step) = self.last_step.clone() {
                    self.execute(step, now);
                }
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
        let busy = self.engine.ranks_where(&self.focus, Activity::is_working);
        let mut round = Round::new(self.focus.without(&busy), self.options.interactive, now);
        match command {
            Command::Nothing => {}
            Command::Help => self.actions.push_back(Action::Print(command::HELP.into())),
            Command::List => self.actions.push_back(Action::Print(render::list(self.options.subject, &self.engine))),
            Command::Focus { choice, ignore_memory } => match choice.resolve(self.engine.layout()) {
                Ok(focus) if focus.len() > MAX_FOCUS => self.warn(format!("at most {MAX_FOCUS} ranks can be in focus")),
                Ok(focus) => {
                    self.engine.attach(&focus, ignore_memory);
                    if self.engine.attached(&focus).is_empty() {
                        self.warn(format!("{} ended already", words::named(&focus)));
                    }
                    round.members = focus.clone();
                    self.focus = focus;
                }
                Err(unknown) => self.warn(words::unknown_ranks(&unknown)),
            },
            Command::Backtrace => self.engine.backtrace(&self.focus),
            Command::Pending if self.options.subject == Subject::Proxy => self.warn("a proxy makes no MPI calls"),
            Command::Pending => {
                self.awaits_pending = true;
                self.actions.push_back(Action::AskForPending(self.focus.clone()));
            }
            Command::Gdb { text, kind, background } => {
                let takes_part =
                    |activity| activity == Activity::Stopped || activity == Activity::Running && kind.resumes();
                if !background {
                    round.await_stops(self.engine.ranks_where(&self.focus, takes_part), true);
                }
                self.engine.command(&self.focus, &text, kind);
            }
            Command::Wait(limit) => {
                round
                    .await_stops(self.engine.ranks_where(&self.focus, |activity| activity == Activity::Running), false);
                round.limit(limit.map(|limit| now + limit));
            }
            Command::Interrupt => self.engine.interrupt(&self.focus),
            Command::Detach => {
                round.members = self.focus.clone();
                self.engine.detach(&self.focus);
                self.closing = self.engine.all_attached().without(&self.focus).is_empty();
            }
            Command::Quit if self.options.owns_job => return self.close(Parting::EndJob),
            Command::Quit => {
                self.engine.release_all();
                round.members = self.engine.all_attached();
                self.closing = true;
            }
        }
        self.round = Some(round);
    }

    /// The first Ctrl-C stops the ranks. If that does not bring the prompt back, the second does.
    pub(super) fn interrupt(&mut self, now: Instant) {
        self.awaits_pending = false;
        self.engine.interrupt(&self.focus);
        let starting = self.engine.ranks_where(&self.engine.all_attached(), |activity| activity == Activity::Starting);
        match &mut self.round {
            Some(round) => round.interrupt(!starting.is_empty()),
            None => self.round = Some(Round::new(self.focus.clone(), self.options.interactive, now)),
        }
    }

    pub(super) fn complete(&mut self, line: &str) {
        let own = command::OWN_COMMANDS.iter().filter(|name| name.starts_with(line)).map(|name| name.to_string());
        let stopped = self.engine.ranks_where(&self.focus, |activity| activity == Activity::Stopped).iter().next();
        match stopped.filter(|_| self.completing.is_none()) {
            Some(process) => {
                self.engine.complete(process, line);
                self.completing = Some((process, own.collect()));
            }
            None => self.actions.push_back(Action::Completions(own.collect())),
        }
    }

    pub(super) fn finish_completion(&mut self, now: Instant) {
        let Some((process, own)) = &self.completing else { return };
        let Some(of_gdb) = self.engine.take_completions(*process) else { return };
        self.actions.push_back(Action::Completions([own.clone(), of_gdb].concat()));
        self.completing = None;
        if let Some(line) = self.deferred.take() {
            self.read(&line, now);
        }
    }
}
