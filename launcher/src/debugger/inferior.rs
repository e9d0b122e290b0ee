//! Drives the gdb of one rank, without I/O: it takes tasks and the node's replies, and gives orders and reports.
//!
//! gdb runs in its synchronous mode, where it reads nothing while the rank runs. Each task is followed
//! by a numbered command that does nothing, so that command's result marks the task's true end,
//! however often a breakpoint's own commands resumed the rank in between.

mod answer;
mod locate;
mod outcome;
mod python;
mod task;

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use rankrun_protocol::Pid;
use rankrun_protocol::debug::{Order, Refusal, Region, Reply};

pub use self::task::Kind;
use self::task::Task;
use super::mi::{Decoder, Record, Value};
use super::query::{Answer, Outcome, Query};
use super::report::{Ending, Report};
use super::stack::Stack;
use super::transcript;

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

impl Activity {
    /// Whether gdb is doing something that ends without the rank's help.
    pub fn is_working(self) -> bool {
        matches!(self, Self::Starting | Self::Busy)
    }
}

/// What gdb has printed during the current task.
#[derive(Default)]
struct TaskOutput {
    text: String,
    result: Value,
    error: Option<String>,
    /// The result of each command of a query.
    outcomes: Vec<Outcome>,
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
    pub reports: Vec<Report>,
    /// The answer to [`backtrace`](Self::backtrace).
    pub backtrace: Option<Stack>,
    pub completions: Option<Vec<String>>,
    pub answers: Vec<(Query, Answer)>,
    pub refusal: Option<Refusal>,
    pub last_stop: Stack,
    pub regions: Vec<Region>,
    /// Counts the libraries that the rank has loaded. While this grows, the rank is slow and not blocked.
    pub progress: u64,
    pub attached: bool,
    pub ending: Option<Ending>,
    /// The highest number that this gdb has given a breakpoint, and the highest that any has.
    pub breakpoints: u32,
    breakpoints_anywhere: u32,
    pending_breakpoints: BTreeSet<u32>,
    leaving: bool,
    closed: bool,
    /// It has come to its first stop.
    ready: bool,
    /// It has asked to abort the job, and has yet to be stopped there.
    is_aborting: bool,
    /// gdb gave no reason for the last stop, as at our breakpoint in `exit`.
    is_stop_silent: bool,
    /// It has stopped where a library ends it, and is not stopped for that again.
    is_doomed: bool,
    pid: Option<Pid>,
    yama: Option<u8>,
    decoder: Decoder,
    token: u64,
    current: Option<Task>,
    queue: VecDeque<Task>,
    output: TaskOutput,
    stopping: Option<Stopping>,
    stopped_thread: Option<u32>,
    /// The stacks that a query has had of a Python rank since its last stop, by thread.
    python_stacks: BTreeMap<u32, Stack>,
    /// The index and line of the frame that we selected, while the user has chosen no other.
    selected: Option<(usize, Option<u32>)>,
    /// The lines that select a frame ahead of the next task.
    selection: String,
}

impl Inferior {
    pub fn activity(&self) -> Activity {
        match self.current {
            _ if self.closed => Activity::Closed,
            _ if self.leaving => Activity::Busy,
            _ if !self.ready => Activity::Starting,
            None => Activity::Stopped,
            Some(_) if self.output.resumed && self.stopping.is_none() => Activity::Running,
            Some(_) => Activity::Busy,
        }
    }

    /// Whether a command can be given now.
    pub fn accepts(&self, may_pause: bool) -> bool {
        self.activity() == Activity::Stopped || may_pause && self.activity() == Activity::Running
    }

    /// Whether a gdb has been asked for, but the node still waits for the rank to be ready for one.
    pub fn has_no_gdb(&self) -> bool {
        self.token == 0 && !self.closed
    }

