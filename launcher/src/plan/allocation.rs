//! The hosts that a batch system gave this job.

use std::path::Path;

use super::slots::{HostError, SlotList};
use super::slurm;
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

impl Scheduler {
    /// In the order of detection.
    const ALL: [Self; 6] = [Self::Slurm, Self::LoadLeveler, Self::Lsf, Self::Sge, Self::Pbs, Self::Cobalt];

    pub fn detect(environment: &Environment) -> Option<Self> {
        Self::ALL.into_iter().find(|scheduler| {
            let also: &[&str] = match scheduler {
                Self::Slurm if environment.has("SLURM_TASKS_PER_NODE_HET_GROUP_0") => &[],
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
            Self::Slurm => &slurm::NODE_VARIABLES,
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
        let found = self.variable(environment).and_then(|name| Some((name, environment.get(name)?)));
        let list = match (self, found) {
            (Self::Slurm, _) => return slurm::hosts(environment),
            (_, None) => {
                Err(Error::Impossible(format!("-rmk {} needs {}, which is not set", self.name(), self.variables()[0])))
            }
            (Self::Lsf, Some((name, value))) => {
                let text = value.to_string_lossy();
                lsf(&text).map_err(|error| Error::BadOption {
                    given: format!("{name}={text:.80}"),
                    problem: error.to_string(),
                })
            }
            (Self::Sge, Some((_, file))) => SlotList::read_lines(Path::new(file), |list, words| {
                list.add_named(words[0], words.get(1).unwrap_or(&"1"))
            }),
            (Self::LoadLeveler | Self::Pbs | Self::Cobalt, Some((_, file))) => SlotList::read(Path::new(file)),
        };
        list.map(Some)
    }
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
