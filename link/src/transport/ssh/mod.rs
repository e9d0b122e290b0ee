//! Built-in SSH. The channel is the link, so nothing listens and nothing calls back.
//!
//! It must behave as the user's `ssh` would. So `ssh -G` supplies the settings, and whatever stands in
//! the way before the remote command is sent, such as a setting that we lack, an unknown host key or
//! a refused key, hands the host to that `ssh`.

mod channel;
mod config;
mod credentials;
mod dial;
#[cfg(test)]
mod fuzz;
mod known_hosts;
mod login;
mod outline;
mod pattern;
mod settings;

use std::cell::Cell;
use std::ffi::OsString;
use std::io::Read;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use rankrun_protocol::Problem;
use rankrun_protocol::transport::CommandForm;

use self::login::Login;
use super::command::Command;
use super::search::Peer;
use super::transcript::Transcript;
use super::{DIAL_PATIENCE, PARENT_PATIENCE, Reporter, Stream, Target, Task, Transport, for_each_target};

/// Why built-in SSH did not log in.
#[derive(Clone, Debug)]
enum Obstacle {
    /// The system's `ssh` may get further. The text is for the log.
    Beyond(String),
    /// The server hung up at once, as it does when too many logins are under way.
    Busy,
    Final(Problem),
}

struct Ssh {
    config: config::Config,
    dialler: Rc<dial::Dialler>,
    known_hosts: known_hosts::Files,
    keys: credentials::KeyFiles,
    /// Set once a host has refused all our keys: the others would only log more failures.
    refused: Cell<bool>,
    system: Rc<Command>,
    peer: Peer,
}

pub fn open(peer: Peer, in_proxy: bool) -> Rc<dyn Transport> {
    let mut args: Vec<OsString> = vec!["-x".into()];
    let Some(program) = find_on_path("ssh").filter(|program| is_binary(program)) else {
        tracing::debug!("ssh is a script or missing, so built-in SSH is not used");
        return Rc::new(Command::new("ssh".into(), args, CommandForm::Shell, peer));
    };
    args.push("-T".into());
    let config = config::Config::new(program.clone(), args.clone());
    let mut system = Command::new(program.into(), args, CommandForm::Shell, peer);
    system.louder = Some("-oLogLevel=ERROR");
    if std::env::var_os("SSH_ASKPASS").is_none() {
        // With nobody to ask, ssh would try empty passwords, and those can lock an account.
        system.unattended_args.push("-oBatchMode=yes".into());
    }
    system.unattended_args.extend(in_proxy.then(|| format!("-oConnectTimeout={}", PARENT_PATIENCE.as_secs())));
    Rc::new(Ssh {
        config,
        dialler: Rc::new(dial::Dialler::new(if in_proxy { PARENT_PATIENCE } else { DIAL_PATIENCE })),
        known_hosts: known_hosts::Files::default(),
        keys: credentials::KeyFiles::default(),
        refused: Cell::new(false),
        system: Rc::new(system),
        peer,
    })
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
            let (login, settings) = match self.log_in(&target.host).await {
                Ok(login) => login,
                Err(Obstacle::Beyond(reason)) => {
                    tracing::debug!(host = target.host.name, "using the system's ssh: {reason}");
                    return Ok(None);
                }
                Err(Obstacle::Busy) => return Err(super::explain::Refusal::Busy.into()),
                Err(Obstacle::Final(error)) => return Err(error),
            };
            tracing::debug!(host = target.host.name, "logged in with built-in SSH");
            reporter.alarms.add(&login.socket);
            let started = channel::start_peer(&login.connection, &settings, self.peer, &transcript).await?;
            if started.is_none() {
                tracing::debug!(host = target.host.name, "using the system's ssh: the server opens no channel");
            }
            Ok(started.map(|(endpoint, relay)| (login, endpoint, relay)))
        };
        match reporter.attempt(target.id, start).await {
            Some(Some((Login { connection, socket: _alarm }, endpoint, relay))) => {
                transcript.arrive(Stream::Descriptors(endpoint)).await;
                relay.join_all().await;
                // Saying goodbye keeps a broken connection out of the server's log.
                if connection.disconnect(russh::Disconnect::ByApplication, "", "").await.is_ok() {
                    let _ = connection.await;
                }
            }
            Some(None) => self.system.clone().serve(target, reporter).await,
            None => {}
        }
    }
}

fn find_on_path(name: &str) -> Option<PathBuf> {
    let runnable =
        |path: &PathBuf| path.metadata().is_ok_and(|file| file.is_file() && file.permissions().mode() & 0o111 != 0);
    std::env::split_paths(&std::env::var_os("PATH")?).map(|directory| directory.join(name)).find(runnable)
}

/// A site that puts a script in front of `ssh` wants it used.
fn is_binary(program: &Path) -> bool {
    let mut magic = [0; 4];
    std::fs::File::open(program).and_then(|mut file| file.read_exact(&mut magic)).is_ok() && magic == *b"\x7fELF"
}

/// The home directory as `ssh` sees it, which is not `$HOME`.
fn home() -> Option<&'static Path> {
    static HOME: std::sync::OnceLock<Option<PathBuf>> = std::sync::OnceLock::new();
    HOME.get_or_init(|| Some(nix::unistd::User::from_uid(nix::unistd::getuid()).ok()??.dir)).as_deref()
}
