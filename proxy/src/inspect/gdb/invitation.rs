//! Has a process admit our debuggers, where Yama lets only its ancestors trace it.
//!
//! Each rank is started with leave for the proxy's children to attach, but a program that a wrapper forks does not
//! inherit that. Only the process itself can give it. The proxy is its ancestor, so it stops the process, has it make
//! that one system call, and puts its registers back.

use std::fs;

use libc::user_regs_struct;
use nix::sys::ptrace::{Options, getregs, interrupt, seize, setregs};
use nix::unistd::Pid;

use crate::inspect::arch;
use crate::sys::proc::{self, Mapping, Memory, Stat, Status};
use crate::sys::ptrace::{self, Stop};

pub struct Invitation {
    pid: Pid,
    /// Where the process has an instruction that makes a system call.
    instruction: u64,
    state: State,
}

enum State {
    Stopping,
    /// With the registers that the process had.
    Calling(Box<user_regs_struct>),
    Returning(Box<user_regs_struct>),
}

/// Whether a debugger needs an invitation from `pid`, and it is safe to have the process give one.
pub fn is_needed(pid: Pid) -> bool {
    let this = Pid::this();
    let is_wrapped = || Stat::of(pid).is_some_and(|stat| stat.parent != this) && proc::family(this).any(|it| it == pid);
    // In another namespace our process id names someone else, and a filter of the process's own might kill it.
    let confinement = |pid| {
        let filters = |status: Status| ["Seccomp", "Seccomp_filters"].map(|it| status.field(it).map(str::to_owned));
        (fs::read_link(proc::path(pid, "ns/pid")).ok(), Status::of(pid).map(filters))
    };
    proc::yama_scope() == Some(1) && is_wrapped() && confinement(pid) == confinement(this)
}

impl Invitation {
    /// `None` if the process cannot be traced. Otherwise each of its stops must go to [`Self::handle_stop`].
    pub fn begin(pid: Pid) -> Option<Self> {
        let instruction = find_system_call(pid)?;
        seize(pid, Options::PTRACE_O_TRACESYSGOOD).ok()?;
        // Calls on a traced process fail only if it is ending, and then `waitpid` reports its exit.
        let _ = interrupt(pid);
        Some(Self { pid, instruction, state: State::Stopping })
    }

    /// Returns whether the process has been let go.
    pub fn handle_stop(&mut self, stop: Stop) -> bool {
        let pid = self.pid;
        self.state = match (std::mem::replace(&mut self.state, State::Stopping), stop) {
            (State::Returning(saved), _) => {
                // Registers must go back at a stop like this one, after which the kernel restarts an interrupted call.
                let _ = setregs(pid, *saved);
                return ptrace::detach(pid, stop.signal());
            }
            (State::Calling(saved), Stop::SystemCall) => {
                self.resume_briefly(Stop::SystemCall);
                State::Returning(saved)
            }
            (state, Stop::Signal(_)) => {
                // A handler must see the program's own registers, so we begin again once the signal is delivered.
                if let State::Calling(saved) = state {
                    let _ = setregs(pid, *saved);
                }
                self.resume_briefly(stop);
                State::Stopping
            }
            (State::Calling(saved), _) => self.call(saved),
            (State::Stopping, _) => getregs(pid).map_or(State::Stopping, |saved| self.call(Box::new(saved))),
        };
        false
    }

    fn call(&self, saved: Box<user_regs_struct>) -> State {
        let arguments = [libc::PR_SET_PTRACER as u64, Pid::this().as_raw() as u64];
        let _ = setregs(self.pid, arch::before_system_call(*saved, self.instruction, libc::SYS_prctl, arguments));
        // A process that SIGSTOP holds runs for us too, and stops again when we detach.
        ptrace::resume(self.pid, Stop::Interrupt, true);
        State::Calling(saved)
    }

    /// The process stops again before it runs an instruction.
    fn resume_briefly(&self, stop: Stop) {
        let _ = interrupt(self.pid);
        ptrace::resume(self.pid, stop, false);
    }
}

/// The code that the kernel maps into every process makes system calls.
fn find_system_call(pid: Pid) -> Option<u64> {
    let range = Mapping::all(pid).ok()?.into_iter().find(|mapping| mapping.path.as_os_str() == "[vdso]")?.range;
    let code = Memory::new(Memory::open(pid).ok()?).bytes(range.start, (range.end - range.start) as usize)?;
    let aligned = |offset: &usize| offset.is_multiple_of(arch::INSTRUCTION_ALIGNMENT);
    let offset = (0..code.len()).filter(aligned).find(|&offset| code[offset..].starts_with(arch::SYSTEM_CALL))?;
    Some(range.start + offset as u64)
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::process::{Command, Stdio};

    use nix::sys::signal::{Signal, kill};
    use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};

    use super::*;

    fn invite(pid: Pid, mut meanwhile: impl FnMut()) {
        let mut invitation = Invitation::begin(pid).unwrap();
        loop {
            let stop = match waitpid(pid, Some(WaitPidFlag::__WALL)).unwrap() {
                WaitStatus::PtraceSyscall(_) => Stop::SystemCall,
                WaitStatus::PtraceEvent(_, Signal::SIGTRAP, _) => Stop::Interrupt,
                WaitStatus::PtraceEvent(..) => Stop::Group,
                WaitStatus::Stopped(_, signal) => Stop::Signal(signal as i32),
                other => panic!("{other:?}"),
            };
            meanwhile();
            if invitation.handle_stop(stop) {
                return;
            }
        }
    }

    #[test]
    fn a_process_that_reads_goes_on_whatever_signal_comes_at_whichever_stop() {
        for signal in [Signal::SIGWINCH, Signal::SIGSTOP] {
            for signalled_at in 0..3 {
                let mut cat = Command::new("cat").stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
                let (pid, mut stops) = (Pid::from_raw(cat.id().cast_signed()), 0..);
                while proc::SystemCall::of(pid)
                    .is_none_or(|call| (call.number, call.first_argument) != (libc::SYS_read, 0))
                {
                    std::thread::yield_now();
                }
                invite(pid, || kill(pid, (stops.next() == Some(signalled_at)).then_some(signal)).unwrap());
                while signal == Signal::SIGSTOP && Stat::of(pid).unwrap().state != 'T' {
                    std::thread::yield_now();
                }
                kill(pid, Signal::SIGCONT).unwrap();
                cat.stdin.take().unwrap().write_all(b"unharmed").unwrap();
                let output = cat.wait_with_output().unwrap();
                assert!(output.status.success() && output.stdout == b"unharmed", "{signal} at {signalled_at}");
            }
        }
    }
}
