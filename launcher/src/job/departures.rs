//! Finds out whether the job waits for a rank that has left.
//!
//! A rank that ends without `MPI_Finalize` has not always failed: newer MPICH tells us of that call only from an exit
//! handler, and a program may leave after a checkpoint. So its departure ends the job only on evidence that others
//! wait for it. A PMI barrier is such evidence, and proxies report it unasked. For a wait inside the MPI library, this
//! state machine has the stacks of the remaining ranks sampled, ever more seldom.

use std::collections::BTreeMap;
use std::time::Duration;

use rankrun_pmi::{Process, WorldId};
use rankrun_protocol::message::Milestone;
use rankrun_protocol::report::{Exit, Fate, RankStatus, Stage};
use rankrun_protocol::{Instant, Ranks};

use crate::analysis::waits::Waits;

/// The shortest and the longest time between two checks. Most jobs are over before the first.
const MIN_INTERVAL: Duration = Duration::from_secs(1);
const MAX_INTERVAL: Duration = Duration::from_secs(60);
/// So many checks in a row must find every rank waiting, with no output in between.
const CONFIRMATIONS: u32 = 3;

/// A rank that has ended, or whose MPI program has.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Departure {
    pub process: Process,
    pub fate: Fate,
}

#[derive(Debug, PartialEq)]
pub enum Finding {
    /// The job cannot go on without `departure`. `waiting` is a rank that was seen to wait.
    Deserted { departure: Departure, waiting: Option<Process> },
    /// The stacks that would show whether others wait for this rank cannot be read. This comes once.
    Unverifiable(Departure),
}

/// A check has two steps. When [`begin_check`](Self::begin_check) returns true, ask for the ranks' statuses. If
/// [`handle_statuses`](Self::handle_statuses) returns true, sample their stacks for [`handle_waits`](Self::handle_waits).
#[derive(Default)]
pub struct Departures {
    /// For each world, the departure that others are most likely to wait for.
    suspects: BTreeMap<WorldId, Departure>,
    has_mpi: bool,
    /// Some rank has begun a second MPI program, for which even a rank that finalized the first is needed.
    has_second_program: bool,
    check: Check,
    /// When the present series of checks began.
    since: Instant,
    confirmations: u32,
    has_warned: bool,
}

#[derive(Default)]
enum Check {
    #[default]
    Idle,
    Due(Instant),
    AwaitingStatuses,
    /// With the ranks that are between `MPI_Init` and `MPI_Finalize`.
    AwaitingStacks(Ranks),
}

impl Departure {
    fn is_unfinalized(&self) -> bool {
        self.fate.stage != Stage::Finalized
    }

    fn weight(&self) -> (bool, bool) {
        (self.is_unfinalized(), self.fate.exit != Exit::Code(0))
    }
}

impl Departures {
    pub fn handle_departure(&mut self, now: Instant, departure: Departure) {
        let suspect = self.suspects.entry(departure.process.world).or_insert(departure);
        if departure.weight() > suspect.weight() {
            *suspect = departure;
        }
        self.restart(now);
    }

    /// All ranks of `world` have ended. Parents wait for their children too, so one unfinalized departure is kept.
    pub fn handle_world_ended(&mut self, world: WorldId) {
        let Some(departure) = self.suspects.remove(&world) else { return };
        if departure.is_unfinalized() && !self.suspects.values().any(Departure::is_unfinalized) {
            self.suspects.insert(world, departure);
        }
    }

    pub fn handle_milestone(&mut self, now: Instant, milestone: Milestone) {
        match milestone {
            Milestone::Initialized => self.has_mpi = true,
            Milestone::SecondProgram => self.has_second_program = true,
            _ => return,
        }
        self.restart(now);
    }

    /// Output shows that the job is alive, and the time that it was suspended shows nothing.
    pub fn forget_confirmations(&mut self) {
        self.confirmations = 0;
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        if let Check::Due(at) = self.check { Some(at) } else { None }
    }

    pub fn begin_check(&mut self, now: Instant) -> bool {
        let is_due = self.next_deadline().is_some_and(|at| at <= now);
        if is_due {
            self.check = Check::AwaitingStatuses;
        }
        is_due
    }

    /// Returns whether any rank could be waiting in MPI.
    pub fn handle_statuses(&mut self, now: Instant, statuses: &[RankStatus]) -> bool {
        let in_mpi = statuses.iter().filter(|status| status.exit.is_none() && status.stage == Stage::Initialized);
        let in_mpi: Ranks = in_mpi.map(|status| status.process).collect();
        if in_mpi.is_empty() {
            self.confirmations = 0;
            self.schedule(now);
            return false;
        }
        self.check = Check::AwaitingStacks(in_mpi);
        true
    }

    pub fn handle_waits(&mut self, now: Instant, waits: &Waits) -> Option<Finding> {
        let Check::AwaitingStacks(in_mpi) = std::mem::take(&mut self.check) else { return None };
        let finding = self.judge(&in_mpi, waits);
        self.schedule(now);
        finding
    }

