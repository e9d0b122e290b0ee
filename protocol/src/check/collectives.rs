//! A communicator's collectives, side by side for all its members.

use std::collections::{BTreeMap, BTreeSet};

use rankrun_pmi::Process;
use serde::{Deserialize, Serialize};

use super::{Arguments, CommunicatorId, Entry, Mistakes, Origin, SiteKey, hash, keep_lowest, merge_groups};
use crate::Ranks;

/// How many different calls are listed for one round.
const MOST_CALLS: usize = 24;

/// One rank's part in one communicator.
#[derive(Clone, Copy, Debug)]
pub struct Membership {
    pub id: CommunicatorId,
    pub origin: Origin<SiteKey>,
    pub member: u32,
    pub size: u32,
    pub now: Progress,
    /// As `now` was at the last round number. Running members are likely to have passed the same one last.
    pub mark: Progress,
    pub counts_collectives: bool,
    /// These are as in [`Seat`](super::Seat).
    pub counts_messages: bool,
    pub ended_at: Option<SiteKey>,
    pub is_final: bool,
    pub has_wildcard: bool,
}

impl Membership {
    /// As in [`Operation`](super::Operation).
    pub fn shift(&self, process: Process) -> i64 {
        i64::from(self.member) - i64::from(process.rank.0)
    }
}

/// One member's collectives on one communicator, up to some count.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Progress {
    pub count: u64,
    /// A hash of the calls, roots and operators, which is the same on every member.
    pub calls: u64,
    /// The same for the groups passed to `MPI_Comm_create`, which may rightly differ.
    pub groups: u64,
    /// Whether it has passed a group that it is not in.
    pub was_outsider: bool,
    pub data: Tally,
}

/// With every member counted, the sums are zero if each received the sizes and the types that it was sent.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Tally {
    pub bytes: u64,
    pub types: u64,
    /// These say that the sums may rightly be something else.
    pub has_unsized: bool,
    pub has_untyped: bool,
}

/// How far a communicator's members have come.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Standing {
    pub size: u32,
    /// How many members are counted here.
    pub members: u32,
    /// The fewest and the most collectives that any of them has begun.
    pub fewest: u64,
    pub most: u64,
    /// The fewest on a member that has freed the communicator or finalized.
    pub fewest_at_end: Option<u64>,
    /// `None` where members differ.
    calls: Option<u64>,
    groups: Option<u64>,
    has_outsiders: bool,
    data: Tally,
    weight: u64,
}

/// Collectives are numbered from one, on each communicator.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Page {
    /// The earliest `most` rounds that are on record, from `first` on.
    From { first: u64, most: u32 },
    /// These rounds. A member that has one no longer gives the calls that it made both before and after it.
    Around(BTreeSet<u64>),
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct History {
    pub rounds: BTreeMap<u64, Round>,
    /// How many rounds are kept.
    pub most: u32,
}

/// The members' collectives of one number. Ranks keep only some of their calls, so members may be missing.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Round {
    pub members: u32,
    pub calls: BTreeMap<Collective, Ranks>,
    /// Whether counts and groups are left out, because there were too many different calls to list.
    pub is_blurred: bool,
    /// [`Progress::calls`] before this round. `None` where members differ.
    pub calls_before: Option<u64>,
    pub data: Tally,
    /// For [`Page::Around`]: each of these members has made one of its calls in this round.
    pub candidates: BTreeMap<Vec<Collective>, Ranks>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Collective {
    /// Calls that match each other have the same.
    pub function: u16,
    pub site: SiteKey,
    pub arguments: Arguments<SiteKey>,
    /// Whether all that every member sends and receives must have one type signature.
    pub is_uniform: bool,
}

impl Tally {
    fn add(&mut self, other: Self) {
        self.bytes = self.bytes.wrapping_add(other.bytes);
        self.types = self.types.wrapping_add(other.types);
        self.has_unsized |= other.has_unsized;
        self.has_untyped |= other.has_untyped;
    }

    /// It means nothing unless every member is counted.
    pub fn proves_mismatch(&self) -> bool {
        !self.has_unsized && (self.bytes != 0 || (self.types != 0 && !self.has_untyped))
    }
}

