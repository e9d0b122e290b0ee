//! What follows from a finished task: text for the user, and further tasks.

use rankrun_protocol::debug::{Hold, Order, Refusal};

use super::task::Task;
use super::{Heard, Inferior, Stopping, is_our_stop};
use crate::debugger::command::Kind;
use crate::debugger::mi::Value;
use crate::debugger::stack::Stack;
use crate::debugger::wording;

/// gdb resumes threads one by one, and says this if the first has ended the process before the last one's turn.
const DIED_UNDER_GDB: &str = "Couldn't get registers: No such process";

impl Inferior {
    pub(super) fn finish(&mut self) {
        let Some(task) = self.current.take() else { return };
        let heard = std::mem::take(&mut self.heard);
        match task {
            Task::Attach(_, hold) => self.after_attach(hold, &heard),
            Task::BreakAt { function, hidden: true } if heard.error.is_some() => {
                self.queue.push_front(Task::BreakAt { function, hidden: false });
            }
            Task::BreakAt { .. } => self.queue.push_front(Task::RunToEntry),
            Task::Locate { headline, .. } => self.after_locate(headline, &Stack::read(&heard.result, &self.regions)),
            Task::Show(_) => self.say(wording::source_line(&heard.text)),
            Task::Backtrace => self.stack = Some(Stack::read(&heard.result, &self.regions)),
            Task::Complete(_) => {
                let matches = heard.result.field("matches").items().filter_map(Value::text);
                self.completions = Some(matches.map(String::from).collect());
            }
            Task::Command(_, Kind::Kill) if heard.error.is_none() => self.ended(&wording::died("SIGKILL")),
            Task::RunToEntry | Task::MeetSignal | Task::Return { .. } | Task::Command(..) | Task::Resume => {
                self.after_command(task, heard)
            }
        }
        self.start_next();
    }

    fn after_attach(&mut self, hold: Option<Hold>, heard: &Heard) {
        if let Some(error) = &heard.error {
            let forbidden = error.contains("ptrace");
            self.refusal =
                Some(if forbidden { Refusal::Forbidden { yama: self.yama } } else { Refusal::Other(error.clone()) });
            return self.release();
        }
        self.attached = true;
        if hold.is_some() {
            self.orders.push(Order::ClearStop);
        }
        let locate = |headline: &str| Task::Locate { thread: None, headline: Some(headline.into()) };
        self.queue.push_front(match hold {
            None => locate("stopped"),
            Some(Hold::AtInit) => locate(wording::NO_MAIN),
            Some(Hold::AtExec { entry }) => Task::BreakAt { function: entry, hidden: true },
            Some(Hold::Crashed { .. }) => Task::MeetSignal,
        });
    }

    fn after_locate(&mut self, headline: Option<String>, stack: &Stack) {
        let level = stack.own_level();
        self.place = stack.place();
        self.selected = Some((level, stack.line(level)));
        if let Some(headline) = headline.or_else(|| (level > 0).then(|| "stopped".into())) {
            self.say(&format!("{headline} {}", self.place));
            self.queue.push_front(Task::Show(level));
        }
    }

    fn after_command(&mut self, task: Task, Heard { mut text, error, stop, .. }: Heard) {
        if stop.is_none() && error.as_ref().is_some_and(|error| error.starts_with(DIED_UNDER_GDB)) {
            self.say(&text);
            return self.ended("has died");
        }
        if let Some(error) = error.filter(|error| !text.contains(error)) {
            text += &error;
        }
        let stopping = self.stopping.take();
        let Some(stop) = stop else { return self.say(&text) };
        if stopping.is_some() && !is_our_stop(&stop) {
            // It stopped for a reason of its own first, and ours must not strike later.
            self.orders.push(Order::ClearStop);
            self.queue.retain(|task| *task != Task::Resume);
        }
        let selected = self.selected.take();
        let frame = Stack::of_frame(stop.field("frame"), &self.regions);
        self.place = frame.place();
        if let Some(ending) = wording::ending(&stop) {
            self.say(wording::before_stop(&text));
            return self.ended(&ending);
        }
        match (task, stop.text_of("reason").unwrap_or_default()) {
            _ if is_our_stop(&stop) => {
                self.say(wording::before_stop(&text));
                if stopping != Some(Stopping::Briefly) {
                    self.queue.push_front(Task::Locate { thread: Some("1".into()), headline: Some("stopped".into()) });
                }
            }
            (Task::MeetSignal, "signal-received") => {
                let headline = stop.text_of("signal-name").map(|signal| format!("received {signal}"));
                self.queue.push_front(Task::Locate { thread: None, headline });
            }
            (_, "signal-received") => {
                self.say(&text);
                self.queue.push_front(Task::Locate { thread: None, headline: None });
            }
            (Task::RunToEntry, _) => {
                self.say(&format!("stopped {}", self.place));
                self.say(wording::source_line(&text));
            }
            (Task::Return { then, .. }, "function-finished" | "end-stepping-range") => {
                let same_line = selected.is_some_and(|(_, line)| line == frame.line(0));
                self.queue.push_front(if same_line && stopping.is_none() {
                    Task::Command(then, Kind::Step)
                } else {
                    Task::Show(0)
                });
            }
            (_, "watchpoint-scope") if !text.contains("Watchpoint ") => {
                let number = stop.text_of("wpnum").unwrap_or_default();
                self.say(&format!("Watchpoint {number} is deleted, since its variable is out of scope.\n{text}"));
            }
            _ => self.say(&text),
        }
    }
}
