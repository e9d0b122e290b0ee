//! The ways in which a client can break the protocol or pass one of its limits.

use std::fmt;

use crate::wire::Malformed;

/// Barriers that one world may have open on a node. Only PMI-1.2 can have more than one.
pub(super) const MAX_BARRIERS: usize = 4096;
/// The memory that one rank's puts may take.
pub(super) const MAX_STORED_BY_RANK: usize = 32 << 20;
/// The memory that the puts of all of a world's ranks on a node may take.
pub(super) const MAX_STORED_BY_WORLD: usize = 1 << 30;
/// How much of a bad message is shown.
const QUOTED: usize = 80;

/// It displays as the rest of a sentence that starts with the rank, such as "sent an unknown PMI command".
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Fault {
    kind: FaultKind,
    /// The start of the request, with one byte more than is shown if there is more.
    request: Vec<u8>,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub(super) enum FaultKind {
    #[error("sent {0}")]
    Malformed(#[from] Malformed),
    #[error("started a second MPI program, which took over its PMI socket")]
    SecondProcess,
    #[error("connected to the PMI port without naming a rank of this node")]
    UnknownRank,
    #[error("entered a barrier that it is in already or is no member of")]
    NotAwaited,
    #[error("opened more than {MAX_BARRIERS} barriers at once")]
    TooManyBarriers,
    #[error("stored more than PMI allows ({} MB a rank, {} MB a node)", MAX_STORED_BY_RANK >> 20, MAX_STORED_BY_WORLD >> 20)]
    Flood,
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.kind == FaultKind::SecondProcess {
            return self.kind.fmt(f);
        }
        let (shown, rest) = self.request.split_at(self.request.len().min(QUOTED));
        write!(f, "{}: \"{}\"{}", self.kind, shown.escape_ascii(), if rest.is_empty() { "" } else { "..." })
    }
}

impl Fault {
    pub(super) fn new(kind: FaultKind, request: &[u8]) -> Self {
        let kind = if kind == FaultKind::Malformed(Malformed::SecondInit) { FaultKind::SecondProcess } else { kind };
        Self { kind, request: request[..request.len().min(QUOTED + 1)].to_vec() }
    }

    pub fn remedy(&self) -> &'static str {
        match self.kind {
            FaultKind::Malformed(Malformed::LongSpawn) => "Pass the spawned program less, or pass it in a file.",
            FaultKind::Malformed(_) => {
                "Only the MPI library may write to the descriptor in PMI_FD. Look for a write to a wrong or closed descriptor."
            }
            FaultKind::SecondProcess => {
                "Start that program through mpiexec, or with the PMI_ and PMIX_ variables removed from its environment.\n\
                 If it was meant to follow the first, that one must call MPI_Finalize."
            }
            FaultKind::UnknownRank => "Leave PMI_ID and PMI_PORT as they were set.",
            FaultKind::NotAwaited => "List the caller in the group, and give barriers that overlap different tags.",
            FaultKind::TooManyBarriers => "Wait for some barriers to end before entering more.",
            FaultKind::Flood => "PMI is for addresses. Look for a loop of puts, and send bulk data through MPI.",
        }
    }
}
