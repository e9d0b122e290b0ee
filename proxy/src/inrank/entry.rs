//! Brings a rank that is held at its `exec` to its program's entry point.
//!
//! A process has only one tracer, so a rank that starts under gdb must get the library before gdb comes. At the entry
//! point the dynamic loader has done its work, and nothing of the program itself has run.

use nix::sys::ptrace::{self as raw, Options};
use nix::sys::signal::{Signal, kill};
use rankrun_protocol::Pid;

use super::call::StoppedThread;
use super::link_map::auxiliary_values;
use crate::sys::ptrace::{self, Stop, TRAP};

const FAULTS: [i32; 4] = [libc::SIGSEGV, libc::SIGBUS, libc::SIGFPE, libc::SIGILL];

pub struct RunToEntry {
    pub pid: Pid,
    entry: u64,
    /// The word of code that our trap has replaced. It can be written only once the rank has stopped for us.
    original: Option<libc::c_long>,
}

pub enum Arrival {
    NotYet,
    At(StoppedThread),
    /// The rank is stopped and untraced, as it was at first.
    GivenUp,
}

impl RunToEntry {
    /// `None` leaves the rank as it was.
    pub fn begin(pid: Pid) -> Option<Self> {
        let [Some(entry)] = auxiliary_values(pid, [libc::AT_ENTRY]) else { return None };
        raw::seize(pid, Options::PTRACE_O_TRACEEXEC).ok()?;
        Some(Self { pid, entry, original: None })
    }

    pub fn handle_stop(&mut self, stop: Stop) -> Arrival {
        let Some(original) = self.original else { return self.set_off(stop) };
        // A library's constructor has started the program afresh, and our trap has gone with the old one.
        if stop == Stop::Exec {
            return self.give_up();
        }
        let arrived = StoppedThread::at_trap(self.pid, self.entry).filter(|_| stop == Stop::Signal(libc::SIGTRAP));
        if arrived.is_none() && !FAULTS.contains(&stop.signal()) {
            ptrace::resume(self.pid, stop, false);
            return Arrival::NotYet;
        }
        // This fails only if the rank has been killed.
        let _ = raw::write(self.pid, self.entry as _, original);
        // A fault in a library's constructor comes again under gdb, which shows it.
        arrived.map_or_else(|| self.give_up(), Arrival::At)
    }

    /// The first stop is that of the SIGSTOP that holds the rank.
    fn set_off(&mut self, stop: Stop) -> Arrival {
        let Ok(original) = raw::read(self.pid, self.entry as _) else { return self.give_up() };
        let mut word = original.to_ne_bytes();
        word[..TRAP.len()].copy_from_slice(TRAP);
        if raw::write(self.pid, self.entry as _, libc::c_long::from_ne_bytes(word)).is_err() {
            return self.give_up();
        }
        self.original = Some(original);
        let _ = kill(self.pid, Signal::SIGCONT);
        ptrace::resume(self.pid, stop, false);
        Arrival::NotYet
    }

    fn give_up(&self) -> Arrival {
        // Only some kinds of stop deliver a signal that is passed to `detach`.
        let _ = kill(self.pid, Signal::SIGSTOP);
        ptrace::detach(self.pid, 0);
        Arrival::GivenUp
    }
}
