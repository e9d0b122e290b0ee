//! The MPIR interface, through which parallel debuggers learn each rank's host and process id.

mod symbols;

use std::time::Duration;

use rankrun_protocol::Instant;
use rankrun_protocol::query::Query;
use rankrun_protocol::report::RankPid;
use rankrun_proxy::sys::proc::Status;

use crate::job::{Job, Recipient};

/// A debugger that attaches to a running job expects the table to be there, so it is filled unasked. The delay keeps
/// that off the start, and spares short jobs altogether.
const UNWATCHED_DELAY: Duration = Duration::from_secs(1);
/// Nodes answer only when they have started all their ranks, which may take long.
const START_TIMEOUT: Duration = Duration::from_secs(3600);

#[derive(Default)]
pub enum Mpir {
    #[default]
    Idle,
    Due(Instant),
}

impl Mpir {
    /// The first world's ranks are being started.
    pub fn handle_started(&mut self, now: Instant, job: &mut Job) {
        *self = Self::Due(if symbols::being_debugged() || is_traced() { now } else { now + UNWATCHED_DELAY });
        self.handle_time(now, job);
    }

    pub fn handle_time(&mut self, now: Instant, job: &mut Job) {
        if self.deadline().is_some_and(|due| due <= now) {
            let nodes = job.layout.worlds[0].placement.nodes();
            *self = Self::Idle;
            if job.is_running() {
                job.ask(now, Recipient::Mpir, Query::Pids, nodes, START_TIMEOUT);
            }
        }
    }

    pub fn deadline(&self) -> Option<Instant> {
        if let Self::Due(due) = *self { Some(due) } else { None }
    }
}

/// Fills the table with the answer to the query.
pub fn publish(job: &Job, mut pids: Vec<RankPid>) {
    // If a rank has no process, the job is failing, and a debugger would have nothing to attach to.
    if pids.len() == job.layout.worlds[0].size() as usize {
        pids.sort_unstable();
        symbols::publish(&job.layout, pids.into_iter().map(|rank| rank.pid));
    }
}

/// Plain gdb does not set `MPIR_being_debugged`.
fn is_traced() -> bool {
    Status::own().is_some_and(|status| status.tracer().is_some())
}
