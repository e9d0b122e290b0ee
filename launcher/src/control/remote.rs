//! A job whose launcher runs on another host: `HOST:PID` or `slurm:ID`.
//!
//! A peer started there looks the job up as a command on that host would, and then copies bytes
//! between its link and the control socket. It is asked in one line, and answers in one, which is
//! empty if the job was found.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::process::Command;

use rankrun_link::transport::{self, Endpoint};
use rankrun_link::{Dialed, dial};
use rankrun_protocol::transport::{CommandForm, Method, TransportConfig};

use super::client::Tunnel;
use super::{Client, ControlError, socket};
use crate::options;
use crate::plan::Hosts;
use crate::terminal::Outcome;

pub const ROLE: &str = "control";
const LONGEST_LINE: u64 = 4096;
/// For each of the host's jobs, since one of them may be suspended.
const GREETING_LIMIT_MS: u16 = 3000;
/// A step beside the job's own. Without `--unbuffered`, Slurm holds output back until a newline.
const SRUN_OPTIONS: [&str; 8] =
    ["--overlap", "--nodes=1", "--ntasks=1", "--mpi=none", "--chdir=/", "--quiet", "--unbuffered", "--nodelist"];

pub(super) fn on_host(host: &str, pid: u32) -> Result<Client, ControlError> {
    let hosts = way_to(host)?;
    match hosts.nodes.iter().all(|node| node.local) {
        true => Client::on_socket(Client::find(Some(pid))?),
        false => tunnel(&hosts, hosts.transport.clone(), &format!("pid {pid}")),
    }
}

/// Goes through Slurm first, since many sites allow no SSH login to a compute node.
pub(super) fn in_slurm_job(id: &str) -> Result<Client, ControlError> {
    let (id, host) = ask_slurm(id)?;
    // After `salloc`, the launcher runs here and not on the batch host.
    if let Some(stream) = find_in_slurm_job(&id)? {
        return Client::on_socket(stream);
    }
    let (hosts, question) = (way_to(&host)?, format!("slurm {id}"));
    let args = [format!("--jobid={id}").into()].into_iter().chain(SRUN_OPTIONS.map(OsString::from)).collect();
    let method = Method::Command { program: "srun".into(), args, form: CommandForm::Words };
    match tunnel(&hosts, TransportConfig { method, ..hosts.transport.clone() }, &question) {
        Err(first @ ControlError::Unreachable { .. }) => match tunnel(&hosts, hosts.transport.clone(), &question) {
            Err(ControlError::Unreachable { .. }) => Err(first),
            by_login => by_login,
        },
        by_srun => by_srun,
    }
}

/// The far side. `args` are the words after the peer flag.
pub fn run_role(args: &[OsString]) -> Outcome {
    let Endpoint { read, write, .. } = transport::arrive(args)?;
    let (mut read, mut write) = (File::from(read), File::from(write));
    let question = read_line(&mut read)?;
    let found = match question.split_once(' ') {
        Some(("pid", pid)) => Client::find(Some(pid.parse()?)),
        Some(("slurm", id)) => find_in_slurm_job(id)
            .and_then(|found| found.ok_or_else(|| refused(format!("no rankrun of yours runs in Slurm job {id}")))),
        _ => Err(ControlError::Garbled),
    };
    let mut stream = match found {
        Ok(stream) => stream,
        Err(error) => return Ok(writeln!(write, "{error}").map(|()| 0)?),
    };
    writeln!(write)?;
    let mut to_job = stream.try_clone()?;
    // Either side may leave at any time, and the other learns of it by the end of its stream.
    std::thread::Builder::new().spawn(move || {
        let _ = copy(&mut read, &mut to_job);
        to_job.shutdown(Shutdown::Both)
    })?;
    let _ = copy(&mut stream, &mut write);
    Ok(0)
}

