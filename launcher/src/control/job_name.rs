//! The JOB argument of a command, and connecting to the job that it names.

use std::str::FromStr;

use clap::Arg;

use super::client::{Client, ControlError};
use super::remote;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum JobName {
    Here(u32),
    OnHost(String, u32),
    InSlurmJob(String),
}

/// The optional JOB of a command, for [`connect`].
pub fn job_arg() -> Arg {
    Arg::new("JOB")
        .value_parser(JobName::from_str)
        .help("The launcher's process id, HOST:PID or slurm:ID; may be left out if you have one job")
}

impl FromStr for JobName {
    type Err = ControlError;

    fn from_str(text: &str) -> Result<Self, ControlError> {
        let is_slurm_id = |id: &str| !id.is_empty() && id.chars().all(|c| c.is_ascii_digit() || "_+".contains(c));
        let job = match text.rsplit_once(':') {
            None => text.parse().ok().map(Self::Here),
            Some(("slurm", id)) => is_slurm_id(id).then(|| Self::InSlurmJob(id.into())),
            Some((host, pid)) => pid.parse().ok().map(|pid| Self::OnHost(host.into(), pid)),
        };
        job.ok_or_else(|| ControlError::BadName(text.into()))
    }
}

/// `None` is the user's only job.
pub fn connect(job: Option<&JobName>) -> Result<Client, ControlError> {
    match job {
        None => Client::on_socket(Client::find(None)?),
        Some(JobName::Here(pid)) => Client::on_socket(Client::find(Some(*pid))?),
        Some(JobName::OnHost(host, pid)) => remote::on_host(host, *pid),
        Some(JobName::InSlurmJob(id)) => remote::in_slurm_job(id),
    }
}
