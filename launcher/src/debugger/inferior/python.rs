//! A Python rank: has its node read the script's frames, and answers the commands that are about them.

use std::collections::VecDeque;

use rankrun_protocol::debug::Order;
use rankrun_protocol::script::{Script, Variable};
use rankrun_protocol::symbol::is_python;

use super::Inferior;
use super::locate::kernel_id;
use super::task::{Kind, Listing, Task};
use crate::debugger::mi::Value;
use crate::debugger::report::{Report, StopReason};
use crate::debugger::script::{self, ScriptAnswer, ScriptCommand};

impl Inferior {
    pub(super) fn runs_python(&self) -> bool {
        self.regions.iter().any(|region| region.path.rsplit('/').next().is_some_and(is_python))
    }

    /// `result` is that of `-thread-info`. gdb is given nothing more until the node has answered.
    pub(super) fn ask_for_scripts(&mut self, listing: Listing, result: &Value) {
        let wanted = match &listing {
            Listing::Stop(..) | Listing::Backtrace(_) => Vec::from_iter(result.field("current-thread-id").number()),
            Listing::Threads(_, all) => {
                all.iter().filter(|it| it.stack.has_interpreter()).map(|it| it.thread).collect()
            }
        };
        let threads = result.field("threads").items();
        let ids = threads.filter_map(|thread| Some((thread.field("id").number()?, kernel_id(thread)?)));
        let awaited: VecDeque<_> = ids.filter(|(thread, _)| wanted.contains(thread)).collect();
        if awaited.is_empty() {
            return self.deliver(listing);
        }
        self.orders.extend(awaited.iter().map(|&(_, id)| Order::ReadScript(id)));
        self.current = Some(Task::AwaitScripts(listing, awaited));
    }

    /// An answer that comes after the user has interrupted the wait is dropped.
    pub(super) fn handle_script(&mut self, id: u32, script: Script) {
        let Some(Task::AwaitScripts(listing, awaited)) = &mut self.current else { return };
        let Some((thread, _)) = awaited.pop_front_if(|(_, next)| *next == id) else { return };
        match listing {
            Listing::Stop(stack, _) | Listing::Backtrace(stack) => _ = stack.insert_script(script),
            Listing::Threads(_, all) => {
                if let Some(stack) = all.iter_mut().find(|it| it.thread == thread) {
                    stack.insert_script(script);
                }
            }
        }
        if awaited.is_empty() {
            self.finish();
        }
    }

    /// Returns whether the command has been dealt with. Otherwise it is gdb's.
    pub(super) fn answer_in_script(&mut self, text: &str, kind: Kind) -> bool {
        let command = ScriptCommand::parse(text);
        if let (Some(ScriptCommand::Thread(thread)), true) = (command, self.runs_python()) {
            self.begin(Task::Command(text.into(), kind));
            self.queue.push_back(Task::Locate { thread: Some(thread), reason: StopReason::Paused });
            return true;
        }
        let (Some((index, _)), Some(script)) = (self.selected, self.last_stop.script()) else { return false };
        let answer = match (command, self.last_stop.script_frame(index)) {
            (Some(ScriptCommand::Move(frames)), _) => return self.select_frame(index.checked_add_signed(frames)),
            (Some(ScriptCommand::Frame(index)), _) => return self.select_frame(Some(index)),
            (Some(ScriptCommand::Locals), Some(frame)) => Some(ScriptAnswer::Variables(script.locals(frame).into())),
            (Some(ScriptCommand::Print(expression)), Some(frame)) => script::evaluate(script, frame, expression)
                .map(|found| found.map_or_else(|why| why, |value| ScriptAnswer::Value(value.clone()))),
            (Some(ScriptCommand::Output(expression)), Some(frame)) => {
                let listed = |value| ScriptAnswer::Variables(vec![Variable { name: expression.into(), value }]);
                script::evaluate(script, frame, expression).map(|found| found.cloned().map_or_else(|why| why, listed))
            }
            (_, Some(_)) if matches!(kind, Kind::Step | Kind::Advance) => Some(ScriptAnswer::CannotStep),
            _ => None,
        };
        let Some(answer) = answer else { return false };
        self.report(Report::Script(answer));
        true
    }

    /// Moves among the script's frames and the compiled ones alike. It always deals with the command.
    fn select_frame(&mut self, index: Option<usize>) -> bool {
        let Some(index) = index.filter(|&index| index < self.last_stop.frames().len()) else {
            self.report(Report::Script(ScriptAnswer::NoSuchFrame));
            return true;
        };
        self.selected = Some((index, self.last_stop.line(index)));
        match self.last_stop.script_frame(index) {
            Some(frame) => self.report(Report::Script(ScriptAnswer::Frame(index, frame.clone()))),
            None => self.begin(Task::Describe(index)),
        }
        true
    }
}
