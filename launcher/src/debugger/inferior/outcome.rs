//! What follows from a finished task: reports, and further tasks.

use nix::sys::signal::Signal;
use rankrun_protocol::debug::{Hold, Order, Refusal};
use rankrun_protocol::report::Exit;
use rankrun_protocol::stack::{CannotTrace, Fatal};

use super::task::{Kind, Listing, Task};
use super::{Inferior, Stopping, TaskOutput, is_our_stop};
use crate::debugger::mi::Value;
use crate::debugger::report::{Ending, Report, Stop, StopReason};
use crate::debugger::stack::Stack;
use crate::debugger::transcript;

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
            Task::Locate { thread, reason } => {
                self.stopped_thread = thread.or(self.stopped_thread);
                self.after_locate(reason, Stack::read(&output.result, &self.regions));
            }
            Task::FindThread(id, reason) => self.after_find_thread(id, reason, &output.result),
            Task::FindScripts(listing) => self.ask_for_scripts(listing, &output.result),
            Task::AwaitScripts(listing, _) => self.deliver(listing),
            Task::Probe(_) if output.error.is_some() => self.ended(Ending::Unknown),
            Task::Probe(error) => self.report_text(&error),
            Task::Show(index) => self.report_text(transcript::source_line(&output.text, self.last_stop.source(index))),
            Task::Describe(_) => self.report_text(&output.text),
            Task::Backtrace => self.add_scripts(Listing::Backtrace(Stack::read(&output.result, &self.regions))),
            Task::Complete(line) => {
                // gdb adds a remark when there are more than it lists.
                let matches =
                    output.text.lines().filter(|it| it.starts_with(line.trim_start()) && !it.ends_with(" ***"));
                self.completions = Some(matches.map(String::from).collect());
            }
            Task::Query(query) => self.after_query(query, output),
            Task::SetMessages(_) => {}
            Task::Command(_, Kind::Kill) if output.error.is_none() => self.ended(Ending::by_signal(libc::SIGKILL)),
            Task::RunToEntry | Task::MeetSignal(_) | Task::Return { .. } | Task::Command(..) | Task::Resume => {
                self.after_command(task, output)
            }
        }
        if self.current.is_none() {
            self.start_next();
        }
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
            Some(Hold::Crashed { cause: Fatal::Signal(signal), .. }) => Task::MeetSignal(signal),
            Some(Hold::Crashed { thread, cause }) => Task::FindThread(thread, StopReason::Crashed(cause)),
        });
    }

    pub(super) fn after_command(&mut self, task: Task, TaskOutput { mut text, error, stop, resumed, .. }: TaskOutput) {
        // gdb resumes threads one by one, and fails if the first has ended the process before the last one's turn.
        if let (true, None, Some(error)) = (resumed, &stop, &error) {
            self.report_text(&text.replace(error, ""));
            return self.queue.push_front(Task::Probe(error.clone()));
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
        self.python_stacks.clear();
        self.stopped_thread = stop.field("thread-id").number();
        self.last_stop = Stack::of_frame(stop.field("frame"), &self.regions);
        self.is_stop_silent = stop.text_of("reason").is_none();
        self.after_stop(task, &stop, &text, stopping);
    }

    fn after_stop(&mut self, task: Task, stop: &Value, text: &str, stopping: Option<Stopping>) {
        let selected = self.selected.take();
        let before_signal = stop.text_of("signal-name").map_or(text, |name| transcript::before_signal(text, name));
        if let Some(ending) = ending_of(stop) {
            self.report_text(before_signal);
            return self.ended(ending);
        }
        match (task, stop.text_of("reason").unwrap_or_default()) {
            _ if is_our_stop(stop) => {
                self.report_text(before_signal);
                if stopping != Some(Stopping::Briefly) {
                    // A pause may come to any thread, and the main one is located in its place.
                    self.queue.push_front(Task::Locate { thread: Some(1), reason: StopReason::Paused });
                }
            }
            (Task::MeetSignal(_), "signal-received") => {
                self.locate(StopReason::Crashed(Fatal::Signal(signal_of(stop))));
            }
            // A handler that exits is held on our breakpoint at `exit`, where gdb takes SIGSEGV or SIGILL for a hit.
            (Task::MeetSignal(signal), _) if self.is_stop_silent => {
                self.locate(StopReason::Crashed(Fatal::Signal(signal)));
            }
            (_, "signal-received") => {
                self.report_text(text);
                self.locate(StopReason::Signal(signal_of(stop)));
            }
            _ if self.is_stop_silent => {
                self.report_text(text);
                self.locate(StopReason::Breakpoint);
            }
            (Task::RunToEntry, _) => {
                self.report_stop(StopReason::Entry);
                self.report_text(transcript::source_line(text, self.last_stop.source(0)));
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
            (_, "end-stepping-range" | "function-finished" | "location-reached") => {
                self.report_text(text);
                self.report_stop(StopReason::Step);
            }
            (_, reason) => {
                // Over GDB/MI, gdb has no sentence of its own for this.
                if reason == "watchpoint-scope" {
                    self.report(Report::WatchpointDeleted(stop.field("wpnum").number().unwrap_or_default()));
                }
                self.report_text(text);
                if self.runs_python() {
                    self.locate(StopReason::Breakpoint);
                } else {
                    self.report_stop(StopReason::Breakpoint);
                }
            }
        }
    }

    /// Reports the stop once the whole stack of its thread is known.
    fn locate(&mut self, reason: StopReason) {
        self.queue.push_front(Task::Locate { thread: None, reason });
    }

    pub(super) fn report_stop(&mut self, reason: StopReason) {
        let thread = self.stopped_thread.unwrap_or(1);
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
