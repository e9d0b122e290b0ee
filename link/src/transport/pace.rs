//! Waiting for a server that turns logins away because too many are under way (sshd's `MaxStartups`).

use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::LOGIN_LIMIT;

const FIRST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);

pub struct Backoff {
    pause: Duration,
    deadline: Instant,
}

impl Backoff {
    pub fn new() -> Self {
        Self { pause: FIRST_PAUSE, deadline: Instant::now() + LOGIN_LIMIT }
    }

    /// Waits before another try, or returns `false` if it is time to give up.
    pub async fn wait(&mut self) -> bool {
        if Instant::now() + self.pause >= self.deadline {
            return false;
        }
        // At random, or those who were turned away together would come back together.
        sleep(self.pause.mul_f64(0.5 + fastrand::f64())).await;
        self.pause = LONGEST_PAUSE.min(self.pause * 2);
        true
    }
}
