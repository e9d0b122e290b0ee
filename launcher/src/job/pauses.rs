//! Counts the reasons why the job's time limits do not run: it is suspended, or a debugger holds a rank.

use std::time::Duration;

use rankrun_protocol::Instant;

#[derive(Default)]
pub struct Pauses {
    count: u32,
    /// When the first of the present reasons arose.
    since: Instant,
}

impl Pauses {
    pub fn is_paused(&self) -> bool {
        self.count > 0
    }

    pub fn add(&mut self, now: Instant) {
        if !self.is_paused() {
            self.since = now;
        }
        self.count += 1;
    }

    /// Returns how long the pause took if this ends it, and otherwise zero.
    pub fn remove(&mut self, now: Instant) -> Duration {
        let is_last = self.count == 1;
        self.count = self.count.saturating_sub(1);
        if is_last { now - self.since } else { Duration::ZERO }
    }
}
