//! Finds out where a rank has stopped and why, and selects the user's own frame.

use rankrun_protocol::debug::Order;
use rankrun_protocol::stack::Fatal;

use super::task::{Listing, Task};
use super::{Inferior, Stopping};
use crate::debugger::mi::Value;
use crate::debugger::query::Answer;
use crate::debugger::report::{Report, StopReason};
use crate::debugger::script::ScriptAnswer;
use crate::debugger::stack::Stack;

impl Inferior {
    /// The node has sent the rank SIGSTOP, so its next stop is the one to report.
    pub(super) fn handle_abort(&mut self) {
        if self.is_doomed || self.leaving {
            return self.orders.push(Order::ClearStop);
        }
        self.is_aborting = true;
        if self.current.is_some() && self.output.resumed {
            self.stopping = Some(Stopping::ForUser);
        }
    }

    pub(super) fn after_find_thread(&mut self, id: u32, reason: StopReason, result: &Value) {
        let thread = result.field("threads").items().find(|thread| kernel_id(thread) == Some(id));
        let thread = thread.and_then(|thread| thread.field("id").number());
        self.queue.push_front(Task::Locate { thread, reason });
    }

    pub(super) fn after_locate(&mut self, reason: StopReason, stack: Stack) {
        let error = Fatal::of_ending(stack.frames());
        let reason = match reason {
            _ if self.is_aborting => StopReason::Crashed(error.unwrap_or(Fatal::Abort)),
            // This is our own breakpoint. A rank that exits from a signal's handler has stopped at the signal before.
            StopReason::Breakpoint if stack.is_at_exit() && self.is_stop_silent => {
                match error.filter(|_| !self.is_doomed && stack.signal_frame().is_none()) {
                    Some(error) => StopReason::Crashed(error),
                    None => return self.queue.push_back(Task::Resume),
                }
            }
            StopReason::Crashed(Fatal::Signal(signal)) => StopReason::Crashed(Fatal::of_signal(signal, stack.frames())),
            StopReason::Signal(signal) if Fatal::of_signal(signal, stack.frames()) == Fatal::Exception => {
                StopReason::Crashed(Fatal::Exception)
            }
            reason => reason,
        };
        if let StopReason::Crashed(Fatal::Abort | Fatal::MpiError | Fatal::FortranError) = reason {
            (self.is_doomed, self.is_aborting) = (true, false);
            self.queue.retain(|task| *task != Task::Resume);
        }
        self.add_scripts(Listing::Stop(stack, reason));
    }

    /// Delivers the stacks, once those that run Python have their scripts' frames.
    pub(super) fn add_scripts(&mut self, listing: Listing) {
        let has_interpreter = match &listing {
            Listing::Stop(stack, _) | Listing::Backtrace(stack) => stack.has_interpreter(),
            Listing::Threads(_, all) => all.iter().any(|it| it.stack.has_interpreter()),
        };
        if has_interpreter { self.queue.push_front(Task::FindScripts(listing)) } else { self.deliver(listing) }
    }

    pub(super) fn deliver(&mut self, listing: Listing) {
        match listing {
            Listing::Stop(stack, reason) => self.settle_at(stack, reason),
            Listing::Backtrace(stack) => self.backtrace = Some(stack),
            Listing::Threads(query, all) => {
                if self.runs_python() {
                    self.python_stacks.extend(all.iter().map(|it| (it.thread, it.stack.clone())));
                }
                self.answers.push((query, Answer::Stacks(all)));
            }
        }
    }

    fn settle_at(&mut self, stack: Stack, reason: StopReason) {
        // A user who breaks in a library wants to look at that frame, unless a script is all that there is besides.
        let level = if reason == StopReason::Breakpoint && stack.script().is_none() { 0 } else { stack.own_level() };
        self.selected = Some((level, stack.line(level)));
        self.last_stop = stack;
        self.report_stop(reason);
        if let Some(frame) = self.last_stop.script_frame(level) {
            self.report(Report::Script(ScriptAnswer::Line(frame.clone())));
        } else if level > 0 || !matches!(reason, StopReason::Signal(_) | StopReason::Breakpoint) {
            // Otherwise gdb has already shown the innermost frame's line.
            self.queue.push_front(Task::Show(level));
        }
    }
}

/// From one thread of `-thread-info`, whose name ends in that id, as in `Thread 0x7f12 (LWP 4112)`.
pub(super) fn kernel_id(thread: &Value) -> Option<u32> {
    thread.text_of("target-id")?.trim_end_matches(')').rsplit(' ').next()?.parse().ok()
}
