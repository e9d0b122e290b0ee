//! Proves that ranks can never go on.
//!
//! They are deadlocked if each waits for something that has no partner, and none depends on a rank that could still
//! act. Even an operation that has its partner makes a rank depend on its peer, since the library may need that peer
//! to call it. So a job is never ended because one of its ranks is slow.

use std::collections::{BTreeMap, BTreeSet};

use rankrun_pmi::{Process, Rank};
use rankrun_protocol::Ranks;
use rankrun_protocol::check::{Action, Awaiting, Channel, CommunicatorId, Filter, Involved, Mistake, MistakeKind};
use rankrun_protocol::check::{Mistakes, Operation, Peer, Question, Seat, SiteKey, Survey, fold, tag_class};

use super::collectives::{self, Occasion, Verdicts};
use super::inquiry::Nodes;
use super::operations::{MOST_SINGLE, Tables};

const MOST_QUESTIONS: usize = 32;
/// How many of a communicator's members are asked whether they have sent a waiting rank anything.
const MOST_SENDERS: usize = 32;

#[derive(Clone)]
pub struct Stall {
    pub ranks: Ranks,
    /// `None` if a mistake in a collective is the reason.
    pub mistake: Option<Mistake<SiteKey>>,
}

/// What a rank can depend on.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Party {
    Rank(Process),
    /// Every member, for a wildcard or for a collective.
    Senders(CommunicatorId),
    Members(CommunicatorId),
    /// Whatever can still act.
    Live,
}

struct Waits<'a> {
    survey: &'a Survey,
    tables: &'a Tables,
    unlisted: &'a Ranks,
    /// All the operations of the ranks that wait or have finalized.
    operations: BTreeMap<Process, Vec<&'a Operation>>,
    /// The ranks that are not yet known to be able to go on.
    stuck: BTreeSet<Process>,
    dependents: BTreeMap<Party, Vec<Party>>,
}

/// What is needed to tell whether an operation has a partner.
struct Matching<'a> {
    /// Messages that were sent and not received, by communicator, receiver, sender and class of tag.
    in_flight: BTreeMap<(CommunicatorId, u32, u32, u16), i64>,
    /// The channels on which a send that has completed is among them.
    unsettled: BTreeSet<Channel>,
    /// How many collectives each communicator's slowest member has begun.
    fewest: BTreeMap<CommunicatorId, u64>,
    verdicts: &'a Verdicts,
}

/// The result holds if the next survey finds its ranks still waiting, since they then were so throughout.
pub async fn find(
    nodes: &Nodes,
    survey: &Survey,
    verdicts: &mut Verdicts,
    found: &mut Mistakes<SiteKey>,
) -> Option<Stall> {
    let reply = nodes.ask(Question::Operations(Some(Ranks::union([&survey.waiting, &survey.finalized])))).await;
    let awaited = reply.operations.keys().filter(|operation| operation.awaited.is_some());
    let tables = Tables::ask(nodes, awaited.map(|operation| operation.communicator)).await;
    let mut waits = Waits::new(survey, &tables, &reply.operations, &reply.unlisted);
    waits.release(Party::Live);
    if waits.stuck.is_empty() {
        return None;
    }

    let filter = Filter::Among(waits.awaited_channels());
    let question = |scope| Question::Channels { scope, filter: filter.clone() };
    let channels =
        Some(nodes.list(MOST_QUESTIONS, question, |reply| reply.channels).await).filter(|it| it.is_complete)?;
    let in_collectives: BTreeSet<_> =
        waits.awaited().filter_map(|(_, it)| number_of(it).map(|_| it.communicator)).collect();
    if !in_collectives.is_empty() {
        collectives::review(nodes, Occasion::Stalled(in_collectives), verdicts, found).await;
    }
    let mut matching = waits.matching(verdicts);
    for (channel, traffic) in channels.entries {
        *matching.in_flight.entry((channel.communicator, channel.to, channel.from, channel.class)).or_default() +=
            traffic.surplus();
        matching.unsettled.insert(channel);
    }
    for rank in Vec::from_iter(waits.stuck.iter().copied().filter(|&rank| waits.can_go_on(rank, &matching))) {
        waits.release(Party::Rank(rank));
    }

    let mut unmatched = BTreeMap::<_, Ranks>::new();
    for (rank, operation) in waits.awaited().filter(|&(rank, it)| waits.is_unmatched(rank, it, &matching)) {
        unmatched.entry(operation).or_default().insert(rank);
    }
    let ranks = Some(Ranks::union(unmatched.values())).filter(|ranks| !ranks.is_empty())?;
    if unmatched.keys().any(|operation| matching.is_explained(operation)) {
        return Some(Stall { ranks, mistake: None });
    }
    let near_misses = near_misses(nodes, &tables, &unmatched).await;
    let mut calls = tables.calls(unmatched.into_iter().collect());
    calls.extend(finalized_peers(&tables, &calls));
    Some(Stall { ranks, mistake: Some(Mistake { near_misses, ..Mistake::new(MistakeKind::Deadlock, calls) }) })
}