fn tunnel(hosts: &Hosts, transport: TransportConfig, question: &str) -> Result<Client, ControlError> {
    let [node] = &hosts.nodes[..] else { return Err(refused("name one host")) };
    // What the login prints is no part of the answer.
    let Dialed { endpoint: Endpoint { read, write, .. }, connector, .. } = dial(&transport, &node.host, ROLE)
        .map_err(|error| ControlError::Unreachable { host: node.host.name.clone(), error })?;
    let tunnel = Tunnel(Some(connector));
    let (mut read, mut write) = (File::from(read), File::from(write));
    writeln!(write, "{question}")?;
    match read_line(&mut read)?.as_str() {
        "" => Ok(Client::over(read.into(), write.into())?.through(tunnel)),
        error => Err(refused(format!("{}: {error}", node.host.name))),
    }
}

/// How a job would reach `host`, by the user's and the site's settings.
fn way_to(host: &str) -> Result<Hosts, ControlError> {
    let command = clap::Command::new("").no_binary_name(true).args(options::host_args());
    let matches = command.try_get_matches_from([format!("--hosts={host}")]).map_err(refused)?;
    crate::plan::Hosts::of_command(&matches).map_err(refused)
}

/// A job's own number, which for a task of an array is not the one that users know, and its batch host.
fn ask_slurm(id: &str) -> Result<(String, String), ControlError> {
    let answer = Command::new("squeue").args(["--noheader", "--format=%A %T %B", &format!("--jobs={id}")]).output();
    let answer = answer.map_err(|error| refused(format!("cannot ask squeue about Slurm job {id}: {error}")))?;
    match String::from_utf8_lossy(&answer.stdout).split_whitespace().collect::<Vec<_>>()[..] {
        [own_id, "RUNNING", host] => Ok((own_id.into(), host.into())),
        [_, state, _] => Err(refused(format!("Slurm job {id} is {}, not running", state.to_lowercase()))),
        [] => {
            let why = String::from_utf8_lossy(&answer.stderr);
            Err(refused(format!("squeue knows no job {id}; {}", why.trim()).trim_end_matches("; ")))
        }
        _ => Err(refused(format!("Slurm job {id} has several parts; name one, such as slurm:{id}_1"))),
    }
}

/// The launcher on this host that was started within a Slurm job.
fn find_in_slurm_job(id: &str) -> Result<Option<UnixStream>, ControlError> {
    let slurm_job =
        |address: &socket::Address| Client::greeting(&mut address.connect()?, GREETING_LIMIT_MS).ok()?.slurm_job;
    let within = socket::list()?.into_iter().filter(|address| slurm_job(address).as_deref() == Some(id));
    let mut found: Vec<_> = within.filter_map(|address| Some((address.pid, address.connect()?))).collect();
    if found.len() > 1 {
        let host = nix::unistd::gethostname().unwrap_or_default();
        let names: Vec<_> = found.iter().map(|(pid, _)| format!("{}:{pid}", host.display())).collect();
        return Err(ControlError::Several(names.join(", ")));
    }
    Ok(found.pop().map(|(_, stream)| stream))
}

/// Reads no further than the line, since what follows is another reader's.
fn read_line(from: &mut File) -> io::Result<String> {
    let (mut line, mut byte) = (Vec::new(), [0]);
    let mut from = from.take(LONGEST_LINE);
    loop {
        from.read_exact(&mut byte)?;
        match byte {
            [b'\n'] => return Ok(String::from_utf8_lossy(&line).into_owned()),
            [byte] => line.push(byte),
        }
    }
}

/// `io::copy` would splice, which holds a pipe's lock while it waits for the socket.
fn copy(from: &mut impl Read, to: &mut impl Write) -> io::Result<()> {
    let mut buffer = vec![0; 64 << 10];
    loop {
        match from.read(&mut buffer)? {
            0 => return Ok(()),
            count => to.write_all(&buffer[..count])?,
        }
    }
}

fn refused(why: impl ToString) -> ControlError {
    ControlError::Refused(why.to_string())
}
