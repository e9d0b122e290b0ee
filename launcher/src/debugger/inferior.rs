//! Drives the gdb of one rank, without I/O: tasks and the node's replies in, orders and text out.
//!
//! gdb runs in its synchronous mode, where it reads nothing while the rank runs. Each task is followed
//! by a numbered command that does nothing, so that command's result marks the task's true end,
//! however often a breakpoint's own commands resumed the rank in between.

mod outcome;
mod task;

use std::collections::VecDeque;

use rankrun_protocol::debug::{Order, Refusal, Region, Reply};

use self::task::Task;
use super::command::Kind;
use super::mi::{Decoder, Record, Value};
use super::stack::Stack;
use super::wording;

/// The most text that is kept of one answer.
const MAX_ANSWER: usize = 1 << 20;

/// The most breakpoint numbers that a gdb catches up on before one command.
const MAX_SKIPPED: usize = 1000;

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
            let unsaid = std::mem::take(&mut self.heard.text);
            self.say(wording::before_stop(&unsaid));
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
        let lines = task.lines();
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

    pub fn say(&mut self, text: &str) {
        // gdb's last words may come after the launcher's news of the end, and belong before it.
        let earlier = self.ending.as_ref().and_then(|how| self.said.strip_suffix('\n')?.strip_suffix(how));
        self.said.insert_str(earlier.map_or(self.said.len(), str::len), &wording::tidy(text));
    }
}

fn is_our_stop(stop: &Value) -> bool {
    stop.text_of("signal-name") == Some("SIGSTOP")
}
