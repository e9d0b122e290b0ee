//! Tells a reader that has stalled from one that is only slow.

use std::time::Duration;

use rankrun_protocol::Instant;

/// How long a job that should be over waits for a reader that takes nothing.
const TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Stall {
    /// The backlog when it was last observed, and since when it has not shrunk.
    last: Option<(usize, Instant)>,
}

impl Stall {
    /// Returns whether the reader has taken nothing for too long.
    pub fn observe(&mut self, now: Instant, backlog: usize) -> bool {
        let since = self.last.filter(|&(before, _)| backlog >= before).map_or(now, |(_, since)| since);
        self.last = (backlog > 0).then_some((backlog, since));
        self.deadline().is_some_and(|deadline| deadline <= now)
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.last.map(|(_, since)| since + TIMEOUT)
    }
}
