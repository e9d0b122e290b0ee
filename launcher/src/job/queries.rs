//! The one path of a query: who waits for it, which nodes have yet to answer, and when to ask again.

use std::collections::BTreeMap;
use std::time::Duration;

use rankrun_pmi::{NodeSet, Process, WorldId};
use rankrun_protocol::message::Down;
use rankrun_protocol::query::{Answer, Query, QueryId};
use rankrun_protocol::{ClientId, Instant};

use super::{Action, Job};
use crate::analysis::watch::SampleReason;

/// Someone outside the job's state machine who waits for an answer. It comes as [`Action::Answered`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Recipient {
    /// The table of ranks that parallel debuggers read.
    Mpir,
    /// Everyone who runs `rankrun stacks` at the moment. They share one series of samples.
    Stacks,
    Client(ClientId),
}

/// Who waits for an answer.
#[derive(Clone, Debug, PartialEq)]
pub enum Asker {
    Outside(Recipient),
    /// The check whether ranks wait for one that has left.
    Departures,
    Suspension,
    Memory,
    /// The rank that spawned this world. It is told once the nodes of its own world know the new one.
    Spawn(Process, WorldId),
    Watcher(SampleReason),
    /// The last output of the ranks that a sample found in `MPI_Finalize`.
    Recall,
    Summary,
    Check(Purpose),
}

/// Which inquiry of `--check` a question belongs to.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Purpose {
    Watch,
    Pending,
    End,
    Dismissal,
}

#[derive(Default)]
pub struct Queries {
    open: BTreeMap<QueryId, Open>,
    /// Subscriptions between an answer and their next query, each with the time of that query.
    resting: Vec<(Instant, Asker, Subscription)>,
    next_id: u32,
}

struct Open {
    asker: Asker,
    missing: NodeSet,
    answer: Answer,
    deadline: Instant,
    subscription: Option<Subscription>,
}

/// A query that is asked again and again, until it is cancelled.
///
/// The launcher asks each time, and only after the last answer is in. So answers cannot pile up behind a slow
/// link, and a node does no work for a subscriber that has gone.
#[derive(Clone, Debug)]
pub struct Subscription {
    pub query: Query,
    pub nodes: NodeSet,
    /// How long each query waits for slow nodes.
    pub timeout: Duration,
    /// From one answer to the next query.
    pub interval: Duration,
}

impl Queries {
    pub fn next_deadline(&self) -> Option<Instant> {
        let timeouts = self.open.values().map(|open| open.deadline);
        timeouts.chain(self.resting.iter().map(|(due, ..)| *due)).min()
    }
}

impl Job {
    /// Asks those of `nodes` that the job has. Exactly one [`Action::Answered`] follows, unless it is cancelled.
    pub fn ask(&mut self, now: Instant, recipient: Recipient, query: Query, nodes: NodeSet, timeout: Duration) {
        self.ask_for(now, Asker::Outside(recipient), query, nodes, timeout);
    }

    /// Asks now, and again after each answer.
    pub fn subscribe(&mut self, now: Instant, recipient: Recipient, subscription: Subscription) {
        self.subscribe_for(now, Asker::Outside(recipient), subscription);
    }

    /// Drops the recipient's queries and subscriptions, and tells the nodes that still work on them.
    pub fn cancel(&mut self, recipient: Recipient) {
        self.cancel_for(&Asker::Outside(recipient));
    }

    pub(super) fn ask_for(&mut self, now: Instant, asker: Asker, query: Query, nodes: NodeSet, timeout: Duration) {
        self.open_query(now, asker, query, &nodes, timeout);
    }

    pub(super) fn subscribe_for(&mut self, now: Instant, asker: Asker, subscription: Subscription) {
        let open = self.open_query(now, asker, subscription.query.clone(), &subscription.nodes, subscription.timeout);
        open.subscription = Some(subscription);
    }

    pub(super) fn cancel_for(&mut self, asker: &Asker) {
        self.queries.resting.retain(|(_, subscriber, _)| subscriber != asker);
        let cancelled: Vec<_> = self.queries.open.extract_if(.., |_, open| open.asker == *asker).collect();
        for (id, open) in cancelled {
            self.stop_work_on(id, &open.missing);
        }
    }

