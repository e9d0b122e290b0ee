//! `-launcher slurm`: one `srun` starts a proxy on every node, with the token in its environment.

use std::ffi::OsString;
use std::path::Path;
use std::process::Stdio;
use std::rc::Rc;
use std::time::Duration;

use tokio::process::Command;
use tokio::time::sleep;

use super::wire::TOKEN_VARIABLE;
use super::{Invitation, Switchboard};
use crate::transport::process::{Kind, Process};
use crate::transport::quic::{Contact, Key, PublicKey};
use crate::transport::transcript::Transcript;
use crate::transport::{LOGIN_LIMIT, PEER_FLAG, Reporter, Target, Task, explain};

/// As variables rather than options, these are ignored by a Slurm that is too old for them, and
/// the user's own options override them.
const STEP_SETTINGS: [(&str, &str); 7] = [
    // Other jobs of the allocation, and spawned worlds, use the same nodes at the same time.
    ("SLURM_EXTERNAL_LAUNCHER", "1"),
    ("SLURM_OVERLAP", "1"),
    // The proxy binds its ranks and serves PMI itself.
    ("SLURM_CPU_BIND", "none"),
    ("SLURM_MPI_TYPE", "none"),
    // The token must arrive, whatever `sbatch --export` said.
    ("SLURM_EXPORT_ENV", "ALL"),
    // When a proxy ends, the launcher decides about the others.
    ("SLURM_KILL_BAD_EXIT", "0"),
    ("SLURM_WAIT", "0"),
];

/// These describe the ranks. Applied to the proxies they draw warnings, or confine a proxy to one
/// rank's share of its node.
const TASK_SETTINGS: [&str; 5] =
    ["SLURM_NTASKS_PER_NODE", "SLURM_CPUS_PER_TASK", "SRUN_CPUS_PER_TASK", "SLURM_TRES_PER_TASK", "SLURM_DISTRIBUTION"];

/// Before its name, a variable keeps the user's value while `srun` sees ours.
const SAVED: &str = "RANKRUN_SAVED_";

/// What `srun` says to our `SLURM_CPU_BIND=none` at a site that never binds.
const NO_BINDING: &str = "lacks support for cpu binding";

/// Once `srun` has reported a failed task, how long the others get to call, so that they are not blamed.
const AFTER_FAILURE: Duration = Duration::from_secs(3);
const CHECK_INTERVAL: Duration = Duration::from_millis(100);

pub struct Srun {
    pub program: OsString,
    pub args: Vec<OsString>,
    pub name_nodes: bool,
}

impl Srun {
    pub(super) fn start(
        &self,
        switchboard: Rc<Switchboard>,
        targets: &[Target],
        binary: &Path,
        reporter: Reporter,
    ) -> Task {
        let token = Key::generate();
        switchboard.expect(token.public(), targets);
        let mut command = self.command(targets, binary, switchboard.contact());
        tracing::debug!(args = ?command.as_std().get_args(), "starting {}", self.program.display());
        command.env(TOKEN_VARIABLE, token.secret_text());
        match Process::spawn(command, Kind::Client) {
            Ok(process) => {
                let transcript = Transcript::new(targets[0].id, &reporter);
                let patience = LOGIN_LIMIT + Duration::from_millis(targets.len() as u64);
                Box::pin(Step { switchboard, key: token.public(), transcript, reporter }.attend(process, patience))
            }
            Err(error) => {
                switchboard.give_up(token.public(), &explain::cannot_run(&self.program, &error));
                Box::pin(async {})
            }
        }
    }

    fn command(&self, targets: &[Target], binary: &Path, contact: &Contact) -> Command {
        let mut command = Command::new(&self.program);
        let count = targets.len().to_string();
        // Left to pick some of the allocation's nodes, Slurm might pick others than ours.
        let allocated = ["SLURM_JOB_NUM_NODES", "SLURM_NNODES"].into_iter().find_map(|name| std::env::var(name).ok());
        if self.name_nodes || allocated.as_ref() != Some(&count) {
            let names: Vec<&str> = targets.iter().map(|target| target.host.name.as_str()).collect();
            command.args(["--nodelist", &names.join(",")]);
        }
        command.args(["-N", &count, "-n", &count, "--input", "none"]).args(&self.args);
        command.arg(binary).arg(PEER_FLAG).args(Invitation { contact: contact.clone(), id: None, token: None }.words());
        command.envs(STEP_SETTINGS).stdin(Stdio::null()).stdout(Stdio::null());
        for name in TASK_SETTINGS {
            command.env_remove(name);
        }
        command.envs(overridden().filter_map(|name| Some((format!("{SAVED}{name}"), std::env::var_os(name)?))));
        command
    }
}

fn overridden() -> impl Iterator<Item = &'static str> {
    STEP_SETTINGS.into_iter().map(|(name, _)| name).chain(TASK_SETTINGS)
}

/// In a proxy: takes the token, and undoes what was set for `srun`. Ranks size their thread pools by
/// `SLURM_CPUS_PER_TASK`, and may run `srun` or `sbatch` themselves.
#[allow(unsafe_code)]
pub(super) fn restore_environment() -> Option<String> {
    let replace = |name: &str, value: Option<OsString>| {
        let old = std::env::var_os(name);
        // SAFETY: a proxy finds its link before it starts any thread, so no one else reads the environment.
        unsafe { value.map_or_else(|| std::env::remove_var(name), |value| std::env::set_var(name, value)) };
        old
    };
    for name in overridden() {
        replace(name, replace(&format!("{SAVED}{name}"), None));
    }
    replace(TOKEN_VARIABLE, None)?.into_string().ok()
}

struct Step {
    switchboard: Rc<Switchboard>,
    key: PublicKey,
    transcript: Transcript,
    reporter: Reporter,
}

impl Step {
    /// Returning drops `process`, which kills an `srun` that still runs.
    async fn attend(self, process: Process, patience: Duration) {
        let mut running = std::pin::pin!(process.attend(&self.transcript, &self.reporter));
        let all_called = tokio::select! {
            () = &mut running => {
                if self.switchboard.awaits(self.key) {
                    self.give_up("srun ended before its proxy called back");
                }
                return self.release_text().await;
            }
            all_called = self.await_calls(patience) => all_called,
            () = self.reporter.finishing() => !self.switchboard.awaits(self.key),
        };
        if all_called {
            self.release_text().await;
            running.await;
        } else {
            self.give_up("its proxy did not call back");
            // The job ends for it, and not for the loss of the proxies that did call.
            tokio::select! {
                () = running => {}
                () = self.reporter.finishing() => {}
            }
        }
    }

    /// Counts its own pauses, so time spent stopped is not held against the proxies.
    async fn await_calls(&self, mut patience: Duration) -> bool {
        while self.switchboard.awaits(self.key) {
            if patience.is_zero() {
                return false;
            }
            if self.transcript.mentions(": task") {
                patience = patience.min(AFTER_FAILURE);
            }
            sleep(CHECK_INTERVAL).await;
            patience = patience.saturating_sub(CHECK_INTERVAL);
        }
        true
    }

    async fn release_text(&self) {
        self.transcript.omit(NO_BINDING);
        self.transcript.release().await;
    }

    fn give_up(&self, problem: &str) {
        self.transcript.omit(NO_BINDING);
        self.switchboard.give_up(self.key, &self.switchboard.no_call(problem, &self.transcript));
    }
}