impl Standing {
    pub(super) fn of(membership: &Membership, progress: Progress) -> Self {
        let Membership { id, member, size, .. } = *membership;
        // Round a ring of all members these factors cancel, so they weigh nothing if all have the same hash.
        let factor = hash((id, member)).wrapping_sub(hash((id, member.wrapping_add(1) % size.max(1))));
        let (Progress { count, calls, groups, data, .. }, has_ended) = (progress, membership.ended_at.is_some());
        Self {
            size,
            members: 1,
            fewest: count,
            most: count,
            fewest_at_end: has_ended.then_some(count),
            calls: Some(calls),
            groups: Some(groups),
            has_outsiders: progress.was_outsider,
            data,
            weight: factor.wrapping_mul(hash((count, calls, groups))).wrapping_add(data.bytes).wrapping_add(data.types),
        }
    }

    pub fn is_skipped(&self) -> bool {
        self.fewest_at_end.is_some_and(|count| count < self.most)
    }

    /// Whether some round is certainly wrong, even if none that is on record shows it.
    pub fn proves_mismatch(&self) -> bool {
        self.fewest == self.most && (self.calls.is_none() || (self.members == self.size && self.data.proves_mismatch()))
    }

    /// Whether the rounds are worth reading, although all members may be right.
    pub fn is_doubtful(&self) -> bool {
        let has_odd_sums = self.data.bytes != 0 || self.data.types != 0;
        let has_odd_groups = self.has_outsiders && self.groups.is_none();
        self.fewest == self.most
            && (self.calls.is_none() || has_odd_groups || (self.members == self.size && has_odd_sums))
    }
}

impl Entry<CommunicatorId> for Standing {
    fn merge(&mut self, other: Self) {
        self.members = self.members.saturating_add(other.members);
        self.fewest = self.fewest.min(other.fewest);
        self.most = self.most.max(other.most);
        self.fewest_at_end = self.fewest_at_end.into_iter().chain(other.fewest_at_end).min();
        self.calls = self.calls.filter(|_| self.calls == other.calls);
        self.groups = self.groups.filter(|_| self.groups == other.groups);
        self.has_outsiders |= other.has_outsiders;
        self.data.add(other.data);
        self.weight = self.weight.wrapping_add(other.weight);
    }

    fn weight(&self, _: &CommunicatorId) -> u64 {
        self.weight
    }

    fn settle(&self, _: &CommunicatorId, _: &mut Mistakes<SiteKey>) -> bool {
        self.members == self.size && self.fewest == self.most && !self.is_doubtful()
    }
}

impl History {
    pub(super) fn merge(&mut self, other: Self) {
        self.most = self.most.max(other.most);
        for (number, round) in other.rounds {
            self.rounds.entry(number).or_default().merge(round);
        }
        while self.rounds.len() > self.most as usize {
            self.rounds.pop_last();
        }
    }
}

impl Round {
    fn merge(&mut self, other: Self) {
        if other.members > 0 {
            let agree = self.members == 0 || self.calls_before == other.calls_before;
            self.calls_before = other.calls_before.filter(|_| agree);
        }
        self.members = self.members.saturating_add(other.members);
        self.data.add(other.data);
        merge_groups(&mut self.candidates, other.candidates);
        keep_lowest(&mut self.candidates, MOST_CALLS);
        merge_groups(&mut self.calls, other.calls);
        self.is_blurred |= other.is_blurred || self.calls.len() > MOST_CALLS;
        if self.is_blurred {
            let calls = std::mem::take(&mut self.calls);
            merge_groups(&mut self.calls, calls.into_iter().map(|(call, ranks)| (call.blurred(), ranks)));
            keep_lowest(&mut self.calls, MOST_CALLS);
        }
    }
}

impl Collective {
    /// Without what may differ between the calls of one site, or between members that are all right.
    pub fn blurred(mut self) -> Self {
        self.arguments.group = self.arguments.group.map(|group| super::PassedGroup { hash: 0, size: 0, ..group });
        for data in [&mut self.arguments.sent, &mut self.arguments.received].into_iter().flatten() {
            (data.count, data.bytes) = (None, None);
        }
        self
    }
}
