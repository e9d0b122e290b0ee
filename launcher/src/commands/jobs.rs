//! `rankrun jobs`: the user's jobs on this host, those that have ended too, or one job's ranks.

use std::time::{Duration, Instant};

use clap::{Arg, ArgAction, ArgMatches, Command};
use rankrun_pmi::WorldId;
use rankrun_protocol::report::{RankStatus, Stage};

use super::report;
use crate::control::{self, Client, ControlError, JobName, Reply, Request, socket};
use crate::render::{account, words};
use crate::terminal::{self, Outcome};

/// How long the list waits for all launchers together; a suspended one never answers.
const GREETING_TIMEOUT: Duration = Duration::from_secs(2);
const LONGEST_COMMAND: usize = 60;

pub fn command() -> Command {
    let all = Arg::new("all").long("all").short('a').action(ArgAction::SetTrue).conflicts_with("JOB");
    let all = all.help("Also list the jobs that have ended and left a record");
    Command::new("jobs")
        .about("List your running jobs, or one job's ranks with host, pid, state, CPU and memory")
        .arg(control::job_arg().help("The job whose ranks to list"))
        .arg(all)
}

pub fn run(matches: &ArgMatches) -> Outcome {
    match matches.get_one::<JobName>("JOB") {
        Some(job) => ranks(job),
        None if matches.get_flag("all") => all_jobs(),
        None => jobs(),
    }
}

fn jobs() -> Outcome {
    let rows = running_jobs()?;
    if rows.is_empty() {
        terminal::note(ControlError::NoJobs.to_string());
        return Ok(0);
    }
    terminal::print(table(["JOB", "RANKS", "TIME", "HOSTS", "COMMAND"], &rows))
}

/// The latest job comes last, next to the user's prompt.
fn all_jobs() -> Outcome {
    let mut rows = Vec::new();
    for record in report::stored_records()?.filter(|record| !report::is_running(record)) {
        let Some(launch) = record.launch() else { continue };
        let host = if report::is_from_this_host(launch) { String::new() } else { format!("{}:", launch.host) };
        let row = [
            format!("{host}{}", launch.pid),
            record.launched_at().map(words::day_and_minute).unwrap_or_default(),
            launch.size.to_string(),
            record.finish().map_or("-".into(), |_| words::duration(record.elapsed())),
            account::outcome(&record),
            Some(account::hosts(&record)).filter(|hosts| !hosts.is_empty()).unwrap_or("-".into()),
            words::clipped(launch.command.as_bytes(), LONGEST_COMMAND),
        ];
        rows.push(row.map(|cell| words::printable(cell.as_bytes())));
    }
    rows.reverse();
    for [job, ranks, time, hosts, command] in running_jobs()? {
        rows.push([job, "-".into(), ranks, time, "running".into(), hosts, command]);
    }
    if rows.is_empty() {
        terminal::note("you have no running job on this host, and no record of one that has ended");
        return Ok(0);
    }
    terminal::print(table(["JOB", "STARTED", "RANKS", "TIME", "OUTCOME", "HOSTS", "COMMAND"], &rows))
}

fn running_jobs() -> std::io::Result<Vec<[String; 5]>> {
    let deadline = Instant::now() + GREETING_TIMEOUT;
    let found: Vec<_> = socket::list()?.iter().filter_map(|address| Some((address.pid, address.connect()?))).collect();
    let mut rows = Vec::new();
    for (pid, mut stream) in found {
        let left = deadline.saturating_duration_since(Instant::now()).as_millis() as u16;
        let (ranks, time, hosts, command) = match Client::greeting(&mut stream, left) {
            Ok(job) => {
                let command = words::clipped(job.command.as_bytes(), LONGEST_COMMAND);
                (job.ranks.to_string(), words::duration(Duration::from_secs(job.seconds)), job.hosts, command)
            }
            Err(ControlError::Silent) => ("-".into(), "-".into(), "-".into(), "(suspended, or not answering)".into()),
            Err(_) => continue,
        };
        rows.push([pid.to_string(), ranks, time, hosts, command]);
    }
    Ok(rows)
}

