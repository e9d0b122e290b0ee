//! Drives the gdb of one rank, without I/O: tasks and the node's replies in, orders and text out.
//!
//! gdb runs in its synchronous mode, where it reads nothing while the rank runs. Each task is followed
//! by a numbered command that does nothing, so that command's result marks the task's true end,
//! however often a breakpoint's own commands resumed the rank in between.

use std::collections::VecDeque;

use rankrun_proxy::debug::message::{Hold, Order, Refusal, Region, Reply};

use super::command::Kind;
use super::mi::{self, Decoder, Record, Value};
use super::stack::{self, Stack};
use super::wording;

/// The most text that is kept of one answer.
const MAX_ANSWER: usize = 1 << 20;

/// The most breakpoint numbers that a gdb catches up on before one command.
const MAX_SKIPPED: usize = 1000;

const SETTINGS: [&str; 9] = [
    "set confirm off",
    "set width 0",
    "set pagination off",
    "set print thread-events off",
    "set print inferior-events off",
    // Ranks that lack a function then still number their breakpoints as the others do.
    "set breakpoint pending on",
    // A call from `print` that is interrupted must not stay on the stack of a rank that we let go.
    "set unwindonsignal on",
    // These two signals are the proxy's, and not meant for the program.
    "handle SIGSTOP stop print nopass",
    "handle SIGCONT nostop noprint pass",
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activity {
    /// gdb is on its way, or is bringing the rank to its first stop.
    Starting,
    /// gdb works on something that will end by itself.
    Busy,
    Running,
    Stopped,
    /// There is no gdb any more.
    Closed,
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum Task {
    Attach(u32, Option<Hold>),
    /// Sets a breakpoint for one stop. A `hidden` one leaves the number 1 to the user's first, but needs Python.
    BreakAt {
        function: String,
        hidden: bool,
    },
    RunToEntry,
    /// Lets a crashed thread meet its signal again, so that gdb sees the crash as one of its own.
    MeetSignal,
    /// Says where the rank is, after `headline`, and selects the frame of the user's own code.
    Locate {
        thread: Option<String>,
        headline: Option<String>,
    },
    /// Selects a frame, and shows its line of source.
    Show(usize),
    /// Runs until the frame at this level is the innermost, so that `then` steps in it.
    Return {
        level: usize,
        then: String,
    },
    Command(String, Kind),
    /// Goes on after a pause that the user is not told of.
    Resume,
    Backtrace,
    Complete(String),
}

/// What gdb has said during the current task.
#[derive(Default)]
struct Heard {
    text: String,
    result: Value,
    error: Option<String>,
    resumed: bool,
    stop: Option<Value>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stopping {
    ForUser,
    /// To slip in a command, after which the rank goes on.
    Briefly,
}

#[derive(Default)]
pub struct Inferior {
    /// For the rank's node.
    pub orders: Vec<Order>,
    /// For the user.
    pub said: String,
    pub stack: Option<Stack>,
    pub completions: Option<Vec<String>>,
    pub refusal: Option<Refusal>,
    /// Where it last stopped.
    pub place: String,
    pub regions: Vec<Region>,
    /// Counts loaded libraries, which show a rank that is slow rather than blocked.
    pub progress: u64,
    pub attached: bool,
    /// How its process ended.
    pub ending: Option<String>,
    /// The highest number that this gdb has given a breakpoint, and the highest that any has.
    pub breakpoints: u32,
    breakpoints_anywhere: u32,
    leaving: bool,
    closed: bool,
    /// It has come to its first stop.
    ready: bool,
    yama: Option<u8>,
    decoder: Decoder,
    token: u64,
    current: Option<Task>,
    queue: VecDeque<Task>,
    heard: Heard,
    stopping: Option<Stopping>,
    /// The level and line of the frame that we selected, while the user has chosen no other.
    selected: Option<(usize, Option<u32>)>,
}

impl Inferior {
    pub fn activity(&self) -> Activity {
        match self.current {
            _ if self.closed => Activity::Closed,
            _ if self.leaving => Activity::Busy,
            _ if !self.ready => Activity::Starting,
            None => Activity::Stopped,
            Some(_) if self.heard.resumed && self.stopping.is_none() => Activity::Running,
            Some(_) => Activity::Busy,
        }
    }

    /// Whether a command can be given now.
    pub fn accepts(&self, may_pause: bool) -> bool {
        self.activity() == Activity::Stopped || may_pause && self.activity() == Activity::Running
    }

    /// It has been asked for, and its node waits for the rank.
    pub fn has_no_gdb(&self) -> bool {
        self.token == 0 && !self.closed
    }

    pub fn command(&mut self, text: &str, kind: Kind, breakpoints_anywhere: u32) {
        self.breakpoints_anywhere = breakpoints_anywhere;
        self.begin(match self.selected {
            Some((level @ 1.., _)) if kind == Kind::Step => Task::Return { level, then: text.into() },
            _ => Task::Command(text.into(), kind),
        });
    }

    pub fn backtrace(&mut self) {
        self.begin(Task::Backtrace);
    }

    pub fn complete(&mut self, line: &str) {
        self.begin(Task::Complete(line.into()));
    }

    pub fn interrupt(&mut self) {
        match self.current {
            _ if self.leaving => {}
            None | Some(Task::Attach(..)) => {}
            // A loop of steps goes on after a stop, and only gdb itself can break it.
            Some(_) if self.heard.resumed && !self.heard.stop.as_ref().is_some_and(is_our_stop) => {
                self.queue.retain(|task| *task != Task::Resume);
                self.stopping = Some(Stopping::ForUser);
                self.orders.push(Order::Stop);
            }
            Some(_) => {
                self.orders.push(Order::Cancel);
                // The marker may have been read by a program that `shell` ran.
                self.send(String::new());
            }
        }
    }

    pub fn release(&mut self) {
        self.leaving = true;
        self.orders.push(Order::Release);
    }

    /// gdb and the launcher both see a rank's end, and whichever is first says so.
    pub fn ended(&mut self, how: &str) {
        if !self.leaving && !self.closed {
            self.say(how);
            self.ending = Some(how.into());
            self.release();
        }
    }

    pub fn has_news(&self) -> bool {
        !self.said.is_empty() || self.closed || self.has_running_text()
    }

    /// Gives up what a running rank has printed so far, as `dprintf` does.
    pub fn flush_running(&mut self) {
        if self.has_running_text() {
            let text = std::mem::take(&mut self.heard.text);
            self.say(&text);
        }
    }

    fn has_running_text(&self) -> bool {
        self.activity() == Activity::Running
            && self.heard.text.ends_with('\n')
            && !wording::tidy(&self.heard.text).is_empty()
    }

    pub fn handle(&mut self, reply: Reply) {
        match reply {
            Reply::Started { pid, hold, yama } => {
                self.yama = yama;
                self.begin(Task::Attach(pid, hold));
            }
            Reply::Refused(refusal) => (self.refusal, self.closed) = (Some(refusal), true),
            Reply::Regions(regions) => self.regions = regions,
            Reply::Output(bytes) => {
                self.orders.push(Order::Credit(bytes.len() as u32));
                self.decoder.feed(&bytes).into_iter().for_each(|record| self.hear(record));
            }
            Reply::Closed { complaint } => {
                self.closed = true;
                let last_words = std::mem::take(&mut self.heard.text);
                self.refusal =
                    self.refusal.take().or(complaint.map(|text| Refusal::Other(format!("{text}\n{last_words}"))));
            }
        }
    }

    fn begin(&mut self, task: Task) {
        self.queue.push_back(task);
        let Some(current) = &self.current else { return self.start_next() };
        // A step cannot be taken up again, but `continue` can.
        let goes_on = matches!(current, Task::Command(_, Kind::Continue) | Task::Resume);
        self.queue.extend(goes_on.then_some(Task::Resume));
        self.stopping = Some(if goes_on { Stopping::Briefly } else { Stopping::ForUser });
        self.orders.push(Order::Stop);
    }

    fn start_next(&mut self) {
        self.current = self.queue.pop_front().filter(|_| !self.leaving);
        let Some(task) = &self.current else { return self.ready = true };
        let list_frames = format!("-stack-list-frames 0 {}\n", stack::MAX_FRAMES - 1);
        let lines = match task {
            Task::Attach(pid, _) => SETTINGS.map(mi::console).concat() + &format!("-target-attach {pid}\n"),
            Task::BreakAt { function, hidden: true } => {
                mi::console(&format!("python gdb.Breakpoint('-qualified {function}', internal=True, temporary=True)"))
            }
            Task::BreakAt { function, hidden: false } => mi::console(&format!("tbreak -qualified {function}")),
            Task::Locate { thread: Some(thread), .. } => format!("-thread-select {thread}\n{list_frames}"),
            Task::Locate { thread: None, .. } | Task::Backtrace => list_frames,
            Task::Show(level) => mi::console(&format!("frame {level}")),
            Task::Return { level, .. } => format!("-stack-select-frame {}\n{}", level - 1, mi::console("finish")),
            // gdb reads the whole of an `if` before it runs any, so a block that fails leaves no lines behind.
            Task::Command(block, _) if block.contains('\n') => format!("{}{block}end\n", mi::console("if 1")),
            Task::Command(text, _) => mi::console(text),
            Task::RunToEntry | Task::MeetSignal | Task::Resume => mi::console("continue"),
            Task::Complete(line) => format!("-complete {}\n", mi::quoted(line)),
        };
        let skip = if matches!(task, Task::Command(..)) { self.skip_breakpoint_numbers() } else { String::new() };
        self.token += 1;
        self.send(skip + &lines);
    }

    /// Uses up the numbers that other ranks' breakpoints took, so that one number means one breakpoint.
    fn skip_breakpoint_numbers(&mut self) -> String {
        let numbers = (self.breakpoints + 1..=self.breakpoints_anywhere).take(MAX_SKIPPED);
        self.breakpoints = numbers.clone().last().unwrap_or(self.breakpoints);
        numbers.map(|number| format!("-break-insert -d *0\n-break-delete {number}\n")).collect()
    }

    fn send(&mut self, lines: String) {
        self.orders.push(Order::Input(format!("{lines}{}-gdb-show confirm\n", self.token).into()));
    }

    fn hear(&mut self, record: Record) {
        let heard = &mut self.heard;
        match record {
            Record::Result { token: Some(token), .. } if token == self.token => self.finish(),
            Record::Result { token: Some(_), .. } => {}
            Record::Result { class, fields, .. } => match &*class {
                "error" => heard.error = fields.text_of("msg").map(String::from),
                "running" => heard.resumed = true,
                _ => heard.result = fields,
            },
            Record::News { class, fields } => match &*class {
                "running" => heard.resumed |= !matches!(self.current, Some(Task::Attach(..))),
                "stopped" => heard.stop = Some(fields),
                "breakpoint-created" => {
                    let number = fields.field("bkpt").text_of("number").and_then(|number| number.parse().ok());
                    self.breakpoints = self.breakpoints.max(number.unwrap_or(0));
                }
                "library-loaded" => self.progress += 1,
                "thread-selected" if matches!(self.current, Some(Task::Command(..))) => self.selected = None,
                _ => {}
            },
            // The prompts for the lines of a block.
            Record::Text(text) if text.trim_start_matches(' ') == ">" => {}
            Record::Text(text) if heard.text.len() < MAX_ANSWER => {
                heard.text += &text[..text.floor_char_boundary(MAX_ANSWER - heard.text.len())];
                if heard.text.len() + 4 > MAX_ANSWER {
                    heard.text += "\n(the rest is left out: an answer may have 1 MB)\n";
                }
            }
            Record::Text(_) => {}
        }
    }

    fn finish(&mut self) {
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
            _ => self.say(&text),
        }
    }

    pub fn say(&mut self, text: &str) {
        self.said += &wording::tidy(text);
    }
}

fn is_our_stop(stop: &Value) -> bool {
    stop.text_of("signal-name") == Some("SIGSTOP")
}