    fn judge(&mut self, in_mpi: &Ranks, waits: &Waits) -> Option<Finding> {
        let first_of = |ranks: &Ranks, world| ranks.iter().find(|it| it.world == world && in_mpi.contains(*it));
        for (&world, &departure) in &self.suspects {
            // `MPI_Init` needs every rank of its world.
            if (departure.fate.stage == Stage::NoMpi || self.has_second_program)
                && let Some(waiting) = first_of(&waits.in_init, world)
            {
                return Some(Finding::Deserted { departure, waiting: Some(waiting) });
            }
            // Without stacks, we still know that one rank has called `MPI_Init` and another never will.
            if departure.fate.stage == Stage::NoMpi && first_of(&waits.hidden, world).is_some() {
                return Some(Finding::Deserted { departure, waiting: None });
            }
        }
        let departure = *self.suspects.values().find(|departure| departure.is_unfinalized())?;
        // While any rank is at work, those that wait may be waiting for that one.
        let waiting = waits.waiting.iter().next().filter(|_| waits.working.is_empty() && waits.hidden.is_empty());
        self.confirmations = if waiting.is_some() { self.confirmations + 1 } else { 0 };
        if self.confirmations >= CONFIRMATIONS {
            return Some(Finding::Deserted { departure, waiting });
        }
        if !self.has_warned && waits.hidden.iter().any(|process| in_mpi.contains(process)) {
            self.has_warned = true;
            return Some(Finding::Unverifiable(departure));
        }
        None
    }

    /// Something has changed, so the next check comes soon.
    fn restart(&mut self, now: Instant) {
        let is_suspect = |departure: &Departure| departure.is_unfinalized() || self.has_second_program;
        if !self.has_mpi || !self.suspects.values().any(is_suspect) {
            return;
        }
        self.since = now;
        match self.check {
            Check::Idle => self.check = Check::Due(now + MIN_INTERVAL),
            Check::Due(at) => self.check = Check::Due(at.min(now + MIN_INTERVAL)),
            Check::AwaitingStatuses | Check::AwaitingStacks(_) => {}
        }
    }

    fn schedule(&mut self, now: Instant) {
        let interval = if self.confirmations > 0 { MIN_INTERVAL } else { (now - self.since) / 4 };
        self.check = Check::Due(now + interval.clamp(MIN_INTERVAL, MAX_INTERVAL));
    }
}

#[cfg(test)]
mod tests {
    use rankrun_pmi::Rank;
    use rankrun_protocol::Pid;
    use rankrun_protocol::report::Agent;

    use super::*;

    const SURVIVOR: Process = Process { world: WorldId(0), rank: Rank(0) };

    fn after_departure(stage: Stage) -> (Departures, Departure) {
        let fate = Fate { exit: Exit::Code(0), stage, by: Agent::Itself };
        let departure = Departure { process: Process { rank: Rank(1), ..SURVIVOR }, fate };
        let mut departures = Departures::default();
        departures.handle_departure(Instant::ZERO, departure);
        assert_eq!(departures.next_deadline(), None, "a job without MPI is never checked");
        departures.handle_milestone(Instant::ZERO, Milestone::Initialized);
        (departures, departure)
    }

    /// Runs the next check, in which `place` picks the set that the survivor is found in.
    fn check(departures: &mut Departures, place: fn(&mut Waits) -> &mut Ranks) -> Option<Finding> {
        let now = departures.next_deadline().unwrap();
        let status = RankStatus {
            process: SURVIVOR,
            pid: Pid::from_raw(1),
            stage: Stage::Initialized,
            in_barrier: false,
            exit: None,
            state: 'R',
            cpu: Duration::ZERO,
            resident_bytes: 0,
        };
        assert!(departures.begin_check(now) && departures.handle_statuses(now, &[status]));
        let mut waits = Waits::default();
        place(&mut waits).insert(SURVIVOR);
        departures.handle_waits(now, &waits)
    }

    #[test]
    fn only_an_unbroken_wait_ends_the_job() {
        let (mut departures, departure) = after_departure(Stage::Initialized);
        for _ in 0..100 {
            assert_eq!(check(&mut departures, |waits| &mut waits.waiting), None);
            assert_eq!(check(&mut departures, |waits| &mut waits.waiting), None);
            assert_eq!(check(&mut departures, |waits| &mut waits.working), None);
        }
        let findings = [(); 3].map(|()| check(&mut departures, |waits| &mut waits.waiting));
        assert_eq!(findings, [None, None, Some(Finding::Deserted { departure, waiting: Some(SURVIVOR) })]);
    }

    #[test]
    fn hidden_stacks_end_the_job_only_if_the_rank_never_called_mpi_init() {
        let (mut departures, departure) = after_departure(Stage::Initialized);
        let findings = [(); 2].map(|()| check(&mut departures, |waits| &mut waits.hidden));
        assert_eq!(findings, [Some(Finding::Unverifiable(departure)), None]);
        let (mut departures, departure) = after_departure(Stage::NoMpi);
        let finding = check(&mut departures, |waits| &mut waits.hidden);
        assert_eq!(finding, Some(Finding::Deserted { departure, waiting: None }));
    }

    #[test]
    fn a_rank_that_finalized_is_missed_only_by_a_second_program() {
        let (mut departures, departure) = after_departure(Stage::Finalized);
        assert_eq!(departures.next_deadline(), None);
        departures.handle_milestone(Instant::ZERO, Milestone::SecondProgram);
        let finding = check(&mut departures, |waits| &mut waits.in_init);
        assert_eq!(finding, Some(Finding::Deserted { departure, waiting: Some(SURVIVOR) }));
    }
}
