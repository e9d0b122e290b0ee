//! Which of all that goes wrong is the job's one cause, and the exit status that follows from it.

use std::time::Duration;

use bytes::Bytes;
use rankrun_pmi::{NodeSet, Process};
use rankrun_protocol::query::Query;
use rankrun_protocol::report::{Agent, Exit, Failure, FailureKind, Fate, RankStatus, Stage};
use rankrun_protocol::{Instant, Pid};

use super::Job;
use super::event::{Cause, Event};
use super::queries::Asker;

/// A victim's abort can overtake the crash behind it, so within this a signal outranks it.
const OVERTAKING: Duration = Duration::from_millis(100);
const ERROR: u8 = 255;
/// The signals whose number in a wrapper's exit code is worth a report, even from a program that
/// is no MPI rank.
const CRASHES: [i32; 6] = [libc::SIGSEGV, libc::SIGABRT, libc::SIGBUS, libc::SIGFPE, libc::SIGILL, libc::SIGKILL];

#[derive(Default)]
pub struct Causes {
    first: Option<Cause>,
    /// The clean-up has begun, so deaths are no longer evidence.
    closed: bool,
    /// The first end other than exit 0 that was not our doing.
    first_bad_end: Option<(Exit, Agent)>,
    /// Ends that are no cause unless others turn out to wait for that rank.
    lesser: Vec<Failure>,
}

/// How long others may go on in MPI after a rank has left unfinalized. Correct programs may never
/// send `finalize`, but none leaves before `MPI_Init`, where MPICH 5 waits with no barrier to show it.
pub fn grace(fate: Fate) -> Duration {
    Duration::from_secs(if fate.stage == Stage::Silent { 2 } else { 5 })
}

impl Causes {
    pub fn propose(&mut self, cause: Cause) {
        if !self.closed && self.first.as_ref().is_none_or(|first| outranks(&cause, first)) {
            self.first = Some(cause);
        }
    }

    pub fn close(&mut self) {
        self.closed = true;
    }

    pub fn observe(&mut self, Fate { exit, by, .. }: Fate) {
        if exit != Exit::Code(0) && by != Agent::Rankrun && !self.closed {
            self.first_bad_end.get_or_insert((exit, by));
        }
    }

    pub fn is_success(&self) -> bool {
        self.first.is_none() && self.first_bad_end.is_none()
    }

    pub fn conclude(&mut self) -> (u8, Option<Cause>) {
        let cause = self.first.take().or_else(|| match self.first_bad_end? {
            (Exit::Signal { number, .. }, Agent::User) => {
                Some(Cause::Signalled { signal: number, killed_by_us: false })
            }
            (exit @ Exit::Code(code), _) if CRASHES.contains(&(i32::from(code) - 128)) => {
                let ended_so =
                    |failure: &&Failure| matches!(failure.kind, FailureKind::Ended { exit: e, .. } if e == exit);
                self.lesser.iter().find(ended_so).cloned().map(Cause::Rank)
            }
            // Ranks that are all cut off from us wait for nobody.
            _ => self.lesser.iter().find(|failure| failure.lost_its_pmi_socket()).cloned().map(Cause::Rank),
        });
        let of_ranks = self.first_bad_end.map(|(exit, _)| status_of(exit));
        let status = match &cause {
            None => of_ranks.unwrap_or(0),
            Some(Cause::Signalled { killed_by_us: false, .. }) => of_ranks.unwrap_or(ERROR),
            Some(Cause::ReaderGone) => 128 + libc::SIGPIPE as u8,
            Some(cause) => match cause.failure().map(|failure| &failure.kind) {
                Some(&FailureKind::Ended { exit, .. }) => status_of(exit).max(1),
                Some(&FailureKind::Aborted { code, .. }) => code as u8,
                _ => ERROR,
            },
        };
        (status, cause)
    }
}

