//! One rank's records, in the protocol's terms. The rank may be running, or may have scribbled on them.

use std::cell::RefCell;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::atomic::Ordering::{Acquire, Relaxed};

use rankrun_inrank::calls::{MAX_THREADS, SiteId};
use rankrun_inrank::check::{self as raw, ANY, Amount, Caller, Checks, DATATYPES, OPERATORS, gaps};
use rankrun_pmi::Process;
use rankrun_protocol::check::{
    Action, Arguments, Awaited, Channel, Collective, CommunicatorId, Data, End, Lane, Membership, Operation, Origin,
    Page, PassedGroup, Peer, Progress, Recorded, Root, Round, SiteKey, Step, StepKind, Tally, Trace, Traffic,
    tag_class,
};

use crate::calls::Observed;

/// A rank with more operations than this lists none.
const MOST_OPERATIONS: usize = 2048;

const _: () = assert!(tag_class(raw::TAG_CLASSES) == 0 && tag_class(raw::TAG_CLASSES - 1) > 1);

pub struct Reading<'a> {
    pub process: Process,
    pub program: &'a Observed,
    pub checks: &'a Checks,
    keys: RefCell<HashMap<u32, SiteKey>>,
}

impl<'a> Reading<'a> {
    pub fn new(process: Process, program: &'a Observed) -> Self {
        Self { process, program, checks: &program.records().check, keys: RefCell::default() }
    }

    /// Whether every call was seen to begin and to end.
    pub fn is_trusted(&self) -> bool {
        self.checks.gaps.load(Relaxed) & gaps::LOST_COUNT == 0 && self.program.records().missed_calls.load(Relaxed) == 0
    }

    pub fn version(&self) -> u64 {
        self.checks.version.load(Acquire)
    }

    pub fn key(&self, site: u32) -> SiteKey {
        *self.keys.borrow_mut().entry(site).or_insert_with(|| self.program.site_key(SiteId(site)))
    }

    /// A program that has only sessions may always begin another, until it ends.
    pub fn finalized_at(&self) -> Option<u32> {
        let by_session =
            self.checks.session_ended_at.load(Relaxed).checked_sub(1).filter(|_| self.program.ended.is_some());
        self.checks.finalized_at.load(Acquire).checked_sub(1).or(by_session)
    }