impl<'a> Waits<'a> {
    fn new(
        survey: &'a Survey,
        tables: &'a Tables,
        listed: &'a BTreeMap<Operation, Ranks>,
        unlisted: &'a Ranks,
    ) -> Self {
        let (operations, stuck, dependents) = Default::default();
        let mut waits = Self { survey, tables, unlisted, operations, stuck, dependents };
        for (operation, rank) in listed.iter().flat_map(|(it, ranks)| ranks.iter().map(move |rank| (it, rank))) {
            waits.operations.entry(rank).or_default().push(operation);
            if operation.awaited.is_some() && survey.waiting.contains(rank) && !unlisted.contains(rank) {
                waits.stuck.insert(rank);
            }
        }
        let mut edges = Vec::new();
        for (rank, operation) in waits.awaited() {
            let (id, is_collective) = (operation.communicator, number_of(operation).is_some());
            let own = waits.party(id, operation.member(rank), is_collective).filter(|&own| own == Party::Live);
            let other = match peer_of(operation) {
                Some(peer) => waits.party(id, peer.member(operation.member(rank)), false),
                None if is_collective => Some(Party::Members(id)),
                None => Some(Party::Senders(id)),
            };
            edges.extend(own.into_iter().chain(other).map(|party| (party, Party::Rank(rank))));
        }
        for (&id, table) in &tables.0 {
            for (all, is_collective) in [(Party::Senders(id), false), (Party::Members(id), true)] {
                let unheard = (table.seats.len() != table.members.size as usize).then_some(Party::Live);
                let heard = table.seats.keys().filter_map(|&member| waits.party(id, member, is_collective));
                edges.extend(heard.chain(unheard).map(|party| (party, all)));
            }
        }
        for (party, dependent) in edges {
            waits.dependents.entry(party).or_default().push(dependent);
        }
        waits
    }

    /// `None` if that member will never do anything more.
    fn party(&self, id: CommunicatorId, member: u32, for_collective: bool) -> Option<Party> {
        let is_known = |seat: &Seat| if for_collective { seat.collectives.is_some() } else { seat.counts_messages };
        match self.tables.seat(id, member).filter(|(rank, seat)| is_known(seat) && !self.unlisted.contains(*rank)) {
            Some((_, seat)) if for_collective && seat.ended_at.is_some() => None,
            Some((rank, seat)) if seat.is_final && self.survey.finalized.contains(rank) => None,
            Some((rank, _)) if self.stuck.contains(&rank) => Some(Party::Rank(rank)),
            _ => Some(Party::Live),
        }
    }

    /// The party may act, and so may all that depend on it.
    fn release(&mut self, party: Party) {
        let mut released = vec![party];
        while let Some(party) = released.pop() {
            if let Party::Rank(rank) = party {
                self.stuck.remove(&rank);
            }
            released.extend(self.dependents.remove(&party).unwrap_or_default());
        }
    }

