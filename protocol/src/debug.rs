//! What a debugger's client and one node say to each other. The launcher only routes these.

use bytes::Bytes;
use rankrun_pmi::Process;
use serde::{Deserialize, Serialize};

use crate::script::Script;
use crate::stack::Fatal;
use crate::{ClientId, Pid};

/// How much of one tool's output may be on its way before the client gives credit for it.
pub const WINDOW: usize = 64 * 1024;

/// The most that a client may send ahead of a tool's reading.
pub const MAX_INPUT: usize = 1024 * 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Tool {
    /// Speaks GDB/MI, and attaches when the client tells it to.
    Gdb,
    /// Speaks gdb's remote protocol, and attaches by itself.
    Gdbserver,
}

impl Tool {
    pub fn name(self) -> &'static str {
        match self {
            Tool::Gdb => "gdb",
            Tool::Gdbserver => "gdbserver",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Request {
    /// Starts a tool for each process. Each gets `Refused`, or `Started` and in the end `Closed`.
    Start {
        processes: Vec<Process>,
        tool: Tool,
        ignore_memory: bool,
    },
    To(Process, Order),
    /// Lets a debugger attach to the proxy itself. Answered with [`News::Exposed`].
    Expose,
    /// The client is gone: release all that it had.
    Close,
    /// The launcher's own console is gone, so no rank is to wait for it.
    LetGo,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum News {
    Reply {
        client: ClientId,
        process: Process,
        reply: Reply,
    },
    Exposed {
        client: ClientId,
        #[serde(with = "crate::pid")]
        pid: Pid,
    },
    /// Under `--gdb-on-crash`, a rank is held before its end.
    Crashed {
        process: Process,
        cause: Fatal,
    },
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Order {
    Input(Bytes),
    /// This much output has been dealt with.
    Credit(u32),
    /// Stops the running process with SIGSTOP, which it can neither block nor catch.
    Stop,
    /// Sends SIGCONT, so that no SIGSTOP from before is left to act. The tool still holds the process.
    /// A crashed thread is also sent the signal that was kept from it.
    ClearStop,
    /// Makes a busy gdb give up its command.
    Cancel,
    /// Asks for [`Reply::Script`], for the thread with this id. The process must be stopped.
    ReadScript(u32),
    /// The user has seen where the process aborts, so its abort may now end the job.
    AllowAbort,
    /// Ends the tool, and lets the process run on without breakpoints.
    Release,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Reply {
    /// `yama` is the scope of Yama on the node, to explain a refusal that only gdb will meet.
    Started {
        #[serde(with = "crate::pid")]
        pid: Pid,
        hold: Option<Hold>,
        yama: Option<u8>,
    },
    Refused(Refusal),
    /// The memory map, sent ahead of output that may hold addresses whenever it has changed.
    Regions(Vec<Region>),
    Output(Bytes),
    /// The script has no frames if the thread runs no Python that can be read.
    Script {
        thread: u32,
        script: Script,
    },
    /// The process has asked to abort the job, and has been sent SIGSTOP. The abort waits for [`Order::AllowAbort`], or
    /// until gdb or the process ends.
    Aborting,
    /// The tool has ended. `complaint` says why, unless it was told to.
    Closed {
        complaint: Option<String>,
    },
}

/// Why a process was stopped before any debugger came.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Hold {
    /// Right after `exec`. The program's own code starts in the function `entry`.
    AtExec {
        entry: String,
    },
    /// In `MPI_Init`, because what we started has no `main` to stop at.
    AtInit,
    Crashed {
        thread: u32,
        cause: Fatal,
    },
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Refusal {
    NotRunning,
    /// `--gdb` waited for its `MPI_Init`, and it ended without one.
    NeverStopped,
    Missing(Tool),
    CannotTrace(crate::stack::CannotTrace),
    Memory {
        needed: u64,
        available: u64,
    },
    Other(String),
}

/// A stretch of a process's memory.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Region {
    pub start: u64,
    pub end: u64,
    /// The address that the loader chose at random for this file, heap or stack. Anonymous memory has none.
    pub base: Option<u64>,
    /// The file's path, or empty.
    pub path: String,
}

impl Region {
    /// `regions` must be in the order of their addresses.
    pub fn containing(address: u64, regions: &[Self]) -> Option<&Self> {
        regions.get(regions.partition_point(|region| region.end <= address)).filter(|region| region.start <= address)
    }
}