    pub fn callers(&self) -> &'a [Caller] {
        &self.checks.callers[..MAX_THREADS.min(self.program.records().threads.load(Acquire) as usize)]
    }

    /// The operations that have begun and not completed.
    pub fn active(&self) -> Vec<raw::Operation> {
        self.checks.operations.iter().filter(|it| it.kind != 0 && it.has(raw::Operation::ACTIVE)).collect()
    }

    /// The indices in `active` of what the thread waits for. `None` unless it waits, and for nothing else.
    pub fn awaited_by(&self, thread: usize, active: &[raw::Operation]) -> Option<Vec<usize>> {
        let caller = self.callers().get(thread)?;
        let waits_for = Some(caller.waits_for.load(Acquire)).filter(|&waits_for| waits_for != 0)?;
        let requests = caller.requests.iter().take(caller.request_count.load(Relaxed) as usize);
        let mut requests: HashSet<_> = requests.map(|request| request.load(Relaxed)).collect();
        let is_blocking = requests.is_empty();
        requests.remove(&self.checks.null_request.load(Relaxed));
        let mut by_request = HashMap::<u64, Vec<usize>>::new();
        for (index, operation) in active.iter().enumerate() {
            let is_awaited = if is_blocking {
                usize::from(operation.thread) == thread + 1
            } else {
                requests.contains(&operation.request)
            };
            if is_awaited {
                by_request.entry(operation.request).or_default().push(index);
            }
        }
        // A persistent request that has not been started is passed over, like the null request.
        let is_idle = |request: &u64| self.checks.operations.iter().any(|it| it.kind != 0 && it.request == *request);
        if !requests.iter().all(|request| by_request.contains_key(request) || is_idle(request)) {
            return None;
        }
        let mut awaited = Vec::new();
        for indices in by_request.into_values() {
            // Only operations that are complete from the start share a request, apart from those of one call.
            let is_shared =
                !is_blocking && indices.len() > 1 && indices.iter().all(|&index| active[index].partner == 0);
            for index in indices {
                let operation = &active[index];
                let is_complete = operation.has(raw::Operation::BUFFERED | raw::Operation::AMBIGUOUS);
                match operation.kind {
                    raw::Operation::OTHER => return None,
                    _ if operation.has(raw::Operation::CANCELLED) => return None,
                    kind if kind != raw::Operation::EMPTY && !is_complete && !is_shared => awaited.push(index),
                    _ if waits_for == Caller::ANY => return None,
                    _ => {}
                }
            }
        }
        Some(awaited).filter(|awaited| !awaited.is_empty())
    }

    fn by_name(&self) -> HashMap<u64, Membership> {
        self.memberships().into_iter().map(|membership| (membership.id.0, membership)).collect()
    }

    fn collective(&self, round: &raw::Round, origin: Origin<SiteKey>) -> Collective {
        let has = |flag| round.flags & flag != 0;
        let root = Root { rank: round.root, is_in_second_group: has(raw::Round::ROOT_IN_SECOND_GROUP) };
        let group =
            PassedGroup { hash: round.group, size: round.group_size, includes_caller: !has(raw::Round::OUTSIDER) };
        let operator =
            usize::from(round.operator).checked_sub(1).map(|index| OPERATORS.get(index).map_or("", |it| it.name));
        let given = |amount: Amount| (amount.flags & Amount::GIVEN != 0).then(|| data(amount));
        let arguments = Arguments {
            communicator: Some(origin),
            root: has(raw::Round::ROOTED).then_some(root),
            operator: operator.map(Into::into),
            is_in_place: has(raw::Round::MAY_BE_IN_PLACE).then(|| has(raw::Round::IN_PLACE)),
            sent: given(round.sent),
            received: given(round.received),
            group: (round.group != 0).then_some(group),
            ..Arguments::default()
        };
        Collective { function: round.call, site: self.key(round.site), arguments, is_uniform: has(raw::Round::UNIFORM) }
    }

    fn round(&self, round: &raw::Round, origin: Origin<SiteKey>) -> Round {
        Round {
            members: 1,
            calls: [(self.collective(round, origin), [self.process].into_iter().collect())].into(),
            calls_before: Some(round.calls_before),
            data: tally(round.bytes, round.types, round.flags),
            ..Round::default()
        }
    }

    /// What the member may have called in a round that it has made, and no longer has on record.
    fn guess(&self, membership: &Membership, number: u64) -> Option<Round> {
        let firsts = Some(&self.checks.firsts).filter(|firsts| !firsts.is_full())?;
        let spanning = firsts
            .iter()
            .filter(|it| it.round.communicator == membership.id.0 && (it.round.number..=it.last).contains(&number));
        let calls = Vec::from_iter(spanning.map(|first| self.collective(&first.round, membership.origin).blurred()));
        let is_known = number < membership.now.count && !calls.is_empty();
        is_known
            .then(|| Round { candidates: [(calls, [self.process].into_iter().collect())].into(), ..Round::default() })
    }

    fn action(&self, operation: &raw::Operation, own: u32, earlier: u32) -> Option<Action> {
        let peer = (operation.peer != ANY).then(|| Peer::new(operation.peer as u32, own));
        let tag = Some(operation.tag).filter(|&tag| tag != ANY);
        Some(match operation.kind {
            raw::Operation::SEND => {
                let channel = self
                    .checks
                    .channels
                    .at(operation.channel)
                    .read()
                    .filter(|it| it.flags & raw::Channel::UNORDERED == 0);
                let later = channel.and_then(|channel| channel.begun.checked_sub(operation.number));
                Action::Send { to: peer?, tag: tag?, later }
            }
            raw::Operation::RECEIVE => Action::Receive { from: peer, tag, earlier },
            raw::Operation::PROBE => Action::Probe { from: peer, tag },
            raw::Operation::COLLECTIVE => Action::Collective { number: operation.number },
            _ => return None,
        })
    }

    fn lanes(&self, channel: &raw::Channel) -> Vec<Lane> {
        let read = |link: u32| self.checks.lanes.at(link.checked_sub(1)?).read();
        let lanes =
            std::iter::successors(read(channel.lanes), |lane| read(lane.next)).take(raw::MAX_LANES as usize + 1);
        // The lane for all further kinds of message has no count, and is not empty.
        let data = |amount: Amount| if amount.flags & Amount::SIZED == 0 { Data::default() } else { data(amount) };
        lanes
            .map(|it| Lane {
                site: self.key(it.site),
                data: data(it.amount),
                count: it.count,
                first: it.first,
                last: it.last,
            })
            .collect()
    }
}

