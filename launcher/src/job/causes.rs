//! Which of all that goes wrong is the job's one cause, and the exit status that follows from it.

use rankrun_pmi::Process;
use rankrun_protocol::Dialect;
use rankrun_protocol::memory::Peaks;
use rankrun_protocol::report::{Agent, Exit, Failure, FailureKind, Fate};

use super::event::{Cause, Ended};

/// The status of a failure that is no rank's own.
const ERROR: u8 = 255;
/// A wrapper's exit code that tells of one of these signals gets a full report, even if the program is no MPI rank.
const CRASHES: [i32; 6] = [libc::SIGSEGV, libc::SIGABRT, libc::SIGBUS, libc::SIGFPE, libc::SIGILL, libc::SIGKILL];

#[derive(Default)]
pub struct Causes {
    first: Option<Cause>,
    /// We have begun to kill the ranks, so later deaths say nothing about the cause.
    closed: bool,
    /// The first end other than exit 0 that was not our doing.
    first_bad_end: Option<(Process, Fate)>,
    /// The details of ends that have not ended the job.
    details: Vec<Failure>,
}

pub struct Conclusion {
    pub status: u8,
    pub cause: Option<Cause>,
    pub first_failure: Option<Box<Failure>>,
}

impl Causes {
    pub fn propose(&mut self, cause: Cause) {
        if !self.closed && self.first.as_ref().is_none_or(|first| outranks(&cause, first)) {
            self.first = Some(cause);
        }
    }

    /// Takes a cause that came about before those proposed so far, although its news is later.
    pub fn put_first(&mut self, cause: Cause) {
        if !self.closed
            && let Some(overtaker) = self.first.replace(cause)
        {
            self.propose(overtaker);
        }
    }

    pub fn close(&mut self) {
        self.closed = true;
    }

    /// Returns whether this end decides the status, should nothing end the job early.
    pub fn observe(&mut self, process: Process, fate: Fate) -> bool {
        let is_bad = fate.exit != Exit::Code(0) && fate.by != Agent::Rankrun;
        let is_first = is_bad && !self.closed && self.first_bad_end.is_none();
        if is_first {
            self.first_bad_end = Some((process, fate));
        }
        is_first
    }

    /// Details of a rank that has been blamed without them take the place of those that were made up.
    pub fn add_details(&mut self, details: Failure) {
        match &mut self.first {
            Some(Cause::Deserted { failure, .. }) if failure.process == details.process => *failure = details,
            _ => self.details.push(details),
        }
    }

    /// The end of a program under a wrapper is reported at once, but its true peak comes only with the wrapper's end.
    pub fn add_peaks(&mut self, peaks: &Peaks) {
        if let Some(Cause::Rank(failure)) = &mut self.first {
            failure.peak_memory = peaks.of(failure.process).unwrap_or(failure.peak_memory);
        }
    }

    pub fn details_of(&self, process: Process) -> Option<&Failure> {
        self.details.iter().rfind(|failure| failure.process == process)
    }

    /// The rank that is to blame so far, if one is.
    pub fn failure(&self) -> Option<&Failure> {
        self.first.as_ref()?.failure()
    }

    pub fn is_success(&self) -> bool {
        self.first.is_none() && self.first_bad_end.is_none()
    }

    pub fn conclude(&mut self, ended: &[Ended], dialect: Dialect) -> Conclusion {
        let cause = self.first.take().or_else(|| self.cause_in_hindsight());
        let of_first_bad_end = self.first_bad_end.map(|(_, fate)| status_of(fate.exit, dialect));
        let status = match &cause {
            None => of_first_bad_end.unwrap_or(0),
            Some(Cause::Signalled { killed_by_us: false, .. }) => of_first_bad_end.unwrap_or(ERROR),
            Some(Cause::TimedOut(_)) => dialect.status_after_timeout(),
            Some(Cause::Deadlock) => 1,
            Some(Cause::ReaderGone) => 128 + libc::SIGPIPE as u8,
            Some(cause) => cause.failure().map_or(ERROR, |failure| status_after(failure, ended, dialect)),
        };
        let first_failure = match (&cause, self.first_bad_end) {
            (None, Some((process, _))) => self.details_of(process).cloned().map(Box::new),
            _ => None,
        };
        Conclusion { status, cause, first_failure }
    }

