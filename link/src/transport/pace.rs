//! Waiting for a host: time limits that rest while we are stopped, and pauses for a busy server.

use std::pin::pin;
use std::time::Duration;

use tokio::time::error::Elapsed;
use tokio::time::sleep;

use super::LOGIN_LIMIT;

/// The most that one stop of this process, however long, takes from a limit.
const SLICE: Duration = Duration::from_millis(250);
const FIRST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);

/// As tokio's, but the time that we spend stopped, as by Ctrl-Z, is not held against the peer.
pub async fn timeout<T>(limit: Duration, work: impl Future<Output = T>) -> Result<T, Elapsed> {
    let (mut work, mut left) = (pin!(work), limit);
    loop {
        let slice = left.min(SLICE);
        left -= slice;
        match tokio::time::timeout(slice, &mut work).await {
            Err(_) if !left.is_zero() => {}
            outcome => return outcome,
        }
    }
}

/// For a server that turns logins away because too many are under way (sshd's `MaxStartups`).
pub struct Backoff {
    pause: Duration,
    waited: Duration,
}

impl Backoff {
    pub fn new() -> Self {
        Self { pause: FIRST_PAUSE, waited: Duration::ZERO }
    }

    /// Waits before another try, or returns `false` if it is time to give up.
    pub async fn wait(&mut self) -> bool {
        self.waited += self.pause;
        if self.waited >= LOGIN_LIMIT {
            return false;
        }
        // At random, or those who were turned away together would come back together.
        sleep(self.pause.mul_f64(0.5 + fastrand::f64())).await;
        self.pause = LONGEST_PAUSE.min(self.pause * 2);
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_limit_passes_but_not_while_we_are_stopped() {
        let stopped_midway = async {
            tokio::task::yield_now().await;
            std::thread::sleep(3 * SLICE);
            tokio::task::yield_now().await;
            sleep(SLICE / 10).await;
        };
        assert!(timeout(3 * SLICE, stopped_midway).await.is_ok());
        assert!(timeout(SLICE + SLICE / 10, std::future::pending::<()>()).await.is_err());
    }
}
