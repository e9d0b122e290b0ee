//! A thread's hardware breakpoints, set through `ptrace`: one at a call's return address, and one at `exit`.
//!
//! They need no more permission than a sample does, but raise SIGTRAP. So the thread must stay traced for as long as
//! a breakpoint is set, and for as long as its signal may be on the way.

use rankrun_protocol::Pid;

use crate::inspect::arch;
use crate::inspect::capture::ReturnPoint;
use crate::sys::proc::Status;
use crate::sys::ptrace::Stop;

#[derive(Default)]
pub struct Breakpoint {
    wanted: Option<ReturnPoint>,
    /// What the debug register holds. It can be changed only while the thread is stopped.
    set: Option<ReturnPoint>,
    /// What the second register holds.
    exit: Option<u64>,
}

impl Breakpoint {
    pub fn want(&mut self, point: Option<ReturnPoint>) {
        self.wanted = point;
    }

    pub fn is_wanted(&self) -> bool {
        self.wanted.is_some()
    }

    pub fn is_hit(&self, thread: Pid, stop: Stop) -> bool {
        (self.set.is_some() || self.exit.is_some())
            && stop == Stop::Signal(libc::SIGTRAP)
            && nix::sys::ptrace::getsiginfo(thread).is_ok_and(|signal| signal.si_code == libc::TRAP_HWBKPT)
    }

    pub fn is_at_exit(&self, pc: u64) -> bool {
        self.exit == Some(pc)
    }

    /// The thread must be stopped. On a machine without debug registers nothing happens.
    pub fn watch_exit(&mut self, thread: Pid, exit: Option<u64>) {
        if exit != self.exit && arch::set_breakpoints(thread, [self.set.map(|point| point.address), exit]).is_ok() {
            self.exit = exit;
        }
    }

    /// Makes a stopped thread's debug register what is wanted. Returns whether the call has returned.
    pub fn update(&mut self, thread: Pid, is_hit: bool, sp: u64) -> bool {
        if is_hit {
            self.remove(thread, self.exit);
            return true;
        }
        match self.wanted {
            wanted if wanted == self.set => {}
            // The sample that found the call is a moment old. A thread that has moved on may run to its exit, where
            // a leak checker must not find us.
            Some(point) if !is_in_call(thread, point, sp) => {
                self.remove(thread, self.exit);
                return true;
            }
            // The kernel would unblock the signal and reset its action, which the program could tell.
            Some(point)
                if Status::of(thread).is_some_and(|status| status.accepts(libc::SIGTRAP))
                    && arch::set_breakpoints(thread, [Some(point.address), self.exit]).is_ok() =>
            {
                self.set = Some(point);
            }
            _ => _ = self.remove(thread, self.exit),
        }
        false
    }

    /// Returns false if one was hit just before the thread stopped, so that its signal is yet to be caught.
    pub fn remove_both(&mut self, thread: Pid) -> bool {
        self.remove(thread, None)
    }

    /// Removes the breakpoint at the return, and leaves `exit` in the other register.
    fn remove(&mut self, thread: Pid, exit: Option<u64>) -> bool {
        self.wanted = None;
        if self.set.is_some() || self.exit != exit {
            // If this fails, the thread has been killed.
            let _ = arch::set_breakpoints(thread, [None, exit]);
            if Status::of(thread).is_some_and(|it| it.has_pending(libc::SIGTRAP) && it.accepts(libc::SIGTRAP)) {
                return false;
            }
        }
        (self.set, self.exit) = (None, exit);
        true
    }
}

fn is_in_call(thread: Pid, point: ReturnPoint, sp: u64) -> bool {
    let saved = || nix::sys::ptrace::read(thread, point.slot as _).map(|word| arch::code_address(word as u64));
    sp <= point.slot && saved() == Ok(point.address)
}
