//! Signals inside a Slurm job.
//!
//! Depending on the site's `ProctrackType`, `scancel` signals only a step's first process, or every
//! one. If it has signalled a proxy, which is never the first, the ranks have had the signal too.

#![allow(unsafe_code)]

use std::collections::HashMap;
use std::time::Duration;

use nix::sys::signal::Signal;
use rankrun_protocol::{Instant, Pid};
use signal_hook::iterator::SignalsInfo;
use signal_hook::iterator::exfiltrator::WithRawSiginfo;

use crate::sys::signals::FORWARDED;

use crate::sys::proc::Status;

/// The same signal may come by way of the launcher or the keeper this long before Slurm's own.
const HEAD_START: Duration = Duration::from_millis(250);

pub struct SlurmSignals {
    signals: SignalsInfo<WithRawSiginfo>,
    /// When Slurm was last seen to send each signal's number.
    from_slurm: HashMap<i32, Instant>,
    held: Vec<(Instant, Signal)>,
}

impl SlurmSignals {
    /// `None` outside Slurm.
    pub fn watch() -> Option<Self> {
        std::env::var_os("SLURM_JOB_ID")?;
        let signals = SignalsInfo::new(FORWARDED.map(|signal| signal as i32)).ok()?;
        Some(Self { signals, from_slurm: HashMap::new(), held: Vec::new() })
    }

    /// Keeps a signal until it is clear whether the ranks need it from us.
    pub fn hold(&mut self, now: Instant, signal: Signal) {
        self.held.push((now, signal));
    }

    /// The held signals that the ranks have yet to get.
    pub fn take_due(&mut self, now: Instant) -> Vec<Signal> {
        for signal in self.signals.pending().filter(|signal| signal.si_code == libc::SI_USER) {
            // SAFETY: the kernel fills in the sender of a signal with that code.
            let sender = Pid::from_raw(unsafe { signal.si_pid() });
            if Status::of(sender).is_some_and(|status| status.name() == "slurmstepd") {
                self.from_slurm.insert(signal.si_signo, now);
            }
        }
        let due = self.held.extract_if(.., |(since, _)| *since + HEAD_START <= now);
        let unheard = |&(since, signal): &(Instant, Signal)| {
            self.from_slurm.get(&(signal as i32)).is_none_or(|&then| then + HEAD_START < since)
        };
        due.filter(unheard).map(|(_, signal)| signal).collect()
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        self.held.first().map(|&(since, _)| since + HEAD_START)
    }
}
