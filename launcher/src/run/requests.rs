//! Serves the requests that come in on the control socket.

use std::io;
use std::time::Duration;

use mio::Registry;
use rankrun_pmi::NodeSet;
use rankrun_protocol::query::{Answer, Query};
use rankrun_protocol::{ClientId, Instant};
use rankrun_tree::token::Source;

use super::stacks::Inquiry;
use super::{Launcher, mpir};
use crate::control::{Incoming, Logs, Reply, Request, Server};
use crate::job::Recipient;
use crate::render::words;

/// How long `rankrun jobs JOB` waits for a silent host before it lists the others.
const STATUS_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Requests {
    pub server: Server,
    pub logs: Logs,
    pub inquiry: Inquiry,
}

impl Requests {
    pub fn new(registry: &Registry) -> io::Result<Self> {
        let server = Server::listen(registry, Source::Control.token(0))?;
        Ok(Self { server, logs: Logs::default(), inquiry: Inquiry::default() })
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
                self.job.ask(now, Recipient::Client(client), Query::Status, NodeSet::everything(), STATUS_TIMEOUT);
            }
            Request::Stacks { json } => self.ask_for_stacks(now, client, json),
            Request::Debug(ask) => self.serve_debugger(client, ask),
            Request::Logs { ranks, follow } => match ranks.resolve(&self.job.layout) {
                Ok(_) => self.requests.logs.handle_request(client, ranks, follow, &mut self.requests.server),
                Err(unknown) => {
                    self.requests.server.send(client, &Reply::Refused(words::unknown_ranks(&unknown, &self.job.layout)))
                }
            },
        }
    }

    fn forget(&mut self, client: ClientId) {
        self.requests.logs.handle_gone(client);
        self.job.cancel(Recipient::Client(client));
        self.forget_stacks_client(client);
        self.forget_debugger(client);
    }

    /// `missing` are the nodes that gave no answer in time.
    pub(super) fn handle_answer(&mut self, now: Instant, recipient: Recipient, answer: Answer, missing: &NodeSet) {
        match (recipient, answer) {
            (Recipient::Mpir, Answer::Pids(pids)) => mpir::publish(&self.job, pids),
            (Recipient::Stacks, Answer::Stacks(samples)) => self.handle_stacks(now, samples, missing),
            (Recipient::Client(client), Answer::Status(statuses)) => {
                let layout = &self.job.layout;
                let ranks = statuses.into_iter().map(|status| (layout.host_of(status.process).into(), status));
                let silent = (!missing.is_empty()).then(|| words::hosts(missing, layout));
                self.requests.server.send(client, &Reply::Ranks { ranks: ranks.collect(), silent });
            }
            (recipient, _) => unreachable!("{recipient:?} asked a query of another kind"),
        }
    }
}
