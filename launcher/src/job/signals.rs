//! What the signals that the launcher gets do to the job.

use std::collections::HashMap;
use std::time::Duration;

use nix::sys::signal::Signal;
use rankrun_pmi::NodeSet;
use rankrun_protocol::Instant;
use rankrun_protocol::message::Down;
use rankrun_protocol::query::Query;

use super::event::{Cause, Event};
use super::queries::Asker;
use super::{Action, Job, Phase};

/// `timeout` signals its child and then its whole process group. Requests to end that come within this time are one.
const SAME_REQUEST: Duration = Duration::from_secs(1);
/// How long Ctrl-Z waits to hear that every node has stopped its ranks.
const SUSPEND_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Signals {
    /// When each kind of request to end last came.
    requests: HashMap<Signal, Instant>,
    suspended: bool,
}

impl Signals {
    pub fn asked_to_end(&self) -> bool {
        !self.requests.is_empty()
    }
}

impl Job {
    pub fn handle_signal(&mut self, now: Instant, signal: Signal) {
        let takes_signals = !matches!(self.phase, Phase::Killing | Phase::Concluded);
        match signal {
            Signal::SIGTSTP => self.suspend(now),
            Signal::SIGCONT => self.resume(now),
            Signal::SIGINT | Signal::SIGTERM | Signal::SIGQUIT => {
                self.hurried = true;
                if takes_signals {
                    self.handle_request_to_end(now, signal);
                }
            }
            _ if takes_signals && self.has_started() => self.forward(signal),
            _ => {}
        }
    }

    /// The first request goes to the ranks, and a second INT or TERM kills them.
    fn handle_request_to_end(&mut self, now: Instant, signal: Signal) {
        let earlier = self.signals.requests.get(&signal).copied();
        if earlier.is_some_and(|then| now < then + SAME_REQUEST) {
            return;
        }
        if !self.has_started() || (earlier.is_some() && signal != Signal::SIGQUIT) {
            return self.fail(Cause::Signalled { signal: signal as i32, killed_by_us: true });
        }
        if !self.hold_for_verdict(now, signal) {
            self.forward(signal);
        }
        self.signals.requests.insert(signal, now);
    }

    pub fn resume(&mut self, now: Instant) {
        if std::mem::take(&mut self.signals.suspended) {
            self.send(Down::Suspend(false));
            self.hold_deadlines(now, false);
        }
    }

    pub(super) fn ranks_are_stopped(&mut self) {
        if self.signals.suspended {
            self.actions.push_back(Action::Stop);
        }
    }

    /// Passing a signal on starts no timer, because a program may take long over the checkpoint that it asks for.
    pub(super) fn forward(&mut self, signal: Signal) {
        self.send(Down::Signal(signal as i32));
        self.emit(Event::Forwarded { signal: signal as i32 });
    }

    fn suspend(&mut self, now: Instant) {
        if !std::mem::replace(&mut self.signals.suspended, true) {
            self.hold_deadlines(now, true);
            self.send(Down::Suspend(true));
            // Our transports stop with us, so we stop only once the nodes have got the message.
            self.ask_for(now, Asker::Suspension, Query::Ping, NodeSet::everything(), SUSPEND_TIMEOUT);
        }
    }
}
