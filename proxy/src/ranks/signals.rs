//! Sending signals to a rank's processes.

use nix::sys::signal::{Signal, kill, killpg};
use nix::unistd::{Pid, getpgid};

use super::table::LocalRank;
use crate::sys::proc::{self, Stat, Status};

impl LocalRank {
    /// Signals the rank's process group. Errors are dropped, since the processes may have gone already.
    pub fn signal(&self, signal: Signal) {
        let Some(leader) = self.leader else { return };
        let _ = killpg(leader, signal);
        // A wrapper such as `timeout` gives the program a group of its own, and cannot pass these three on.
        if matches!(signal, Signal::SIGKILL | Signal::SIGSTOP | Signal::SIGCONT)
            && let Some(program) = self.program.filter(|&program| program != leader && self.is_running())
            && getpgid(Some(program)).is_ok_and(|group| group != leader)
            && is_our_descendant(program)
        {
            let _ = kill(program, signal);
        }
    }

    /// Whether `signal` can have no effect on the rank's program.
    pub fn ignores(&self, signal: Signal) -> bool {
        let status = self.program.and_then(Status::of).or_else(|| Status::of(self.leader?));
        status.is_some_and(|status| !status.catches(signal as i32) && !status.has_default_action(signal as i32))
    }

    /// Ends a rank that runs under `--wrap`, so that its tool lives to write a report.
    ///
    /// Some tools report when they get SIGTERM, as `perf` does. Others, like `time` and most scripts, report after
    /// their program has ended, and SIGTERM would kill them first. So it goes to the program, and to the tools that
    /// catch it. A tool that traces the program, as gdb does, sees the signal arrive and needs none of its own.
    pub fn ask_to_end(&self) {
        // If the program has ended, the tool round it is already writing its report, and must not be interrupted.
        if self.program.is_none_or(|pid| Stat::of(pid).is_some_and(|stat| stat.is_alive())) {
            let chosen = self.program_and_catching_tools();
            let tracers: Vec<_> = chosen.iter().filter_map(|&pid| Status::of(pid)?.tracer()).collect();
            for &pid in chosen.iter().filter(|pid| !tracers.contains(pid)) {
                let _ = kill(pid, Signal::SIGTERM);
            }
        }
        // A tracing tool would take a needless SIGCONT for the reason why its program stopped.
        let is_stopped = |pid| Stat::of(pid).is_some_and(|stat| stat.state == 'T');
        if self.leader.and_then(|leader| proc::find_in_family(leader, is_stopped)).is_some() {
            self.signal(Signal::SIGCONT);
        }
    }

    fn program_and_catching_tools(&self) -> Vec<Pid> {
        let catches_term = |pid| Status::of(pid).is_some_and(|status| status.catches(libc::SIGTERM));
        let (mut family, mut chosen) = (Vec::from_iter(self.leader), Vec::from_iter(self.program));
        while let Some(pid) = family.pop() {
            let children = proc::children(pid);
            // Until a process has called `MPI_Init`, any that has no child may be the program.
            let is_chosen = if children.is_empty() { self.program.is_none() } else { catches_term(pid) };
            if is_chosen && self.program != Some(pid) {
                chosen.push(pid);
            }
            family.extend(children);
        }
        chosen
    }
}

/// The id of a program that has ended under its wrapper may be a stranger's by now.
fn is_our_descendant(pid: Pid) -> bool {
    std::iter::successors(Stat::of(pid), |stat| Stat::of(stat.parent)).any(|stat| stat.parent == Pid::this())
}
