//! `-launcher slurm`: `srun` starts a proxy on every node, with the token in its environment.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::path::Path;
use std::process::Stdio;
use std::rc::Rc;
use std::time::Duration;

use rankrun_protocol::transport::{NodeGroup, Srun};
use tokio::process::Command;
use tokio::task::JoinSet;

use super::listener::CallbackListener;
use super::starter::StarterWatch;
use super::wire::{CallbackArgs, TOKEN_VARIABLE};
use crate::transport::bootstrap::process::{Kind, Process};
use crate::transport::bootstrap::search::PEER_FLAG;
use crate::transport::bootstrap::transcript::Transcript;
use crate::transport::explain;
use crate::transport::interface::{Reporter, Target, Task};
use crate::transport::secure::{Contact, Key};
use crate::transport::timeouts::LOGIN_TIMEOUT;

/// These are variables and not options, so that a Slurm which is too old for one ignores it, and the
/// user's own options override them.
const STEP_SETTINGS: [(&str, &str); 8] = [
    // Other jobs of the allocation, and spawned worlds, use the same nodes at the same time.
    ("SLURM_EXTERNAL_LAUNCHER", "1"),
    ("SLURM_OVERLAP", "1"),
    // The proxy binds its ranks and serves PMI itself.
    ("SLURM_CPU_BIND", "none"),
    ("SLURM_MPI_TYPE", "none"),
    // The token must arrive, whatever `sbatch --export` said. The second variable overrides the first.
    ("SLURM_EXPORT_ENV", "ALL"),
    ("SRUN_EXPORT_ENV", "ALL"),
    // When a proxy ends, the launcher decides about the others.
    ("SLURM_KILL_BAD_EXIT", "0"),
    ("SLURM_WAIT", "0"),
];

/// These are meant for steps whose tasks are ranks. Our step has one task on each node, which must get
/// all that the job has there.
#[rustfmt::skip]
const TASK_SETTINGS: &[&str] = &[
    // The number and layout of tasks.
    "SLURM_NTASKS_PER_NODE", "SLURM_NTASKS_PER_SOCKET", "SLURM_NTASKS_PER_CORE", "SLURM_NTASKS_PER_GPU",
    "SLURM_DISTRIBUTION", "SLURM_DIST_PLANESIZE",
    // A task's share of CPUs and memory.
    "SLURM_CPUS_PER_TASK", "SRUN_CPUS_PER_TASK", "SLURM_CPUS_PER_GPU", "SLURM_THREADS_PER_CORE", "SLURM_HINT",
    "SLURM_EXACT", "SLURM_EXCLUSIVE", "SLURM_MEM_BIND",
    // A task's share of GPUs. Without these, a step takes the job's GPUs, or those that its group names.
    "SLURM_GPUS", "SLURM_GPUS_PER_NODE", "SLURM_GPUS_PER_SOCKET", "SLURM_GPUS_PER_TASK", "SLURM_GPU_BIND",
    "SLURM_TRES_PER_TASK", "SLURM_TRES_BIND",
    // Where the tasks' output goes. A proxy's complaints must come to us.
    "SLURM_LABELIO", "SLURM_STDOUTMODE", "SLURM_STDERRMODE",
];

/// With this prefix, a variable keeps the user's value for the ranks while `srun` sees ours.
const SAVED: &str = "RANKRUN_SAVED_";

pub(super) fn start(
    srun: &Srun,
    listener: &Rc<CallbackListener>,
    targets: Vec<Target>,
    binary: &Path,
    reporter: &Reporter,
) -> Task {
    let mut steps = JoinSet::new();
    for (group, targets) in split(srun, targets) {
        let token = Key::generate();
        let key = token.public();
        listener.expect(key, &targets);
        let mut command = step_command(srun, group, &targets, binary, listener.contact());
        tracing::debug!(args = ?command.as_std().get_args(), "starting {}", srun.program.display());
        command.env(TOKEN_VARIABLE, token.secret_text());
        match Process::spawn(command, Kind::Client) {
            Ok(process) => {
                let transcript = Transcript::new(targets[0].id, reporter);
                let (listener, reporter) = (listener.clone(), reporter.clone());
                let explain = explain::no_call;
                let watch = StarterWatch { name: "srun", listener, key, transcript, reporter, explain };
                steps.spawn_local(watch.run(process, LOGIN_TIMEOUT + Duration::from_millis(targets.len() as u64)));
            }
            Err(error) => listener.give_up(key, &explain::cannot_run(&srun.program, &error)),
        }
    }
    Box::pin(async move {
        steps.join_all().await;
    })
}

