//! Says in what manner a rank failed, and groups the other ranks of a failed job by what became of them.

use std::collections::BTreeMap;

use rankrun_protocol::report::{Agent, Exit, Failure, FailureKind, Fate, Obstacle, Stage};
use rankrun_protocol::{Problem, Ranks, printed};

use super::failure::caught_signal;

/// How a rank failed. Its exit status alone can mislead, so its last output and its stack count too.
#[derive(Clone, Debug, PartialEq)]
pub enum Manner<'a> {
    Ended(Exit, Stage),
    /// The program called `MPI_Abort` with this code.
    Aborted(i32),
    /// The program crashed, and its own signal handler gave up.
    CaughtCrash {
        signal: i32,
        end: End,
    },
    /// The MPI library found a fatal error, and may have named the call.
    MpiError {
        call: Option<String>,
        end: End,
    },
    /// The program ended inside a wrapper that does not tell how.
    Vanished,
    BadPmi(&'a Problem),
    NotStarted(&'a Obstacle),
}

/// The way out that a handler took, with its code.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum End {
    Abort(i32),
    Exit(i32),
}

impl<'a> Manner<'a> {
    pub fn of(failure: &'a Failure) -> Self {
        let (end, plain) = match &failure.kind {
            FailureKind::Aborted { code, .. } => (End::Abort(*code), Self::Aborted(*code)),
            // MPICH does not tell the launcher of an abort on a communicator of one rank.
            &FailureKind::Ended { exit: Exit::Code(code), stage: Stage::Initialized } if failure.tells_of_abort() => {
                (End::Abort(code.into()), Self::Aborted(code.into()))
            }
            &FailureKind::Ended { exit: exit @ Exit::Code(code), stage } => {
                (End::Exit(code.into()), Self::Ended(exit, stage))
            }
            &FailureKind::Ended { exit, stage } => return Self::Ended(exit, stage),
            FailureKind::Vanished => return Self::Vanished,
            FailureKind::BadPmi(problem) => return Self::BadPmi(problem),
            FailureKind::NotStarted(obstacle) => return Self::NotStarted(obstacle),
        };
        let call = failure.failed_call();
        if let Some(signal) = caught_signal(failure) {
            Self::CaughtCrash { signal, end }
        } else if call.is_some() || printed::tells_of_open_mpi_error(&failure.last_output) {
            Self::MpiError { call, end }
        } else {
            plain
        }
    }
}

/// What became of a rank that is not to blame.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Ending {
    /// Its host was lost before it ended.
    Lost,
    NotStarted,
    Failed {
        exit: Exit,
        left_mpi_open: bool,
    },
    /// It exited with 0, and had not called `MPI_Finalize`.
    Exited {
        left_mpi_open: bool,
    },
    Finished,
    Stopped,
}

impl Ending {
    /// The endings that matter most to a reader have the lowest number.
    pub fn importance(self) -> u8 {
        match self {
            Self::Lost => 0,
            Self::NotStarted | Self::Failed { .. } => 1,
            Self::Exited { .. } | Self::Finished => 2,
            Self::Stopped => 3,
        }
    }

    /// `start_failed` says that the job ended because a rank could not be started.
    fn of(Fate { exit, stage, by }: Fate, start_failed: bool) -> Self {
        let left_mpi_open = stage == Stage::Initialized && exit.signal_behind().is_none();
        match (by, exit, stage) {
            (Agent::Rankrun, ..) => Self::Stopped,
            (_, Exit::Code(255), Stage::NoMpi) if start_failed => Self::NotStarted,
            (_, Exit::Code(0), Stage::Finalized) => Self::Finished,
            (_, Exit::Code(0), _) => Self::Exited { left_mpi_open },
            _ => Self::Failed { exit, left_mpi_open },
        }
    }
}

/// Groups all ranks but the `culprit`. `on_lost_hosts` may include ranks that had ended before.
pub fn of_others(
    ended: impl IntoIterator<Item = (Ranks, Fate)>,
    on_lost_hosts: Ranks,
    culprit: Option<&Failure>,
) -> BTreeMap<Ending, Ranks> {
    let start_failed = culprit.is_some_and(|failure| matches!(failure.kind, FailureKind::NotStarted(_)));
    let mut groups = BTreeMap::<_, Ranks>::new();
    for (ranks, fate) in ended {
        groups.entry(Ending::of(fate, start_failed)).or_default().merge(&ranks);
    }
    groups.insert(Ending::Lost, on_lost_hosts.without(&Ranks::union(groups.values())));
    let culprit = Ranks::from_iter(culprit.map(|failure| failure.process));
    groups.retain(|_, ranks| {
        *ranks = ranks.without(&culprit);
        !ranks.is_empty()
    });
    groups
}
