//! A Slurm allocation: its hosts, and the job steps that give a proxy all that the job has on each.
//!
//! One step does for most jobs. A heterogeneous job needs one for each of its parts. And before Slurm
//! 23.11, a step of one task on each node gets one task's share of the GPUs unless it names a count,
//! so nodes with different counts need different steps.

use std::collections::{BTreeMap, HashMap};
use std::ffi::OsString;
use std::process::{Command, Stdio};

use rankrun_protocol::transport::NodeGroup;

use super::hostlist::{self, MAX_HOSTS};
use super::slots::SlotList;
use crate::options::{Environment, Error};

pub const NODE_VARIABLES: [&str; 3] = ["SLURM_JOB_NODELIST", "SLURM_NODELIST", "SLURM_JOB_NODELIST_HET_GROUP_0"];
/// Slurm 23.11 and later put this option of `srun` into `HYDRA_LAUNCHER_EXTRA_ARGS`.
pub const EXTERNAL_LAUNCHER: &str = "--external-launcher";

/// With one of these, the job's GPUs were not asked for by the node.
const GPU_REQUESTS: [&str; 4] = ["SLURM_GPUS", "SLURM_GPUS_PER_TASK", "SLURM_GPUS_PER_SOCKET", "SLURM_NTASKS_PER_GPU"];

/// By the name of a generic resource, such as `gpu`.
type DeviceCounts = BTreeMap<String, usize>;

/// The hosts of all parts of the job. `None` outside an allocation.
pub fn hosts(environment: &Environment) -> Result<Option<SlotList>, Error> {
    let mut all = SlotList::default();
    for suffix in part_suffixes(environment) {
        all.0.extend(hosts_of_part(environment, &suffix)?.0);
    }
    Ok(Some(all).filter(|all| !all.0.is_empty()))
}

/// The groups of nodes that need a step each. `extra_args` are the user's options for `srun`.
pub fn node_groups(environment: &Environment, extra_args: &[OsString]) -> Result<Vec<NodeGroup>, Error> {
    let suffixes = part_suffixes(environment);
    let has_arg = |prefixes: &[&str]| {
        extra_args.iter().any(|arg| prefixes.iter().any(|prefix| arg.as_encoded_bytes().starts_with(prefix.as_bytes())))
    };
    let gpus_are_settled = has_arg(&[EXTERNAL_LAUNCHER, "--gres=", "--gpus", "-G"]);
    let mut groups: BTreeMap<(Vec<String>, Option<String>), Vec<String>> = BTreeMap::new();
    for (index, suffix) in suffixes.iter().enumerate() {
        let variable = |name: &str| environment.text(&format!("{name}{suffix}"));
        let names_gpus = !gpus_are_settled && GPU_REQUESTS.iter().any(|name| variable(name).is_some());
        if !names_gpus && suffix.is_empty() {
            return Ok(Vec::new());
        }
        let devices = match variable("SLURM_JOB_ID") {
            Some(id) if names_gpus => devices_by_host(&show_job(&id)?, &id),
            _ => HashMap::new(),
        };
        let fewest_gpus = devices.values().map(|counts| counts.get("gpu").copied().unwrap_or(0)).min().unwrap_or(0);
        for entry in hosts_of_part(environment, suffix)?.0 {
            let mut args = Vec::new();
            if !suffix.is_empty() && !has_arg(&["--het-group"]) {
                args.push(format!("--het-group={index}"));
            }
            let mut counts = devices.get(&entry.host.name).cloned().unwrap_or_default();
            // Slurm refuses a count per node that some node of the job lacks. It takes a total for the step, but
            // does not spread that evenly, so a node with more GPUs than the others gets a step to itself.
            let is_alone = counts.get("gpu").is_some_and(|&gpus| gpus > fewest_gpus);
            if is_alone && let Some(gpus) = counts.remove("gpu") {
                args.push(format!("--gpus={gpus}"));
            }
            if !counts.is_empty() {
                let named: Vec<_> = counts.iter().map(|(name, count)| format!("{name}:{count}")).collect();
                args.push(format!("--gres={}", named.join(",")));
            } else if !is_alone && !devices.is_empty() {
                args.push("--gres=none".into());
            }
            groups.entry((args, is_alone.then(|| entry.host.name.clone()))).or_default().push(entry.host.name);
        }
    }
    let mut groups: Vec<_> = groups.into_iter().map(|((args, _), hosts)| NodeGroup { hosts, args }).collect();
    // The last group takes all hosts that are not listed, which keeps the longest list off every link.
    groups.sort_by_key(|group| group.hosts.len());
    if let Some(largest) = groups.last_mut() {
        largest.hosts.clear();
    }
    Ok(groups)
}

/// What follows the name of a variable for each part of the job. An ordinary job has one part, with no suffix.
fn part_suffixes(environment: &Environment) -> Vec<String> {
    let all = (0..).map(|index| format!("_HET_GROUP_{index}"));
    let parts: Vec<_> = all.take_while(|suffix| environment.has(&format!("SLURM_JOB_NODELIST{suffix}"))).collect();
    if parts.is_empty() { vec![String::new()] } else { parts }
}

