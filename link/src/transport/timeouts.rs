//! Waiting for a host: timeouts that pause while this process is stopped, and retries for a busy server.

use std::pin::pin;
use std::time::Duration;

use tokio::time::error::Elapsed;
use tokio::time::sleep;

/// How long a login may stay unanswered.
pub const LOGIN_TIMEOUT: Duration = Duration::from_secs(60);
/// How long the launcher waits for a host to accept a connection. TCP has tried five times by then.
pub const CONNECT_TIMEOUT: Duration = Duration::from_secs(20);
/// The same for a proxy and its child's host. It is short because a firewall may stand between nodes,
/// and the launcher takes over a child that its parent cannot reach.
pub const CHILD_CONNECT_TIMEOUT: Duration = Duration::from_secs(3);

/// A timeout is counted in slices of this length, so a stop of this process costs it one slice at most.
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
    time_left: Duration,
}

impl Backoff {
    /// A proxy gives up early, since the launcher then tries from its own address.
    pub fn new(in_proxy: bool) -> Self {
        Self { pause: FIRST_PAUSE, time_left: if in_proxy { CHILD_CONNECT_TIMEOUT } else { LOGIN_TIMEOUT } }
    }

    /// Waits before another try, or returns `false` if it is time to give up.
    pub async fn wait(&mut self) -> bool {
        self.time_left = self.time_left.saturating_sub(self.pause);
        if self.time_left.is_zero() {
            return false;
        }
        // The pause is random, or clients that were turned away together would come back together.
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
