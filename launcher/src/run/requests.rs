//! Serves the requests that come in on the control socket.

use std::collections::HashMap;
use std::io;
use std::time::Duration;

use mio::Registry;
use rankrun_pmi::NodeSet;
use rankrun_protocol::Instant;
use rankrun_protocol::message::{Answer, Query, QueryId};
use rankrun_tree::token::Source;

use super::Launcher;
use super::stacks::Inquiry;
use crate::control::{ClientId, Incoming, Logs, Reply, Request, Server};
use crate::render::words;

/// How long `rankrun jobs JOB` waits for a silent host before it lists the others.
const STATUS_PATIENCE: Duration = Duration::from_secs(10);

pub struct Requests {
    pub server: Server,
    pub logs: Logs,
    /// Who waits for which query of the ranks' status.
    listings: HashMap<QueryId, ClientId>,
    pub inquiry: Option<Inquiry>,
}

impl Requests {
    pub fn new(registry: &Registry) -> io::Result<Self> {
        let server = Server::listen(registry, Source::Control.token(0))?;
        Ok(Self { server, logs: Logs::default(), listings: HashMap::new(), inquiry: None })
    }
}

impl Launcher {
    pub(super) fn serve_requests(&mut self, now: Instant) {
        for incoming in self.requests.server.handle_ready(&self.job.layout) {
            match incoming {
                Incoming::Request(client, request) => self.serve(now, client, request),
                Incoming::Gone(client) => self.forget(client),
            }
        }
        self.requests.logs.handle_ready(&mut self.requests.server);
    }

    fn serve(&mut self, now: Instant, client: ClientId, request: Request) {
        match request {
            Request::Ranks => {
                let query = self.job.ask(now, Query::Status, NodeSet::everything(), STATUS_PATIENCE);
                self.requests.listings.insert(query, client);
            }
            Request::Stacks { json } => self.ask_for_stacks(now, client, json),
            Request::Debug(ask) => self.serve_debugger(client, ask),
            Request::Logs { ranks, follow } => match self.debugging.hub.roster(&self.job.layout).resolve(&ranks) {
                Ok(_) => self.requests.logs.handle_request(client, ranks, follow, &mut self.requests.server),
                Err(problem) => self.requests.server.send(client, &Reply::Refused(problem)),
            },
        }
    }

    fn forget(&mut self, client: ClientId) {
        self.requests.logs.handle_gone(client);
        self.forget_debugger(client);
    }

    /// `missing` are the nodes that gave no answer in time.
    pub(super) fn handle_answer(&mut self, query: QueryId, answer: Answer, missing: &NodeSet) {
        if let Some(inquiry) = self.requests.inquiry.take_if(|inquiry| inquiry.query == query) {
            self.handle_stacks(inquiry, answer.stacks, missing);
        } else if let Some(client) = self.requests.listings.remove(&query) {
            let layout = &self.job.layout;
            let ranks = answer.statuses.into_iter().map(|status| (layout.host_of(status.process).into(), status));
            let silent = (!missing.is_empty()).then(|| words::hosts(missing, layout));
            self.requests.server.send(client, &Reply::Ranks { ranks: ranks.collect(), silent });
        }
    }
}
