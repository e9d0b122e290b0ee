//! What the engine has to tell about a rank.

use rankrun_protocol::report::{Agent, Exit, Fate};
use rankrun_protocol::stack::Fatal;
use serde::{Deserialize, Serialize};

use super::breakpoint::Placed;
use super::script::ScriptAnswer;
use super::stack::Stack;

#[derive(Clone, Debug, PartialEq)]
pub enum Report {
    /// gdb's own answer to a command that the user typed, in whole lines.
    Text(String),
    Stopped(Stop),
    /// gdb has deleted this watchpoint, because its variable went out of scope.
    WatchpointDeleted(u32),
    /// The rank has loaded the code of a breakpoint that a query had left pending.
    BreakpointPlaced(Placed),
    Ended(Ending),
    /// The answer to a command in a Python frame, of which gdb knows nothing.
    Script(ScriptAnswer),
    /// The rank is about to end, and waits for a debugger.
    HeldAtCrash(Fatal),
    Detached,
    /// The rank was waiting for a gdb that there was no room for, and now runs without one.
    Released,
    /// The rank could not take the last command.
    Unable(Unable),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Stop {
    pub reason: StopReason,
    /// gdb's number for the thread that the stack is of.
    pub thread: u32,
    /// At a breakpoint, after a step and at the entry, this may hold only the innermost frame.
    pub stack: Stack,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StopReason {
    /// gdb has attached, or the user has interrupted the rank.
    Paused,
    /// The rank is at the start of its program.
    Entry,
    /// The rank is in `MPI_Init`, because what was started has no `main` to stop at.
    InitWithoutMain,
    /// The rank is about to end. A signal is one that it met before gdb came.
    Crashed(Fatal),
    /// The rank met this signal under gdb.
    Signal(i32),
    /// A breakpoint, a watchpoint or a catchpoint.
    Breakpoint,
    /// A step, `finish` or `until` is done.
    Step,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Ending {
    Exit(Exit),
    /// rankrun ended it while cleaning up the job.
    Cleanup,
    /// gdb lost the process without learning how it ended.
    Unknown,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unable {
    Running,
    /// Its gdb is still working on an earlier command.
    Busy,
    Gone,
    NotAttached,
}

impl Ending {
    /// gdb cannot tell whether a core was dumped. That is left out, so that its account equals the launcher's.
    pub fn by_signal(number: i32) -> Self {
        Self::Exit(Exit::Signal { number, core_dumped: false })
    }
}

impl From<Fate> for Ending {
    fn from(fate: Fate) -> Self {
        match fate.exit {
            _ if fate.by == Agent::Rankrun => Self::Cleanup,
            Exit::Signal { number, .. } => Self::by_signal(number),
            exit => Self::Exit(exit),
        }
    }
}
