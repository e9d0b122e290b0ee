//! Every host is a process on this machine, at the other end of a socket pair.

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::rc::Rc;

use rankrun_protocol::Problem;

use super::bootstrap::greeting::{Greeting, STDIO};
use super::bootstrap::process::{Kind, Process};
use super::bootstrap::search::{PEER_FLAG, stdio_words};
use super::bootstrap::self_copy::own_binary;
use super::bootstrap::transcript::Transcript;
use super::explain;
use super::interface::{Reporter, Stream, Target, Task, Transport, for_each_target};
use crate::endpoint::Endpoint;

pub struct Local {
    pub role: Option<&'static str>,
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
            process.supervise(&transcript, &reporter).await;
        }
    }

    async fn start(&self, transcript: &Transcript) -> Result<(Process, Endpoint), Problem> {
        let (mut process, mut socket) = self.spawn().map_err(|error| explain::resources(&error))?;
        let (from_peer, to_peer) = socket.split();
        if process.greet(from_peer, to_peer, transcript).await? != Greeting::Linked {
            let (_, ending) = process.ending(transcript).await;
            let problem = explain::ended(&ending, &transcript.take()).problem;
            return Err(Problem::new(problem, explain::RUN_WITH_LOG));
        }
        Ok((process, Endpoint::of_async_socket(socket).map_err(|error| explain::resources(&error))?))
    }

    fn spawn(&self) -> io::Result<(Process, tokio::net::UnixStream)> {
        let (ours, theirs) = UnixStream::pair()?;
        ours.set_nonblocking(true)?;
        let theirs = OwnedFd::from(theirs);
        let mut command = tokio::process::Command::new(own_binary());
        command.arg(PEER_FLAG).args(stdio_words(STDIO, self.role)).stdin(theirs.try_clone()?).stdout(theirs);
        Ok((Process::spawn(command, Kind::Keeper)?, tokio::net::UnixStream::from_std(ours)?))
    }
}
