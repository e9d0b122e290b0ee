//! Connects the parts of a node. Each part owns its state; the methods here only carry one part's events to others.

mod ending;
mod inrank;
mod queries;
mod stacks;
mod start;
mod wireup;

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use mio::event::Event;
use mio::{Registry, Waker};
use nix::sys::signal::Signal;
use rankrun_link::shared_buffers::SharedBuffers;
use rankrun_pmi::WorldId;
use rankrun_protocol::Instant;
use rankrun_protocol::message::{Directed, Down, Up};
use rankrun_protocol::query::{Query, QueryId};
use rankrun_protocol::spec::{NodeSpec, Settings};
use rankrun_tree::token::Source;

use crate::calls::Observer;
use crate::inrank::InRank;
use crate::inspect::Inspector;
use crate::inspect::debugging::Debugging;
use crate::outbox::Outbox;
use crate::ranks::{Forwarder, Policy, Programs, Ranks, Sender, Slot};
use crate::start::{Staging, Starter};
use crate::stdio::{Input, Output};
use crate::sys::scratch::Scratch;
use crate::tuning::Tuning;
use crate::wireup::Wireup;

/// Each turn of the loop: any `handle_*` calls, then [`work`](Self::work), then
/// [`take_messages`](Self::take_messages).
pub struct Node {
    settings: Arc<Settings>,
    registry: Registry,
    /// For work on other threads, whose results [`Source::Waker`] announces.
    pub waker: Arc<Waker>,
    scratch: Scratch,
    staging: Staging,
    starter: Starter,
    ranks: Ranks,
    /// Queries that wait until every rank has been started.
    postponed: Vec<(QueryId, Query)>,
    wireup: Wireup,
    inrank: InRank,
    tuning: Tuning,
    calls: Observer,
    output: Output,
    input: Input,
    policy: Policy,
    programs: Programs,
    forwarder: Forwarder,
    inspection: Inspector,
    debugging: Debugging,
    outbox: Outbox,
}

impl Node {
    pub fn new(
        spec: NodeSpec,
        settings: Arc<Settings>,
        registry: Registry,
        waker: Arc<Waker>,
        scratch: Scratch,
        stdin: Option<OwnedFd>,
        shared: Option<SharedBuffers>,
    ) -> io::Result<Self> {
        Ok(Self {
            staging: Staging::new(settings.staging),
            inrank: InRank::default(),
            calls: Observer::new(&settings, waker.clone()),
            tuning: Tuning::new(settings.clone()),
            inspection: Inspector::new(&settings, waker.clone()),
            input: Input::new(&settings.stdin),
            outbox: Outbox::new(spec.id),
            wireup: Wireup::new(spec.id, &settings, registry.try_clone()?, waker.clone(), &scratch),
            debugging: Debugging::new(settings.debug.clone()),
            starter: Starter::new(spec, settings.clone(), stdin)?,
            settings,
            registry,
            waker,
            scratch,
            ranks: Ranks::default(),
            postponed: Vec::new(),
            output: Output::new(shared),
            policy: Policy::default(),
            programs: Programs::default(),
            forwarder: Forwarder::install(),
        })
    }

