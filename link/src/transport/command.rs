//! An external command such as `ssh`, `rsh` or `qrsh` reaches each host, and its stdin and stdout are
//! the link.

use std::cell::Cell;
use std::ffi::OsString;
use std::io;
use std::rc::Rc;

use rankrun_protocol::Problem;
use rankrun_protocol::transport::{CommandForm, Host};
use tokio::net::unix::pipe;
use tokio::sync::{Mutex, MutexGuard, Semaphore};

use super::bootstrap::greeting::{Greeting, PROBE};
use super::bootstrap::process::{Kind, Process, Terminal};
use super::bootstrap::search::{PeerOptions, Search, stdio_words};
use super::bootstrap::transcript::Transcript;
use super::callback::{CallbackArgs, CallbackListener, LazyListener, await_call};
use super::explain::{self, SshFailure};
use super::failed_logins::{Attempt, FailedLogins};
use super::interface::{Reporter, Stream, Target, Task, Transport, for_each_target};
use super::secure::PublicKey;
use super::timeouts::Backoff;
use crate::endpoint::Endpoint;

/// More logins at once would only share the same processors, and each would take long enough to time out.
const LOGINS_AT_ONCE: usize = 64;
/// The exit code by which `ssh` tells its own failure from the remote command's.
const SSH_FAILED: i32 = 255;

/// Questions on the terminal come one login at a time.
static TERMINAL_TURN: Mutex<()> = Mutex::const_new(());

pub struct Command {
    program: OsString,
    args: Vec<OsString>,
    /// Further arguments for as long as the command has no terminal to ask on.
    pub unattended_args: Vec<String>,
    /// An argument that makes the command say why it fails, in spite of `LogLevel QUIET`.
    pub verbose_arg: Option<&'static str>,
    needs_verbose_arg: Cell<bool>,
    /// Where peers call back if the command turns out to pass no stdin on.
    pub listener: Option<LazyListener>,
    lacks_stdin: Cell<bool>,
    form: CommandForm,
    peer: PeerOptions,
    in_proxy: bool,
    logins: Semaphore,
    failed_logins: FailedLogins,
}

enum Login {
    Linked(Process, Endpoint),
    Calling(Rc<CallbackListener>, Process, PublicKey),
}

impl Transport for Command {
    fn connect(self: Rc<Self>, targets: Vec<Target>, reporter: Reporter) -> Task {
        for_each_target(targets, move |target| self.clone().serve(target, reporter.clone()))
    }
}

impl Command {
    pub fn new(program: OsString, args: Vec<OsString>, form: CommandForm, peer: PeerOptions, in_proxy: bool) -> Self {
        let logins = Semaphore::new(LOGINS_AT_ONCE);
        Self {
            program,
            args,
            unattended_args: Vec::new(),
            verbose_arg: None,
            needs_verbose_arg: Cell::new(false),
            listener: None,
            lacks_stdin: Cell::new(false),
            form,
            peer,
            in_proxy,
            logins,
            failed_logins: FailedLogins::default(),
        }
    }

    pub async fn serve(self: Rc<Self>, target: Target, reporter: Reporter) {
        let transcript = Transcript::new(target.id, &reporter);
        match reporter.attempt(target.id, self.log_in(&target, &transcript)).await {
            Some(Login::Linked(process, endpoint)) => {
                transcript.arrive(Stream::Descriptors(endpoint)).await;
                process.supervise(&transcript, &reporter).await;
            }
            Some(Login::Calling(listener, process, key)) => {
                await_call(&listener, &target, (process, key), &transcript, &reporter).await;
            }
            None => {}
        }
    }

