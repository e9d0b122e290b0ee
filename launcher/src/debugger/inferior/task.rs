//! The pieces of work that a gdb is given one at a time, and how each is said in GDB/MI.

use rankrun_protocol::Pid;
use rankrun_protocol::debug::Hold;

use crate::debugger::query::Query;
use crate::debugger::report::StopReason;
use crate::debugger::{mi, stack};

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
    MeetSignal,
    /// Reports the stop with its stack, and selects the frame of the user's own code.
    Locate {
        thread: Option<String>,
        reason: StopReason,
    },
    /// Selects a frame, and shows its line of source.
    Show(usize),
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

impl Task {
    pub fn lines(&self) -> String {
        let list_frames = format!("-stack-list-frames 0 {}\n", stack::MAX_FRAMES - 1);
        match self {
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
            Task::Query(query) => query.commands().iter().flat_map(|command| [command, "\n"]).collect(),
            Task::SetMessages(lines) => lines.clone(),
            Task::Complete(line) => format!("-complete {}\n", mi::quoted(line)),
        }
    }
}