impl Recorded for Reading<'_> {
    fn process(&self) -> Process {
        self.process
    }

    fn memberships(&self) -> Vec<Membership> {
        // This is read first, so the counts of a rank that has finalized are its last.
        let finalized_at = self.finalized_at();
        let is_open = |it: &raw::Operation| {
            it.kind == raw::Operation::MATCHED || (it.kind == raw::Operation::RECEIVE && it.is_wildcard())
        };
        let wildcards = self.active().into_iter().filter(is_open);
        let wildcards: HashSet<_> = wildcards.map(|receive| receive.communicator).collect();
        // A rank that was killed within our own code may have counted only half of a message.
        let is_torn = self.program.ended.is_some() && !self.version().is_multiple_of(2);
        let membership = |it: raw::Communicator| Membership {
            id: CommunicatorId(it.name),
            origin: match it.flags & (raw::Communicator::WORLD | raw::Communicator::OWN | raw::Communicator::PARENT) {
                raw::Communicator::WORLD => Origin::World,
                raw::Communicator::OWN => Origin::Own,
                raw::Communicator::PARENT => Origin::Parent,
                _ => Origin::Made(self.key(it.made_at)),
            },
            member: it.member,
            size: it.size,
            now: progress(it.now),
            mark: progress(it.mark),
            counts_collectives: it.flags & raw::Communicator::DISTURBED == 0,
            counts_messages: it.flags & raw::Communicator::UNCOUNTED == 0 && !is_torn,
            ended_at: it.freed_at.checked_sub(1).or(finalized_at).map(|site| self.key(site)),
            is_final: finalized_at.is_some(),
            has_wildcard: wildcards.contains(&it.name),
        };
        self.checks.communicators.iter().map(membership).collect()
    }

    fn rounds(&self, pages: &BTreeMap<CommunicatorId, Page>) -> Vec<(CommunicatorId, u64, Round)> {
        let on_record = self.checks.firsts.iter().map(|first| first.round).chain(self.checks.recent.iter());
        let on_record = on_record.filter(|round| pages.contains_key(&CommunicatorId(round.communicator)));
        let on_record: BTreeMap<_, _> = on_record.map(|round| ((round.communicator, round.number), round)).collect();
        let mut rounds = Vec::new();
        for membership in self.memberships().iter().filter(|it| it.counts_collectives) {
            let (id, read) = (membership.id, |round| self.round(round, membership.origin));
            match pages.get(&id) {
                Some(&Page::From { first, most }) => {
                    let page = on_record.range((id.0, first)..=(id.0, u64::MAX)).take(most as usize);
                    rounds.extend(page.map(|(_, round)| (id, round.number, read(round))));
                }
                Some(Page::Around(numbers)) => rounds.extend(numbers.iter().filter_map(|&number| {
                    Some((
                        id,
                        number,
                        on_record.get(&(id.0, number)).map(read).or_else(|| self.guess(membership, number))?,
                    ))
                })),
                None => {}
            }
        }
        rounds
    }

    fn operations(&self) -> Option<Vec<Operation>> {
        let mut active = Some(self.active()).filter(|active| active.len() <= MOST_OPERATIONS)?;
        active.sort_by_key(|operation| operation.serial);
        let mut awaited = vec![None; active.len()];
        let waits =
            (0..self.callers().len()).filter_map(|it| Some((&self.callers()[it], self.awaited_by(it, &active)?)));
        for (thread, (caller, indices)) in (0..).zip(waits) {
            let site = self.key(caller.site.load(Relaxed).wrapping_sub(1));
            for index in indices {
                awaited[index] =
                    Some(Awaited { site, thread, is_one_of_many: caller.waits_for.load(Relaxed) == Caller::ANY });
            }
        }
        let (memberships, mut posted) = (self.by_name(), HashMap::new());
        let operations = active.iter().zip(awaited).filter_map(|(operation, awaited)| {
            let membership = memberships.get(&operation.communicator)?;
            let alike =
                posted.entry((operation.kind, operation.communicator, operation.peer, operation.tag)).or_insert(0);
            *alike += 1;
            Some(Operation {
                awaited,
                site: self.key(operation.site),
                action: self.action(operation, membership.member, *alike - 1)?,
                communicator: membership.id,
                origin: membership.origin,
                shift: membership.shift(self.process),
            })
        });
        Some(operations.collect())
    }

    fn channels(&self, with_lanes: bool) -> Vec<(Channel, Traffic)> {
        let (memberships, mut pending) = (self.by_name(), HashMap::new());
        for receive in self.active().iter().filter(|it| it.kind == raw::Operation::RECEIVE && !it.is_wildcard()) {
            *pending.entry((receive.communicator, receive.peer as u32, tag_class(receive.tag))).or_insert(0) += 1;
        }
        let channels = self.checks.channels.iter().filter_map(|it| {
            let membership = memberships.get(&it.communicator).filter(|membership| membership.counts_messages)?;
            let (receives, class) = (it.flags & raw::Channel::RECEIVES != 0, tag_class(it.tag));
            let end = Some(End {
                process: self.process,
                origin: membership.origin,
                count: if receives { it.completed } else { it.begun },
                tag_sum: it.tag_sum,
                tag: (it.flags & raw::Channel::MIXED_TAGS == 0).then_some(it.tag),
                pending: pending.get(&(it.communicator, it.peer, class)).filter(|_| receives).map_or(0, |&count| count),
                is_ordered: is_ordered(&it, membership),
                is_final: membership.is_final && !membership.has_wildcard,
                last_site: self.key(it.last_site),
                lanes: if with_lanes { self.lanes(&it) } else { Vec::new() },
            });
            let (from, to) = if receives { (it.peer, membership.member) } else { (membership.member, it.peer) };
            let traffic =
                if receives { Traffic { sent: None, received: end } } else { Traffic { sent: end, received: None } };
            Some((Channel { communicator: membership.id, from, to, class }, traffic))
        });
        channels.collect()
    }

    fn trace(&self) -> Trace {
        let (memberships, mut trace) = (self.by_name(), Trace::default());
        // One thread's wait does not hold another back.
        for step in self.checks.steps.iter().filter(|_| self.callers().len() == 1) {
            let Some(membership) = memberships.get(&step.communicator) else { continue };
            let channel = self.checks.channels.at(step.channel).read();
            let channel = channel.filter(|channel| membership.counts_messages && is_ordered(channel, membership));
            let kind = match (step.kind, channel.map(|it| (Peer::new(it.peer, membership.member), it.tag))) {
                (raw::Operation::SEND, Some((peer, tag))) => StepKind::Send(peer, tag),
                (raw::Operation::RECEIVE, Some((peer, tag))) => StepKind::Receive(peer, tag),
                (raw::Operation::COLLECTIVE, _) if membership.counts_collectives => StepKind::Collective,
                _ => continue,
            };
            let seat = (membership.id, membership.origin, membership.shift(self.process));
            let (communicator, site) =
                (index_in(&mut trace.communicators, seat), index_in(&mut trace.sites, self.key(step.site)));
            let begun = Step { kind, begins: true, ends: false, communicator, site, number: step.number };
            match trace.steps.last_mut() {
                Some(last) if step.is_end != 0 && *last == begun => last.ends = true,
                _ => trace.steps.push(Step { begins: step.is_end == 0, ends: step.is_end != 0, ..begun }),
            }
        }
        trace
    }
}

