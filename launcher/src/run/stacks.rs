//! Serves `rankrun stacks`. Those who ask while a look is under way share its answer.

use rankrun_pmi::NodeSet;
use rankrun_protocol::query::Query;
use rankrun_protocol::stack::{Samples, Snapshot};
use rankrun_protocol::{ClientId, Instant};

use super::Launcher;
use crate::analysis::watch::Look;
use crate::analysis::{Diagnosis, complete};
use crate::control::Reply;
use crate::job::Recipient;
use crate::render;

#[derive(Default)]
pub struct Inquiry {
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
        if self.requests.inquiry.clients.is_empty() {
            self.look(now, Look::Asked);
        }
        self.requests.inquiry.clients.push((client, json));
    }

    pub(super) fn forget_stacks_client(&mut self, client: ClientId) {
        self.requests.inquiry.clients.retain(|(waiting, _)| *waiting != client);
        if self.requests.inquiry.clients.is_empty() {
            self.requests.inquiry = Inquiry::default();
            self.job.cancel(Recipient::Stacks);
        }
    }

    pub(super) fn handle_stacks(&mut self, now: Instant, samples: Samples, missing: &NodeSet) {
        let Inquiry { clients, earlier: mut snapshots } = std::mem::take(&mut self.requests.inquiry);
        let is_first = snapshots.is_empty();
        snapshots.extend(complete(samples, self.job.layout.ranks_on(missing)));
        let diagnosis = Diagnosis::new(&snapshots);
        if is_first && missing.is_empty() && diagnosis.needs_more_samples() {
            self.look(now, Look::Longer);
            self.requests.inquiry = Inquiry { clients, earlier: snapshots };
            return;
        }
        for (client, json) in clients {
            let layout = &self.job.layout;
            let text = if json {
                render::json::stacks_line(&diagnosis, layout)
            } else {
                render::stacks::diagnosis(&diagnosis, layout)
            };
            self.requests.server.send(client, &Reply::Stacks(text));
        }
    }

    fn look(&mut self, now: Instant, look: Look) {
        self.job.ask(now, Recipient::Stacks, Query::Stacks(look.request()), NodeSet::everything(), look.limit())
    }
}
