//! An external command such as `ssh`, `rsh` or `qrsh` reaches each host, and its stdin and stdout are
//! the link.

use std::cell::Cell;
use std::ffi::OsString;
use std::io;
use std::rc::Rc;

use rankrun_protocol::Problem;
use rankrun_protocol::transport::{CommandForm, Host};
use tokio::net::unix::pipe;
use tokio::sync::{Mutex, Semaphore};

use super::callback::{Invitation, LazySwitchboard, Switchboard, await_call};
use super::explain::{self, Refusal};
use super::greeting::{Greeting, PROBE};
use super::pace::Backoff;
use super::process::{Kind, Process, Terminal};
use super::quic::PublicKey;
use super::search::{Peer, Search, stdio_words};
use super::transcript::Transcript;
use super::{Endpoint, Reporter, Stream, Target, Task, Transport, for_each_target};

/// More at once would only share the same processors, and each would run out of time.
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
    pub louder: Option<&'static str>,
    is_mute: Cell<bool>,
    /// Where peers call back if the command turns out to pass no stdin on.
    pub switchboard: Option<LazySwitchboard>,
    lacks_stdin: Cell<bool>,
    form: CommandForm,
    peer: Peer,
    logins: Semaphore,
}

enum Login {
    Linked(Process, Endpoint),
    Calling(Rc<Switchboard>, Process, PublicKey),
}

impl Transport for Command {
    fn connect(self: Rc<Self>, targets: Vec<Target>, reporter: Reporter) -> Task {
        for_each_target(targets, move |target| self.clone().serve(target, reporter.clone()))
    }
}

impl Command {
    pub fn new(program: OsString, args: Vec<OsString>, form: CommandForm, peer: Peer) -> Self {
        let logins = Semaphore::new(LOGINS_AT_ONCE);
        Self {
            program,
            args,
            unattended_args: Vec::new(),
            louder: None,
            is_mute: Cell::new(false),
            switchboard: None,
            lacks_stdin: Cell::new(false),
            form,
            peer,
            logins,
        }
    }

    pub async fn serve(self: Rc<Self>, target: Target, reporter: Reporter) {
        let transcript = Transcript::new(target.id, &reporter);
        match reporter.attempt(target.id, self.log_in(&target, &transcript)).await {
            Some(Login::Linked(process, endpoint)) => {
                transcript.arrive(Stream::Descriptors(endpoint)).await;
                process.attend(&transcript, &reporter).await;
            }
            Some(Login::Calling(switchboard, process, key)) => {
                await_call(&switchboard, &target, (process, key), &transcript, &reporter).await;
            }
            None => {}
        }
    }

    async fn log_in(&self, Target { id, host }: &Target, transcript: &Transcript) -> Result<Login, Problem> {
        let destination = destination(host)?;
        let _permit = self.logins.acquire().await;
        let mut search = Search::new(self.peer, &stdio_words(PROBE, self.peer.errand));
        let mut backoff = Backoff::new();
        let mut terminal = None;
        let mut switchboard = None;
        loop {
            if let (Some(lazy), true, None) = (&self.switchboard, self.lacks_stdin.get(), &switchboard) {
                let contact = switchboard.insert(lazy.get()?).contact().clone();
                let words = Invitation { contact, id: Some(*id), token: None }.words().join(" ");
                search = Search::new(Peer { copy_self: false, ..self.peer }, &[&words]);
            }
            let was_mute = self.is_mute.get();
            let kind = if terminal.is_some() { Kind::Asking } else { Kind::Client };
            let (mut process, mut from_peer, mut to_peer) =
                self.spawn(&destination, &search, kind).map_err(|error| explain::cannot_run(&self.program, &error))?;
            let greeting = process.greet(&mut from_peer, &mut to_peer, transcript).await?;
            match (&greeting, &switchboard) {
                (Greeting::Linked, _) => {
                    let endpoint = into_endpoint(from_peer, to_peer).map_err(|error| explain::resources(&error))?;
                    return Ok(Login::Linked(process, endpoint));
                }
                (Greeting::Calling(key), Some(board)) => return Ok(Login::Calling(board.clone(), process, *key)),
                _ => {}
            }
            drop((from_peer, to_peer));
            let (code, ending) = process.ending(transcript).await;
            let text = transcript.take();
            tracing::debug!(host = host.name, ?greeting, ending, text, "no link");
            if greeting == Greeting::NoStdin && self.switchboard.is_some() && switchboard.is_none() {
                self.lacks_stdin.set(true);
                continue;
            }
            if code != Some(SSH_FAILED) || !matches!(greeting, Greeting::Ended { .. }) {
                search.try_again(&greeting, &ending, &text)?;
                continue;
            }
            match Refusal::recognise(&text) {
                Some(Refusal::Busy) if backoff.wait().await => {}
                Some(refusal) if refusal.is_question() && terminal.is_none() => {
                    let turn = TERMINAL_TURN.lock().await;
                    terminal = Some((Terminal::lend().ok_or(refusal)?, turn));
                }
                Some(refusal) => return Err(refusal.into()),
                None if text.is_empty() && self.louder.is_some() && !was_mute => self.is_mute.set(true),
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
        command.args(&self.args).args(self.louder.filter(|_| self.is_mute.get()));
        if kind != Kind::Asking {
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

/// `[user@]host`, which a command must not take for an option.
pub fn destination(host: &Host) -> Result<String, Problem> {
    let destination = host.to_string();
    if destination.starts_with('-') { Err(explain::bad_name()) } else { Ok(destination) }
}

fn into_endpoint(from_peer: pipe::Receiver, to_peer: pipe::Sender) -> io::Result<Endpoint> {
    Ok(Endpoint::new(from_peer.into_blocking_fd()?, to_peer.into_blocking_fd()?))
}
