//! How long a link may be silent. Both ends of a link apply the same rule.

use std::time::Duration;

use rankrun_protocol::message::Down;

const WARN_AFTER: Duration = Duration::from_secs(15);
/// Even a suspended job does not wait for ever.
const PATIENT_LIMIT: Duration = Duration::from_secs(24 * 60 * 60);
/// A job that is being killed does not wait long for a node that cannot hear.
const KILLING_LIMIT: Duration = Duration::from_secs(3);

#[derive(Clone, Copy, Debug)]
pub struct Tolerance {
    timeout: Duration,
    patient: bool,
    killing: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Fine,
    Warn,
    GiveUp,
}

impl Tolerance {
    pub fn new(timeout: Duration) -> Self {
        Self { timeout, patient: false, killing: false }
    }

    /// Returns whether the rule changed, after which silence is counted afresh.
    pub fn observe(&mut self, message: &Down) -> bool {
        match message {
            Down::PauseTimeouts(patient) => self.patient = *patient,
            Down::Kill if !self.killing => self.killing = true,
            _ => return false,
        }
        true
    }

    pub fn is_patient(&self) -> bool {
        self.patient
    }

    /// The time between heartbeats: several to a limit, and rare enough not to disturb the ranks.
    pub fn period(&self) -> Duration {
        let limit = if self.killing { KILLING_LIMIT.min(self.timeout) } else { self.timeout };
        (limit / 6).clamp(Duration::from_millis(50), Duration::from_secs(3))
    }

    pub fn judge(&self, silence: Duration) -> Verdict {
        let (warning, limit) = match (self.killing, self.patient) {
            (true, _) => (Duration::MAX, KILLING_LIMIT.min(self.timeout)),
            (_, true) => (Duration::MAX, PATIENT_LIMIT),
            _ => (WARN_AFTER.min(self.timeout / 2), self.timeout),
        };
        match silence {
            _ if silence >= limit => Verdict::GiveUp,
            _ if silence >= warning => Verdict::Warn,
            _ => Verdict::Fine,
        }
    }

    /// The silence after which a parent has surely given up, however its ticks fall.
    pub fn given_up_after(&self) -> Duration {
        (if self.patient { PATIENT_LIMIT } else { self.timeout }).saturating_add(4 * self.period())
    }

    /// How long a proxy waits for its parent. Killing does not shorten it: the ranks are gone, and
    /// their last output is still worth delivering.
    pub fn has_lost_parent(&self, silence: Duration) -> bool {
        Self { killing: false, ..*self }.judge(silence) == Verdict::GiveUp
    }
}
