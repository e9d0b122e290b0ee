//! What ranks wait for: their operations now, and a sample of those that they have had.
//!
//! Members and peers are given relative to the rank itself, so that the ranks of a regular pattern are listed once.

use std::collections::BTreeMap;

use rankrun_pmi::Process;
use serde::{Deserialize, Serialize};

use super::{CommunicatorId, Origin, SiteKey, merge_groups};
use crate::Ranks;

/// A send, receive or collective that a rank has begun and not completed.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Operation {
    pub awaited: Option<Awaited>,
    /// The call that began it.
    pub site: SiteKey,
    pub action: Action,
    pub communicator: CommunicatorId,
    pub origin: Origin<SiteKey>,
    /// The rank's member number, less its rank in its world.
    pub shift: i64,
}

/// A `None` as the source or the tag is a wildcard.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Action {
    /// `later` counts the messages that the rank has sent on the same channel since, if their order is known.
    Send {
        to: Peer,
        tag: i32,
        later: Option<u64>,
    },
    /// `earlier` counts the rank's pending receives with the same source and tag that come first.
    Receive {
        from: Option<Peer>,
        tag: Option<i32>,
        earlier: u32,
    },
    Probe {
        from: Option<Peer>,
        tag: Option<i32>,
    },
    Collective {
        number: u64,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Peer {
    /// Member zero, to which many programs have all others talk.
    First,
    /// Its member number, less the rank's own.
    At(i64),
}

/// How a thread waits for an operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Awaited {
    /// Such as an `MPI_Wait`, or the operation's own call.
    pub site: SiteKey,
    /// Numbers the rank's waiting threads.
    pub thread: u32,
    /// Whether the thread goes on once any one of its operations completes.
    pub is_one_of_many: bool,
}

/// Which processes a communicator's members are. Members that have not been heard are missing.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Members {
    pub size: u32,
    pub seats: BTreeMap<Seat, Ranks>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Seat {
    /// As in [`Operation`].
    pub shift: i64,
    /// How many collectives it has begun, unless that is in doubt.
    pub collectives: Option<u64>,
    pub counts_messages: bool,
    /// The call with which it freed the communicator, or finalized.
    pub ended_at: Option<SiteKey>,
    pub is_final: bool,
    /// Whether a receive of its with a wildcard is pending, or a probe has taken a message that it has yet to receive.
    pub has_wildcard: bool,
}

/// Each step says which message or collective it is about, so a cycle among the sampled steps is a cycle in the whole
/// run. A sample can hide a deadlock, and never invent one.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Trace {
    /// Each with the rank's shift in it.
    pub communicators: Vec<(CommunicatorId, Origin<SiteKey>, i64)>,
    pub sites: Vec<SiteKey>,
    pub steps: Vec<Step>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Step {
    pub kind: StepKind,
    /// Whether the rank has begun the operation here, and whether it has then waited for it to complete.
    pub begins: bool,
    pub ends: bool,
    /// Indices into the trace's lists.
    pub communicator: u16,
    pub site: u16,
    /// Among the channel's messages, or the communicator's collectives.
    pub number: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum StepKind {
    Send(Peer, i32),
    Receive(Peer, i32),
    Collective,
}

impl Peer {
    pub fn new(peer: u32, own: u32) -> Self {
        if peer == 0 { Self::First } else { Self::At(i64::from(peer) - i64::from(own)) }
    }

    pub fn member(self, own: u32) -> u32 {
        match self {
            Self::First => 0,
            Self::At(offset) => i64::from(own).wrapping_add(offset) as u32,
        }
    }
}

impl Operation {
    /// The member number of one of the ranks that have this operation.
    pub fn member(&self, process: Process) -> u32 {
        member(process, self.shift)
    }
}

impl Trace {
    /// The communicator of the step, and the member number in it of one of the ranks that have this trace.
    pub fn seat(&self, step: &Step, process: Process) -> Option<(CommunicatorId, Origin<SiteKey>, u32)> {
        let &(id, origin, shift) = self.communicators.get(usize::from(step.communicator))?;
        Some((id, origin, member(process, shift)))
    }
}

impl Members {
    /// By member number.
    pub fn table(&self) -> BTreeMap<u32, (Process, Seat)> {
        let of_seat = |(&seat, ranks): (&Seat, &Ranks)| {
            Vec::from_iter(ranks.iter().map(|it| (member(it, seat.shift), (it, seat))))
        };
        self.seats.iter().flat_map(of_seat).collect()
    }

    pub fn ranks_where(&self, is_wanted: impl Fn(&Seat) -> bool) -> Ranks {
        Ranks::union(self.seats.iter().filter(|(seat, _)| is_wanted(seat)).map(|(_, ranks)| ranks))
    }

    pub(super) fn merge(&mut self, other: Self) {
        self.size = self.size.max(other.size);
        merge_groups(&mut self.seats, other.seats);
    }
}

fn member(process: Process, shift: i64) -> u32 {
    i64::from(process.rank.0).wrapping_add(shift) as u32
}
