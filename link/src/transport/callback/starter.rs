//! Watches a command that starts proxies which are to call back, such as `srun`.

use std::rc::Rc;
use std::time::Duration;

use rankrun_protocol::Problem;
use tokio::time::sleep;

use super::listener::CallbackListener;
use crate::transport::bootstrap::process::Process;
use crate::transport::bootstrap::transcript::Transcript;
use crate::transport::interface::Reporter;
use crate::transport::secure::{Contact, PublicKey};

/// Once `srun` has reported a failed task, the other proxies get this long to call, so that they are not blamed.
const AFTER_FAILURE: Duration = Duration::from_secs(3);
pub const CHECK_INTERVAL: Duration = Duration::from_millis(100);

/// What `srun` says to our `SLURM_CPU_BIND=none` at a site that never binds.
const HARMLESS: &str = "lacks support for cpu binding";

pub struct StarterWatch {
    /// The command's name, for errors.
    pub name: &'static str,
    pub listener: Rc<CallbackListener>,
    /// The token of the proxies that this command starts.
    pub key: PublicKey,
    pub transcript: Transcript,
    pub reporter: Reporter,
    /// Makes the error from what went wrong, what the command printed, and where the proxy was to call.
    pub explain: fn(&str, &str, &Contact) -> Problem,
}

impl StarterWatch {
    /// Fails the proxies that have not called when the command ends or `timeout` has passed.
    /// Returning drops `process`, which kills a command that still runs.
    pub async fn run(self, process: Process, timeout: Duration) {
        let mut running = std::pin::pin!(process.supervise(&self.transcript, &self.reporter));
        let all_called = tokio::select! {
            () = &mut running => {
                if self.listener.awaits(self.key) {
                    self.give_up(&format!("{} ended before its proxy called back", self.name));
                }
                return self.release_text().await;
            }
            all_called = self.await_calls(timeout) => all_called,
            () = self.reporter.finishing() => !self.listener.awaits(self.key),
        };
        if all_called {
            self.release_text().await;
            running.await;
        } else {
            self.give_up("its proxy did not call back");
            // Killing the command now would kill the proxies that did call, and their loss would be reported instead.
            tokio::select! {
                () = running => {}
                () = self.reporter.finishing() => {}
            }
        }
    }

    /// Counts its own pauses and not the clock, so that time spent stopped is not held against the proxies.
    async fn await_calls(&self, mut time_left: Duration) -> bool {
        while self.listener.awaits(self.key) {
            if time_left.is_zero() {
                return false;
            }
            if self.transcript.mentions(": task") {
                time_left = time_left.min(AFTER_FAILURE);
            }
            sleep(CHECK_INTERVAL).await;
            time_left = time_left.saturating_sub(CHECK_INTERVAL);
        }
        true
    }

    async fn release_text(&self) {
        self.transcript.omit(HARMLESS);
        self.transcript.release().await;
    }

    fn give_up(&self, problem: &str) {
        self.transcript.omit(HARMLESS);
        self.listener.give_up(self.key, &(self.explain)(problem, &self.transcript.take(), self.listener.contact()));
    }
}
