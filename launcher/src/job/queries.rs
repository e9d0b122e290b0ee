//! Questions to the nodes, whose answers merge on the way up and are waited for only so long.

use std::collections::BTreeMap;
use std::time::Duration;

use rankrun_pmi::{NodeSet, Process, WorldId};
use rankrun_protocol::Instant;
use rankrun_protocol::message::{Answer, Down, Query, QueryId};

use super::{Action, Job};
use crate::analysis::watch::Look;

#[derive(Default)]
pub struct Queries {
    open: BTreeMap<QueryId, Open>,
    asked: u32,
}

struct Open {
    asker: Asker,
    missing: NodeSet,
    answer: Answer,
    until: Instant,
}

pub enum Asker {
    /// Gets [`Action::Answered`].
    Caller,
    Desertion(Process),
    Suspension,
    /// Hears of the world that it spawned when the nodes of its own have.
    Spawn(Process, WorldId),
    Look(Look),
    /// The last output of the ranks that a look found in `MPI_Finalize`.
    Recall,
}

impl Queries {
    pub fn next_deadline(&self) -> Option<Instant> {
        self.open.values().map(|open| open.until).min()
    }
}

impl Job {
    /// Asks those of `nodes` that the job has. [`Action::Answered`] follows, exactly once.
    pub fn ask(&mut self, now: Instant, query: Query, nodes: NodeSet, patience: Duration) -> QueryId {
        self.ask_for(now, Asker::Caller, query, nodes, patience)
    }

    pub(super) fn ask_for(
        &mut self,
        now: Instant,
        asker: Asker,
        query: Query,
        nodes: NodeSet,
        patience: Duration,
    ) -> QueryId {
        let id = QueryId(self.queries.asked);
        self.queries.asked = self.queries.asked.wrapping_add(1);
        let nodes = nodes.intersection(&NodeSet::from_range(0..self.layout.nodes.len() as u32)).difference(&self.gone);
        let until = if nodes.is_empty() { now } else { now + patience };
        self.queries.open.insert(id, Open { asker, missing: nodes.clone(), answer: Answer::default(), until });
        self.send(Down::Query { id, nodes, query });
        id
    }

    pub(super) fn handle_answer(&mut self, now: Instant, id: QueryId, nodes: &NodeSet, answer: Answer) {
        let Some(open) = self.queries.open.get_mut(&id) else { return };
        open.missing = open.missing.difference(nodes);
        open.answer.merge(answer);
        self.expire_queries(now);
    }

    pub(super) fn expire_queries(&mut self, now: Instant) {
        let over = self.queries.open.extract_if(.., |_, open| open.missing.is_empty() || open.until <= now);
        for (id, Open { asker, missing, answer, .. }) in over.collect::<Vec<_>>() {
            match asker {
                Asker::Caller => self.actions.push_back(Action::Answered { id, answer, missing }),
                Asker::Desertion(deserter) => self.judge_desertion(now, deserter, &answer.statuses),
                Asker::Look(look) => self.handle_look(now, look, answer, &missing),
                Asker::Recall => self.handle_recalled(now, &answer),
                Asker::Spawn(asker, world) => self.confirm_spawn(asker, world),
                Asker::Suspension => self.ranks_are_stopped(),
            }
        }
    }
}
