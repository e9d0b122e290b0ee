//! Connects the [`Starter`](crate::start::Starter) to the node's other parts.

use std::sync::Arc;

use nix::sys::signal::{Signal, kill};
use rankrun_pmi::WorldId;
use rankrun_protocol::spec::WorldSpec;
use rankrun_protocol::{Instant, Pid};
use tracing::debug;

use super::Node;
use crate::inspect::debugging::Pause;
use crate::ranks::{Slot, memory};
use crate::start::{Parts, Starter};

impl Node {
    pub(super) fn prepare(&mut self, world: Arc<WorldSpec>) {
        let (starter, mut parts) = self.starter_and_parts();
        starter.prepare(world, &mut parts);
    }

    pub(super) fn start(&mut self, world: WorldId) {
        if !self.policy.is_ending() {
            self.starter.enqueue(world, &mut self.ranks, &mut self.input);
            self.debugging.expect(world, &self.ranks);
        }
    }

    pub(super) fn start_some(&mut self, now: Instant) {
        let (starter, mut parts) = self.starter_and_parts();
        for (slot, started) in starter.start_some(&mut parts) {
            self.ranks[slot].started = now;
            match started {
                Ok((pid, pause)) => self.handle_started(slot, pid, pause),
                Err(obstacle) => {
                    self.policy.handle_not_started(now, &mut self.ranks, slot, obstacle);
                    self.apply_policy(now);
                }
            }
        }
    }

    fn handle_started(&mut self, slot: Slot, pid: Pid, pause: Option<Pause>) {
        let process = self.ranks[slot].process;
        debug!(%process, %pid, "started");
        self.ranks[slot].leader = Some(pid);
        self.ranks.await_child(pid, slot);
        memory::handle_start(&mut self.ranks[slot]);
        self.wireup.handle_started(process, pid);
        match pause {
            Some(Pause::ForGdb { entry }) => {
                self.debugging.note_entry(process, entry);
                if !self.load_for_gdb(process, pid) {
                    self.debugging.handle_ready_for_gdb(process, pid);
                }
            }
            Some(Pause::ToFollow) => {
                self.watch_for_crash(process, pid);
                let _ = kill(pid, Signal::SIGCONT);
                self.debugging.debuggers.freed(process, pid);
            }
            None => self.debugging.debuggers.freed(process, pid),
        }
    }

    fn starter_and_parts(&mut self) -> (&mut Starter, Parts<'_>) {
        let Self { starter, registry, ranks, input, output, wireup, tuning, debugging, outbox, .. } = self;
        (starter, Parts { registry, ranks, input, output, wireup, tuning, debugging, outbox })
    }
}
