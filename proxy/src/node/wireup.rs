//! Acting on what the ranks ask of PMI and PMIx.

use nix::sys::signal::{Signal, kill};
use rankrun_pmi::{Process, WorldId};
use rankrun_protocol::report::{Exit, FailureKind, Stage};
use rankrun_protocol::{Instant, Pid};
use tracing::debug;

use super::Node;
use crate::ranks::{Slot, policy};
use crate::wireup::Event;

impl Node {
    pub(super) fn serve_requests(&mut self, now: Instant) {
        self.pass_loaded_to_gdb();
        self.wireup.schedule_turn();
        self.poll_wireup(now);
        while self.admit_loaded(now) {
            self.poll_wireup(now);
        }
        self.report_stranded();
    }

    pub(super) fn serve_out_of_turn(&mut self, now: Instant, process: Process) {
        self.wireup.schedule_request(process);
        self.poll_wireup(now);
    }

    pub(super) fn serve_last_requests(&mut self, now: Instant, slot: Slot, exit: Exit) {
        self.wireup.schedule_last_requests(self.ranks[slot].process, exit);
        self.poll_wireup(now);
    }

    /// MPICH learns of deaths from SIGUSR1, and then asks who died. Open MPI would die of that signal.
    pub(super) fn handle_dead(&mut self, world: WorldId) {
        if self.wireup.uses_pmix(world) {
            return;
        }
        let survivors = self.ranks.iter().filter(|(_, rank)| rank.is_running() && rank.stage == Stage::Initialized);
        for pid in survivors.filter(|(_, rank)| rank.process.world == world).filter_map(|(_, rank)| rank.pid()) {
            let _ = kill(pid, Signal::SIGUSR1);
        }
    }

    fn poll_wireup(&mut self, now: Instant) {
        while let Some(event) = self.wireup.poll(now, &mut self.outbox) {
            match event {
                Event::Calling { process, pid } => self.handle_calling(now, process, pid),
                Event::Initialized { process, pid } => self.initialized(now, process, pid),
                Event::Finalized(process) => self.finalized(now, process),
                Event::Aborted { process, code, message } => {
                    self.handle_abort(now, process, FailureKind::Aborted { code, message });
                }
                Event::Failed { process, problem } => self.fail_rank(now, process, FailureKind::BadPmi(problem)),
                Event::Printed { process, text } => {
                    if let Some(slot) = self.ranks.find(process) {
                        self.output.insert(now, slot, text, &mut self.outbox);
                    }
                }
                Event::Activity => self.inspection.handle_pmi_traffic(now),
            }
        }
    }

    fn initialized(&mut self, now: Instant, process: Process, pid: Option<Pid>) {
        debug!(%process, ?pid, "initialized");
        let Some(slot) = self.ranks.find(process) else { return };
        self.begin_program(now, slot, pid);
        self.follow(slot);
    }

    fn finalized(&mut self, now: Instant, process: Process) {
        debug!(%process, "finalized");
        let Some(slot) = self.ranks.find(process) else { return };
        self.finalize_program(slot);
        self.unfollow(now, slot);
    }

    fn report_stranded(&mut self) {
        if self.policy.is_ending() || self.ranks.worlds().all(|world| world.departed.is_empty()) {
            return;
        }
        let stranded = policy::stranded_in_barrier(&self.ranks, self.wireup.waiting()).or_else(|| {
            let mut worlds = self.ranks.worlds().map(|world| world.spec.id).filter(|&id| self.wireup.uses_pmix(id));
            worlds.find_map(|world| policy::stranded_in_pmix(&self.ranks, world))
        });
        if let Some(message) = stranded {
            self.outbox.push(message);
        }
    }
}