    /// Some ends stop no other rank, and yet explain a job in which every rank has ended by itself.
    fn cause_in_hindsight(&self) -> Option<Cause> {
        let (process, Fate { exit, by, .. }) = self.first_bad_end?;
        let failure = match (exit, exit.signal_behind()) {
            (_, Some(signal)) if by == Agent::User => return Some(Cause::Signalled { signal, killed_by_us: false }),
            (Exit::Code(_), Some(signal)) if CRASHES.contains(&signal) => self.details_of(process),
            _ => self.details.iter().find(|failure| failure.lost_its_pmi_socket()),
        };
        failure.cloned().map(Cause::Rank)
    }
}

/// Whether `later` is the real cause, and `first` only a consequence whose report happened to arrive sooner.
fn outranks(later: &Cause, first: &Cause) -> bool {
    let is_crash = |failure: &Failure| matches!(failure.kind, FailureKind::Ended { exit: Exit::Signal { .. }, .. });
    let Some(first) = first.failure().filter(|first| !is_crash(first)) else { return false };
    match later.failure() {
        None => matches!(later, Cause::ProxyLost { .. }),
        // Newer MPICH carries on after its own abort, and may crash for that very reason.
        Some(later) if later.process == first.process => false,
        Some(later) => {
            let has_left = matches!(later.kind, FailureKind::Ended { .. } | FailureKind::Vanished);
            is_crash(later) || (has_left && later.failed_call().is_none() && first.failed_call().is_some())
        }
    }
}

fn status_after(failure: &Failure, ended: &[Ended], dialect: Dialect) -> u8 {
    match failure.kind {
        FailureKind::Ended { exit, .. } => {
            // Under a wrapper, `exit` is that of the MPI program. A wrapper that fails too has the last word.
            let fate = Ended::fate_of(ended, failure.process);
            let own = fate.filter(|fate| fate.by == Agent::Itself && fate.exit != Exit::Code(0));
            status_of(own.map_or(exit, |fate| fate.exit), dialect).max(1)
        }
        FailureKind::Vanished => 1,
        FailureKind::Aborted { code: 0, .. } => 0,
        // Only the lowest byte fits, and a multiple of 256 must not pass for success.
        FailureKind::Aborted { code, .. } => (code as u8).max(1),
        FailureKind::BadPmi(_) | FailureKind::NotStarted(_) => ERROR,
    }
}

fn status_of(exit: Exit, dialect: Dialect) -> u8 {
    match exit {
        Exit::Code(code) => code,
        Exit::Signal { number, core_dumped } => dialect.status_after_signal(number as u8, core_dumped),
    }
}

#[cfg(test)]
mod tests {
    use rankrun_pmi::Rank;
    use rankrun_protocol::report::Stage;

    use super::*;
    use crate::render::samples::{death, failure, signal};

    fn of_rank(rank: u32, mut failure: Failure) -> Cause {
        failure.process.rank = Rank(rank);
        Cause::Rank(failure)
    }

    #[test]
    fn a_victim_gives_way_to_the_death_that_it_overtook() {
        let abort = |output| of_rank(0, failure(FailureKind::Aborted { code: 1, message: String::new() }, output));
        let exit = |output| of_rank(1, death(Exit::Code(3), Stage::Initialized, output));
        let crash = |rank| of_rank(rank, death(signal(libc::SIGSEGV), Stage::Initialized, ""));
        let mpis_error = "Fatal error in internal_Init: Other MPI error";
        assert!(outranks(&exit(""), &abort(mpis_error)));
        assert!(outranks(&crash(1), &abort("")));
        assert!(!outranks(&exit(""), &abort("")));
        assert!(!outranks(&exit(mpis_error), &abort(mpis_error)));
        assert!(!outranks(&crash(0), &abort("")));
    }
}