/// Within a job step the counts of tasks cover only the step's nodes, and the others get one slot.
fn hosts_of_part(environment: &Environment, suffix: &str) -> Result<SlotList, Error> {
    let mut names = NODE_VARIABLES[..2].iter().map(|name| format!("{name}{suffix}"));
    let Some((nodes, name)) = names.find_map(|name| Some((environment.text(&name)?, name))) else {
        return Ok(SlotList::default());
    };
    let mut list = SlotList::parse(&nodes)
        .map_err(|error| Error::BadOption { given: format!("{name}={nodes:.80}"), problem: error.to_string() })?;
    for (entry, tasks) in list.0.iter_mut().zip(task_counts(environment, &format!("SLURM_TASKS_PER_NODE{suffix}"))?) {
        entry.slots = tasks;
    }
    Ok(list)
}

/// Reads counts such as `2(x3),1`.
fn task_counts(environment: &Environment, name: &str) -> Result<Vec<u32>, Error> {
    let text = environment.text(name).unwrap_or_default();
    let mut tasks = Vec::new();
    for item in hostlist::split(&text) {
        let (each, times) = item.strip_suffix(')').and_then(|item| item.split_once("(x")).unwrap_or((item, "1"));
        match (each.parse::<u32>(), times.parse::<usize>()) {
            (Ok(each @ 1..), Ok(times)) if times <= MAX_HOSTS - tasks.len() => tasks.resize(tasks.len() + times, each),
            _ => {
                let problem = format!("counts such as 2(x3),1 are needed, for at most {MAX_HOSTS} hosts");
                return Err(Error::BadOption { given: format!("{name}={text:.80}"), problem });
            }
        }
    }
    Ok(tasks)
}

/// No variable says how many GPUs the job has on the other nodes, so the controller is asked.
fn show_job(id: &str) -> Result<String, Error> {
    let why = match Command::new("scontrol").args(["--details", "show", "job", id]).stdin(Stdio::null()).output() {
        Ok(output) if output.status.success() => return Ok(String::from_utf8_lossy(&output.stdout).into_owned()),
        Ok(output) => String::from_utf8_lossy(&output.stderr).lines().next().unwrap_or("it failed").to_owned(),
        Err(error) => rankrun_link::reason(&error),
    };
    Err(Error::Impossible(format!(
        "cannot ask scontrol for the job's GPUs ({why}); give their number on each node, \
         as in HYDRA_LAUNCHER_EXTRA_ARGS=--gres=gpu:4"
    )))
}

/// The devices on each host of job `id`. The text may also describe other tasks of a job array.
fn devices_by_host(text: &str, id: &str) -> HashMap<String, DeviceCounts> {
    let mut devices = HashMap::new();
    let mut is_ours = false;
    for line in text.lines() {
        let field = |name: &str| line.split_whitespace().find_map(|word| word.strip_prefix(name));
        if line.starts_with("JobId=") {
            is_ours = field("JobId=") == Some(id);
        } else if is_ours
            && line.trim_start().starts_with("Nodes=")
            && let (Some(nodes), Some(list)) = (field("Nodes="), field("GRES=").or(field("GRES_IDX=")))
        {
            let hosts = hostlist::split(nodes).flat_map(|item| hostlist::expand(item).unwrap_or_default());
            devices.extend(hosts.map(|host| (host, count_devices(list))));
        }
    }
    devices
}

/// Turns `gpu:a100:2(IDX:0,2),gpu:t4:1(IDX:3),disk(CNT:9)` into three of `gpu`. A resource without indices has no
/// device files, so a step does not need it.
fn count_devices(list: &str) -> DeviceCounts {
    let list = list.replace(":(null)", "");
    let mut counts = DeviceCounts::new();
    for entry in list.split(')') {
        let Some((resource, indices)) = entry.trim_start_matches(',').rsplit_once("(IDX:") else { continue };
        let stated = resource.rsplit_once(':').and_then(|(_, count)| count.parse().ok());
        let count = stated.unwrap_or_else(|| hostlist::expand(&format!("[{indices}]")).map_or(0, |all| all.len()));
        *counts.entry(resource.split(':').next().unwrap_or(resource).into()).or_default() += count;
    }
    counts.retain(|_, count| *count > 0);
    counts
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn devices_are_counted_for_each_host_of_this_job_alone() {
        let text = "JobId=7 ArrayJobId=7 ArrayTaskId=2\n   NumNodes=5\n\
                    \x20    Nodes=n[1-2] CPU_IDs=0-1 Mem=0 GRES=gpu:a100:2(IDX:0,2),gpu:t4:1(IDX:3),disk(CNT:9)\n\
                    \x20    Nodes=n3 CPU_IDs=0 Mem=0 GRES=gpu(IDX:0-1,3),nic:1(IDX:0)\n\
                    \x20    Nodes=n4 CPU_IDs=0 Mem=0 GRES=\n\
                    \x20    Nodes=n5 CPU_IDs=0 Mem=0 GRES=gpu:(null):2(IDX:0-1)\n\n\
                    JobId=8 ArrayJobId=7 ArrayTaskId=1\n     Nodes=n1 CPU_IDs=2 Mem=0 GRES=gpu:1(IDX:1)\n";
        let found = BTreeMap::from_iter(devices_by_host(text, "7"));
        assert_eq!(
            format!("{found:?}").replace('"', ""),
            "{n1: {gpu: 3}, n2: {gpu: 3}, n3: {gpu: 3, nic: 1}, n4: {}, n5: {gpu: 2}}"
        );
    }
}
