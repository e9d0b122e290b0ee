//! Acting on what the ranks ask for in PMI.

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use rankrun_pmi::{ClientId, Event, Process, RankSet, WorldId};
use rankrun_protocol::Instant;
use rankrun_protocol::Problem;
use rankrun_protocol::message::{BlockId, Part, Up};
use rankrun_protocol::report::{FailureKind, Stage};
use tracing::debug;

use super::Node;
use crate::ranks::Slot;

/// A socket's buffer is far smaller, so this only stops a process that outlived its rank and goes on.
const LAST_READS: usize = 256;

impl Node {
    /// Serves a rank out of turn.
    pub(super) fn handle_pmi_ready(&mut self, now: Instant, index: usize, hung_up: bool) {
        self.pmi.handle_ready(ClientId(index), hung_up);
        self.serve_client(now, ClientId(index));
    }

    pub(super) fn serve_pmi(&mut self, now: Instant) {
        self.handle_pmi_events(now);
        for _ in 0..self.pmi.served_per_turn() {
            let Some(client) = self.pmi.next_in_turn() else { break };
            self.serve_client(now, client);
        }
        self.look_for_stranded();
    }

    /// Reads what a rank sent before it ended, since that may be an `abort` or a `finalize`.
    pub(super) fn hear_out(&mut self, now: Instant, slot: Slot) {
        let Some(client) = self.ranks[slot].client else { return };
        self.pmi.handle_ready(client, true);
        for _ in 0..LAST_READS {
            if !self.serve_client(now, client) {
                break;
            }
        }
    }

    /// MPICH learns of deaths from SIGUSR1, and then asks who died. Open MPI would die of it.
    pub(super) fn handle_dead(&mut self, world: WorldId, ranks: &RankSet) {
        if self.pmix.serves(world) {
            return;
        }
        self.pmi.server.handle_dead(world, ranks);
        let survivors = self.ranks.iter().filter(|(_, rank)| rank.is_running() && rank.stage == Stage::Initialized);
        for pid in survivors.filter(|(_, rank)| rank.process.world == world).filter_map(|(_, rank)| rank.pid()) {
            let _ = kill(pid, Signal::SIGUSR1);
        }
    }

    /// Events come between reading and writing, so that a reply finds its consequences in place.
    fn serve_client(&mut self, now: Instant, client: ClientId) -> bool {
        let heard = self.pmi.read(client);
        self.inspection.handle_pmi_traffic(now);
        self.handle_pmi_events(now);
        self.pmi.write(&self.registry, client);
        heard
    }

    fn handle_pmi_events(&mut self, now: Instant) {
        while let Some(event) = self.pmi.server.poll_event() {
            self.handle_pmi_event(now, event);
        }
    }

    pub(super) fn handle_pmi_event(&mut self, now: Instant, event: Event) {
        match event {
            Event::Output(client) => self.pmi.write(&self.registry, client),
            Event::Init { process, pid } => {
                let pid = pid.or_else(|| self.identify_on_port(process));
                self.adopt_shared_memory(process.world);
                self.initialized(process, pid.map(|pid| Pid::from_raw(pid as i32)));
            }
            Event::Finalize { process } => self.finalized(now, process),
            Event::Abort { process, code, message } => {
                self.handle_abort(now, process, FailureKind::Aborted { code, message })
            }
            Event::Fault { process: Some(process), problem, remedy, .. } => {
                self.condemn(now, process, FailureKind::BadPmi(Problem { problem, remedy }));
            }
            Event::Fault { client, process: None, .. } => self.pmi.close(client),
            Event::Spawn { process, spawn } => self.outbox.push(Up::Spawn { asker: process, request: spawn }),
            Event::Name { process, request } => self.outbox.push(Up::Name { asker: process, request }),
            Event::WantsTopologyFile => self.scan_hardware(),
            Event::Fence { fence, data } => {
                debug!(?fence, bytes = data.len(), "entered a fence");
                self.contribute(Part::Fence { fence, data: vec![data] }, true);
            }
            Event::Fetch { table, block } => self.outbox.push(Up::Fetch(vec![BlockId { table, index: block }])),
        }
    }

    pub(super) fn initialized(&mut self, process: Process, pid: Option<Pid>) {
        debug!(%process, ?pid, "initialized");
        let Some(slot) = self.ranks.find(process) else { return };
        self.ranks[slot].stage = Stage::Initialized;
        self.ranks[slot].program = pid;
        self.follow(slot);
    }

    pub(super) fn finalized(&mut self, now: Instant, process: Process) {
        debug!(%process, "finalized");
        let Some(slot) = self.ranks.find(process) else { return };
        self.ranks[slot].stage = Stage::Finalized;
        self.unfollow(now, slot);
    }

    fn look_for_stranded(&mut self) {
        if self.ending.is_some() || self.ranks.worlds().all(|world| world.departed.is_empty()) {
            return;
        }
        let stranded = self.pmi.server.waiting().chain(self.pmix.waiting()).find_map(|(waiter, fence)| {
            fence.members.iter().find_map(|&(world, ref members)| {
                let rank = self.ranks.world(world)?.departed.intersection(members).first()?;
                Some(Up::Stranded { waiter, departed: Process { world, rank } })
            })
        });
        if let Some(message) = stranded.or_else(|| self.stranded_in_pmix()) {
            self.outbox.push(message);
        }
    }
}
