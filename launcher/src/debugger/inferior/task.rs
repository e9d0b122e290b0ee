//! The pieces of work that a gdb is given one at a time, and how each is said in GDB/MI.

use rankrun_protocol::Pid;
use rankrun_protocol::debug::Hold;

use crate::debugger::command::Kind;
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
            Task::Complete(line) => format!("-complete {}\n", mi::quoted(line)),
        }
    }
}
