//! Loads the library into a rank for the parts that want it there, and holds the rank's first reply back meanwhile.

use rankrun_pmi::Process;
use rankrun_protocol::calls::Unobserved;
use rankrun_protocol::{Instant, Pid};

use super::Node;
use crate::inrank::{Request, SharedRecords};

impl Node {
    /// The process `pid` has sent its first request of PMI or PMIx.
    pub(super) fn handle_calling(&mut self, now: Instant, process: Process, pid: Pid) {
        self.inspection.stop_watching_calls(pid);
        if let Some(early) = self.inrank.take_loaded_early(process, pid) {
            self.observe(process, pid, early.records);
            return self.wireup.admit(process);
        }
        match self.load_library(now, process, pid) {
            Ok(true) => return,
            Ok(false) => {}
            Err(reason) => self.observe(process, pid, Err(reason)),
        }
        self.wireup.admit(process);
    }

    /// The rank is stopped at its `exec`. Returns whether it is getting the library, which it cannot once gdb has it.
    pub(super) fn load_for_gdb(&mut self, process: Process, pid: Pid) -> bool {
        let (observes, may_yield) = (self.calls.is_on(), self.tuning.starts_yielding(process.world));
        // The rest of a request would come too early here: MPI has yet to read its variables and to set its handlers.
        let request = Request { observes, may_yield, ..Request::default() };
        !request.is_empty() && self.inrank.load_for_gdb(process, pid, request)
    }

    pub(super) fn pass_loaded_to_gdb(&mut self) {
        while let Some((process, pid)) = self.inrank.poll_for_gdb() {
            self.debugging.handle_ready_for_gdb(process, pid);
        }
    }

    /// Lets the next rank that has waited for the library go on. Returns whether there was one.
    pub(super) fn admit_loaded(&mut self, now: Instant) -> bool {
        if self.inrank.is_in_use() {
            self.inrank.set_yields(self.tuning.yields(self.ranks.unfinished()));
        }
        let Some(finished) = self.inrank.poll(now) else { return false };
        self.observe(finished.process, finished.pid, finished.records);
        if self.ranks.find(finished.process).is_some_and(|slot| self.ranks[slot].is_running()) {
            self.wireup.admit(finished.process);
        }
        true
    }

    fn observe(&mut self, process: Process, pid: Pid, records: Result<SharedRecords, Unobserved>) {
        if matches!(records, Err(Unobserved::CannotTrace)) {
            self.inspection.handle_untraceable(process, pid);
        }
        if let Some(world) = self.ranks.world(process.world) {
            self.calls.handle_init(process, &world.spec, pid, records);
        }
    }

    /// Returns whether loading has begun, or there is no need of it.
    fn load_library(&mut self, now: Instant, process: Process, pid: Pid) -> Result<bool, Unobserved> {
        let crash_socket = self.inspection.crash_socket(&self.registry);
        if !self.tuning.is_on() && !self.calls.is_on() && crash_socket.is_none() {
            return Ok(false);
        }
        let mut link_map = self.inrank.link_map(process.world, pid)?;
        let mut request = self.tuning.request(process, pid, &mut link_map, &self.ranks, &mut self.outbox);
        request.observes = self.calls.is_on();
        request.crash_socket = crash_socket;
        if request.is_empty() {
            return Ok(false);
        }
        if self.inrank.load(process, pid, link_map, request, now) { Ok(true) } else { Err(Unobserved::NoGlibc) }
    }
}
