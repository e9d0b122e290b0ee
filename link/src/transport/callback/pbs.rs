//! `-launcher pbs`: `pbs_tmrsh` starts each proxy as a task of the batch job.
//!
//! Such a task gets no stdin and none of our variables, and its output goes to the job's files. Its
//! command line is all that we control, and other users can read that. So the secret lies in a file
//! that only the user can read, on a file system that the hosts share.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::rc::Rc;

use rankrun_protocol::Problem;
use rankrun_protocol::transport::Tmrsh;
use tokio::process::Command;
use tokio::task::JoinSet;

use super::listener::CallbackListener;
use super::starter::{CHECK_INTERVAL, StarterWatch};
use super::wire::CallbackArgs;
use crate::os_error::reason;
use crate::transport::bootstrap::process::{Kind, Process};
use crate::transport::bootstrap::search::PEER_FLAG;
use crate::transport::bootstrap::transcript::Transcript;
use crate::transport::explain;
use crate::transport::interface::{Reporter, Target, Task};
use crate::transport::secure::{Contact, Key, random};
use crate::transport::timeouts::LOGIN_TIMEOUT;

/// The launcher starts every task itself, since `pbs_tmrsh` needs a node file that only the first host has.
pub(super) fn start(
    tmrsh: &Tmrsh,
    listener: &Rc<CallbackListener>,
    targets: Vec<Target>,
    binary: &Path,
    reporter: &Reporter,
) -> Task {
    let secret = Key::generate();
    let file = SecretFile::create(&secret);
    let (mut tasks, mut keys) = (JoinSet::new(), Vec::new());
    for target in targets {
        let key = secret.derive(target.id).public();
        listener.expect(key, std::slice::from_ref(&target));
        let spawn = |file| spawn_task(tmrsh, &target, binary, listener.contact(), file);
        match file.as_ref().map_err(Problem::clone).and_then(spawn) {
            Ok(process) => {
                let transcript = Transcript::new(target.id, reporter);
                let (listener, reporter) = (listener.clone(), reporter.clone());
                let explain = explain::no_call_from_pbs_task;
                let watch = StarterWatch { name: "pbs_tmrsh", listener, key, transcript, reporter, explain };
                tasks.spawn_local(watch.run(process, LOGIN_TIMEOUT));
                keys.push(key);
            }
            Err(error) => listener.give_up(key, &error),
        }
    }
    let (listener, reporter) = (listener.clone(), reporter.clone());
    Box::pin(async move {
        let all_called = async {
            while keys.iter().any(|&key| listener.awaits(key)) {
                tokio::time::sleep(CHECK_INTERVAL).await;
            }
        };
        tokio::select! {
            () = all_called => {}
            () = reporter.finishing() => {}
        }
        drop(file);
        tasks.join_all().await;
    })
}

fn spawn_task(
    tmrsh: &Tmrsh,
    target: &Target,
    binary: &Path,
    contact: &Contact,
    file: &SecretFile,
) -> Result<Process, Problem> {
    if target.host.name.starts_with('-') {
        return Err(explain::bad_name());
    }
    let args = CallbackArgs { id: Some(target.id), ..CallbackArgs::new(contact) };
    let mut command = Command::new(&tmrsh.program);
    command.args(&tmrsh.args).arg(&target.host.name);
    if let Some(user) = &target.host.user {
        command.args(["-l", user]);
    }
    command.arg(binary).arg(PEER_FLAG).args(args.words()).arg(CallbackArgs::SECRET_FILE).arg(&file.0);
    command.stdin(Stdio::null()).stdout(Stdio::null());
    tracing::debug!(args = ?command.as_std().get_args(), "starting {}", tmrsh.program.display());
    Process::spawn(command, Kind::Client).map_err(|error| explain::cannot_run(&tmrsh.program, &error))
}

/// Dropping it removes the file.
struct SecretFile(PathBuf);

impl SecretFile {
    /// Some sites mount home directories read-only on compute nodes, so the working directory is tried next.
    fn create(secret: &Key) -> Result<Self, Problem> {
        let in_home = std::env::home_dir().and_then(|home| Self::create_in(&home, secret).ok());
        in_home.map_or_else(|| Self::create_in(&std::env::current_dir()?, secret), Ok).map_err(|error| {
            Problem::new(
                format!("no token can be written to your home or working directory: {}", reason(&error)),
                "Run from a directory that you can write to and that the hosts share, or use -launcher ssh.",
            )
        })
    }

    fn create_in(directory: &Path, secret: &Key) -> io::Result<Self> {
        let path = directory.join(format!(".rankrun-token-{:016x}", u64::from_ne_bytes(random())));
        let mut opened = File::options().write(true).create_new(true).mode(0o600).open(&path)?;
        let file = Self(path);
        opened.write_all(secret.secret_text().as_bytes())?;
        // Other hosts must see the contents, and a network file system may report a full disk only here.
        opened.sync_all()?;
        Ok(file)
    }
}

impl Drop for SecretFile {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.0);
    }
}
