//! Serves `rankrun stacks`. Those who ask while a look is under way share its answer.

use rankrun_pmi::NodeSet;
use rankrun_protocol::Instant;
use rankrun_protocol::message::{Query, QueryId};
use rankrun_protocol::stack::{Samples, Snapshot};

use super::Launcher;
use crate::analysis::watch::Look;
use crate::analysis::{Diagnosis, complete};
use crate::control::{ClientId, Reply};

pub struct Inquiry {
    pub query: QueryId,
    /// Who waits, and whether for JSON.
    clients: Vec<(ClientId, bool)>,
    /// The first look's samples, during the second.
    earlier: Vec<Snapshot>,
}

impl Launcher {
    pub(super) fn ask_for_stacks(&mut self, now: Instant, client: ClientId, json: bool) {
        if !self.job.has_started() {
            let why = "the job is still starting: no rank runs until every host is ready";
            return self.requests.server.send(client, &Reply::Refused(why.into()));
        }
        let mut inquiry = self.requests.inquiry.take().unwrap_or_else(|| Inquiry {
            query: self.look(now, Look::Asked),
            clients: Vec::new(),
            earlier: Vec::new(),
        });
        inquiry.clients.push((client, json));
        self.requests.inquiry = Some(inquiry);
    }

    pub(super) fn handle_stacks(&mut self, inquiry: Inquiry, samples: Samples, missing: &NodeSet) {
        let Inquiry { clients, earlier: mut snapshots, .. } = inquiry;
        let is_first = snapshots.is_empty();
        snapshots.extend(complete(samples, missing, &self.job.layout));
        let diagnosis = Diagnosis::new(&snapshots, &self.job.layout);
        if is_first && missing.is_empty() && diagnosis.deserves_longer_look() {
            let query = self.look(self.clock.now(), Look::Longer);
            self.requests.inquiry = Some(Inquiry { query, clients, earlier: snapshots });
            return;
        }
        for (client, json) in clients {
            let layout = &self.job.layout;
            let text = if json { format!("{}\n", diagnosis.to_json(layout)) } else { diagnosis.text(layout) };
            self.requests.server.send(client, &Reply::Stacks(text));
        }
    }

    fn look(&mut self, now: Instant, look: Look) -> QueryId {
        self.job.ask(now, Query::Stacks(look.request()), NodeSet::everything(), look.limit())
    }
}