/// A wildcard that is still pending may have taken a message that a later receive was numbered for.
fn is_ordered(channel: &raw::Channel, membership: &Membership) -> bool {
    channel.flags & raw::Channel::UNORDERED == 0
        && !(channel.flags & raw::Channel::RECEIVES != 0 && membership.has_wildcard)
}

fn index_in<T: PartialEq>(list: &mut Vec<T>, item: T) -> u16 {
    let index = list.iter().position(|known| *known == item).unwrap_or(list.len());
    if index == list.len() {
        list.push(item);
    }
    index as u16
}

fn data(amount: Amount) -> Data {
    let is_total = amount.flags & Amount::TOTAL != 0;
    Data {
        name: usize::from(amount.name).checked_sub(1).and_then(|index| DATATYPES.get(index)).map(|it| it.name.into()),
        count: Some(amount.count).filter(|&count| count as i64 >= 0),
        is_total,
        bytes: amount.bytes(),
        pattern: Some(amount.pattern).filter(|&pattern| pattern != 0 && amount.bytes() != Some(0)),
    }
}

fn progress(raw::Progress { count, calls, groups, bytes, types, flags }: raw::Progress) -> Progress {
    Progress { count, calls, groups, was_outsider: flags & raw::Round::OUTSIDER != 0, data: tally(bytes, types, flags) }
}

fn tally(bytes: u64, types: u64, flags: u16) -> Tally {
    Tally { bytes, types, has_unsized: flags & raw::Round::UNSIZED != 0, has_untyped: flags & raw::Round::UNTYPED != 0 }
}
