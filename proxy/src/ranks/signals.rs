//! Sending signals to a rank's processes.

use nix::sys::signal::{Signal, killpg};

use super::LocalRank;

impl LocalRank {
    pub fn signal(&self, signal: Signal) {
        let Some(leader) = self.leader else { return };
        // It may have gone already.
        let _ = killpg(leader, signal);
        // A wrapper such as `timeout` or an interactive shell gives the program a group of its own.
        if let Some(program) = self.program.filter(|&program| program != leader && self.is_running())
            && let Ok(group) = nix::unistd::getpgid(Some(program))
            && group != leader
            && matches!(signal, Signal::SIGKILL | Signal::SIGSTOP | Signal::SIGCONT)
        {
            let _ = nix::sys::signal::kill(program, signal);
        }
    }
}
