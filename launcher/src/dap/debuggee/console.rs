//! The editor's debug console, which takes the commands of rankrun's own console and plain expressions.

use std::time::Duration;

use rankrun_protocol::check::Involved;
use rankrun_protocol::{Instant, Ranks};
use serde_json::{Value, json};

use super::{Attempt, BRIEFLY, Debuggee, Event};
use crate::dap::error::{Error, Result, WAIT, gather};
use crate::debug_console::command::{self, Command, MAX_FOCUS, Reader};
use crate::debugger::{Activity, Kind, Query, Subject};
use crate::job::choice::Choice;
use crate::render::debugger::{self as render, editor as wording};
use crate::render::words;

/// How long a command's answer waits for the slowest gdb. What comes later is shown when it comes.
const LONGEST_COMMAND: Duration = Duration::from_secs(8);

pub(super) struct Console {
    pub has_quit: bool,
    focus: Ranks,
    reader: Reader,
    /// gdb's text, while it belongs to a command's answer.
    answer: Option<String>,
    pending: Option<Pending>,
}

/// How far the command `pending` has come.
enum Pending {
    Typed,
    Asked,
    Answered(String),
}

impl Console {
    pub fn new(focus: Ranks) -> Self {
        Self { has_quit: false, focus, reader: Reader::default(), answer: None, pending: None }
    }

    pub fn is_listening(&self) -> bool {
        self.answer.is_some()
    }

    pub fn handle_pending(&mut self, calls: Option<&[Involved]>) {
        self.pending = Some(Pending::Answered(render::pending(&self.focus, calls)));
    }

    /// Asks the launcher at the first try, and has its answer at a later one.
    fn pending(&mut self, attempt: &mut Attempt) -> Result<String> {
        if !std::mem::replace(&mut attempt.has_begun, true) {
            self.pending = Some(Pending::Typed);
        }
        match &self.pending {
            Some(Pending::Answered(text)) => Ok(text.clone()),
            _ => Err(WAIT),
        }
    }

    fn read(&mut self, text: &str) -> Result<Command> {
        let mut commands = Vec::new();
        for line in text.lines() {
            commands.extend(self.reader.push(line).map_err(Error::Other)?.filter(|it| *it != Command::Nothing));
        }
        if commands.len() > 1 { Err(Error::SeveralCommands) } else { Ok(commands.pop().unwrap_or(Command::Nothing)) }
    }
}

impl Debuggee {
    pub(super) fn obey(
        &mut self,
        text: &str,
        frame: Option<i64>,
        attempt: &mut Attempt,
        now: Instant,
    ) -> Result<Value> {
        if attempt.typed.is_none() {
            let print = format!("print {text}");
            let is_expression = self.is_expression(text, frame, attempt.waited < BRIEFLY)?;
            attempt.typed = Some(self.console.read(if is_expression { &print } else { text }));
        }
        let answer = match attempt.typed.clone().unwrap_or(Ok(Command::Nothing))? {
            Command::Wait(limit) => self.wait_for_focus(limit, attempt)?,
            Command::Pending => self.console.pending(attempt)?,
            _ if attempt.has_begun => self.finish_command(attempt)?,
            command => self.begin_command(command, frame, attempt, now)?,
        };
        Ok(json!({"result": answer.trim_end(), "variablesReference": 0}))
    }

    /// The ranks whose pending calls the launcher is to be asked for.
    pub fn poll_pending_request(&mut self) -> Option<Ranks> {
        self.console.pending.take_if(|pending| matches!(pending, Pending::Typed))?;
        self.console.pending = Some(Pending::Asked);
        Some(self.console.focus.clone())
    }

    pub(super) fn completions(&mut self, text: &str, attempt: &mut Attempt) -> Result<Value> {
        if !attempt.has_begun {
            let idle = self.ranks_where(|rank, activity| rank.is_shown && activity == Activity::Stopped);
            attempt.members = idle.iter().take(1).collect();
            attempt.members.iter().for_each(|process| self.engine.complete(process, text));
            attempt.has_begun = true;
        }
        let own = command::OWN_COMMANDS.iter().filter(|name| name.starts_with(text));
        let mut lines: Vec<_> = own.map(|name| name.to_string()).collect();
        for process in attempt.members.iter() {
            lines.extend(self.engine.take_completions(process).ok_or(WAIT)?);
        }
        // gdb gives whole lines, and an editor replaces the word before the cursor.
        let word = text.trim_end_matches(|character: char| character.is_alphanumeric() || character == '_').len();
        let targets = lines.iter().filter_map(|line| line.get(word..)).map(|label| json!({"label": label}));
        Ok(json!({"targets": targets.collect::<Vec<_>>()}))
    }

    /// Shows gdb's text, as part of a command's answer if one is awaited.
    pub(super) fn show(&mut self, text: String) {
        match &mut self.console.answer {
            Some(answer) => *answer += &text,
            None if text.is_empty() => {}
            None => self.events.push(Event::console(text)),
        }
    }