/// Whether `first` may be a mere victim of `later`, whose news it overtook.
fn outranks(later: &Cause, first: &Cause) -> bool {
    let is_crash = |failure: &Failure| matches!(failure.kind, FailureKind::Ended { exit: Exit::Signal { .. }, .. });
    let Some(first) = first.failure().filter(|first| !is_crash(first)) else { return false };
    match later.failure() {
        None => matches!(later, Cause::ProxyLost { .. }),
        // Newer MPICH carries on after its own abort, and may crash for that very reason.
        Some(later) if later.process == first.process => false,
        Some(later) => {
            let left = matches!(later.kind, FailureKind::Ended { .. }) && later.failed_call().is_none();
            is_crash(later) || (left && first.failed_call().is_some())
        }
    }
}

/// As under Hydra: the signal's own number, plus 128 only if it dumped core.
fn status_of(exit: Exit) -> u8 {
    match exit {
        Exit::Code(code) => code,
        Exit::Signal { number, core_dumped } => number as u8 | if core_dumped { 128 } else { 0 },
    }
}

impl Job {
    pub(super) fn handle_failure(&mut self, now: Instant, failure: Failure) {
        let (exit, stage) = match failure.kind {
            FailureKind::Ended { exit, stage } => (exit, stage),
            FailureKind::Aborted { .. } => return self.fail_after(now + OVERTAKING, Cause::Rank(failure)),
            _ => return self.fail(Cause::Rank(failure)),
        };
        self.causes.observe(Fate { exit, stage, by: Agent::Itself });
        match exit {
            Exit::Code(code) if code == 0 || stage != Stage::Initialized => self.causes.lesser.push(failure),
            _ if !self.settings.auto_cleanup && self.is_running() => {
                self.causes.lesser.push(failure.clone());
                self.emit(Event::Survived(failure));
            }
            Exit::Code(_) => self.fail_after(now + OVERTAKING, Cause::Rank(failure)),
            Exit::Signal { .. } => self.fail(Cause::Rank(failure)),
        }
    }

    /// `departed` has ended, and others cannot go on without it.
    pub(super) fn handle_desertion(&mut self, now: Instant, departed: Process, waiting: Option<Process>) {
        let ended =
            self.ended.iter().find(|ended| ended.world == departed.world && ended.ranks.contains(departed.rank));
        let Some(&Fate { exit, stage, by }) = ended.map(|ended| &ended.fate) else { return };
        if by == Agent::User && exit != Exit::Code(0) {
            return self.kill();
        }
        // Only the first few ends come with details, and those that look healthy with none.
        let failure = self.causes.lesser.iter().find(|failure| failure.process == departed).cloned();
        let kind = FailureKind::Ended { exit, stage };
        let failure = failure.unwrap_or(Failure {
            process: departed,
            pid: Pid::from_raw(0),
            after: now.since_start(),
            kind,
            last_output: Bytes::new(),
            out_of_memory: None,
            host: Box::default(),
            backtrace: None,
        });
        self.fail_after(now + OVERTAKING, Cause::Deserted { failure, waiting });
    }

    /// Looks in every world, since parents and children wait for each other as a world's ranks do.
    pub(super) fn look_for_deserted(&mut self, now: Instant, deserter: Process) {
        let mut nodes = NodeSet::new();
        for (world, spec) in self.worlds.iter().zip(&self.layout.worlds) {
            nodes.merge(&spec.placement.nodes_of(&world.running));
        }
        if !nodes.is_empty() {
            self.ask_for(now, Asker::Desertion(deserter), Query::Status, nodes, Duration::from_secs(5));
        }
    }

    pub(super) fn judge_desertion(&mut self, now: Instant, deserter: Process, statuses: &[RankStatus]) {
        let others = || statuses.iter().filter(|other| other.exit.is_none());
        if others().any(|other| other.stage == Stage::Initialized) && !self.signals.asked_to_end() {
            self.handle_desertion(now, deserter, None);
        } else if others().any(|other| other.stage == Stage::Silent) {
            // They may yet reach MPI_Init. The longer they have not, the less likely that is.
            self.worlds[deserter.world.0 as usize].deserter =
                Some((deserter, now + now.since_start().min(Duration::from_secs(600))));
        }
    }
}

#[cfg(test)]
mod tests {
    use rankrun_pmi::Rank;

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