    pub fn command(&mut self, text: &str, kind: Kind, breakpoints_anywhere: u32) {
        self.breakpoints_anywhere = breakpoints_anywhere;
        if self.is_doomed && kind.resumes() {
            self.orders.push(Order::AllowAbort);
            return self.begin(Task::Resume);
        }
        if self.current.is_none() && self.answer_in_script(text, kind) {
            return;
        }
        self.begin(match self.selected.and_then(|(index, _)| self.last_stop.gdb_level(index)) {
            Some(level @ 1..) if kind == Kind::Step => Task::Return { level, then: text.into() },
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
            Some(_) if self.output.resumed && !self.output.stop.as_ref().is_some_and(is_our_stop) => {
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

    /// Both gdb and the launcher see a rank's end. Only the first account is reported.
    pub fn ended(&mut self, ending: Ending) {
        if !self.leaving && !self.closed {
            let unsaid = std::mem::take(&mut self.output.text);
            self.report_text(&unsaid);
            self.report(Report::Ended(ending));
            self.ending = Some(ending);
            self.release();
        }
    }

    pub fn has_news(&self) -> bool {
        !self.reports.is_empty() || self.closed || self.has_running_text()
    }

    /// Reports what gdb has printed while the rank runs, such as the lines of a `dprintf`.
    pub fn flush_running(&mut self) {
        if self.has_running_text() {
            let text = std::mem::take(&mut self.output.text);
            self.report_text(&text);
        }
    }

    fn has_running_text(&self) -> bool {
        self.activity() == Activity::Running
            && self.output.text.ends_with('\n')
            && !transcript::tidy(&self.output.text).is_empty()
    }

    pub fn handle(&mut self, reply: Reply) {
        match reply {
            Reply::Started { pid, hold, yama } => {
                (self.pid, self.yama) = (Some(pid), yama);
                self.begin(Task::Attach(pid, hold));
            }
            Reply::Refused(refusal) => (self.refusal, self.closed) = (Some(refusal), true),
            Reply::Regions(regions) => self.regions = regions,
            Reply::Script { thread, script } => self.handle_script(thread, script),
            Reply::Aborting => self.handle_abort(),
            Reply::Output(bytes) => {
                self.orders.push(Order::Credit(bytes.len() as u32));
                for record in self.decoder.feed(&bytes) {
                    self.handle_record(record);
                }
            }
            Reply::Closed { complaint } => {
                self.closed = true;
                let last_words = std::mem::take(&mut self.output.text);
                self.refusal =
                    self.refusal.take().or(complaint.map(|text| Refusal::Other(format!("{text}\n{last_words}"))));
            }
        }
    }

    fn begin(&mut self, task: Task) {
        self.queue.push_back(task);
        let Some(current) = &self.current else { return self.start_next() };
        // A step cannot be taken up again, but `continue` can.
        let goes_on = current.continues();
        if goes_on {
            self.queue.push_back(Task::Resume);
        }
        self.stopping = Some(if goes_on { Stopping::Briefly } else { Stopping::ForUser });
        self.orders.push(Order::Stop);
    }

    fn start_next(&mut self) {
        self.current = self.queue.pop_front().filter(|_| !self.leaving);
        let Some(task) = &self.current else {
            self.ready = true;
            return;
        };
        let lines = task.lines(&self.last_stop, &self.python_stacks);
        let may_add_breakpoint = matches!(task, Task::Command(..) | Task::Query(Query::Breakpoints { .. }));
        let skip = if may_add_breakpoint { self.skip_breakpoint_numbers() } else { String::new() };
        let selection = std::mem::take(&mut self.selection);
        self.token += 1;
        self.send(selection + &skip + &lines);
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

    fn handle_record(&mut self, record: Record) {
        let output = &mut self.output;
        match record {
            Record::Result { token: Some(token), .. } if token == self.token => self.finish(),
            Record::Result { token: Some(_), .. } => {}
            Record::Result { class, fields, .. } if matches!(self.current, Some(Task::Query(_))) => {
                let error = fields.text_of("msg").filter(|_| class == "error").map(String::from);
                output.outcomes.push(error.map_or(Ok(fields), Err));
            }
            Record::Result { class, fields, .. } => match &*class {
                "error" => output.error = fields.text_of("msg").map(String::from),
                "running" => {
                    // gdb has just announced that it continues.
                    if !output.resumed && self.current.as_ref().is_some_and(Task::continues) {
                        output.text.truncate(transcript::before_last_line(&output.text).len());
                    }
                    output.resumed = true;
                }
                _ => output.result = fields,
            },
            Record::News { class, fields } => match &*class {
                "running" => output.resumed |= !matches!(self.current, Some(Task::Attach(..))),
                "stopped" => output.stop = Some(fields),
                "breakpoint-created" => {
                    let number = fields.field("bkpt").text_of("number").and_then(|number| number.parse().ok());
                    self.breakpoints = self.breakpoints.max(number.unwrap_or(0));
                }
                "breakpoint-modified" => self.note_changed_breakpoint(fields.field("bkpt")),
                "library-loaded" => self.progress += 1,
                "thread-selected" if matches!(self.current, Some(Task::Command(..))) => self.selected = None,
                _ => {}
            },
            Record::Text(text) if output.resumed && self.pid.is_some_and(|pid| transcript::is_remark(&text, pid)) => {}
            // The prompts for the lines of a block.
            Record::Text(text) if text.trim_start_matches(' ') == ">" => {}
            Record::Text(text) if output.text.len() < MAX_ANSWER => {
                output.text += &text[..text.floor_char_boundary(MAX_ANSWER - output.text.len())];
                if output.text.len() + 4 > MAX_ANSWER {
                    output.text += "\n(the rest is left out: an answer may have 1 MB)\n";
                }
            }
            Record::Text(_) => {}
        }
    }

    pub fn report(&mut self, report: Report) {
        // gdb's last words may arrive after the launcher's news of the end, but they belong before it.
        let before_end = usize::from(matches!(self.reports.last(), Some(Report::Ended(_))));
        self.reports.insert(self.reports.len() - before_end, report);
    }

    fn report_text(&mut self, text: &str) {
        let text = transcript::tidy(text);
        if !text.is_empty() {
            self.report(Report::Text(text));
        }
    }
}

fn is_our_stop(stop: &Value) -> bool {
    stop.text_of("signal-name") == Some("SIGSTOP")
}
