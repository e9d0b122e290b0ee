//! Notices that ranks have waited long for the others at the job's end, so that the launcher can ask why.
//!
//! Newer MPICH waits in a PMI barrier, which the proxy sees. Older MPICH spins, and `libpmix` hides Open MPI's fence
//! until all of a node's ranks are in it. For those, the reader probes each rank's stack for `MPI_Finalize`.

use std::time::Duration;

use rankrun_protocol::message::LONG_WAIT;
use rankrun_protocol::report::Stage;
use rankrun_protocol::{Instant, Pid};

use super::reader::{Reader, Work};
use crate::ranks::{LocalRank, Ranks};

/// The time between checks on a silent node, and on one whose ranks keep printing.
const WHEN_SILENT: Duration = Duration::from_secs(5);
const AT_MOST: Duration = Duration::from_secs(60);

pub struct LongWait {
    may_probe: bool,
    /// When PMI will have been quiet for [`LONG_WAIT`].
    quiet_at: Option<Instant>,
    state: State,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    /// No rank is between `MPI_Init` and `MPI_Finalize`, or a long wait has been reported.
    Off,
    /// Output puts the check off, since ranks that are stuck seldom print, but not past the `latest`.
    Scheduled {
        due: Instant,
        latest: Instant,
    },
    Probing,
    /// If this process has not finished by then, it has waited long.
    Found {
        pid: Pid,
        due: Instant,
    },
}

impl State {
    fn after(last: Instant) -> Self {
        Self::Scheduled { due: last + WHEN_SILENT, latest: last + AT_MOST }
    }
}

impl LongWait {
    pub fn new(may_probe: bool) -> Self {
        Self { may_probe, quiet_at: None, state: State::Off }
    }

    pub fn handle_init(&mut self, rank_started: Instant) {
        if self.state == State::Off {
            self.state = State::after(rank_started);
        }
    }

    pub fn handle_pmi_traffic(&mut self, now: Instant) {
        self.quiet_at = Some(now + LONG_WAIT);
    }

    pub fn handle_output(&mut self, now: Instant) {
        if let State::Scheduled { due, latest } = &mut self.state {
            *due = (now + WHEN_SILENT).clamp(*due, *latest);
        }
    }

    /// Takes the reader's answer.
    pub fn handle_probe(&mut self, found: Option<Pid>, now: Instant) {
        self.state = found.map_or(State::after(now), |pid| State::Found { pid, due: now + LONG_WAIT });
    }

    pub fn deadline(&self) -> Option<Instant> {
        let check = match self.state {
            State::Scheduled { due, .. } | State::Found { due, .. } => Some(due),
            State::Off | State::Probing => None,
        };
        check.into_iter().chain(self.quiet_at).min()
    }

    /// Returns true when there is a long wait to report.
    pub fn advance(&mut self, ranks: &Ranks, in_barrier: impl Fn() -> bool, reader: &mut Reader, now: Instant) -> bool {
        let is_in_barrier = self.quiet_at.take_if(|at| *at <= now).is_some() && in_barrier();
        match self.state {
            State::Found { pid, due } if due <= now && in_mpi(ranks).any(|rank| rank.pid() == Some(pid)) => {
                self.state = State::Off;
                return true;
            }
            State::Found { due, .. } | State::Scheduled { due, .. } if due <= now => self.check(ranks, reader, now),
            _ => {}
        }
        is_in_barrier
    }

    fn check(&mut self, ranks: &Ranks, reader: &mut Reader, now: Instant) {
        // In some libraries `MPI_Finalize` waits for nobody, and then the ranks that are left behind count.
        let is_left_behind =
            |rank: &&LocalRank| ranks.world(rank.process.world).is_some_and(|it| !it.departed.is_empty());
        let left_behind = in_mpi(ranks).find(is_left_behind).and_then(LocalRank::pid);
        let pids: Vec<_> = in_mpi(ranks).filter_map(LocalRank::pid).collect();
        if pids.is_empty() {
            self.state = State::Off;
        } else if left_behind.is_some() || !self.may_probe {
            self.handle_probe(left_behind, now);
        } else {
            reader.submit(Work::FindFinalizing(pids));
            self.state = State::Probing;
        }
    }
}

fn in_mpi(ranks: &Ranks) -> impl Iterator<Item = &LocalRank> {
    ranks.iter().map(|(_, rank)| rank).filter(|rank| rank.is_running() && rank.stage == Stage::Initialized)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn output_puts_a_check_off_but_not_for_ever() {
        let due_after_output_at = |second| {
            let mut long_wait = LongWait::new(true);
            long_wait.handle_init(Instant::ZERO);
            long_wait.handle_output(Instant::from_secs(second));
            long_wait.deadline()
        };
        assert_eq!([0, 4, 58].map(due_after_output_at), [5, 9, 60].map(|second| Some(Instant::from_secs(second))));
    }
}
