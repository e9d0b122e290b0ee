//! The MPIR interface, through which parallel debuggers learn each rank's host and process id.

mod symbols;

use std::time::Duration;

use rankrun_protocol::Instant;
use rankrun_protocol::message::{Answer, Query, QueryId};
use rankrun_proxy::sys::procfs::Status;

use crate::job::Job;

/// A debugger that attaches to a running job expects the table to be there, so it is filled unasked. The delay keeps
/// that off the start, and spares short jobs altogether.
const UNWATCHED_DELAY: Duration = Duration::from_secs(1);
const PATIENCE: Duration = Duration::from_secs(3600);

#[derive(Default)]
pub enum Mpir {
    #[default]
    Idle,
    Due(Instant),
    Asked(QueryId),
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
            *self = if job.is_running() { Self::Asked(job.ask(now, Query::Pids, nodes, PATIENCE)) } else { Self::Idle };
        }
    }

    pub fn deadline(&self) -> Option<Instant> {
        if let Self::Due(due) = *self { Some(due) } else { None }
    }

    pub fn awaits(&self, id: QueryId) -> bool {
        matches!(*self, Self::Asked(asked) if asked == id)
    }

    pub fn handle_answer(&mut self, job: &Job, Answer { mut pids, .. }: Answer) {
        *self = Self::Idle;
        // With a rank missing the job is failing, and there is nothing to attach to.
        if pids.len() == job.layout.worlds[0].size() as usize {
            pids.sort_unstable();
            symbols::publish(&job.layout, pids.into_iter().map(|rank| rank.pid));
        }
    }
}

/// Plain gdb does not set `MPIR_being_debugged`.
fn is_traced() -> bool {
    Status::of(std::process::id().cast_signed()).is_some_and(|status| status.tracer().is_some())
}
