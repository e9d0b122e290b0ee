//! An external command that passes no stdin on, as `ssh -n` and `blaunch -n` do.
//!
//! Nothing secret can reach such a proxy, so it makes a key of its own and prints the public half.

use super::Switchboard;
use crate::transport::pace::timeout;
use crate::transport::process::Process;
use crate::transport::quic::{PublicKey, deliver};
use crate::transport::transcript::Transcript;
use crate::transport::{LOGIN_LIMIT, Reporter, Target};

/// Waits for the call of the proxy behind `process`, and then attends to both.
pub async fn await_call(
    switchboard: &Switchboard,
    target: &Target,
    (process, key): (Process, PublicKey),
    transcript: &Transcript,
    reporter: &Reporter,
) {
    switchboard.expect(key, std::slice::from_ref(target));
    let mut running = std::pin::pin!(process.attend(transcript, reporter));
    let call = async {
        let line = tokio::select! {
            () = &mut running => None,
            line = timeout(LOGIN_LIMIT, switchboard.keep(target.id)) => line.ok(),
        };
        line.unwrap_or_else(|| Err(switchboard.no_call("its proxy has no stdin and did not call back", transcript)))
    };
    if let Some(line) = reporter.attempt(target.id, call).await {
        transcript.release().await;
        tokio::join!(running, deliver(line, target.id, reporter));
    }
}
