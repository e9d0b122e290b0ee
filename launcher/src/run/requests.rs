//! Serves the requests that come in on the control socket.

use std::collections::BTreeMap;
use std::io;
use std::time::Duration;

use mio::Registry;
use rankrun_pmi::NodeSet;
use rankrun_protocol::check::Involved;
use rankrun_protocol::query::Query;
use rankrun_protocol::report::RankStatus;
use rankrun_protocol::stack::{Samples, Snapshot};
use rankrun_protocol::top::{Overview, View};
use rankrun_protocol::{ClientId, Instant};
use rankrun_tree::token::Source;

use crate::analysis::watch::SampleReason;
use crate::analysis::{Diagnosis, complete};
use crate::control::debug::Hub;
use crate::control::{Incoming, Logs, Refusal, Reply, Request, Server};
use crate::debugger::wire::{Ask, Tell};
use crate::job::choice::Choice;
use crate::job::{Job, Recipient};

/// How long `rankrun jobs JOB` waits for a silent host before it lists the others.
const STATUS_TIMEOUT: Duration = Duration::from_secs(10);
/// How long `rankrun top` waits for one. Its next question must reach the others before their lease runs out.
const TOP_TIMEOUT: Duration = Duration::from_millis(1500);

pub struct Requests {
    pub server: Server,
    pub logs: Logs,
    /// Who waits for stacks. A client that asks while samples are being taken shares them.
    awaiting_stacks: Vec<ClientId>,
    /// The first series of samples, while a second and longer one is taken.
    first_samples: Vec<Snapshot>,
    /// What the samples show, while the ranks' pending calls are fetched.
    diagnosis: Option<Diagnosis>,
    /// The clients that wait for an overview, and of how many worlds each has the layout.
    viewers: BTreeMap<ClientId, usize>,
}

impl Requests {
    pub fn new(registry: &Registry) -> io::Result<Self> {
        let server = Server::listen(registry, Source::Control.token(0))?;
        Ok(Self {
            server,
            logs: Logs::default(),
            awaiting_stacks: Vec::new(),
            first_samples: Vec::new(),
            diagnosis: None,
            viewers: BTreeMap::new(),
        })
    }

    pub fn handle_ready(&mut self, now: Instant, job: &mut Job, hub: &mut Hub) {
        for incoming in self.server.handle_ready(&job.layout) {
            match incoming {
                Incoming::Request(client, request) => self.serve(now, client, request, job, hub),
                Incoming::Gone(client) => self.forget(client, job, hub),
            }
        }
        self.logs.handle_ready(&mut self.server);
    }

    /// `silent` are the nodes that gave no answer in time.
    pub fn handle_statuses(&mut self, client: ClientId, statuses: Vec<RankStatus>, silent: NodeSet, job: &Job) {
        self.server.send(client, &Reply::Ranks { statuses, silent, layout: job.layout.clone() });
    }

    pub fn handle_overview(&mut self, client: ClientId, overview: Box<Overview>, silent: NodeSet, job: &Job) {
        let is_known = self.viewers.remove(&client) == Some(job.layout.worlds.len());
        self.server.send(client, &Reply::Top { overview, silent, layout: (!is_known).then(|| job.layout.clone()) });
    }

    pub fn handle_samples(&mut self, now: Instant, samples: Samples, silent: &NodeSet, job: &mut Job) {
        let mut snapshots = std::mem::take(&mut self.first_samples);
        let is_first = snapshots.is_empty();
        snapshots.extend(complete(samples, job.layout.ranks_on(silent)));
        let diagnosis = Diagnosis::new(&snapshots);
        if is_first && silent.is_empty() && diagnosis.needs_more_samples() {
            self.first_samples = snapshots;
            return sample(now, SampleReason::Longer, job);
        }
        self.diagnosis = Some(diagnosis);
        job.ask_for_pending(now, Recipient::Stacks, None);
    }

    pub fn handle_pending(&mut self, recipient: Recipient, pending: Option<Vec<Involved>>, job: &Job) {
        if let Recipient::Client(client) = recipient {
            return self.server.send(client, &Reply::Debug(Tell::Pending(pending)));
        }
        let Some(diagnosis) = self.diagnosis.take() else { return };
        let reply = Reply::Stacks { diagnosis: Diagnosis { pending, ..diagnosis }, layout: job.layout.clone() };
        for client in self.awaiting_stacks.drain(..) {
            self.server.send(client, &reply);
        }
    }

    fn serve(&mut self, now: Instant, client: ClientId, request: Request, job: &mut Job, hub: &mut Hub) {
        match request {
            Request::Ranks => {
                job.ask(now, Recipient::Client(client), Query::Status, NodeSet::everything(), STATUS_TIMEOUT);
            }
            Request::Stacks if !job.has_started() => self.server.send(client, &Reply::Refused(Refusal::Starting)),
            Request::Stacks => {
                if self.awaiting_stacks.is_empty() {
                    sample(now, SampleReason::Asked, job);
                }
                self.awaiting_stacks.push(client);
            }
            Request::Debug(Ask::Pending(ranks)) => job.ask_for_pending(now, Recipient::Client(client), Some(ranks)),
            Request::Top { view, known_worlds } => self.ask_for_overview(now, client, view, known_worlds, job),
            Request::Debug(Ask::Output) => self.logs.follow(client, Choice::All),
            Request::Debug(ask) => hub.handle_ask(client, ask, &job.layout),
            Request::Logs { ranks, follow } => match ranks.resolve(&job.layout) {
                Ok(_) => self.logs.handle_request(client, ranks, follow, &mut self.server),
                Err(unknown) => self.server.send(client, &Reply::Refused(Refusal::UnknownRanks(unknown))),
            },
        }
    }

    /// The viewer asks for each overview, and only once it has the last. So one that stalls costs nothing.
    fn ask_for_overview(&mut self, now: Instant, client: ClientId, view: View, known_worlds: usize, job: &mut Job) {
        if self.viewers.insert(client, known_worlds).is_none() {
            let nodes = if job.has_started() { NodeSet::everything() } else { NodeSet::new() };
            job.ask(now, Recipient::Client(client), Query::Top(view), nodes, TOP_TIMEOUT);
        }
    }

    /// Also stops the work that only this client was waiting for.
    fn forget(&mut self, client: ClientId, job: &mut Job, hub: &mut Hub) {
        self.logs.handle_gone(client);
        self.viewers.remove(&client);
        hub.handle_gone(client, &job.layout);
        job.cancel(Recipient::Client(client));
        self.awaiting_stacks.retain(|waiting| *waiting != client);
        if self.awaiting_stacks.is_empty() {
            self.first_samples.clear();
            self.diagnosis = None;
            job.cancel(Recipient::Stacks);
        }
    }
}

fn sample(now: Instant, reason: SampleReason, job: &mut Job) {
    job.ask(now, Recipient::Stacks, Query::Stacks(reason.request()), NodeSet::everything(), reason.limit());
}
