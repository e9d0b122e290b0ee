//! A node's reply, from what its ranks have recorded. The simulator's ranks give the same.

use std::collections::{BTreeMap, HashMap};

use rankrun_pmi::{Process, Rank};

use super::{Action, Balance, Channel, CommunicatorId, End, Filter, History, Membership, Operation, Page};
use super::{Question, Reply, Round, Seat, Standing, Trace, Traffic, tag_class};

/// One MPI program of one rank. It may be running, so two methods need not see the same moment.
pub trait Recorded {
    fn process(&self) -> Process;
    fn memberships(&self) -> Vec<Membership>;
    /// Its own share of each of these pages.
    fn rounds(&self, pages: &BTreeMap<CommunicatorId, Page>) -> Vec<(CommunicatorId, u64, Round)>;
    /// `None` if they are too many.
    fn operations(&self) -> Option<Vec<Operation>>;
    /// Its own end of each of its channels, on the communicators where it counts messages.
    fn channels(&self, with_lanes: bool) -> Vec<(Channel, Traffic)>;
    fn trace(&self) -> Trace;
}

impl Reply {
    /// Answers the questions that compare ranks. The reply to any other is empty.
    pub fn of(question: &Question, ranks: &[impl Recorded]) -> Self {
        let mut reply = Self::default();
        match question {
            &Question::Communicators { scope, at_marks } => {
                reply.communicators = Balance::within(scope);
                for membership in ranks.iter().flat_map(Recorded::memberships).filter(|it| it.counts_collectives) {
                    let standing = Standing::of(&membership, if at_marks { membership.mark } else { membership.now });
                    reply.communicators.insert(membership.id, standing, &mut reply.mistakes);
                }
            }
            Question::Histories(pages) => {
                for (id, number, round) in ranks.iter().flat_map(|rank| rank.rounds(pages)) {
                    let most = if let Some(&Page::From { most, .. }) = pages.get(&id) { most } else { u32::MAX };
                    reply.histories.entry(id).or_default().merge(History { rounds: [(number, round)].into(), most });
                }
            }
            Question::Members(ids) => {
                for rank in ranks {
                    for membership in rank.memberships().iter().filter(|it| ids.contains(&it.id)) {
                        reply.add_member(rank.process(), membership);
                    }
                }
            }
            Question::Operations(of) => {
                for rank in ranks.iter().filter(|rank| of.as_ref().is_none_or(|of| of.contains(rank.process()))) {
                    let Some(operations) = rank.operations() else {
                        reply.unlisted.insert(rank.process());
                        continue;
                    };
                    reply.add_operations(rank.process(), operations);
                }
            }
            Question::Channels { scope, filter } => {
                reply.channels = Balance::within(*scope);
                reply.add_channels(ranks, filter);
            }
            Question::Traces => {
                for rank in ranks {
                    reply.traces.entry(rank.trace()).or_default().insert(rank.process());
                }
                reply.traces.retain(|trace, _| !trace.steps.is_empty());
            }
            _ => {}
        }
        reply.trim();
        reply
    }

    fn add_member(&mut self, process: Process, membership: &Membership) {
        let &Membership { counts_messages, ended_at, is_final, has_wildcard, .. } = membership;
        let collectives = membership.counts_collectives.then_some(membership.now.count);
        let seat =
            Seat { shift: membership.shift(process), collectives, counts_messages, ended_at, is_final, has_wildcard };
        let members = self.members.entry(membership.id).or_default();
        members.size = membership.size;
        members.seats.entry(seat).or_default().insert(process);
    }

    fn add_operations(&mut self, process: Process, operations: Vec<Operation>) {
        for operation in operations {
            let ranks = self.operations.entry(operation).or_default();
            // Only sends in no known order can be equal, and a set cannot say how many those are.
            if ranks.contains(process) {
                self.unlisted.insert(process);
            }
            ranks.insert(process);
        }
    }

    fn add_channels(&mut self, ranks: &[impl Recorded], filter: &Filter) {
        for rank in ranks {
            let mut channels = match filter {
                Filter::Of(of) if !of.contains(rank.process()) => continue,
                _ => rank.channels(!matches!(filter, Filter::Among(_))),
            };
            if let Filter::Among(among) = filter {
                channels.retain(|(channel, _)| {
                    among.get(&channel.communicator).is_some_and(|it| {
                        let has_tag = it.tags.contains(&None) || it.tags.contains(&Some(channel.class));
                        has_tag && it.members.contains(Rank(channel.from)) && it.members.contains(Rank(channel.to))
                    })
                });
                leave_out_pending_sends(rank, &mut channels);
            }
            for (channel, mut traffic) in channels {
                if let Some(received) = &mut traffic.received {
                    received.is_final &= *filter == Filter::AtEnd;
                }
                self.channels.insert(channel, traffic, &mut self.mistakes);
            }
        }
        if *filter == Filter::AtEnd && !self.channels.entries.is_empty() {
            self.add_unused_ends(ranks);
        }
    }

    /// A receiver that never used a channel has no end of it. If it is on this node, that is known here.
    fn add_unused_ends(&mut self, ranks: &[impl Recorded]) {
        let mut finalized = HashMap::new();
        for rank in ranks {
            let known =
                rank.memberships().into_iter().filter(|it| it.is_final && it.counts_messages && !it.has_wildcard);
            finalized.extend(known.map(|it| ((it.id, it.member), rank.process())));
        }
        let unused = |(channel, traffic): (&Channel, &Traffic)| {
            let process = *finalized.get(&(channel.communicator, channel.to)).filter(|_| traffic.received.is_none())?;
            let end = End { process, count: 0, tag_sum: 0, is_final: true, lanes: Vec::new(), ..traffic.sent.clone()? };
            Some((*channel, Traffic { sent: None, received: Some(end) }))
        };
        for (channel, traffic) in Vec::from_iter(self.channels.entries.iter().filter_map(unused)) {
            self.channels.insert(channel, traffic, &mut self.mistakes);
        }
    }
}

/// The launcher knows those sends as operations. Without them, the channels of ranks that all wait to send cancel.
fn leave_out_pending_sends(rank: &impl Recorded, channels: &mut [(Channel, Traffic)]) {
    let mut ends: HashMap<_, _> = channels.iter_mut().filter_map(|(key, it)| Some((*key, it.sent.as_mut()?))).collect();
    for operation in rank.operations().unwrap_or_default() {
        let (from, communicator) = (operation.member(rank.process()), operation.communicator);
        if let Action::Send { to, tag, .. } = operation.action
            && let Some(end) = ends.get_mut(&Channel { communicator, from, to: to.member(from), class: tag_class(tag) })
        {
            (end.count, end.tag_sum) = (end.count.wrapping_sub(1), end.tag_sum.wrapping_sub(tag as u64));
        }
    }
}