/// The targets of each step, with the group that they belong to.
fn split(srun: &Srun, targets: Vec<Target>) -> Vec<(Option<&NodeGroup>, Vec<Target>)> {
    if srun.groups.is_empty() {
        return vec![(None, targets)];
    }
    let (mut steps, mut step_of_host) = (Vec::new(), HashMap::new());
    for (index, group) in srun.groups.iter().enumerate() {
        steps.push((Some(group), Vec::new()));
        step_of_host.extend(group.hosts.iter().map(|host| (host.as_str(), index)));
    }
    for target in targets {
        let index = step_of_host.get(target.host.name.as_str()).copied().unwrap_or(steps.len() - 1);
        steps[index].1.push(target);
    }
    steps.retain(|(_, targets)| !targets.is_empty());
    steps
}

fn step_command(
    srun: &Srun,
    group: Option<&NodeGroup>,
    targets: &[Target],
    binary: &Path,
    contact: &Contact,
) -> Command {
    let mut command = Command::new(&srun.program);
    let count = targets.len().to_string();
    // Left to pick some of the allocation's nodes, Slurm might pick others than ours.
    let allocated = ["SLURM_JOB_NUM_NODES", "SLURM_NNODES"].into_iter().find_map(|name| std::env::var(name).ok());
    if srun.name_nodes || srun.groups.len() > 1 || allocated.as_ref() != Some(&count) {
        let names: Vec<&str> = targets.iter().map(|target| target.host.name.as_str()).collect();
        command.args(["--nodelist", &names.join(",")]);
    }
    command.args(["-N", &count, "-n", &count]);
    if let Some(group) = group {
        command.args(&group.args);
    }
    command.args(["--input", "none"]).args(&srun.args);
    command.arg(binary).arg(PEER_FLAG).args(CallbackArgs::new(contact).words());
    for (name, value) in std::env::vars_os() {
        if is_overridden(&name) {
            command.env_remove(&name).env(OsString::from_iter([SAVED.as_ref(), name.as_os_str()]), value);
        }
    }
    command.envs(STEP_SETTINGS).stdin(Stdio::null()).stdout(Stdio::null());
    command
}

/// In a heterogeneous job, each variable also comes with a suffix for each part.
fn is_overridden(name: &OsStr) -> bool {
    let Some(name) = name.to_str() else { return false };
    let base = name.split_once("_HET_GROUP_").or(name.split_once("_PACK_GROUP_")).map_or(name, |(base, _)| base);
    TASK_SETTINGS.contains(&base) || STEP_SETTINGS.iter().any(|(setting, _)| *setting == base)
}

/// In a proxy: takes the token, and undoes what was set for `srun`. Ranks size their thread pools by
/// `SLURM_CPUS_PER_TASK`, and may run `srun` or `sbatch` themselves.
#[allow(unsafe_code)]
pub(super) fn restore_environment() -> Option<String> {
    let token = std::env::var(TOKEN_VARIABLE).ok();
    let variables: Vec<_> = std::env::vars_os().collect();
    // SAFETY: a proxy finds its link before it starts any thread, so no one else reads the environment.
    unsafe {
        std::env::remove_var(TOKEN_VARIABLE);
        for (name, _) in variables.iter().filter(|(name, _)| is_overridden(name)) {
            std::env::remove_var(name);
        }
        for (name, value) in &variables {
            let original = name.to_str().and_then(|name| name.strip_prefix(SAVED));
            if let Some(original) = original.filter(|name| is_overridden(name.as_ref())) {
                std::env::set_var(original, value);
                std::env::remove_var(name);
            }
        }
    }
    token
}
