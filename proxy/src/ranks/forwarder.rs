//! Decides when a signal of the user's goes on to the ranks, so that each rank gets it exactly once.

use std::collections::HashMap;
use std::time::Duration;

use nix::sys::signal::Signal;
use rankrun_protocol::Instant;

use super::batch_signals::BatchSignals;

/// A batch system signals launcher, keeper and proxy at once. Copies that come within this time are one signal.
const SAME_SIGNAL: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, PartialEq)]
pub enum Sender {
    Launcher,
    /// It was sent to the proxy or its keeper.
    Local,
}

pub struct Forwarder {
    /// When each signal was last accepted, and from whom.
    last: HashMap<Signal, (Instant, Sender)>,
    queued: Vec<Signal>,
    batch: Option<BatchSignals>,
}

impl Forwarder {
    /// Inside a batch job, this installs signal handlers.
    pub fn install() -> Self {
        Self { last: HashMap::new(), queued: Vec::new(), batch: BatchSignals::watch() }
    }

    /// Returns false for a copy of a signal that has just been accepted. The launcher sends no copies of its own.
    pub fn accept(&mut self, now: Instant, signal: Signal, sender: Sender) -> bool {
        if let Some(&(then, earlier_sender)) = self.last.get(&signal)
            && now < then + SAME_SIGNAL
            && (sender == Sender::Local || earlier_sender == Sender::Local)
        {
            return false;
        }
        self.last.insert(signal, (now, sender));
        true
    }

    /// While ranks are starting, a signal waits for the last of them, which would otherwise never get it.
    pub fn queue(&mut self, now: Instant, signal: Signal, is_starting: bool) {
        match &mut self.batch {
            Some(batch) if !is_starting => batch.hold(now, signal),
            _ => self.queued.push(signal),
        }
    }

    /// The signals to send now.
    pub fn take_due(&mut self, now: Instant, is_starting: bool) -> Vec<Signal> {
        let mut due = if is_starting { Vec::new() } else { std::mem::take(&mut self.queued) };
        if let Some(batch) = &mut self.batch {
            due.extend(batch.take_due(now));
        }
        due
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        if self.queued.is_empty() { self.batch.as_ref()?.next_deadline() } else { Some(Instant::ZERO) }
    }
}
