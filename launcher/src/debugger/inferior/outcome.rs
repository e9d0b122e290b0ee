//! What follows from a finished task: reports, and further tasks.

use nix::sys::signal::Signal;
use rankrun_protocol::debug::{Hold, Order, Refusal};
use rankrun_protocol::report::Exit;
use rankrun_protocol::stack::CannotTrace;

use super::task::{Kind, Task};
use super::{Inferior, Stopping, TaskOutput, is_our_stop};
use crate::debugger::mi::Value;
use crate::debugger::report::{Ending, Report, Stop, StopReason};
use crate::debugger::stack::Stack;
use crate::debugger::transcript;

/// gdb resumes threads one by one, and says this if the first has ended the process before the last one's turn.
const DIED_UNDER_GDB: &str = "Couldn't get registers: No such process";

impl Inferior {
    pub(super) fn finish(&mut self) {
        let Some(task) = self.current.take() else { return };
        let output = std::mem::take(&mut self.output);
        match task {
            Task::Attach(_, hold) => self.after_attach(hold, &output),
            Task::BreakAt { function, hidden: true } if output.error.is_some() => {
                self.queue.push_front(Task::BreakAt { function, hidden: false });
            }
            Task::BreakAt { .. } => self.queue.push_front(Task::RunToEntry),
            Task::Locate { reason, .. } => self.after_locate(reason, Stack::read(&output.result, &self.regions)),
            Task::Show(_) => self.report_text(transcript::source_line(&output.text)),
            Task::Backtrace => self.backtrace = Some(Stack::read(&output.result, &self.regions)),
            Task::Complete(_) => {
                let matches = output.result.field("matches").items().filter_map(Value::text);
                self.completions = Some(matches.map(String::from).collect());
            }
            Task::Query(query) => self.after_query(query, output),
            Task::SetMessages(_) => {}
            Task::Command(_, Kind::Kill) if output.error.is_none() => self.ended(Ending::by_signal(libc::SIGKILL)),
            Task::RunToEntry | Task::MeetSignal | Task::Return { .. } | Task::Command(..) | Task::Resume => {
                self.after_command(task, output)
            }
        }
        self.start_next();
    }

    fn after_attach(&mut self, hold: Option<Hold>, output: &TaskOutput) {
        if let Some(error) = &output.error {
            let forbidden = error.contains("ptrace");
            self.refusal = Some(if forbidden {
                Refusal::CannotTrace(CannotTrace::Forbidden { yama: self.yama })
            } else {
                Refusal::Other(error.clone())
            });
            return self.release();
        }
        self.attached = true;
        if hold.is_some() {
            self.orders.push(Order::ClearStop);
        }
        self.queue.push_front(match hold {
            None => Task::Locate { thread: None, reason: StopReason::Paused },
            Some(Hold::AtInit) => Task::Locate { thread: None, reason: StopReason::InitWithoutMain },
            Some(Hold::AtExec { entry }) => Task::BreakAt { function: entry, hidden: true },
            Some(Hold::Crashed { .. }) => Task::MeetSignal,
        });
    }

    fn after_locate(&mut self, reason: StopReason, stack: Stack) {
        let level = stack.own_level();
        self.selected = Some((level, stack.line(level)));
        // At a signal gdb has already shown the innermost frame's line.
        if level > 0 || !matches!(reason, StopReason::Signal(_)) {
            self.queue.push_front(Task::Show(level));
        }
        self.last_stop = stack;
        self.report_stop(reason);
    }

    pub(super) fn after_command(&mut self, task: Task, TaskOutput { mut text, error, stop, .. }: TaskOutput) {
        if stop.is_none() && error.as_ref().is_some_and(|error| error.starts_with(DIED_UNDER_GDB)) {
            self.report_text(&text);
            return self.ended(Ending::Unknown);
        }
        if let Some(error) = error.filter(|error| !text.contains(error)) {
            text += &error;
        }
        let stopping = self.stopping.take();
        let Some(stop) = stop else { return self.report_text(&text) };
        if stopping.is_some() && !is_our_stop(&stop) {
            // The rank stopped for a reason of its own first. Our SIGSTOP is still pending, and must not act later.
            self.orders.push(Order::ClearStop);
            self.queue.retain(|task| *task != Task::Resume);
        }
        let selected = self.selected.take();
        self.stopped_thread = stop.field("thread-id").number();
        self.last_stop = Stack::of_frame(stop.field("frame"), &self.regions);
        if let Some(ending) = ending_of(&stop) {
            self.report_text(transcript::before_stop(&text));
            return self.ended(ending);
        }
        match (task, stop.text_of("reason").unwrap_or_default()) {
            _ if is_our_stop(&stop) => {
                self.report_text(transcript::before_stop(&text));
                if stopping != Some(Stopping::Briefly) {
                    self.queue.push_front(Task::Locate { thread: Some("1".into()), reason: StopReason::Paused });
                }
            }
            (Task::MeetSignal, "signal-received") => {
                self.queue.push_front(Task::Locate { thread: None, reason: StopReason::Crashed(signal_of(&stop)) });
            }
            (_, "signal-received") => {
                self.report_text(&text);
                self.queue.push_front(Task::Locate { thread: None, reason: StopReason::Signal(signal_of(&stop)) });
            }
            (Task::RunToEntry, _) => {
                self.report_stop(StopReason::Entry);
                self.report_text(transcript::source_line(&text));
            }
            (Task::Return { then, .. }, "function-finished" | "end-stepping-range") => {
                let same_line = selected.is_some_and(|(_, line)| line == self.last_stop.line(0));
                if same_line && stopping.is_none() {
                    self.queue.push_front(Task::Command(then, Kind::Step));
                } else {
                    self.queue.push_front(Task::Show(0));
                    self.report_stop(StopReason::Step);
                }
            }
            (_, reason) => {
                // gdb's own sentence on this is missing in some versions.
                if reason == "watchpoint-scope" && !text.contains("Watchpoint ") {
                    let number = stop.text_of("wpnum").and_then(|number| number.parse().ok());
                    self.report(Report::WatchpointDeleted(number.unwrap_or_default()));
                }
                self.report_text(&text);
                let is_step = matches!(reason, "end-stepping-range" | "function-finished" | "location-reached");
                self.report_stop(if is_step { StopReason::Step } else { StopReason::Breakpoint });
            }
        }
    }

    fn report_stop(&mut self, reason: StopReason) {
        // A pause may come to any thread, and the main one is located in its place.
        let thread = self.stopped_thread.filter(|_| reason != StopReason::Paused).unwrap_or(1);
        self.report(Report::Stopped(Stop { reason, thread, stack: self.last_stop.clone() }));
    }
}

/// How the process ended, if that is what gdb's `*stopped` record is about.
fn ending_of(stop: &Value) -> Option<Ending> {
    match stop.text_of("reason")? {
        "exited-normally" => Some(Ending::Exit(Exit::Code(0))),
        "exited" => Some(Ending::Exit(Exit::Code(u8::from_str_radix(stop.text_of("exit-code")?, 8).ok()?))),
        "exited-signalled" => Some(Ending::by_signal(signal_of(stop))),
        _ => None,
    }
}

/// gdb names a real-time signal by its number, as in `SIG34`.
fn signal_of(stop: &Value) -> i32 {
    let name = stop.text_of("signal-name").unwrap_or_default();
    match name.parse::<Signal>() {
        Ok(signal) => signal as i32,
        Err(_) => name.trim_start_matches("SIG").parse().unwrap_or_default(),
    }
}
