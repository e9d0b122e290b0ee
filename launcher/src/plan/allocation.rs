//! The hosts that a batch system gave this job.

use std::path::Path;

use super::hostlist::{self, MAX_HOSTS};
use super::slots::{HostError, SlotList};
use crate::options::{Environment, Error};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scheduler {
    Slurm,
    LoadLeveler,
    Lsf,
    Sge,
    Pbs,
    Cobalt,
}

const SLURM_NODES: [&str; 2] = ["SLURM_JOB_NODELIST", "SLURM_NODELIST"];

impl Scheduler {
    /// In the order of detection.
    const ALL: [Self; 6] = [Self::Slurm, Self::LoadLeveler, Self::Lsf, Self::Sge, Self::Pbs, Self::Cobalt];

    pub fn detect(environment: &Environment) -> Option<Self> {
        Self::ALL.into_iter().find(|scheduler| {
            let also: &[&str] = match scheduler {
                Self::Slurm => &["SLURM_TASKS_PER_NODE"],
                Self::LoadLeveler => &["MP_CHILD"],
                Self::Lsf => &["LSF_BINDIR"],
                Self::Sge => &["SGE_ROOT", "ARC"],
                Self::Pbs | Self::Cobalt => &[],
            };
            scheduler.variable(environment).is_some() && also.iter().all(|name| environment.has(name))
        })
    }

    /// Whether we run in any batch job, even one whose hosts cannot be read.
    pub fn in_a_job(environment: &Environment) -> bool {
        Self::ALL.iter().any(|scheduler| scheduler.variable(environment).is_some())
            || ["SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID"].iter().any(|name| environment.has(name))
    }

    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|scheduler| scheduler.name() == name)
    }

    /// As `-rmk` spells it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Slurm => "slurm",
            Self::LoadLeveler => "ll",
            Self::Lsf => "lsf",
            Self::Sge => "sge",
            Self::Pbs => "pbs",
            Self::Cobalt => "cobalt",
        }
    }

    /// The variables that may hold the hosts, or name their file.
    fn variables(self) -> &'static [&'static str] {
        match self {
            Self::Slurm => &SLURM_NODES,
            Self::LoadLeveler => &["LOADL_HOSTFILE"],
            Self::Lsf => &["LSB_MCPU_HOSTS"],
            Self::Sge => &["PE_HOSTFILE"],
            Self::Pbs => &["PBS_NODEFILE"],
            Self::Cobalt => &["COBALT_NODEFILE"],
        }
    }

    fn variable(self, environment: &Environment) -> Option<&'static str> {
        self.variables().iter().copied().find(|name| environment.has(name))
    }

    /// `None` for Slurm outside an allocation, where `srun` asks for one itself.
    pub fn hosts(self, environment: &Environment) -> Result<Option<SlotList>, Error> {
        let Some((name, value)) = self.variable(environment).and_then(|name| Some((name, environment.get(name)?)))
        else {
            let problem = format!("-rmk {} needs {}, which is not set", self.name(), self.variables()[0]);
            return if self == Self::Slurm { Ok(None) } else { Err(Error::Impossible(problem)) };
        };
        let text = value.to_string_lossy();
        let blame =
            |error: HostError| Error::BadOption { given: format!("{name}={text:.80}"), problem: error.to_string() };
        let list = match self {
            Self::Slurm => slurm(&text, &slurm_tasks(environment)?).map_err(blame),
            Self::Lsf => lsf(&text).map_err(blame),
            Self::Sge => SlotList::read_lines(Path::new(value), |list, words| {
                list.add_named(words[0], words.get(1).unwrap_or(&"1"))
            }),
            Self::LoadLeveler | Self::Pbs | Self::Cobalt => SlotList::read(Path::new(value)),
        };
        list.map(Some)
    }
}

/// Within a job step the counts cover only the step's nodes; the others get one slot.
fn slurm(nodes: &str, tasks: &[u32]) -> Result<SlotList, HostError> {
    let mut list = SlotList::parse(nodes)?;
    list.0.iter_mut().zip(tasks).for_each(|(entry, &tasks)| entry.slots = tasks);
    Ok(list)
}

/// Reads counts such as `2(x3),1`.
fn slurm_tasks(environment: &Environment) -> Result<Vec<u32>, Error> {
    let text = environment.text("SLURM_TASKS_PER_NODE").unwrap_or_default();
    let mut tasks = Vec::new();
    for item in hostlist::split(&text) {
        let (each, times) = item.strip_suffix(')').and_then(|item| item.split_once("(x")).unwrap_or((item, "1"));
        match (each.parse::<u32>(), times.parse::<usize>()) {
            (Ok(each @ 1..), Ok(times)) if times <= MAX_HOSTS - tasks.len() => tasks.resize(tasks.len() + times, each),
            _ => {
                let problem = format!("counts such as 2(x3),1 are needed, for at most {MAX_HOSTS} hosts");
                return Err(Error::BadOption { given: format!("SLURM_TASKS_PER_NODE={text:.80}"), problem });
            }
        }
    }
    Ok(tasks)
}

/// Reads `host count host count ...`.
fn lsf(text: &str) -> Result<SlotList, HostError> {
    let mut list = SlotList::default();
    let mut words = text.split_whitespace();
    while let Some(name) = words.next() {
        list.add_named(name, words.next().unwrap_or_default())?;
    }
    if list.0.is_empty() { Err(HostError::Empty) } else { Ok(list) }
}
