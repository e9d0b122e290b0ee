//! Whether a rank has waited in one call from one survey to the next.

use std::sync::atomic::Ordering::Relaxed;

use rankrun_protocol::Pid;

use super::reading::Reading;
use super::threads::{Sleepers, Threads};

pub struct Stillness {
    threads: Threads,
    /// What the previous survey saw, if the rank was waiting.
    last: Option<Sight>,
}

#[derive(PartialEq)]
struct Sight {
    version: u64,
    /// The ids of the threads that wait in MPI.
    waiting: Vec<u32>,
    /// `None` if the others were not looked at, or one of them could act.
    others: Option<Sleepers>,
}

impl Stillness {
    pub fn new(pid: Pid) -> Self {
        Self { threads: Threads::new(pid), last: None }
    }

    /// Call once in each survey.
    pub fn is_waiting(&mut self, rank: &Reading<'_>) -> bool {
        let last = self.last.take();
        self.last = self.look(rank, last.as_ref().map(|last| last.version));
        self.last.as_ref().is_some_and(|sight| sight.others.is_some()) && self.last == last
    }

    fn look(&mut self, rank: &Reading<'_>, last_version: Option<u64>) -> Option<Sight> {
        let version = rank.version();
        let inside = || rank.callers().iter().enumerate().filter(|(_, caller)| caller.site.load(Relaxed) != 0);
        let all_wait = inside().count() > 0 && inside().all(|(_, caller)| caller.waits_for.load(Relaxed) != 0);
        if !all_wait || !version.is_multiple_of(2) || !rank.is_trusted() || rank.program.ended.is_some() {
            return None;
        }
        let waiting = Vec::from_iter(inside().map(|(_, caller)| caller.thread_id.load(Relaxed)));
        let is_serial = rank.checks.is_serial.load(Relaxed) != 0 && rank.callers().len() == 1;
        // The tables and the threads take time to read, so a busy rank is spared that.
        if last_version != Some(version) {
            return Some(Sight { version, waiting, others: is_serial.then(Sleepers::new) });
        }
        let active = rank.active();
        inside().try_for_each(|(thread, _)| rank.awaited_by(thread, &active).map(drop))?;
        let others = if is_serial { Some(Sleepers::new()) } else { self.threads.sleepers(&waiting) };
        (rank.version() == version).then_some(Sight { version, waiting, others })
    }
}
