//! Signals inside a job of Slurm or Grid Engine.
//!
//! Depending on the site's settings, these signal only a task's first process, or every one. If they have signalled
//! a proxy, which is never the first, the ranks have had the signal too.

#![allow(unsafe_code)]

use std::collections::HashMap;
use std::time::Duration;

use nix::sys::signal::Signal;
use rankrun_protocol::{Instant, Pid};
use signal_hook::iterator::SignalsInfo;
use signal_hook::iterator::exfiltrator::WithRawSiginfo;

use crate::sys::proc::Status;
use crate::sys::signals::FORWARDED;

/// For each batch system, a variable that its jobs have and the program that sends its signals.
const SYSTEMS: [(&str, &str); 2] = [("SLURM_JOB_ID", "slurmstepd"), ("SGE_JOB_SPOOL_DIR", "sge_shepherd")];

pub struct BatchSignals {
    signals: SignalsInfo<WithRawSiginfo>,
    /// When the batch system was last seen to send each signal's number.
    from_system: HashMap<i32, Instant>,
    held: Vec<(Instant, Signal)>,
}

impl BatchSignals {
    /// `None` outside a batch job.
    pub fn watch() -> Option<Self> {
        SYSTEMS.iter().find_map(|(variable, _)| std::env::var_os(variable))?;
        let signals = SignalsInfo::new(FORWARDED.map(|signal| signal as i32)).ok()?;
        Some(Self { signals, from_system: HashMap::new(), held: Vec::new() })
    }

    /// Keeps a signal until it is clear whether the ranks need it from us.
    pub fn hold(&mut self, now: Instant, signal: Signal) {
        // Grid Engine signals the launcher twice: with its process group, and again with all of the job's processes.
        if self.held.iter().all(|&(_, held)| held != signal) {
            self.held.push((now, signal));
        }
    }

    /// The held signals that the ranks have yet to get.
    pub fn take_due(&mut self, now: Instant) -> Vec<Signal> {
        for signal in self.signals.pending().filter(|signal| signal.si_code == libc::SI_USER) {
            // SAFETY: the kernel fills in the sender of a signal with that code.
            let sender = Pid::from_raw(unsafe { signal.si_pid() });
            if Status::of(sender).is_some_and(|status| SYSTEMS.iter().any(|&(_, program)| status.name() == program)) {
                self.from_system.insert(signal.si_signo, now);
            }
        }
        // A signal that is due takes the earlier ones with it, so that the ranks get them in order.
        let last_due = self.held.iter().rposition(|&(since, signal)| since + head_start(signal) <= now);
        let due = self.held.drain(..last_due.map_or(0, |last| last + 1));
        let unheard = |&(since, signal): &(Instant, Signal)| {
            self.from_system.get(&(signal as i32)).is_none_or(|&then| then + head_start(signal) < since)
        };
        due.filter(unheard).map(|(_, signal)| signal).collect()
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        self.held.iter().map(|&(since, signal)| since + head_start(signal)).min()
    }
}

/// How long before the batch system's own signal the same one may come by way of the launcher or the keeper.
fn head_start(signal: Signal) -> Duration {
    match signal {
        // Grid Engine reads all of `/proc` to send its warnings, which is slow on a busy host. They are not urgent.
        Signal::SIGUSR1 | Signal::SIGUSR2 => Duration::from_secs(1),
        _ => Duration::from_millis(250),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn unsignalled() -> BatchSignals {
        BatchSignals { signals: SignalsInfo::new([0; 0]).unwrap(), from_system: HashMap::new(), held: Vec::new() }
    }

    fn at(milliseconds: u64) -> Instant {
        Instant::ZERO + Duration::from_millis(milliseconds)
    }

    #[test]
    fn a_warning_that_the_batch_system_is_slow_to_repeat_goes_on_once() {
        let mut batch = unsignalled();
        batch.hold(at(0), Signal::SIGUSR1);
        assert_eq!(batch.take_due(at(700)), []);
        batch.hold(at(700), Signal::SIGUSR1);
        assert_eq!(batch.take_due(at(1000)), [Signal::SIGUSR1]);
        assert_eq!(batch.next_deadline(), None);
    }

    #[test]
    fn a_warning_neither_delays_nor_follows_a_later_signal() {
        let mut batch = unsignalled();
        batch.hold(at(0), Signal::SIGUSR1);
        batch.hold(at(100), Signal::SIGTERM);
        assert_eq!(batch.next_deadline(), Some(at(350)));
        assert_eq!(batch.take_due(at(350)), [Signal::SIGUSR1, Signal::SIGTERM]);
    }
}