    /// Delivers as much of the asker's answer as has come.
    pub(super) fn settle_for(&mut self, now: Instant, asker: &Asker) {
        if let Some((_, open)) = self.queries.open.extract_if(.., |_, open| open.asker == *asker).next() {
            self.deliver_answer(now, open.asker, open.answer, open.missing);
        }
    }

    /// `nodes` have now given all of their answer.
    pub(super) fn handle_answer(&mut self, now: Instant, id: QueryId, nodes: &NodeSet, share: Answer) {
        let Some(open) = self.queries.open.get_mut(&id) else { return };
        open.missing = open.missing.difference(nodes);
        open.answer.merge(share);
        self.advance_queries(now);
    }

    /// Delivers the answers that are complete or overdue, and asks again for the subscriptions that are due.
    pub(super) fn advance_queries(&mut self, now: Instant) {
        let due: Vec<_> = self.queries.resting.extract_if(.., |(due, ..)| *due <= now).collect();
        for (_, asker, subscription) in due {
            self.subscribe_for(now, asker, subscription);
        }
        // One at a time, because acting on an answer may cancel another query.
        loop {
            let is_over = |_: &QueryId, open: &mut Open| open.missing.is_subset(&self.gone) || open.deadline <= now;
            let Some((id, open)) = self.queries.open.extract_if(.., is_over).next() else { return };
            self.stop_work_on(id, &open.missing);
            if let Some(subscription) = open.subscription {
                self.queries.resting.push((now + subscription.interval, open.asker.clone(), subscription));
            }
            self.deliver_answer(now, open.asker, open.answer, open.missing);
        }
    }

    fn open_query(
        &mut self,
        now: Instant,
        asker: Asker,
        query: Query,
        nodes: &NodeSet,
        timeout: Duration,
    ) -> &mut Open {
        let id = QueryId(self.queries.next_id);
        self.queries.next_id = self.queries.next_id.wrapping_add(1);
        let nodes = nodes.intersection(&NodeSet::from_range(0..self.layout.nodes.len() as u32)).difference(&self.gone);
        let deadline = if nodes.is_empty() { now } else { now + timeout };
        let open = Open { asker, missing: nodes.clone(), answer: Answer::empty(&query), deadline, subscription: None };
        self.send(Down::Query { id, nodes, query });
        self.queries.open.entry(id).insert_entry(open).into_mut()
    }

    fn stop_work_on(&mut self, id: QueryId, nodes: &NodeSet) {
        if !nodes.is_empty() {
            self.send(Down::Cancel { id, nodes: nodes.clone() });
        }
    }

    /// `missing` are the nodes that gave no answer in time.
    fn deliver_answer(&mut self, now: Instant, asker: Asker, answer: Answer, missing: NodeSet) {
        match (asker, answer) {
            (Asker::Outside(recipient), answer) => {
                self.actions.push_back(Action::Answered { recipient, answer, missing })
            }
            (Asker::Departures, Answer::Status(statuses)) => self.handle_departure_statuses(now, &statuses),
            (Asker::Departures, Answer::Stacks(samples)) => self.handle_departure_stacks(now, samples, &missing),
            (Asker::Watcher(reason), Answer::Stacks(samples)) => self.handle_samples(now, reason, samples, &missing),
            (Asker::Memory, Answer::Memory(reading)) => self.handle_memory_reading(now, reading, &missing),
            (Asker::Summary, Answer::Profile(profile)) => self.profile = Some((*profile, missing)),
            (Asker::Check(purpose), Answer::Check(reply)) => self.handle_check_reply(now, purpose, *reply, &missing),
            (Asker::Recall, Answer::Recent(chunks)) => self.handle_recalled(now, &chunks),
            (Asker::Spawn(asker, world), _) => self.confirm_spawn(asker, world),
            (Asker::Suspension, _) => self.ranks_are_stopped(),
            (asker, _) => unreachable!("{asker:?} asked a query of another kind"),
        }
    }
}

#[cfg(test)]
mod tests;
