//! What the signals that the launcher gets do to the job.

use std::time::Duration;

use nix::sys::signal::Signal;
use rankrun_pmi::NodeSet;
use rankrun_protocol::Instant;
use rankrun_protocol::message::Down;
use rankrun_protocol::query::Query;

use super::event::{Cause, Event};
use super::queries::Asker;
use super::{Action, Job, Phase};

#[derive(Default)]
pub struct Signals {
    /// The requests to end that the ranks have been given.
    forwarded: Vec<Signal>,
    suspended: bool,
}

impl Signals {
    pub fn asked_to_end(&self) -> bool {
        !self.forwarded.is_empty()
    }
}

impl Job {
    pub fn handle_signal(&mut self, now: Instant, signal: Signal) {
        let ends = matches!(signal, Signal::SIGINT | Signal::SIGTERM | Signal::SIGQUIT);
        let again = signal != Signal::SIGQUIT && self.signals.forwarded.contains(&signal);
        self.hurried |= ends;
        match signal {
            Signal::SIGTSTP => self.suspend(now),
            Signal::SIGCONT => self.resume(now),
            _ if matches!(self.phase, Phase::Killing | Phase::Concluded) => {}
            _ if ends && (again || !self.has_started()) => {
                self.fail(Cause::Signalled { signal: signal as i32, killed_by_us: true });
            }
            _ if self.has_started() => {
                if !(ends && self.hold_for_verdict(now, signal)) {
                    self.forward(signal);
                }
                self.signals.forwarded.extend(ends.then_some(signal));
            }
            _ => {}
        }
    }

    pub fn resume(&mut self, now: Instant) {
        if std::mem::take(&mut self.signals.suspended) {
            self.send(Down::Suspend(false));
            self.hold_deadlines(now, false);
        }
    }

    pub(super) fn ranks_are_stopped(&mut self) {
        self.actions.extend(self.signals.suspended.then_some(Action::Stop));
    }

    /// Programs checkpoint on these, so passing one on starts no kill.
    pub(super) fn forward(&mut self, signal: Signal) {
        self.send(Down::Signal(signal as i32));
        self.emit(Event::Forwarded { signal: signal as i32 });
    }

    fn suspend(&mut self, now: Instant) {
        if !std::mem::replace(&mut self.signals.suspended, true) {
            self.hold_deadlines(now, true);
            self.send(Down::Suspend(true));
            // Our transports stop with us, so first hear that the word has arrived.
            self.ask_for(now, Asker::Suspension, Query::Ping, NodeSet::everything(), Duration::from_secs(2));
        }
    }
}
