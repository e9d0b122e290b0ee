//! The system's `ssh`, on hosts that see this binary at the same path. `docs/transports.md` says how to add it.
//!
//! `connect` reports each target once, as arrived or failed, and its task lives as long as the streams. A transport
//! must authenticate its peer, and this one leaves that to `ssh`. `greet` waits for the far side's marker and compares
//! builds. The `role` is `None` for a proxy. Passing it on lets the helper of `rankrun debug --proxy` use the
//! transport too.

use std::io;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};

use rankrun_protocol::transport::Host;
use tokio::io::{AsyncRead, ReadBuf};
use tokio::net::unix::pipe;

use super::bootstrap::greeting::{Greeting, STDIO};
use super::bootstrap::process::{Kind, Process};
use super::bootstrap::{search, self_copy::own_binary, transcript::Transcript};
use super::*;

pub struct Plain(pub Option<&'static str>);

impl Transport for Plain {
    fn connect(self: Rc<Self>, targets: Vec<Target>, reporter: Reporter) -> Task {
        for_each_target(targets, move |target| serve(target, self.0, reporter.clone()))
    }
}

async fn serve(Target { id, host }: Target, role: Option<&'static str>, reporter: Reporter) {
    let transcript = Transcript::new(id, &reporter);
    let login = async {
        let (mut ssh, mut from, mut to) = spawn(&host, role).map_err(|error| explain::resources(&error))?;
        match ssh.greet(&mut from, &mut to, &transcript).await? {
            Greeting::Linked => Ok((ssh, tokio::io::join(Logged(from), to))),
            _ => Err(explain::ended(&ssh.ending(&transcript).await.1, &transcript.take())),
        }
    };
    if let Some((ssh, stream)) = reporter.attempt(id, login).await {
        transcript.arrive(Stream::Async(Box::new(stream))).await;
        ssh.supervise(&transcript, &reporter).await;
    }
}

fn spawn(host: &Host, role: Option<&'static str>) -> io::Result<(Process, pipe::Receiver, pipe::Sender)> {
    let ((to, stdin), (stdout, from)) = (pipe::pipe()?, pipe::pipe()?);
    let mut ssh = tokio::process::Command::new("ssh");
    ssh.arg("--").arg(host.to_string()).arg(own_binary()).arg(PEER_FLAG).args(search::stdio_words(STDIO, role));
    ssh.stdin(stdin.into_blocking_fd()?).stdout(stdout.into_blocking_fd()?);
    Ok((Process::spawn(ssh, Kind::Client)?, from, to))
}

struct Logged(pipe::Receiver);

impl AsyncRead for Logged {
    fn poll_read(mut self: Pin<&mut Self>, context: &mut Context, buffer: &mut ReadBuf) -> Poll<io::Result<()>> {
        ready!(Pin::new(&mut self.0).poll_read(context, buffer))?;
        tracing::debug!(bytes = buffer.filled().len(), "read");
        Poll::Ready(Ok(()))
    }
}
