//! How long a link may be silent. Both ends of a link apply the same rule, unless a proxy is to outwait its parent.

use std::time::Duration;

use rankrun_protocol::message::Down;
use rankrun_protocol::spec::Settings;

const WARN_AFTER: Duration = Duration::from_secs(15);
/// The longest silence that is allowed while the job is suspended.
const PAUSED_LIMIT: Duration = Duration::from_secs(24 * 60 * 60);
/// The longest silence that is allowed once the job is being killed, so that a lost node does not hold up its end.
const KILLING_LIMIT: Duration = Duration::from_secs(3);

#[derive(Clone, Copy, Debug)]
pub struct LinkTimeout {
    timeout: Duration,
    outwaits_parent: bool,
    paused: bool,
    killing: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Response {
    Fine,
    Warn,
    GiveUp,
}

impl LinkTimeout {
    pub fn new(settings: &Settings) -> Self {
        Self {
            timeout: settings.link_timeout,
            outwaits_parent: settings.outwaits_parent,
            paused: false,
            killing: false,
        }
    }

    /// Returns whether the rule changed, after which silence is counted afresh.
    pub fn observe(&mut self, message: &Down) -> bool {
        match message {
            Down::PauseTimeouts(paused) => self.paused = *paused,
            Down::Kill if !self.killing => self.killing = true,
            _ => return false,
        }
        true
    }

    pub fn is_paused(&self) -> bool {
        self.paused
    }

    /// The time between heartbeats: several to a limit, and rare enough not to disturb the ranks.
    pub fn period(&self) -> Duration {
        let limit = if self.killing { KILLING_LIMIT.min(self.timeout) } else { self.timeout };
        (limit / 6).clamp(Duration::from_millis(50), Duration::from_secs(3))
    }

    pub fn judge(&self, silence: Duration) -> Response {
        let (warning, limit) = match (self.killing, self.paused) {
            (true, _) => (Duration::MAX, KILLING_LIMIT.min(self.timeout)),
            (_, true) => (Duration::MAX, PAUSED_LIMIT),
            _ => (WARN_AFTER.min(self.timeout / 2), self.timeout),
        };
        match silence {
            _ if silence >= limit => Response::GiveUp,
            _ if silence >= warning => Response::Warn,
            _ => Response::Fine,
        }
    }

    /// After this much silence the parent has certainly given up, whenever its heartbeats happen to be due.
    pub fn given_up_after(&self) -> Duration {
        (if self.paused { PAUSED_LIMIT } else { self.timeout }).saturating_add(4 * self.period())
    }

    /// How long a proxy waits for its parent. Killing does not shorten it: the ranks are gone, and
    /// their last output is still worth delivering.
    pub fn has_lost_parent(&self, silence: Duration) -> bool {
        !self.outwaits_parent && Self { killing: false, ..*self }.judge(silence) == Response::GiveUp
    }
}