    fn awaited_by(&self, rank: Process) -> impl Iterator<Item = &'a Operation> {
        self.operations.get(&rank).into_iter().flatten().copied().filter(|operation| operation.awaited.is_some())
    }

    fn awaited(&self) -> impl Iterator<Item = (Process, &'a Operation)> {
        self.stuck.iter().flat_map(|&rank| self.awaited_by(rank).map(move |operation| (rank, operation)))
    }

    fn awaited_channels(&self) -> BTreeMap<CommunicatorId, Awaiting> {
        let (mut channels, mut with_wildcards) = (BTreeMap::<_, Awaiting>::new(), BTreeSet::new());
        for (rank, operation) in self.awaited() {
            let tag = match operation.action {
                Action::Send { tag, .. } => Some(tag),
                Action::Receive { tag, .. } | Action::Probe { tag, .. } => tag,
                Action::Collective { .. } => continue,
            };
            let (awaiting, own) = (channels.entry(operation.communicator).or_default(), operation.member(rank));
            awaiting.tags.insert(tag.map(tag_class));
            awaiting.members.insert(Rank(own));
            match peer_of(operation) {
                Some(peer) => awaiting.members.insert(Rank(peer.member(own))),
                None if with_wildcards.insert(operation.communicator) => {
                    let size = self.tables.0.get(&operation.communicator).map_or(0, |table| table.members.size);
                    awaiting.members.insert_range(0..size);
                }
                None => {}
            }
        }
        channels
    }

    /// It has the pending sends so far.
    fn matching<'v>(&self, verdicts: &'v Verdicts) -> Matching<'v> {
        let mut in_flight = BTreeMap::new();
        for (&rank, operation) in self.operations.iter().flat_map(|(rank, all)| all.iter().map(move |it| (rank, it))) {
            if let (Action::Send { to, tag, .. }, own) = (operation.action, operation.member(rank)) {
                *in_flight.entry((operation.communicator, to.member(own), own, tag_class(tag))).or_default() += 1;
            }
        }
        let tables = self.tables.0.iter();
        let fewest = tables
            .filter_map(|(&id, it)| Some((id, it.members.seats.keys().filter_map(|seat| seat.collectives).min()?)));
        Matching { in_flight, unsettled: BTreeSet::new(), fewest: fewest.collect(), verdicts }
    }

    fn can_go_on(&self, rank: Process, matching: &Matching<'_>) -> bool {
        let mut stuck_threads = BTreeMap::new();
        for (operation, awaited) in self.awaited_by(rank).filter_map(|it| Some((it, it.awaited?))) {
            let is_stuck = stuck_threads.entry(awaited.thread).or_insert(awaited.is_one_of_many);
            let is_unmatched = self.is_unmatched(rank, operation, matching);
            *is_stuck = if awaited.is_one_of_many { *is_stuck && is_unmatched } else { *is_stuck || is_unmatched };
        }
        stuck_threads.values().any(|is_stuck| !is_stuck)
    }

    /// In doubt, an operation has a partner.
    fn is_unmatched(&self, rank: Process, operation: &Operation, matching: &Matching<'_>) -> bool {
        let (id, own) = (operation.communicator, operation.member(rank));
        let available = |from: Option<Peer>, tag: Option<i32>| {
            let (first, last) = from.map_or((0, u32::MAX), |from| (from.member(own), from.member(own)));
            let channels = matching.in_flight.range((id, own, first, 0)..=(id, own, last, u16::MAX));
            channels
                .filter(|((.., class), _)| tag.is_none_or(|tag| tag_class(tag) == *class))
                .map(|(_, &count)| count.max(0))
                .sum::<i64>()
        };
        match operation.action {
            Action::Receive { from, tag, earlier } => available(from, tag) <= earlier.into(),
            Action::Probe { from, tag } => available(from, tag) == 0,
            Action::Send { to, tag, later } => {
                let channel = Channel { communicator: id, from: own, to: to.member(own), class: tag_class(tag) };
                let in_flight = matching.in_flight.get(&(id, channel.to, own, channel.class)).copied().unwrap_or(0);
                let spare = in_flight - self.receives_on(channel);
                match later {
                    Some(later) => spare > later as i64,
                    None => spare == 1 && in_flight == 1 && !matching.unsettled.contains(&channel),
                }
            }
            Action::Collective { number } => {
                matching.fewest.get(&id).is_some_and(|&count| count < number) || matching.is_explained(operation)
            }
        }
    }

    /// How many pending receives could take a message of the channel.
    fn receives_on(&self, channel: Channel) -> i64 {
        let operations =
            self.tables.seat(channel.communicator, channel.to).and_then(|(rank, _)| self.operations.get(&rank));
        let could_take = |operation: &&&Operation| match operation.action {
            Action::Receive { from, tag, .. } if operation.communicator == channel.communicator => {
                from.is_none_or(|from| from.member(channel.to) == channel.from)
                    && tag.is_none_or(|tag| tag_class(tag) == channel.class)
            }
            _ => false,
        };
        operations.into_iter().flatten().filter(could_take).count() as i64
    }
}

