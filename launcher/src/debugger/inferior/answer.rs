//! Queries: giving them to gdb, and keeping its answers.

use rankrun_protocol::debug::MAX_INPUT;

use super::task::{Listing, Task};
use super::{Inferior, TaskOutput};
use crate::debugger::breakpoint::Placed;
use crate::debugger::mi::Value;
use crate::debugger::query::{Answer, FrameId, Query};
use crate::debugger::report::Report;

impl Inferior {
    pub fn ask(&mut self, query: Query, breakpoints_anywhere: u32) {
        // A node ends a gdb that is sent too much at once.
        if query.commands().iter().map(String::len).sum::<usize>() > MAX_INPUT / 2 {
            return self.answers.push((query, Answer::Failed("this is too long for gdb".into())));
        }
        self.breakpoints_anywhere = breakpoints_anywhere;
        self.begin(Task::Query(query));
    }

    /// Makes `frame` the one that the next command is about. `line` is its line of source.
    pub fn select(&mut self, frame: FrameId, line: Option<u32>) {
        let mut level = frame.level;
        if let Some(stack) = self.python_stacks.get(&frame.thread) {
            level = stack.gdb_level(level).unwrap_or(0);
            self.last_stop = stack.clone();
        }
        self.selection = format!("-thread-select {}\n-stack-select-frame {level}\n", frame.thread);
        self.selected = Some((frame.level, line));
    }

    pub(super) fn after_query(&mut self, query: Query, output: TaskOutput) {
        let answer = query.answer(&output.outcomes, &self.regions);
        if let (Query::Breakpoints { add, .. }, Answer::Placed(all)) = (&query, &answer) {
            let mut commands = String::new();
            for ((_, breakpoint), placed) in add.iter().zip(all) {
                let Ok(placed) = placed else { continue };
                self.breakpoints = self.breakpoints.max(placed.number);
                if placed.is_pending {
                    self.pending_breakpoints.insert(placed.number);
                }
                commands += &breakpoint.message_commands(placed.number).unwrap_or_default();
            }
            if !commands.is_empty() {
                self.queue.push_front(Task::SetMessages(commands));
            }
        }
        match answer {
            Answer::Stacks(all) => self.add_scripts(Listing::Threads(query.clone(), all)),
            answer => self.answers.push((query.clone(), answer)),
        }
        // An expression may call a function of the program, which may stop or exit.
        if output.stop.is_some() {
            self.after_command(Task::Query(query), output);
        }
    }

    pub(super) fn note_changed_breakpoint(&mut self, fields: &Value) {
        let placed = Placed::read(fields);
        if !placed.is_pending && self.pending_breakpoints.remove(&placed.number) {
            self.report(Report::BreakpointPlaced(placed));
        }
    }
}
