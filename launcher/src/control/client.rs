//! A command's end of the control socket: finding the job, and talking to it.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use nix::poll::{PollFd, PollFlags, poll};
use rankrun_link::Connector;
use rankrun_link::length_prefixed;
use rankrun_protocol::Problem;

use super::protocol::{Reply, Request, Summary};
use super::socket;

const TUNNEL_CLOSE_TIMEOUT: Duration = Duration::from_secs(2);
/// A running launcher greets at once, so only a stopped one takes this long.
const GREETING_LIMIT_MS: u16 = 10_000;

#[derive(Debug, thiserror::Error)]
pub enum ControlError {
    #[error("{0:?} names no job; give the process id that `rankrun jobs` shows, HOST:PID or slurm:ID")]
    BadName(String),
    #[error("you have no running job on this host")]
    NoJobs,
    #[error("you have no job {0} on this host; `rankrun jobs` lists yours")]
    NoSuchJob(u32),
    #[error("you have several jobs; name one of {0}")]
    Several(String),
    #[error("the job does not answer; if it is suspended, resume it with fg or kill -CONT")]
    Silent,
    #[error("the job was started by another build of rankrun; run that one, as /proc/{0}/exe on the job's host")]
    OtherBuild(u32),
    #[error("the job has no room for another client; end one, or start jobs with a higher ulimit -n")]
    Full,
    #[error("the job has ended")]
    Ended,
    #[error("{0}")]
    Refused(String),
    #[error("the job's answer makes no sense")]
    Garbled,
    #[error("cannot reach {host}: {error}\n  {}", error.remedy)]
    Unreachable { host: String, error: Problem },
    #[error("cannot reach the job: {0}")]
    Io(#[from] io::Error),
}

/// Keeps the way to the other host open. Drop it after the descriptors that lead through it.
pub struct Tunnel(pub(super) Option<Connector>);

impl Drop for Tunnel {
    fn drop(&mut self) {
        if let Some(connector) = self.0.take() {
            connector.finish(TUNNEL_CLOSE_TIMEOUT);
        }
    }
}

/// The connection is blocking and unbuffered, so its descriptor can be polled.
pub struct Client {
    read: File,
    write: File,
    pub summary: Summary,
    /// Fields are dropped in order, and the descriptors must close before the tunnel does.
    _tunnel: Option<Tunnel>,
}

impl Client {
    pub fn on_socket(stream: UnixStream) -> Result<Self, ControlError> {
        Self::over(stream.try_clone()?.into(), stream.into())
    }

    pub(super) fn through(self, tunnel: Tunnel) -> Self {
        Self { _tunnel: Some(tunnel), ..self }
    }

    /// A connection to a job on this host, from which nothing has been read.
    pub fn find(pid: Option<u32>) -> Result<UnixStream, ControlError> {
        let wanted = socket::list()?.into_iter().filter(|address| pid.is_none_or(|pid| pid == address.pid));
        let mut found: Vec<_> = wanted.filter_map(|address| Some((address.pid, address.connect()?))).collect();
        if found.len() > 1 {
            let pids: Vec<_> = found.iter().map(|(pid, _)| pid.to_string()).collect();
            return Err(ControlError::Several(pids.join(", ")));
        }
        found.pop().map(|(_, stream)| stream).ok_or(pid.map_or(ControlError::NoJobs, ControlError::NoSuchJob))
    }

    /// Takes blocking descriptors that lead to a control socket.
    pub fn over(read: OwnedFd, write: OwnedFd) -> Result<Self, ControlError> {
        let mut read = File::from(read);
        let summary = Self::greeting(&mut read, GREETING_LIMIT_MS)?;
        if summary.build != rankrun_link::build_id() {
            return Err(ControlError::OtherBuild(summary.pid));
        }
        if summary.is_full {
            return Err(ControlError::Full);
        }
        Ok(Self { read, write: write.into(), summary, _tunnel: None })
    }

    /// What a launcher of any build says first.
    pub fn greeting(stream: &mut (impl Read + AsFd), limit_ms: u16) -> Result<Summary, ControlError> {
        if poll(&mut [PollFd::new(stream.as_fd(), PollFlags::POLLIN)], limit_ms) == Ok(0) {
            return Err(ControlError::Silent);
        }
        let body = read_frame(stream)?.ok_or(ControlError::Ended)?;
        serde_json::from_slice(&body).map_err(|_| ControlError::Garbled)
    }

    /// A second handle on the connection, for a thread that reads it.
    pub fn try_clone(&self) -> io::Result<Self> {
        Ok(Self {
            read: self.read.try_clone()?,
            write: self.write.try_clone()?,
            summary: self.summary.clone(),
            _tunnel: None,
        })
    }

    /// One request and its one reply.
    pub fn ask(&mut self, request: &Request) -> Result<Reply, ControlError> {
        self.send(request)?;
        self.receive()?.ok_or(ControlError::Ended)
    }

    pub fn send(&mut self, request: &Request) -> Result<(), ControlError> {
        self.write.write_all(&length_prefixed::frame(&rankrun_link::encode(request))).map_err(|_| ControlError::Ended)
    }

    /// `None` when the launcher has closed the connection. A refusal comes as an error.
    pub fn receive(&mut self) -> Result<Option<Reply>, ControlError> {
        let Some(body) = read_frame(&mut self.read)? else { return Ok(None) };
        match postcard::from_bytes(&body).map_err(|_| ControlError::Garbled)? {
            Reply::Refused(why) => Err(ControlError::Refused(why.to_string())),
            reply => Ok(Some(reply)),
        }
    }
}

impl AsFd for Client {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.read.as_fd()
    }
}

fn read_frame(stream: &mut impl Read) -> Result<Option<Vec<u8>>, ControlError> {
    length_prefixed::read(stream).map_err(|error| match error.kind() {
        io::ErrorKind::InvalidData => ControlError::Garbled,
        _ => ControlError::Ended,
    })
}
