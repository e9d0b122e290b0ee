//! `rankrun report`: what became of a job that has ended.

use std::error::Error;
use std::ffi::OsString;
use std::io;
use std::path::{Path, PathBuf};

use clap::{Arg, ArgMatches, Command, value_parser};

use crate::control::{JobName, socket};
use crate::records::folder::Folder;
use crate::records::reading::{self, Found};
use crate::render::json::JobRecord;
use crate::render::json::record::Launch;
use crate::render::{account, html, words};
use crate::terminal::{self, Outcome};

const WHICH_ARE_KEPT: &str = "A job leaves one if it fails or runs for over 10 s, unless it has --no-history.";

pub fn command() -> Command {
    let job = Arg::new("JOB").value_name("JOB | EVENTS-FILE").value_parser(value_parser!(OsString)).help(
        "A job that `rankrun jobs --all` lists, slurm:ID, or a file that --events wrote; the last job by default",
    );
    let html = Arg::new("html")
        .long("html")
        .value_name("FILE")
        .value_parser(value_parser!(PathBuf))
        .help("Write the job as one HTML page; - is stdout");
    Command::new("report").about("Show what became of a job that has ended").args([job, html])
}

pub fn run(matches: &ArgMatches) -> Outcome {
    let word = matches.get_one::<OsString>("JOB");
    let record = match word {
        None => last_job()?,
        Some(word) => match word.to_str().and_then(|word| word.parse().ok()) {
            Some(job) if !Path::new(word).is_file() => named_job(&job, word.display())?,
            _ => from_file(word.as_ref())?,
        },
    };
    match matches.get_one::<PathBuf>("html") {
        None => terminal::print(account::text(&record)),
        Some(path) if path == "-" => terminal::print(html::page(&record)),
        Some(path) if word.is_some_and(|word| is_same_file(word.as_ref(), path)) => {
            Err(format!("the page would replace the events in {}; name another file", path.display()).into())
        }
        Some(path) => match std::fs::write(path, html::page(&record)) {
            Ok(()) => Ok(0),
            Err(error) => Err(format!("cannot write {}: {}", path.display(), words::os_error(&error)).into()),
        },
    }
}

fn is_same_file(one: &Path, other: &Path) -> bool {
    one.canonicalize().is_ok_and(|one| other.canonicalize().is_ok_and(|other| one == other))
}

fn from_file(path: &Path) -> Result<JobRecord, Box<dyn Error>> {
    let found = if path == "-" { reading::read(io::stdin().lock()) } else { reading::read_file(path) };
    let Found { record, skipped } = found.map_err(|error| format!("cannot read {}: {error}", path.display()))?;
    match skipped {
        Some((1, line)) => terminal::note(format!("line {line} is no event, and is left out")),
        Some((count, line)) => {
            terminal::note(format!("{count} lines are no events, and are left out; the first is line {line}"))
        }
        None => {}
    }
    Ok(record)
}

fn last_job() -> Result<JobRecord, Box<dyn Error>> {
    let mut unfinished = None;
    for record in stored_records()?.filter(|record| !is_running(record)) {
        // A job without an end that another host launched may well be running there.
        if record.finish().is_some() || record.launch().is_some_and(is_from_this_host) {
            return Ok(record);
        }
        unfinished.get_or_insert(record);
    }
    unfinished.ok_or_else(|| format!("you have no record of a job that has ended\n  {WHICH_ARE_KEPT}").into())
}

fn named_job(job: &JobName, name: impl std::fmt::Display) -> Result<JobRecord, Box<dyn Error>> {
    let is_meant = |launch: &Launch| match job {
        JobName::Here(pid) => launch.pid == *pid,
        JobName::OnHost(host, pid) => {
            launch.pid == *pid && (launch.host == *host || launch.host.split('.').next() == Some(host))
        }
        JobName::InSlurmJob(id) => launch.slurm_job.as_ref() == Some(id),
    };
    let matching = stored_records()?.filter(|record| record.launch().is_some_and(is_meant));
    // Hosts that share the folder may have used the same process id.
    let found = matching.min_by_key(|record| !record.launch().is_some_and(is_from_this_host));
    let is_listed = matches!(job, JobName::Here(pid) if is_launcher(*pid));
    match found {
        Some(record) if !is_listed && !is_running(&record) => Ok(record),
        None if !is_listed => {
            Err(format!("you have no record of job {name}; `rankrun jobs --all` lists yours\n  {WHICH_ARE_KEPT}")
                .into())
        }
        _ => Err(format!("job {name} is still running; `rankrun top {name}` shows it").into()),
    }
}

/// The user's records, the latest first. One that cannot be read draws a note.
pub fn stored_records() -> Result<impl Iterator<Item = JobRecord>, Box<dyn Error>> {
    let folder = Folder::of_user().ok_or("there is no home folder to hold records; set XDG_STATE_HOME")?;
    let cannot_list = |error| format!("cannot read {}: {}", folder.path().display(), words::os_error(&error));
    Ok(folder.list().map_err(cannot_list)?.into_iter().filter_map(|path| match reading::read_file(&path) {
        Ok(found) => Some(found.record),
        Err(error) => {
            terminal::note(format!("cannot read {}: {error}", path.display()));
            None
        }
    }))
}

/// Only the jobs of this host can be told from those whose launcher was killed.
pub fn is_running(record: &JobRecord) -> bool {
    record.finish().is_none()
        && record.launch().is_some_and(|launch| is_from_this_host(launch) && is_launcher(launch.pid))
}

pub fn is_from_this_host(launch: &Launch) -> bool {
    nix::unistd::gethostname().is_ok_and(|host| host == *launch.host)
}

fn is_launcher(pid: u32) -> bool {
    socket::list().is_ok_and(|jobs| jobs.iter().any(|job| job.pid == pid))
}
