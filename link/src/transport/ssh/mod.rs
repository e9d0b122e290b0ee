//! Built-in SSH. The channel is the link, so nothing listens and nothing calls back.
//!
//! It must behave as the user's `ssh` would. So `ssh -G` supplies the settings, and whatever stands in
//! the way before the remote command is sent, such as a setting that we lack, an unknown host key or
//! a refused key, hands the host to that `ssh`.
//!
//! It takes Ed25519, ECDSA and RSA keys, and `settings` lists the keywords that it heeds. It neither compresses nor
//! prints a server's banner, and it never writes to `known_hosts`.

mod channel;
mod config;
mod credentials;
mod error;
use rankrun_protocol::transport::CommandForm;

#[cfg(test)]
mod fuzz;
mod host_check;
mod known_hosts;
mod login;
mod outline;
mod pattern;
mod settings;
mod tcp;

use std::ffi::OsString;
use std::io::Read;
use std::path::Path;
use std::rc::Rc;

use self::error::LoginError;
use self::login::{Client, Login};
use super::bootstrap::search::PeerOptions;
use super::bootstrap::transcript::Transcript;
use super::command::Command;
use super::explain::SshFailure;
use super::interface::{Reporter, Stream, Target, Task, Transport, for_each_target};
use super::timeouts::CHILD_CONNECT_TIMEOUT;
use crate::find_program::find_program;

struct Ssh {
    client: Client,
    system: Rc<Command>,
    peer: PeerOptions,
}

pub fn open(peer: PeerOptions, in_proxy: bool) -> Rc<dyn Transport> {
    let mut args: Vec<OsString> = vec!["-x".into()];
    let found = find_program("ssh", std::env::var_os("PATH").as_deref(), Path::new(""));
    let Some(program) = found.ok().filter(|program| is_binary(program)) else {
        tracing::debug!("ssh is a script or missing, so built-in SSH is not used");
        return Rc::new(Command::new("ssh".into(), args, CommandForm::Shell, peer, in_proxy));
    };
    args.push("-T".into());
    let config = config::Config::new(program.clone(), args.clone());
    let mut system = Command::new(program.into(), args, CommandForm::Shell, peer, in_proxy);
    system.verbose_arg = Some("-oLogLevel=ERROR");
    if std::env::var_os("SSH_ASKPASS").is_none() {
        // With nobody to ask, ssh would try empty passwords, and those can lock an account.
        system.unattended_args.push("-oBatchMode=yes".into());
    }
    if in_proxy {
        system.unattended_args.push(format!("-oConnectTimeout={}", CHILD_CONNECT_TIMEOUT.as_secs()));
    }
    Rc::new(Ssh { client: Client::new(config, in_proxy), system: Rc::new(system), peer })
}

impl Transport for Ssh {
    fn connect(self: Rc<Self>, targets: Vec<Target>, reporter: Reporter) -> Task {
        for_each_target(targets, move |target| self.clone().serve(target, reporter.clone()))
    }
}

impl Ssh {
    async fn serve(self: Rc<Self>, target: Target, reporter: Reporter) {
        let transcript = Rc::new(Transcript::new(target.id, &reporter));
        let start = async {
            let (login, settings) = match self.client.log_in(&target.host).await {
                Ok(login) => login,
                Err(LoginError::NeedsSystemSsh(reason)) => {
                    tracing::debug!(host = target.host.name, "using the system's ssh: {reason}");
                    return Ok(None);
                }
                Err(LoginError::Busy) => return Err(SshFailure::Busy.into()),
                Err(LoginError::Fatal(error)) => return Err(error),
            };
            tracing::debug!(host = target.host.name, "logged in with built-in SSH");
            reporter.wake_sockets.add(&login.socket);
            let started = channel::start_peer(&login.session, &settings, self.peer, &transcript).await?;
            if started.is_none() {
                tracing::debug!(host = target.host.name, "using the system's ssh: the server opens no channel");
            }
            Ok(started.map(|(endpoint, relay)| (login, endpoint, relay)))
        };
        match reporter.attempt(target.id, start).await {
            Some(Some((Login { session, socket: _wake_socket }, endpoint, relay))) => {
                transcript.arrive(Stream::Descriptors(endpoint)).await;
                relay.join_all().await;
                // An orderly disconnect keeps a broken connection out of the server's log.
                if session.disconnect(russh::Disconnect::ByApplication, "", "").await.is_ok() {
                    let _ = session.await;
                }
            }
            Some(None) => self.system.clone().serve(target, reporter).await,
            None => {}
        }
    }
}

/// A site that puts a script in front of `ssh` wants it used.
fn is_binary(program: &Path) -> bool {
    let mut magic = [0; 4];
    std::fs::File::open(program).and_then(|mut file| file.read_exact(&mut magic)).is_ok() && magic == *b"\x7fELF"
}
