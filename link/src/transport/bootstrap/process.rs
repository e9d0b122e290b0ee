//! A child process that carries a link: which signals reach it, its stderr, and its exit.

#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::process::Stdio;
use std::time::Duration;

use nix::sys::signal::{SigHandler, Signal, kill, killpg, signal};
use nix::sys::termios::{SetArg, Termios, tcgetattr, tcsetattr};
use nix::sys::wait::{Id, WaitPidFlag, waitid};
use nix::unistd::{Pid, getpgrp, setsid, tcgetpgrp};
use rankrun_protocol::Problem;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite};
use tokio::process::{Child, ChildStderr, Command};

use super::greeting::{Greeting, greet};
use super::transcript::Transcript;
use crate::transport::interface::Reporter;
use crate::transport::timeouts::timeout;

/// How long a command that has closed its stdout gets to exit and say why.
pub const EXIT_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    /// A proxy's keeper, in a session of its own. It outlives us to clean up.
    Keeper,
    /// A client such as `ssh`, in a session of its own, so that Ctrl-C does not cut the link.
    Client,
    /// A client that may ask questions on our terminal. It ignores the signals that are meant for us.
    Interactive,
}

/// Dropping it kills the process.
pub struct Process {
    child: Child,
    stderr: ChildStderr,
    kind: Kind,
}

impl Process {
    /// Takes the command, so that the descriptors that it lends the child are closed here.
    pub fn spawn(mut command: Command, kind: Kind) -> io::Result<Self> {
        use Signal::{SIGALRM, SIGHUP, SIGINT, SIGKILL, SIGQUIT, SIGTERM, SIGTSTP, SIGUSR1, SIGUSR2};
        let prepare = move || {
            if kind == Kind::Interactive {
                for meant_for_us in [SIGINT, SIGQUIT, SIGTSTP, SIGHUP, SIGTERM, SIGUSR1, SIGUSR2, SIGALRM] {
                    // SAFETY: ignoring a signal installs no handler.
                    unsafe { signal(meant_for_us, SigHandler::SigIgn) }?;
                }
            } else {
                setsid()?;
            }
            if kind != Kind::Keeper {
                nix::sys::prctl::set_pdeathsig(SIGKILL)?;
            }
            Ok(())
        };
        // SAFETY: `prepare` makes only async-signal-safe system calls, and does not allocate.
        let mut child = unsafe { command.pre_exec(prepare) }.stderr(Stdio::piped()).spawn()?;
        let stderr = child.stderr.take().ok_or(io::ErrorKind::BrokenPipe)?;
        Ok(Self { child, stderr, kind })
    }

    /// Greets the peer behind this process, while collecting its stderr.
    pub async fn greet(
        &mut self,
        from_peer: impl AsyncRead + Unpin,
        to_peer: impl AsyncWrite + Unpin,
        transcript: &Transcript,
    ) -> Result<Greeting, Problem> {
        let listen = async {
            copy_text(&mut self.stderr, transcript).await;
            std::future::pending().await
        };
        tokio::select! {
            greeting = greet(from_peer, to_peer, transcript) => greeting,
            never = listen => never,
        }
    }

    /// Waits briefly for a process that gave no link. Returns its exit code, and its ending in words.
    pub async fn ending(mut self, transcript: &Transcript) -> (Option<i32>, String) {
        let _ = timeout(EXIT_TIMEOUT, self.wait(transcript, std::future::ready(()))).await;
        match self.child.try_wait() {
            Ok(Some(status)) => (status.code(), status.to_string()),
            _ => (None, "it closed its output".into()),
        }
    }

    /// Passes stderr on for as long as the link lives.
    pub async fn supervise(mut self, transcript: &Transcript, reporter: &Reporter) {
        self.wait(transcript, reporter.finishing()).await;
    }

    /// Waits for the exit. Others may hold stderr beyond it, as a shared `ssh` connection does, so
    /// after `stop_reading` only what is there already is read.
    async fn wait(&mut self, transcript: &Transcript, stop_reading: impl Future<Output = ()>) {
        let exit = async {
            let _ = self.child.wait().await;
            stop_reading.await;
        };
        tokio::select! {
            () = copy_text(&mut self.stderr, transcript) => {
                let _ = self.child.wait().await;
            }
            () = exit => {}
        }
        let mut rest = vec![0; 64 * 1024];
        let length = nix::unistd::read(&self.stderr, &mut rest).unwrap_or(0);
        transcript.add(&rest[..length]).await;
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let Some(pid) = self.child.id().map(|id| Pid::from_raw(id as i32)) else { return };
        // Each of these fails only if the process has ended by itself.
        let _ = kill(pid, Signal::SIGKILL);
        let _ = match self.kind {
            // A proxy cleans up by itself when its keeper dies. A stopped one cannot, so it is continued.
            Kind::Keeper => killpg(pid, Signal::SIGCONT),
            Kind::Client => killpg(pid, Signal::SIGKILL),
            Kind::Interactive => Ok(()),
        };
        let _ = waitid(Id::Pid(pid), WaitPidFlag::WEXITED | WaitPidFlag::WNOWAIT);
        let _ = self.child.try_wait();
    }
}

async fn copy_text(stderr: &mut ChildStderr, transcript: &Transcript) {
    let mut buffer = vec![0; 4096];
    while let Ok(length @ 1..) = stderr.read(&mut buffer).await {
        transcript.add(&buffer[..length]).await;
    }
}

/// Our terminal, lent to a client. Its modes come back even if the client is killed at a password prompt.
pub struct Terminal {
    device: File,
    modes: Termios,
}

impl Terminal {
    /// `None` unless this process is in the foreground of a terminal.
    pub fn lend() -> Option<Self> {
        let device = File::open("/dev/tty").ok()?;
        let modes = tcgetattr(&device).ok()?;
        (tcgetpgrp(&device) == Ok(getpgrp())).then(|| Self { device, modes })
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        if tcgetpgrp(&self.device) == Ok(getpgrp()) {
            let _ = tcsetattr(&self.device, SetArg::TCSANOW, &self.modes);
        }
    }
}
