//! Running the remote command on an SSH channel, and joining that channel to a socket.

use std::rc::Rc;

use rankrun_protocol::Problem;
use russh::client::Msg;
use russh::{Channel, ChannelMsg};
use tokio::io::{AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use tokio::task::JoinSet;

use super::host_check::Session;
use super::settings::Settings;
use crate::endpoint::Endpoint;
use crate::transport::bootstrap::greeting::{Greeting, STDIO, greet};
use crate::transport::bootstrap::process::EXIT_TIMEOUT;
use crate::transport::bootstrap::search::{PeerOptions, Search, stdio_words};
use crate::transport::bootstrap::transcript::Transcript;
use crate::transport::explain;
use crate::transport::timeouts::{LOGIN_TIMEOUT, timeout};

/// The largest packet that OpenSSH takes.
const PACKET: usize = 32 * 1024;
const NO_STATUS: &str = "the connection closed";

/// Starts the peer. The set holds the task that moves its bytes, which yields how the command ended.
/// `None` if the server opens no channel, as for a second try under `MaxSessions 1`.
pub async fn start_peer(
    session: &Session,
    settings: &Settings,
    peer: PeerOptions,
    transcript: &Rc<Transcript>,
) -> Result<Option<(Endpoint, JoinSet<String>)>, Problem> {
    let mut search = Search::new(peer, &stdio_words(STDIO, peer.role));
    loop {
        let channel = timeout(LOGIN_TIMEOUT, session.channel_open_session()).await;
        let Ok(channel) = channel.map_err(|_| explain::unanswered(""))? else { return Ok(None) };
        execute(&channel, settings, search.line()).await.map_err(|error| explain::ended(&error.to_string(), ""))?;
        let (mut ours, theirs) = UnixStream::pair().map_err(|error| explain::resources(&error))?;
        let mut task = JoinSet::new();
        task.spawn_local(relay(channel, theirs, transcript.clone()));

        let (from_peer, to_peer) = ours.split();
        let greeting = greet(from_peer, to_peer, transcript).await?;
        if greeting == Greeting::Linked {
            return Ok(Some((Endpoint::of_async_socket(ours).map_err(|error| explain::resources(&error))?, task)));
        }
        drop(ours);
        let ending = match timeout(EXIT_TIMEOUT, task.join_next()).await {
            Ok(Some(Ok(ending))) => ending,
            _ => NO_STATUS.into(),
        };
        search.try_again(&greeting, &ending, &transcript.take())?;
    }
}

async fn execute(channel: &Channel<Msg>, settings: &Settings, line: String) -> Result<(), russh::Error> {
    for (name, value) in settings.environment() {
        channel.set_env(false, name, value).await?;
    }
    channel.exec(true, line).await
}

async fn relay(channel: Channel<Msg>, mut socket: UnixStream, transcript: Rc<Transcript>) -> String {
    let (mut from_peer, to_peer) = channel.split();
    let (from_user, mut to_user) = socket.split();
    let outward = async {
        let mut from_user = BufReader::with_capacity(PACKET, from_user);
        let _ = tokio::io::copy_buf(&mut from_user, &mut Box::pin(to_peer.make_writer())).await;
        let _ = to_peer.eof().await;
        std::future::pending().await
    };
    let inward = async {
        let (mut ending, mut drained) = (None, false);
        while !(drained && ending.is_some()) {
            // Output may follow the exit status, but sshd withholds the end for as long as anything
            // that a start-up file left running holds the pipes.
            let message = match ending {
                Some(_) => timeout(EXIT_TIMEOUT, from_peer.wait()).await.unwrap_or(None),
                None => from_peer.wait().await,
            };
            match message {
                // We keep reading after our side has closed, or the whole SSH connection would stall.
                Some(ChannelMsg::Data { data }) => {
                    let _ = to_user.write_all(&data).await;
                }
                Some(ChannelMsg::ExtendedData { data, .. }) => transcript.add(&data).await,
                Some(ChannelMsg::Eof) => {
                    drained = true;
                    let _ = to_user.shutdown().await;
                }
                Some(ChannelMsg::ExitStatus { exit_status }) => ending = Some(format!("exit status: {exit_status}")),
                Some(ChannelMsg::ExitSignal { signal_name, .. }) => {
                    ending = Some(format!("signal: SIG{signal_name:?}"))
                }
                Some(ChannelMsg::Failure) => return "the server refused the command".into(),
                Some(ChannelMsg::Close) | None => break,
                Some(_) => {}
            }
        }
        ending.unwrap_or_else(|| NO_STATUS.into())
    };
    tokio::select! {
        never = outward => never,
        ending = inward => ending,
    }
}