impl Matching<'_> {
    fn is_explained(&self, operation: &Operation) -> bool {
        number_of(operation)
            .zip(self.verdicts.get(&operation.communicator))
            .is_some_and(|(number, it)| it.explains(number))
    }
}

fn number_of(operation: &Operation) -> Option<u64> {
    if let Action::Collective { number } = operation.action { Some(number) } else { None }
}

fn peer_of(operation: &Operation) -> Option<Peer> {
    match operation.action {
        Action::Send { to, .. } => Some(to),
        Action::Receive { from, .. } | Action::Probe { from, .. } => from,
        Action::Collective { .. } => None,
    }
}

/// Where the ranks are that others wait for in vain.
fn finalized_peers(tables: &Tables, calls: &[Involved<SiteKey>]) -> Vec<Involved<SiteKey>> {
    let has_wildcard = calls.iter().any(|call| call.peers.is_empty());
    let awaited = Ranks::union(calls.iter().map(|call| &call.peers));
    let seats = tables.0.values().flat_map(|table| &table.members.seats).filter(|(seat, _)| seat.is_final);
    let peers = seats.filter_map(|(seat, ranks)| {
        let ranks = if has_wildcard { ranks.clone() } else { ranks.intersection(&awaited) };
        Some(Involved::new(ranks, seat.ended_at?)).filter(|call| !call.ranks.is_empty())
    });
    fold(peers)
}

/// Messages that the first few of the receiving ranks have been sent, with another tag, source or communicator.
async fn near_misses(
    nodes: &Nodes,
    tables: &Tables,
    unmatched: &BTreeMap<&Operation, Ranks>,
) -> Vec<Involved<SiteKey>> {
    let receives =
        unmatched.iter().filter(|(it, _)| matches!(it.action, Action::Receive { .. } | Action::Probe { .. }));
    let receives =
        Vec::from_iter(receives.flat_map(|(it, ranks)| ranks.iter().map(move |rank| (it, rank))).take(MOST_SINGLE));
    if receives.is_empty() {
        return Vec::new();
    }
    let receivers: Ranks = receives.iter().map(|&(_, rank)| rank).collect();
    let senders = receives.iter().flat_map(|&(operation, rank)| {
        let members =
            (0..MOST_SENDERS as u32).chain(peer_of(operation).map(|peer| peer.member(operation.member(rank))));
        members.filter_map(|member| Some(tables.seat(operation.communicator, member)?.0))
    });
    let filter = Filter::Of(Ranks::union([&receivers, &senders.collect()]));
    let channels = nodes
        .list(4, |scope| Question::Channels { scope, filter: filter.clone() }, |reply| reply.channels)
        .await
        .entries;
    let unreceived =
        Vec::from_iter(channels.iter().filter_map(|(channel, traffic)| Some((channel, traffic.unreceived()?))));
    let tables = Tables::ask(nodes, unreceived.iter().map(|(channel, _)| channel.communicator)).await;
    let misses = unreceived.into_iter().filter_map(|(channel, send)| {
        let (rank, seat) = tables.seat(channel.communicator, channel.to)?;
        (receivers.contains(rank) && seat.counts_messages)
            .then(|| Involved { peers: [rank].into_iter().collect(), ..send })
    });
    misses.take(MOST_SINGLE).collect()
}