fn ranks(job: &JobName) -> Outcome {
    let Reply::Ranks { statuses, silent, layout } = control::connect(Some(job))?.ask(&Request::Ranks)? else {
        return Err(ControlError::Garbled.into());
    };
    if !silent.is_empty() {
        let hosts = words::hosts(&silent, &layout);
        terminal::note(format!("no answer from {hosts}, whose ranks are not listed"));
    }
    let with_hosts = statuses.into_iter().map(|status| (layout.host_of(status.process).into(), status));
    terminal::print(rank_table(with_hosts.collect()))
}

fn rank_table(mut ranks: Vec<(String, RankStatus)>) -> String {
    ranks.sort_by_key(|(_, status)| status.process);
    let row = |(host, status): (String, RankStatus)| {
        let rank = match status.process.world {
            WorldId(0) => status.process.rank.to_string(),
            world => format!("{world}:{}", status.process.rank),
        };
        let (cpu, memory) = match status.exit {
            Some(_) => ("-".into(), "-".into()),
            None => (words::duration(status.cpu), words::size(status.resident_bytes)),
        };
        [rank, host, status.pid.to_string(), state(&status), cpu, memory]
    };
    table(["RANK", "HOST", "PID", "STATE", "CPU", "MEMORY"], &ranks.into_iter().map(row).collect::<Vec<_>>())
}

fn state(status: &RankStatus) -> String {
    let state = match (status.exit, status.state) {
        (Some(exit), _) => return words::exit(exit),
        (None, 'T') => "stopped",
        (None, 't') => "in a debugger",
        (None, _) if status.in_barrier => "in a PMI barrier",
        (None, 'R') => "running",
        (None, 'D') => "waiting for I/O",
        (None, 'Z' | 'X') => "exiting",
        (None, _) => "sleeping",
    };
    if status.stage == Stage::Finalized { format!("{state}, finalized") } else { state.into() }
}

fn table<const N: usize>(header: [&str; N], rows: &[[String; N]]) -> String {
    let header = header.map(String::from);
    let rows = || [&header].into_iter().chain(rows);
    let widths: [usize; N] =
        std::array::from_fn(|column| rows().map(|row| row[column].chars().count()).max().unwrap_or(0) + 2);
    let line = |row: &[String; N]| {
        let cells: String = row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}")).collect();
        format!("{}\n", cells.trim_end())
    };
    rows().map(line).collect()
}

#[cfg(test)]
mod tests {
    use rankrun_pmi::{Process, Rank};

    use rankrun_protocol::Pid;
    use rankrun_protocol::report::Exit;

    use super::*;

    #[test]
    fn ranks_are_listed_in_order_with_their_states() {
        let rank = |world, rank, state, in_barrier, exit| {
            let process = Process { world: WorldId(world), rank: Rank(rank) };
            let (stage, cpu) = (Stage::Initialized, Duration::from_millis(4200));
            let status = RankStatus {
                process,
                pid: Pid::from_raw(4110 + rank.cast_signed()),
                stage,
                in_barrier,
                exit,
                state,
                cpu,
                resident_bytes: 35 << 20,
            };
            (format!("node{rank}"), status)
        };
        let ranks = vec![
            rank(1, 0, 'T', false, None),
            rank(0, 2, 'X', false, Some(Exit::Code(3))),
            rank(0, 0, 'R', false, None),
            rank(0, 1, 'S', true, None),
        ];
        insta::assert_snapshot!(rank_table(ranks), @r"
        RANK  HOST   PID   STATE               CPU    MEMORY
        0     node0  4110  running             4.2 s  35 MB
        1     node1  4111  in a PMI barrier    4.2 s  35 MB
        2     node2  4112  exited with code 3  -      -
        1:0   node0  4110  stopped             4.2 s  35 MB
        ");
    }
}
