//! What the ranks of a simulated program would have recorded under `--check`. The real code makes replies of it.
//!
//! The ranks form a grid. In each step a rank sends to the next one and to one half the job away, receives likewise,
//! and reduces over the world and over its column. Most channels and every column so span the launcher's subtrees.

use std::collections::BTreeMap;

use rankrun_pmi::{Process, Rank};
use rankrun_protocol::calls::MpiSite;
use rankrun_protocol::check::{
    Action, Arguments, Awaited, Channel, Collective, CommunicatorId, Data, End, Lane, Membership, Operation, Origin,
    Page, Peer, Progress, Question, Recorded, Reply, Round, SiteKey, Step, StepKind, Trace, Traffic, hash,
};
use rankrun_protocol::stack::{Frame, Source};

/// The rank that makes a mistake by itself.
pub const CULPRIT: Rank = Rank(17);
const WORLD: CommunicatorId = CommunicatorId(0);
const ROWS: u32 = 3;
/// How many of its latest reductions a rank has kept.
const KEPT_ROUNDS: u64 = 4;
const TAG: i32 = 7;

const CALLS: [&str; 5] = ["MPI_Send", "MPI_Recv", "MPI_Allreduce", "MPI_Comm_split", "MPI_Finalize"];
const SEND: SiteKey = SiteKey(0);
const RECEIVE: SiteKey = SiteKey(1);
const REDUCE: SiteKey = SiteKey(2);
const SPLIT: SiteKey = SiteKey(3);
const FINALIZE: SiteKey = SiteKey(4);

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Usage {
    pub steps: u64,
    pub slip: Option<Slip>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Slip {
    /// In the culprit's last reduction over its column.
    Operator,
    /// The culprit sends one more message to the far rank.
    Unreceived,
    /// Every rank waits for the previous one, which has sent another tag.
    Deadlock,
}

pub struct Records {
    pub process: Process,
    pub size: u32,
    pub usage: Usage,
    pub has_finalized: bool,
}

pub fn answer(question: &Question, ranks: &[Records]) -> Reply {
    let mut reply = Reply::of(question, ranks);
    match question {
        Question::Survey => {
            let waiting = ranks.iter().filter(|rank| rank.usage.slip == Some(Slip::Deadlock));
            reply.survey.waiting = waiting.map(|rank| rank.process).collect();
            reply.survey.progress = reply.survey.waiting.len() as u64;
        }
        Question::Sites { keys, of, .. } if ranks.iter().any(|rank| of.contains(rank.process)) => {
            let site = |SiteKey(key)| MpiSite {
                call: CALLS[key as usize].into(),
                frame: Frame { source: Some(Source { file: "grid.c".into(), line: key as u32 }), ..Frame::default() },
            };
            reply.sites = keys.iter().map(|&key| (key, site(key))).collect();
        }
        _ => {}
    }
    reply
}

impl Records {
    fn makes(&self, slip: Slip) -> bool {
        self.usage.slip == Some(slip) && (slip == Slip::Deadlock || self.process.rank == CULPRIT)
    }

    /// The rank that is this far ahead, round the ring.
    fn ahead(&self, distance: u32) -> u32 {
        (self.process.rank.0 + distance) % self.size
    }

    fn end(&self, site: SiteKey, count: u64, with_lanes: bool) -> End {
        let data =
            Data { name: Some("MPI_INT".into()), count: Some(1), is_total: false, bytes: Some(4), pattern: Some(1) };
        End {
            process: self.process,
            origin: Origin::World,
            count,
            tag_sum: count * TAG as u64,
            tag: Some(TAG),
            pending: 0,
            is_ordered: true,
            is_final: self.has_finalized,
            last_site: site,
            lanes: Vec::from_iter(with_lanes.then_some(Lane { site, data, count, first: 1, last: count })),
        }
    }
}

impl Recorded for Records {
    fn process(&self) -> Process {
        self.process
    }

    fn memberships(&self) -> Vec<Membership> {
        let (Rank(rank), columns, count) = (self.process.rank, self.size / ROWS, self.usage.steps);
        let membership = |id, origin, member, size, is_wrong: bool| {
            let now = Progress { count, calls: hash((count, is_wrong)), ..Progress::default() };
            Membership {
                id,
                origin,
                member,
                size,
                now,
                mark: now,
                counts_collectives: true,
                counts_messages: true,
                ended_at: self.has_finalized.then_some(FINALIZE),
                is_final: self.has_finalized,
                has_wildcard: false,
            }
        };
        let (column, height) = (rank % columns, (self.size - rank % columns).div_ceil(columns));
        vec![
            membership(WORLD, Origin::World, rank, self.size, false),
            membership(
                CommunicatorId(hash(column)),
                Origin::Made(SPLIT),
                rank / columns,
                height,
                self.makes(Slip::Operator),
            ),
        ]
    }

    fn rounds(&self, pages: &BTreeMap<CommunicatorId, Page>) -> Vec<(CommunicatorId, u64, Round)> {
        let mut rounds = Vec::new();
        for Membership { id, origin, .. } in self.memberships() {
            let Some(&Page::From { first, most }) = pages.get(&id) else { continue };
            let last = self.usage.steps;
            for number in (first.max(last.saturating_sub(KEPT_ROUNDS) + 1)..=last).take(most as usize) {
                let is_wrong = id != WORLD && number == last && self.makes(Slip::Operator);
                let operator = Some(if is_wrong { "MPI_MAX" } else { "MPI_SUM" }.into());
                let arguments = Arguments { communicator: Some(origin), operator, ..Arguments::default() };
                let call = Collective { function: 0, site: REDUCE, arguments, is_uniform: true };
                let calls = [(call, [self.process].into_iter().collect())].into();
                rounds.push((id, number, Round { members: 1, calls, calls_before: Some(number), ..Round::default() }));
            }
        }
        rounds
    }

    fn operations(&self) -> Option<Vec<Operation>> {
        let from = Some(Peer::new(self.ahead(self.size - 1), self.process.rank.0));
        let receive = Operation {
            awaited: Some(Awaited { site: RECEIVE, thread: 0, is_one_of_many: false }),
            site: RECEIVE,
            action: Action::Receive { from, tag: Some(TAG + 1), earlier: 0 },
            communicator: WORLD,
            origin: Origin::World,
            shift: 0,
        };
        Some(Vec::from_iter(self.makes(Slip::Deadlock).then_some(receive)))
    }

    fn channels(&self, with_lanes: bool) -> Vec<(Channel, Traffic)> {
        let (Rank(own), steps) = (self.process.rank, self.usage.steps);
        let channel = |from, to| Channel { communicator: WORLD, from, to, class: TAG as u16 };
        let mut channels = Vec::new();
        for (distance, slip) in [(1, Slip::Deadlock), (self.size / 2, Slip::Unreceived)] {
            let sent = Some(self.end(SEND, steps + u64::from(self.makes(slip)), with_lanes));
            channels.push((channel(own, self.ahead(distance)), Traffic { sent, received: None }));
            let received = Some(self.end(RECEIVE, steps, with_lanes));
            channels.push((channel(self.ahead(self.size - distance), own), Traffic { sent: None, received }));
        }
        channels
    }

    fn trace(&self) -> Trace {
        let peer = |distance| Peer::new(self.ahead(distance), self.process.rank.0);
        let (send, receive) = (StepKind::Send(peer(1), TAG), StepKind::Receive(peer(self.size - 1), TAG));
        // The receive is begun first and completed last, which is safe.
        let order = [(receive, 1, true, false), (send, 0, true, true), (receive, 1, false, true)];
        let step =
            |number| order.map(|(kind, site, begins, ends)| Step { kind, begins, ends, communicator: 0, site, number });
        let steps = (1..=self.usage.steps.min(6)).flat_map(step).collect();
        Trace { communicators: vec![(WORLD, Origin::World, 0)], sites: vec![SEND, RECEIVE], steps }
    }
}
