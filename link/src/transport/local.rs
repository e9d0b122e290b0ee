//! Every host is a process on this machine, at the other end of a socket pair.

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use rankrun_protocol::Problem;

use super::greeting::{Greeting, STDIO};
use super::process::{Kind, Process};
use super::search::stdio_words;
use super::self_copy::OWN_BINARY;
use super::transcript::Transcript;
use super::{Endpoint, PEER_FLAG, Reporter, Stream, Target, Task, Transport, explain, for_each_target};

pub struct Local {
    pub errand: Option<&'static str>,
}

impl Transport for Local {
    fn connect(self: Rc<Self>, targets: Vec<Target>, reporter: Reporter) -> Task {
        for_each_target(targets, move |target| self.clone().serve(target.id, reporter.clone()))
    }
}

impl Local {
    async fn serve(self: Rc<Self>, id: u32, reporter: Reporter) {
        let transcript = Transcript::new(id, &reporter);
        if let Some((process, endpoint)) = reporter.attempt(id, self.start(&transcript)).await {
            transcript.arrive(Stream::Descriptors(endpoint)).await;
            process.attend(&transcript, &reporter).await;
        }
    }

    async fn start(&self, transcript: &Transcript) -> Result<(Process, Endpoint), Problem> {
        let (mut process, mut socket) = self.spawn().map_err(|error| explain::resources(&error))?;
        let (from_peer, to_peer) = socket.split();
        if process.greet(from_peer, to_peer, transcript).await? != Greeting::Linked {
            let (_, ending) = process.ending(transcript).await;
            let problem = explain::ended(&ending, &transcript.take()).problem;
            return Err(Problem::new(problem, "Run again with RANKRUN_LOG=debug to see how far it gets."));
        }
        Ok((process, into_endpoint(socket).map_err(|error| explain::resources(&error))?))
    }

    fn spawn(&self) -> io::Result<(Process, tokio::net::UnixStream)> {
        let (ours, theirs) = UnixStream::pair()?;
        ours.set_nonblocking(true)?;
        let theirs = OwnedFd::from(theirs);
        let mut command = tokio::process::Command::new(own_binary());
        command.arg(PEER_FLAG).args(stdio_words(STDIO, self.errand)).stdin(theirs.try_clone()?).stdout(theirs);
        Ok((Process::spawn(command, Kind::Keeper)?, tokio::net::UnixStream::from_std(ours)?))
    }
}

pub fn into_endpoint(socket: tokio::net::UnixStream) -> io::Result<Endpoint> {
    let socket = socket.into_std()?;
    socket.set_nonblocking(false)?;
    Endpoint::of_socket(socket)
}

/// The binary's own path while that still leads to it, since `ps` would call the process `exe` otherwise.
pub fn own_binary() -> PathBuf {
    let identity = |path: &Path| path.metadata().ok().map(|file| (file.dev(), file.ino()));
    let running = Path::new(OWN_BINARY);
    std::env::current_exe().ok().filter(|path| identity(path) == identity(running)).unwrap_or_else(|| running.into())
}
