//! One host's login: settings, connection, host key, user key.
//!
//! sshd penalises a connection that ends without a login (see `failed_logins`), so we connect only
//! when all that can be checked beforehand says that we will get in.

use std::cell::Cell;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use rankrun_protocol::transport::Host;
use tokio::io::BufReader;

use super::config::Config;
use super::credentials::{self, KeyFiles};
use super::error::LoginError;
use super::host_check::{HandshakeError, HostCheck, Session};
use super::known_hosts::{self, Known};
use super::settings::Settings;
use super::tcp::{Call, NoDelayStream, Route, TcpDialer};
use crate::transport::explain::{self, SshFailure};
use crate::transport::failed_logins::{Attempt, FailedLogins};
use crate::transport::timeouts::{Backoff, CHILD_CONNECT_TIMEOUT, CONNECT_TIMEOUT, LOGIN_TIMEOUT, timeout};

const READ_BUFFER: usize = 64 * 1024;

pub struct Client {
    config: Config,
    dialer: TcpDialer,
    known_hosts: known_hosts::Files,
    keys: KeyFiles,
    failed_logins: FailedLogins,
    /// Set once a host has refused all our keys, which the other hosts would most likely do too.
    keys_were_refused: Cell<bool>,
    in_proxy: bool,
}

pub struct Login {
    pub session: Session,
    /// A second descriptor of the session's socket.
    pub socket: Arc<OwnedFd>,
}

impl Client {
    pub fn new(config: Config, in_proxy: bool) -> Self {
        Self {
            config,
            dialer: TcpDialer::new(if in_proxy { CHILD_CONNECT_TIMEOUT } else { CONNECT_TIMEOUT }),
            known_hosts: known_hosts::Files::default(),
            keys: KeyFiles::default(),
            failed_logins: FailedLogins::default(),
            keys_were_refused: Cell::new(false),
            in_proxy,
        }
    }

    pub async fn log_in(&self, host: &Host) -> Result<(Login, Settings), LoginError> {
        if self.failed_logins.is_recent(Attempt::BuiltInSsh, host) {
            return Err(LoginError::NeedsSystemSsh("built-in SSH failed there a few minutes ago".into()));
        }
        let unanswered = |_| LoginError::Fatal(explain::unanswered(""));
        // sshd takes as long to start as `ssh -G` does, so they run side by side.
        let side_by_side = async { tokio::join!(self.config.settings(host), self.connect_early(host)) };
        let (settings, early) = timeout(LOGIN_TIMEOUT, side_by_side).await.map_err(unanswered)?;
        let settings = settings?;
        let mut early = early.filter(|(route, _)| *route == route_of(&settings)).map(|(_, call)| call);
        let mut backoff = Backoff::new(self.in_proxy);
        loop {
            match timeout(LOGIN_TIMEOUT, self.try_once(host, &settings, early.take())).await.map_err(unanswered)? {
                Err(LoginError::Busy) if backoff.wait().await => tracing::debug!(host = host.name, "sshd was busy"),
                result => return Ok((result?, settings)),
            }
        }
    }

    /// Connects before the settings are known, if they can be foreseen and will let us in.
    async fn connect_early(&self, host: &Host) -> Option<(Route, Result<Call, LoginError>)> {
        if !self.config.expects_usual_settings(host) {
            return None;
        }
        let usual = Settings::usual(&host.name);
        self.check_keys(&usual).await.ok()?;
        let route = route_of(&usual);
        let call = self.dialer.dial(&route).await;
        Some((route, call))
    }

    /// Returns what is known of the host's key, if that and our own keys make a login worth trying.
    async fn check_keys(&self, settings: &Settings) -> Result<Known, LoginError> {
        let (name, port) = host_key_name(settings);
        let known = self.known_hosts.look_up(settings.known_hosts_files(), name, port);
        if known.is_empty() {
            return Err(LoginError::NeedsSystemSsh("the host key is not known".into()));
        }
        if self.keys_were_refused.get() || !credentials::any(settings, &self.keys).await {
            return Err(LoginError::NeedsSystemSsh("no key of ours will do".into()));
        }
        Ok(known)
    }

    async fn try_once(
        &self,
        host: &Host,
        settings: &Settings,
        early: Option<Result<Call, LoginError>>,
    ) -> Result<Login, LoginError> {
        let known = self.check_keys(settings).await?;
        let connect = async {
            let Call { socket, address, turn } = match early {
                Some(call) => call?,
                None => self.dialer.dial(&route_of(settings)).await?,
            };
            let by_address = settings.is_on("checkhostip").then(|| {
                self.known_hosts.look_up(settings.known_hosts_files(), &address.ip().to_string(), settings.port)
            });
            Ok((exchange_keys(socket, settings, known, by_address).await, turn))
        };
        let (mut login, turn) = match settings.seconds("connecttimeout") {
            Some(limit) => {
                timeout(limit, connect).await.map_err(|_| LoginError::Fatal(SshFailure::Unreachable.into()))??
            }
            None => connect.await?,
        };
        if let Ok(Login { session, .. }) = &mut login
            && !credentials::authenticate(session, settings, &self.keys).await
        {
            self.keys_were_refused.set(true);
            login = Err(LoginError::NeedsSystemSsh("our keys were refused".into()));
        }
        match login {
            Ok(_) => turn.succeeded(),
            Err(LoginError::NeedsSystemSsh(_)) => {
                turn.failed();
                self.failed_logins.record(Attempt::BuiltInSsh, host);
            }
            Err(LoginError::Busy | LoginError::Fatal(_)) => {}
        }
        login
    }
}

async fn exchange_keys(
    socket: tokio::net::TcpStream,
    settings: &Settings,
    known: Known,
    by_address: Option<Known>,
) -> Result<Login, LoginError> {
    let types = known.key_types();
    let config = settings.client_config(&types.iter().map(String::as_str).collect::<Vec<_>>(), known.has_authority());
    let check = HostCheck {
        known,
        by_address,
        principal: host_key_name(settings).0.into(),
        signature_types: settings.list("casignaturealgorithms").map(String::from).collect(),
        least_rsa_bits: settings.number("requiredrsasize").unwrap_or(1024),
    };
    let copy = socket.as_fd().try_clone_to_owned().map_err(|error| LoginError::Fatal(explain::resources(&error)))?;
    let greeted = Arc::new(AtomicBool::new(false));
    let socket = NoDelayStream::new(socket, settings.is_on("tcpkeepalive"), greeted.clone());
    match russh::client::connect_stream(Arc::new(config), BufReader::with_capacity(READ_BUFFER, socket), check).await {
        Ok(session) => Ok(Login { session, socket: Arc::new(copy) }),
        Err(HandshakeError::Revoked) => Err(LoginError::Fatal(SshFailure::RevokedKey.into())),
        Err(_) if !greeted.load(Ordering::Relaxed) => Err(LoginError::Busy),
        Err(HandshakeError::Ssh(error)) => Err(LoginError::NeedsSystemSsh(error.to_string())),
    }
}

fn route_of(settings: &Settings) -> Route {
    let family = settings.one("addressfamily").unwrap_or("any").into();
    Route { name: settings.hostname.clone(), port: settings.port, family }
}

/// The name and port under which `known_hosts` lists the host.
fn host_key_name(settings: &Settings) -> (&str, u16) {
    settings.one("hostkeyalias").map_or((&settings.hostname, settings.port), |alias| (alias, 22))
}
