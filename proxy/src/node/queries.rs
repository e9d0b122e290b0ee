//! Answering the launcher's questions about this node's ranks.

use std::collections::HashSet;

use bytes::Bytes;
use rankrun_pmi::{RankSet, WorldId};
use rankrun_protocol::Instant;
use rankrun_protocol::message::Part;
use rankrun_protocol::query::{Answer, Query, QueryId};
use rankrun_protocol::report::{Chunk, RankPid, RankStatus};
use rankrun_protocol::top::{Overview, View};

use super::Node;
use crate::ranks::memory;
use crate::sys::proc::{self, Stat};

impl Node {
    pub(super) fn answer(&mut self, now: Instant, id: QueryId, query: &Query) {
        let answer = match query {
            Query::Ping => Answer::Ping,
            Query::Status => Answer::Status(self.statuses()),
            Query::Memory => Answer::Memory(memory::read(&mut self.ranks)),
            Query::Pids if self.starter.has_unstarted() => return self.postponed.push((id, query.clone())),
            Query::Pids => Answer::Pids(self.pids()),
            Query::Stacks(request) => return self.inspection.sample(id, *request, now),
            Query::Profile => return self.calls.ask_for_profile(id, now),
            Query::Check(question) => return self.calls.ask(now, id, question, &mut self.outbox),
            Query::Recent(ranks) => Answer::Recent(self.recent(ranks)),
            Query::Top(view) => Answer::Top(Box::new(self.overview(view, now))),
        };
        self.outbox.contribute(Part::Answer { id, answer }, true);
    }

    pub(super) fn cancel_query(&mut self, id: QueryId) {
        self.postponed.retain(|(postponed, _)| *postponed != id);
        self.inspection.cancel(id);
    }

    pub(super) fn answer_postponed(&mut self, now: Instant) {
        for (id, query) in std::mem::take(&mut self.postponed) {
            self.answer(now, id, &query);
        }
    }

    fn statuses(&self) -> Vec<RankStatus> {
        let waiting: HashSet<_> = self.wireup.waiting().map(|(process, _)| process).collect();
        let statuses = self.ranks.iter().filter_map(|(_, rank)| {
            let pid = rank.pid()?;
            let stat = rank.is_running().then(|| Stat::of(pid)).flatten();
            // The program is no descendant of its wrapper once that has put it in the background.
            let roots = [rank.leader, rank.program].into_iter().flatten().filter(|_| rank.is_running());
            let family: HashSet<_> = roots.flat_map(proc::family).collect();
            let family: Vec<_> = family.into_iter().filter_map(Stat::of).collect();
            Some(RankStatus {
                process: rank.process,
                pid,
                stage: rank.stage,
                in_barrier: waiting.contains(&rank.process),
                exit: rank.exit,
                state: stat.map_or('X', |stat| stat.state),
                cpu: family.iter().map(Stat::cpu).sum(),
                resident_bytes: family.iter().map(Stat::resident_bytes).sum(),
            })
        });
        statuses.collect()
    }

    fn overview(&mut self, view: &View, now: Instant) -> Overview {
        let mut overview = self.inspection.overview(view, self.outbox.node(), &self.ranks, now);
        if let Some(detail) = &mut overview.chosen
            && let Some(slot) = self.ranks.find(detail.row.process)
        {
            detail.output = self.output.recent(slot).flat_map(|(_, data)| data).copied().collect();
        }
        overview
    }

    fn pids(&self) -> Vec<RankPid> {
        let first_world = self.ranks.iter().filter(|(_, rank)| rank.process.world == WorldId(0));
        first_world.filter_map(|(_, rank)| Some(RankPid { rank: rank.process.rank, pid: rank.pid()? })).collect()
    }

    fn recent(&self, ranks: &RankSet) -> Vec<Chunk> {
        let chosen = self.ranks.iter().filter(|(_, rank)| ranks.contains(rank.process.rank));
        let chunks = chosen.flat_map(|(slot, rank)| {
            self.output.recent(slot).map(|(stream, data)| Chunk {
                world: rank.process.world,
                ranks: RankSet::one(rank.process.rank),
                stream,
                continues: false,
                data: Bytes::copy_from_slice(data),
            })
        });
        chunks.collect()
    }
}
