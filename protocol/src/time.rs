//! Points in time. A span of time is a [`Duration`].

use std::ops::{Add, AddAssign, Sub};
use std::time::Duration;

/// A point on the clock of one event loop, which starts at [`Instant::ZERO`].
///
/// State machines are told the time in this form, so a test or the simulator can make it up. Each process has its
/// own clock, so an instant never travels in a message. Arithmetic saturates, because spans come from users and peers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Instant(Duration);

impl Instant {
    /// When the loop began. As a deadline it means "at once".
    pub const ZERO: Self = Self(Duration::ZERO);
    /// As a deadline it means "never".
    pub const MAX: Self = Self(Duration::MAX);

    /// The instant that long after the loop began.
    pub const fn at(since_start: Duration) -> Self {
        Self(since_start)
    }

    pub const fn from_secs(seconds: u64) -> Self {
        Self(Duration::from_secs(seconds))
    }

    pub const fn since_start(self) -> Duration {
        self.0
    }
}

impl Add<Duration> for Instant {
    type Output = Self;

    fn add(self, span: Duration) -> Self {
        Self(self.0.saturating_add(span))
    }
}

impl AddAssign<Duration> for Instant {
    fn add_assign(&mut self, span: Duration) {
        *self = *self + span;
    }
}

impl Sub<Duration> for Instant {
    type Output = Self;

    fn sub(self, span: Duration) -> Self {
        Self(self.0.saturating_sub(span))
    }
}

/// The time from `earlier` until `self`; zero if `earlier` is in fact later.
impl Sub for Instant {
    type Output = Duration;

    fn sub(self, earlier: Self) -> Duration {
        self.0.saturating_sub(earlier.0)
    }
}
