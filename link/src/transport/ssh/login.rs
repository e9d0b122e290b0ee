//! One host's login: settings, connection, host key, user key.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use rankrun_protocol::transport::Host;
use russh::keys::PublicKeyOrCertificate;
use tokio::io::BufReader;
use tokio::task::JoinSet;

use super::dial::{Call, Prompt, Route};
use super::known_hosts::{self, Known, Verdict};
use super::settings::Settings;
use super::{Obstacle, Ssh, credentials};
use crate::transport::LOGIN_LIMIT;
use crate::transport::explain::{self, Refusal};
use crate::transport::pace::{Backoff, timeout};

const READ_BUFFER: usize = 64 * 1024;

pub type Connection = russh::client::Handle<HostCheck>;

pub struct Login {
    pub connection: Connection,
    /// A second descriptor of the connection's socket.
    pub socket: Arc<OwnedFd>,
}

impl Ssh {
    pub(super) async fn log_in(&self, host: &Host) -> Result<(Login, Settings), Obstacle> {
        let unanswered = |_| Obstacle::Final(explain::unanswered(""));
        // sshd takes as long to start as `ssh -G` does, so let them do it side by side.
        let usual = Route { name: host.name.clone(), port: 22, family: "any".into() };
        let mut early = JoinSet::new();
        if self.config.expects_plain_connection(host) && !self.refused.get() {
            let (dialler, route) = (self.dialler.clone(), usual.clone());
            early.spawn_local(async move { dialler.dial(&route).await });
        }
        let settings = timeout(LOGIN_LIMIT, self.config.settings(host)).await.map_err(unanswered)??;
        let family = settings.one("addressfamily").unwrap_or("any").into();
        let route = Route { name: settings.hostname.clone(), port: settings.port, family };
        if route != usual {
            early = JoinSet::new();
        }
        let mut backoff = Backoff::new();
        loop {
            let call = async {
                match early.join_next().await {
                    Some(Ok(call)) => call,
                    _ => self.dialler.dial(&route).await,
                }
            };
            match timeout(LOGIN_LIMIT, self.try_once(&settings, call)).await.map_err(unanswered)? {
                Err(Obstacle::Busy) if backoff.wait().await => tracing::debug!(host = host.name, "sshd was busy"),
                result => return Ok((result?, settings)),
            }
        }
    }

    async fn try_once(
        &self,
        settings: &Settings,
        call: impl Future<Output = Result<Call, Obstacle>>,
    ) -> Result<Login, Obstacle> {
        let look_up = |name: &str, port| self.known_hosts.look_up(settings.known_hosts_files(), name, port);
        let (name, port) =
            settings.one("hostkeyalias").map_or((&*settings.hostname, settings.port), |alias| (alias, 22));
        let known = look_up(name, port);
        if known.is_empty() {
            return Err(Obstacle::Beyond("the host key is not known".into()));
        }
        if self.refused.get() || !credentials::any(settings, &self.keys) {
            return Err(Obstacle::Beyond("no key of ours will do".into()));
        }
        let types = known.key_types();
        let config =
            settings.client_config(&types.iter().map(String::as_str).collect::<Vec<_>>(), known.has_authority());

        let greeted = Arc::new(AtomicBool::new(false));
        let handshake = async {
            let Call { socket, address, turn } = call.await?;
            let check = HostCheck {
                known,
                by_address: settings.is_on("checkhostip").then(|| look_up(&address.ip().to_string(), settings.port)),
                principal: name.into(),
                signature_types: settings.list("casignaturealgorithms").map(String::from).collect(),
                least_rsa_bits: settings.number("requiredrsasize").unwrap_or(1024),
            };
            let twin =
                socket.as_fd().try_clone_to_owned().map_err(|error| Obstacle::Final(explain::resources(&error)))?;
            let socket = Prompt::new(socket, settings.is_on("tcpkeepalive"), greeted.clone());
            let socket = BufReader::with_capacity(READ_BUFFER, socket);
            match russh::client::connect_stream(Arc::new(config), socket, check).await {
                Ok(connection) => Ok((connection, twin, turn)),
                Err(HandshakeError::Revoked) => Err(Obstacle::Final(Refusal::RevokedKey.into())),
                Err(_) if !greeted.load(Ordering::Relaxed) => Err(Obstacle::Busy),
                Err(HandshakeError::Ssh(error)) => Err(Obstacle::Beyond(error.to_string())),
            }
        };
        let (mut connection, socket, _turn) = match settings.seconds("connecttimeout") {
            Some(limit) => {
                timeout(limit, handshake).await.map_err(|_| Obstacle::Final(Refusal::Unreachable.into()))??
            }
            None => handshake.await?,
        };
        if !credentials::authenticate(&mut connection, settings, &self.keys).await {
            self.refused.set(true);
            return Err(Obstacle::Beyond("our keys were refused".into()));
        }
        Ok(Login { connection, socket: Arc::new(socket) })
    }
}

#[derive(Debug, thiserror::Error)]
pub enum HandshakeError {
    #[error("the host key is revoked")]
    Revoked,
    #[error(transparent)]
    Ssh(#[from] russh::Error),
}

pub struct HostCheck {
    known: Known,
    /// What is known of the address, if `CheckHostIP` is on.
    by_address: Option<Known>,
    principal: String,
    signature_types: Vec<String>,
    least_rsa_bits: u32,
}

impl russh::client::Handler for HostCheck {
    type Error = HandshakeError;

    async fn check_server_key(&mut self, offered: &PublicKeyOrCertificate) -> Result<bool, HandshakeError> {
        let mut trusted = known_hosts::split(offered).0.rsa().is_none_or(|key| key.key_size() >= self.least_rsa_bits);
        for known in [&self.known].into_iter().chain(&self.by_address) {
            match known.judge(offered, &self.principal, &self.signature_types) {
                Verdict::Revoked => return Err(HandshakeError::Revoked),
                // An address of which nothing is known does not count against the name.
                Verdict::Untrusted if known.is_empty() && !self.known.is_empty() => {}
                Verdict::Untrusted => trusted = false,
                Verdict::Trusted => {}
            }
        }
        Ok(trusted)
    }
}
