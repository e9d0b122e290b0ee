//! The pieces of work that a gdb is given one at a time, and how each is said in GDB/MI.

use std::collections::{BTreeMap, VecDeque};

use rankrun_protocol::Pid;
use rankrun_protocol::debug::Hold;

use crate::debugger::mi;
use crate::debugger::query::{Query, ThreadStack};
use crate::debugger::report::StopReason;
use crate::debugger::stack::{self, Stack};

/// A gdb that is too old for one of these has no need of it.
const SETTINGS: [&str; 12] = [
    "set style enabled off",
    "set style emoji off",
    "set host-charset UTF-8",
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

/// Stops a rank that a library is ending, as Fortran's does after an error. A breakpoint that has no number, and that
/// `delete` leaves alone, needs Python. The condition is the register that holds the status: a rank that ends well
/// must not have to wait for us, since we may be stalled.
const BREAK_AT_EXIT: &str = "python import os; rankrun_exit = gdb.Breakpoint('-qualified exit', internal=True); \
    rankrun_exit.silent = True; rankrun_exit.condition = '$w0' if os.uname()[4] == 'aarch64' else '$edi'";

/// What one of gdb's commands does to the rank, which decides how the engine waits for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Continue,
    /// `next` and `step`, which go by source lines.
    Step,
    /// Another way to run for a while.
    Advance,
    /// Worth pausing a running rank for, so that all ranks have the same breakpoints.
    Breakpoint,
    Kill,
    Other,
}

impl Kind {
    pub fn resumes(self) -> bool {
        matches!(self, Kind::Continue | Kind::Step | Kind::Advance)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Task {
    Attach(Pid, Option<Hold>),
    /// Sets a breakpoint for one stop. A `hidden` one leaves the number 1 to the user's first, but needs Python.
    BreakAt {
        function: String,
        hidden: bool,
    },
    RunToEntry,
    /// Lets a crashed thread meet its signal again, so that gdb sees the crash as one of its own.
    MeetSignal(i32),
    /// Reports the stop with its stack, and selects the frame of the user's own code.
    Locate {
        thread: Option<u32>,
        reason: StopReason,
    },
    /// Finds gdb's number for the thread that has this id in the kernel, and then locates it.
    FindThread(u32, StopReason),
    /// Finds the kernel's ids of the threads that run Python.
    FindScripts(Listing),
    /// Waits until the node has read the Python frames of these threads, each with gdb's number and the kernel's id.
    AwaitScripts(Listing, VecDeque<(u32, u32)>),
    /// Finds out whether the rank lives, after gdb has failed with this error to resume it.
    Probe(String),
    /// Selects the frame with this index in the last stop's stack, and shows its line of source.
    Show(usize),
    /// The same, with all that gdb says of the frame.
    Describe(usize),
    /// Runs until the frame at this level is the innermost, so that `then` steps in it.
    Return {
        level: usize,
        then: String,
    },
    Command(String, Kind),
    /// Resumes the rank after it was paused for another task. The user is not told of that pause.
    Resume,
    Backtrace,
    Complete(String),
    Query(Query),
    /// The MI lines that give new log points their messages.
    SetMessages(String),
}

/// Stacks that gdb has listed, and what for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Listing {
    Stop(Stack, StopReason),
    Backtrace(Stack),
    Threads(Query, Vec<ThreadStack>),
}

impl Task {
    pub fn continues(&self) -> bool {
        matches!(self, Task::Command(_, Kind::Continue) | Task::Resume)
    }

    /// A task's index of a frame refers to `last_stop`, and a query's to its thread's stack in `python_stacks`.
    pub fn lines(&self, last_stop: &Stack, python_stacks: &BTreeMap<u32, Stack>) -> String {
        // The result of a command with a number is ignored.
        let optional = |command| format!("0{}", mi::console(command));
        let list_frames = format!("-stack-list-frames 0 {}\n", stack::MAX_FRAMES - 1);
        match self {
            Task::Attach(pid, _) => {
                format!("{}-target-attach {pid}\n{}", SETTINGS.map(optional).concat(), optional(BREAK_AT_EXIT))
            }
            Task::FindThread(..) | Task::FindScripts(_) => "-thread-info\n".into(),
            Task::AwaitScripts(..) => String::new(),
            Task::Probe(_) => "-data-read-memory-bytes $sp 1\n".into(),
            Task::BreakAt { function, hidden: true } => {
                mi::console(&format!("python gdb.Breakpoint('-qualified {function}', internal=True, temporary=True)"))
            }
            Task::BreakAt { function, hidden: false } => mi::console(&format!("tbreak -qualified {function}")),
            Task::Locate { thread: Some(thread), .. } => format!("-thread-select {thread}\n{list_frames}"),
            Task::Locate { thread: None, .. } | Task::Backtrace => list_frames,
            Task::Show(index) | Task::Describe(index) => {
                mi::console(&format!("frame {}", last_stop.gdb_level(*index).unwrap_or(0)))
            }
            Task::Return { level, .. } => format!("-stack-select-frame {}\n{}", level - 1, mi::console("finish")),
            // gdb reads the whole of an `if` before it runs any, so a block that fails leaves no lines behind.
            Task::Command(block, _) if block.contains('\n') => format!("{}{block}end\n", mi::console("if 1")),
            Task::Command(text, _) => mi::console(text),
            Task::RunToEntry | Task::MeetSignal(_) | Task::Resume => mi::console("continue"),
            Task::Query(query) => {
                let mut query = query.clone();
                if let Some(frame) = query.frame_mut()
                    && let Some(stack) = python_stacks.get(&frame.thread)
                {
                    frame.level = stack.gdb_level(frame.level).unwrap_or(0);
                }
                query.commands().iter().flat_map(|command| [command, "\n"]).collect()
            }
            Task::SetMessages(lines) => lines.clone(),
            Task::Complete(line) => mi::console(&format!("complete {line}")),
        }
    }
}
