//! From operations, whose peers are members of communicators, to calls whose peers are ranks.

use std::collections::BTreeMap;

use rankrun_pmi::Process;
use rankrun_protocol::Ranks;
use rankrun_protocol::check::{Action, Arguments, CommunicatorId, Direction, Involved, Members, Operation, Peer};
use rankrun_protocol::check::{Question, Seat, SiteKey, Tag, fold};

use super::inquiry::Nodes;

/// Up to this many sends and receives are listed rank by rank, which shows who waits for whom.
pub const MOST_SINGLE: usize = 8;
pub const MOST_PENDING: usize = 200;

/// The members of some communicators.
pub struct Tables(pub BTreeMap<CommunicatorId, Table>);

pub struct Table {
    pub members: Members,
    pub seats: BTreeMap<u32, (Process, Seat)>,
}

impl Tables {
    pub async fn ask(nodes: &Nodes, ids: impl Iterator<Item = CommunicatorId>) -> Self {
        let ids: std::collections::BTreeSet<_> = ids.collect();
        let all = if ids.is_empty() { BTreeMap::new() } else { nodes.ask(Question::Members(ids)).await.members };
        Self(all.into_iter().map(|(id, members)| (id, Table { seats: members.table(), members })).collect())
    }

    pub fn seat(&self, id: CommunicatorId, member: u32) -> Option<(Process, Seat)> {
        self.0.get(&id)?.seats.get(&member).copied()
    }

    /// Calls that are waited for come first, and among those the sends and receives.
    pub fn calls(&self, operations: Vec<(&Operation, Ranks)>) -> Vec<Involved<SiteKey>> {
        let is_collective = |operation: &Operation| matches!(operation.action, Action::Collective { .. });
        let (collectives, messages): (Vec<_>, Vec<_>) = operations.into_iter().partition(|(it, _)| is_collective(it));
        let mut calls = if messages.iter().map(|(_, ranks)| ranks.len()).sum::<usize>() > MOST_SINGLE {
            fold(messages.into_iter().map(|(operation, ranks)| self.call(operation, ranks)))
        } else {
            let singly = |(operation, ranks): &(&Operation, Ranks)| {
                Vec::from_iter(ranks.iter().map(|rank| self.call(operation, [rank].into_iter().collect())))
            };
            messages.iter().flat_map(singly).collect()
        };
        calls.extend(fold(collectives.into_iter().map(|(operation, ranks)| self.call(operation, ranks))));
        calls.sort_by_key(|it| {
            (it.arguments.awaited_in.is_none(), it.arguments.direction.is_none(), it.ranks.iter().next())
        });
        calls
    }

    fn call(&self, operation: &Operation, ranks: Ranks) -> Involved<SiteKey> {
        let id = operation.communicator;
        let peers_at = |peer: Peer| {
            ranks.iter().filter_map(|rank| Some(self.seat(id, peer.member(operation.member(rank)))?.0)).collect()
        };
        let (direction, tag, peers) = match operation.action {
            Action::Send { to, tag, .. } => (Some(Direction::To), Some(Tag::Is(tag)), peers_at(to)),
            Action::Receive { from, tag, .. } | Action::Probe { from, tag } => {
                let direction = if from.is_some() { Direction::From } else { Direction::FromAny };
                (Some(direction), Some(tag.map_or(Tag::Any, Tag::Is)), from.map(peers_at).unwrap_or_default())
            }
            Action::Collective { number } => {
                let is_absent = |seat: &Seat| seat.collectives.is_some_and(|count| count < number);
                (None, None, self.0.get(&id).map(|table| table.members.ranks_where(is_absent)).unwrap_or_default())
            }
        };
        let (communicator, awaited_in) = (Some(operation.origin), operation.awaited.map(|awaited| awaited.site));
        let arguments = Arguments { communicator, direction, tag, awaited_in, ..Arguments::default() };
        Involved { arguments, peers, ..Involved::new(ranks, operation.site) }
    }
}