    pub fn handle_down(&mut self, now: Instant, message: Down) {
        self.wireup.handle_down(now, &message);
        if self.settings.profile && !self.policy.is_ending() && matches!(message, Down::Kill | Down::Finish { .. }) {
            self.outbox.push(Up::PmiRequests(self.wireup.pmi_requests_served()));
        }
        match message {
            Down::Prepare(world) => {
                if let Some(world) = self.staging.handle_world(world, &mut self.outbox) {
                    self.prepare(world);
                }
            }
            Down::FilePiece { piece, .. } => {
                for world in self.staging.handle_piece(piece, &self.scratch, &mut self.outbox) {
                    self.prepare(world);
                }
            }
            Down::FabricFound => self.tuning.handle_fabric_found(),
            Down::Start(world) => self.start(world),
            Down::Departed { world, ranks } => self.ranks.add_departed(world, &ranks),
            Down::Dead { world, .. } => self.handle_dead(world),
            Down::Retire(world) => self.retire(world),
            Down::Stdin(data) => self.input.push(data),
            Down::Signal(number) => {
                if let Ok(signal) = Signal::try_from(number) {
                    self.handle_signal(now, signal, Sender::Launcher);
                }
            }
            Down::Suspend(suspend) => self.suspend(suspend),
            Down::Query { id, query, .. } => self.answer(now, id, &query),
            Down::Cancel { id, .. } => self.cancel_query(id),
            Down::To { message: Directed::Describe(process), .. } => {
                self.policy.handle_describe(&self.ranks, process);
                self.apply_policy(now);
            }
            Down::To { message: Directed::Debug(client, request), .. } => {
                self.debugging.handle_request(now, client, request, &self.ranks, &mut self.inspection);
            }
            Down::Kill => self.kill(now),
            Down::Finish { success } => self.finish(now, success),
            // These are for the wire-up alone.
            Down::Outline { .. } | Down::Release { .. } | Down::Blocks(_) | Down::To { .. } => {}
            Down::Setup { .. } | Down::Examine(_) | Down::Adopt(_) | Down::PauseTimeouts(_) => {}
        }
    }

    pub fn handle_ready(&mut self, source: Source, index: usize, event: &Event) {
        match source {
            Source::Program => self.programs.handle_ready(Slot(index)),
            Source::Pmi | Source::PmiPort | Source::Pmix => {
                self.wireup.handle_ready(source, index, event.is_read_closed())
            }
            Source::Crash => self.inspection.handle_crash_socket(),
            Source::Output => self.output.handle_ready(index, event.is_read_closed()),
            // `work` looks at the rest each turn.
            _ => {}
        }
    }

    /// Gives each part its turn. Output comes last, at most about `room` bytes, so that a flood cannot delay PMI or an
    /// ending.
    pub fn work(&mut self, now: Instant, room: usize) {
        self.start_some(now);
        self.forward_signals(now);
        self.answer_postponed(now);
        self.serve_crash_calls(now);
        self.serve_requests(now);
        self.inspect(now);
        self.calls.work(now, &mut self.outbox);
        self.check_programs(now);
        self.serve_debuggers(now);
        self.input.work(now, &self.ranks, &mut self.outbox);
        self.advance_ending(now);
        self.calls.work_on_check(now, self.policy.is_over(), &mut self.outbox);
        let sent = self.outbox.len();
        self.output.read(now, room, &self.ranks, &mut self.outbox);
        if self.outbox.len() > sent {
            self.inspection.handle_output(now);
        }
    }

    pub fn take_messages(&mut self) -> Vec<Up> {
        let mut messages = self.outbox.take();
        for message in &mut messages {
            if let Up::Spawn { asker, request } = message {
                request.link = self.calls.spawning(*asker);
            }
        }
        messages
    }

    pub fn next_deadline(&self, has_room: bool) -> Option<Instant> {
        if self.starter.is_starting() {
            return Some(Instant::ZERO);
        }
        let output = self.output.next_deadline(has_room);
        output
            .into_iter()
            .chain(self.wireup.next_deadline())
            .chain(self.calls.next_deadline())
            .chain(self.calls.next_sample())
            .chain(self.inrank.next_deadline())
            .chain(self.forwarder.next_deadline())
            .chain(self.programs.next_deadline())
            .chain(self.policy.next_deadline())
            .chain(self.input.next_deadline())
            .chain(self.inspection.next_deadline())
            .chain(self.debugging.debuggers.deadline())
            .min()
    }

    pub fn input_backlog(&self) -> usize {
        self.input.backlog()
    }

    fn retire(&mut self, world: WorldId) {
        self.starter.retire(world);
        self.calls.retire(world);
        self.output.retire(world, &self.ranks);
        let slots = self.ranks.retire(world);
        self.policy.retire(&slots);
        for slot in slots {
            self.programs.forget(slot);
        }
    }
}