    async fn log_in(&self, Target { id, host }: &Target, transcript: &Transcript) -> Result<Login, Problem> {
        let destination = destination(host)?;
        let _permit = self.logins.acquire().await;
        let mut search = Search::new(self.peer, &stdio_words(PROBE, self.peer.role));
        let mut backoff = Backoff::new(self.in_proxy);
        let mut terminal = None;
        if self.failed_logins.is_recent(Attempt::Unattended, host) {
            if self.in_proxy {
                return Err(SshFailure::Denied.into());
            }
            terminal = borrow_terminal().await;
        }
        let mut listener = None;
        loop {
            if self.lacks_stdin.get()
                && listener.is_none()
                && let Some(lazy) = &self.listener
            {
                let contact = listener.insert(lazy.get()?).contact();
                let words = CallbackArgs { id: Some(*id), ..CallbackArgs::new(contact) }.words().join(" ");
                search = Search::new(PeerOptions { copy_self: false, ..self.peer }, &[&words]);
            }
            let was_verbose = self.needs_verbose_arg.get();
            let kind = if terminal.is_some() { Kind::Interactive } else { Kind::Client };
            let (mut process, mut from_peer, mut to_peer) =
                self.spawn(&destination, &search, kind).map_err(|error| explain::cannot_run(&self.program, &error))?;
            let greeting = process.greet(&mut from_peer, &mut to_peer, transcript).await?;
            match (&greeting, &listener) {
                (Greeting::Linked, _) => {
                    let endpoint = into_endpoint(from_peer, to_peer).map_err(|error| explain::resources(&error))?;
                    return Ok(Login::Linked(process, endpoint));
                }
                (Greeting::Calling(key), Some(listener)) => return Ok(Login::Calling(listener.clone(), process, *key)),
                _ => {}
            }
            drop((from_peer, to_peer));
            let (code, ending) = process.ending(transcript).await;
            let text = transcript.take();
            tracing::debug!(host = host.name, ?greeting, ending, text, "no link");
            if greeting == Greeting::NoStdin && self.listener.is_some() && listener.is_none() {
                self.lacks_stdin.set(true);
                continue;
            }
            if code != Some(SSH_FAILED) || !matches!(greeting, Greeting::Ended { .. }) {
                search.try_again(&greeting, &ending, &text)?;
                continue;
            }
            match SshFailure::recognise(&text) {
                Some(SshFailure::Busy) if backoff.wait().await => {}
                Some(failure) if failure.is_question() && terminal.is_none() => {
                    terminal = borrow_terminal().await;
                    // The user's answer settles an unknown host key for good, but a proxy has no one to ask.
                    if self.in_proxy || terminal.is_some() && failure == SshFailure::Denied {
                        self.failed_logins.record(Attempt::Unattended, host);
                    }
                    if terminal.is_none() {
                        return Err(failure.explain(&text, &host.name));
                    }
                }
                Some(failure) => return Err(failure.explain(&text, &host.name)),
                None if text.is_empty() && self.verbose_arg.is_some() && !was_verbose => {
                    self.needs_verbose_arg.set(true)
                }
                None => return Err(explain::ended(&ending, &text)),
            }
        }
    }

    /// Pipes rather than sockets: bash takes a socket on stdin for a remote login, and reads `.bashrc`.
    fn spawn(
        &self,
        destination: &str,
        search: &Search,
        kind: Kind,
    ) -> io::Result<(Process, pipe::Receiver, pipe::Sender)> {
        let mut command = tokio::process::Command::new(&self.program);
        command.args(&self.args).args(self.verbose_arg.filter(|_| self.needs_verbose_arg.get()));
        if kind != Kind::Interactive {
            command.args(&self.unattended_args);
        }
        command.arg(destination);
        match self.form {
            CommandForm::Shell => command.arg(search.line()),
            CommandForm::Words => command.args(["/bin/sh", "-c", &search.script()]),
        };
        let ((to_peer, stdin), (stdout, from_peer)) = (pipe::pipe()?, pipe::pipe()?);
        command.stdin(stdin.into_blocking_fd()?).stdout(stdout.into_blocking_fd()?);
        tracing::debug!(program = %self.program.display(), args = ?self.args, destination, "starting");
        Ok((Process::spawn(command, kind)?, from_peer, to_peer))
    }
}

/// Waits for our turn at the terminal. `None` if there is no terminal to ask on.
async fn borrow_terminal() -> Option<(Terminal, MutexGuard<'static, ()>)> {
    let turn = TERMINAL_TURN.lock().await;
    Some((Terminal::lend()?, turn))
}

/// `[user@]host`, which a command must not take for an option.
pub fn destination(host: &Host) -> Result<String, Problem> {
    let destination = host.to_string();
    if destination.starts_with('-') { Err(explain::bad_name()) } else { Ok(destination) }
}

fn into_endpoint(from_peer: pipe::Receiver, to_peer: pipe::Sender) -> io::Result<Endpoint> {
    Ok(Endpoint::new(from_peer.into_blocking_fd()?, to_peer.into_blocking_fd()?))
}
