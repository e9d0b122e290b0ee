//! An external command that passes no stdin on, as `ssh -n` and `blaunch -n` do.
//!
//! Nothing secret can reach such a proxy, so it makes a key of its own and prints the public half.

use super::listener::CallbackListener;
use crate::transport::bootstrap::process::Process;
use crate::transport::bootstrap::transcript::Transcript;
use crate::transport::explain;
use crate::transport::interface::{Reporter, Target};
use crate::transport::secure::{PublicKey, deliver};
use crate::transport::timeouts::{LOGIN_TIMEOUT, timeout};

/// Waits for the call of the proxy behind `process`, and then runs for as long as either lives.
pub async fn await_call(
    listener: &CallbackListener,
    target: &Target,
    (process, key): (Process, PublicKey),
    transcript: &Transcript,
    reporter: &Reporter,
) {
    listener.expect(key, std::slice::from_ref(target));
    let mut running = std::pin::pin!(process.supervise(transcript, reporter));
    let call = async {
        let arrival = tokio::select! {
            () = &mut running => None,
            arrival = timeout(LOGIN_TIMEOUT, listener.keep(target.id)) => arrival.ok(),
        };
        let problem = "its proxy has no stdin and did not call back";
        arrival.unwrap_or_else(|| Err(explain::no_call(problem, &transcript.take(), listener.contact())))
    };
    if let Some(connection) = reporter.attempt(target.id, call).await {
        transcript.release().await;
        tokio::join!(running, deliver(connection, target.id, reporter));
    }
}