    /// A variable goes before a command of its name, such as `n` or `rank`, since printing it does no harm.
    fn is_expression(&self, text: &str, frame: Option<i64>, is_patient: bool) -> Result<bool> {
        let text = text.trim();
        let (word, rest) =
            text.split_at(text.find(|it: char| !it.is_alphanumeric() && it != '_').unwrap_or(text.len()));
        if self.console.reader.in_block() || text.is_empty() || text.contains('\n') || text.starts_with(['#', '!', '|'])
        {
            return Ok(false);
        }
        if word.is_empty() || word.starts_with(|first: char| first.is_ascii_digit()) {
            return Ok(true);
        }
        let Some(place) = gather([self.place(frame)])?.pop() else { return Ok(false) };
        // A gdb that is stuck must not keep `interrupt` and `ranks` from being read.
        let names = match self.local_names(place) {
            Err(Error::NotYet(_)) if !is_patient && is_own_command(word) => {
                return Ok(false);
            }
            names => gather([names])?.concat(),
        };
        if names.iter().any(|name| name == word) && continues_expression(rest) {
            return Ok(true);
        }
        if is_own_command(word) || rest.starts_with('-') && !rest.starts_with("->") {
            return Ok(false);
        }
        Ok(gather([self.answer(place.process, Query::Help(word.into()))])?.is_empty())
    }

    fn begin_command(
        &mut self,
        command: Command,
        frame: Option<i64>,
        attempt: &mut Attempt,
        now: Instant,
    ) -> Result<String> {
        let focus = self.console.focus.clone();
        let busy = self.engine.ranks_where(&focus, Activity::is_working);
        let needs_gdbs = matches!(command, Command::Gdb { .. } | Command::Backtrace);
        if needs_gdbs && !busy.is_empty() && attempt.waited < BRIEFLY {
            return Err(WAIT);
        }
        attempt.members = focus.without(&busy);
        match command {
            Command::Nothing | Command::Pending | Command::Wait(_) => return Ok(String::new()),
            Command::Help => return Ok(wording::HELP.into()),
            Command::List => return Ok(render::list(Subject::Ranks, &self.engine)),
            Command::Quit => self.console.has_quit = true,
            Command::Interrupt => self.pause(&focus, now),
            Command::Detach => self.engine.detach(&focus),
            Command::Backtrace => self.engine.backtrace(&focus),
            Command::Focus { choice, ignore_memory } => attempt.members = self.set_focus(&choice, ignore_memory)?,
            Command::Gdb { text, kind, .. } if kind.resumes() => {
                let lead = frame.and_then(|id| self.handles.frame(id).ok()).map(|it| (it.process, it.frame.thread));
                self.resume(&focus, &text, kind, lead, attempt, now)?;
                return Ok(String::new());
            }
            Command::Gdb { text, kind, .. } => self.give_command(&attempt.members, &text, kind, frame)?,
        }
        attempt.has_begun = true;
        self.console.answer = Some(String::new());
        self.finish_command(attempt)
    }

    fn set_focus(&mut self, choice: &Choice, ignore_memory: bool) -> Result<Ranks> {
        let focus = choice.resolve(self.engine.layout()).map_err(|it| Error::Other(words::unknown_ranks(&it)))?;
        if focus.len() > MAX_FOCUS {
            return Err(Error::Other(wording::too_many_ranks(MAX_FOCUS)));
        }
        self.engine.attach(&focus, ignore_memory);
        self.console.focus = focus.clone();
        Ok(focus)
    }

    /// Each rank takes the command in the function that the editor has selected, or else in its own innermost one.
    fn give_command(&mut self, members: &Ranks, text: &str, kind: Kind, frame: Option<i64>) -> Result<()> {
        let origin = frame.and_then(|id| self.handles.frame(id).ok());
        let place_in = |process| match origin.map(|origin| self.counterpart(origin, process)) {
            Some(result @ (Ok(_) | Err(Error::NotYet(_)))) => result,
            _ => self.own_frame(process, None).map(|(place, _)| place),
        };
        for place in gather(members.iter().map(place_in))? {
            self.engine.select(place.process, place.frame, None);
        }
        self.engine.command(&self.console.focus, text, kind);
        Ok(())
    }

    fn finish_command(&mut self, attempt: &Attempt) -> Result<String> {
        let busy = self.engine.ranks_where(&attempt.members, Activity::is_working);
        if !busy.is_empty() && attempt.waited < LONGEST_COMMAND {
            return Err(WAIT);
        }
        self.take_reports();
        self.forget_answers();
        self.invalidate_variables();
        Ok(self.console.answer.take().unwrap_or_default() + &wording::still_busy(&busy))
    }

    fn wait_for_focus(&self, limit: Option<Duration>, attempt: &mut Attempt) -> Result<String> {
        attempt.is_unlimited = true;
        let running = self.engine.ranks_where(&self.console.focus, |it| it == Activity::Running || it.is_working());
        match limit {
            _ if running.is_empty() => Ok(String::new()),
            Some(limit) if limit <= attempt.waited => Ok(render::still_running(Subject::Ranks, &running)),
            _ => Err(WAIT),
        }
    }
}

fn is_own_command(word: &str) -> bool {
    command::OWN_COMMANDS.contains(&word) || matches!(word, "rank" | "interrupt" | "detach" | "quit" | "exit")
}

/// Whether `rest` reads as the remainder of an expression after a name, and not as the argument of a command.
fn continues_expression(rest: &str) -> bool {
    let is_operator = |word: &str| word.chars().all(|character| "+-*/%=!<>&|^".contains(character));
    let words: Vec<_> = rest.split_whitespace().collect();
    rest.is_empty()
        || rest.starts_with(['[', '.', '(', '%', '+', '*', '=', '<', '>', '-'])
        || rest.starts_with(' ') && words.len() > 1 && is_operator(words[0])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_variable_is_told_from_the_command_of_its_name() {
        assert!(["", "[3]", "->next", ".x", "(1,2)", " * 2", " == n", "+1"].into_iter().all(continues_expression));
        assert!(![" x", " *x", "/3d x", " &", " -x", " (int) y", " 3"].into_iter().any(continues_expression));
    }
}
