//! One gdb or gdbserver process, from its start to the clean-up that leaves its rank unharmed.

use std::io::{self, ErrorKind, Read, Write};
use std::net::Shutdown;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::Duration;

use bytes::{Buf, Bytes, BytesMut};
use mio::unix::SourceFd;
use mio::{Interest, Registry};
use nix::sys::signal::Signal;
use nix::unistd::Pid;
use rankrun_protocol::debug::{Hold, MAX_INPUT, Order, Refusal, Region, Reply, Tool, WINDOW};
use rankrun_protocol::report::Exit;
use rankrun_protocol::{ClientId, Instant};
use rankrun_tree::token::Source;

use super::remote::Relay;
use super::{memory, scrub, system};

/// How long a tool gets to exit by itself before SIGTERM, and then again before SIGKILL.
const EXIT_TIMEOUT: Duration = Duration::from_secs(5);

/// How much of gdbserver's stderr is kept to explain its end.
const MAX_COMPLAINT: usize = 2048;

pub struct Session {
    pub client: ClientId,
    /// An abort of the process is kept from the launcher, so that the user can look at it first.
    pub delays_abort: bool,
    /// A SIGSTOP of ours may still act on the process once the tool lets go.
    stopped_by_us: bool,
    /// Why it was stopped before the tool came, until that has been undone.
    hold: Option<Hold>,
    pub pid: Pid,
    tool: Tool,
    tool_pid: Pid,
    /// The tool's stdin and stdout, and gdb's stderr, whose lines GDB/MI can tell from its own.
    socket: UnixStream,
    stderr: Option<UnixStream>,
    complaint: Vec<u8>,
    input: BytesMut,
    credit: usize,
    relay: Option<Relay>,
    regions: Vec<Region>,
    /// Set once the tool has been told to exit: when it gets its next signal, and which.
    leaving: Option<(Instant, Signal)>,
    /// Whether the loop knows of its sockets.
    watched: bool,
    exit: Option<Exit>,
}

impl Session {
    pub fn start(client: ClientId, pid: Pid, tool: Tool) -> Result<Self, Refusal> {
        let program = system::find(tool, pid).ok_or(Refusal::Missing(tool))?;
        system::check_attachable(pid)?;
        Self::spawn(client, pid, tool, Command::new(&program))
            .map_err(|error| Refusal::Other(format!("cannot start {}: {error}", program.display())))
    }

    fn spawn(client: ClientId, pid: Pid, tool: Tool, mut command: Command) -> io::Result<Self> {
        let pair = || -> io::Result<(UnixStream, OwnedFd)> {
            let (ours, theirs) = UnixStream::pair()?;
            ours.set_nonblocking(true)?;
            Ok((ours, theirs.into()))
        };
        let (socket, stdio) = pair()?;
        let stderr = match tool {
            Tool::Gdb => {
                command.args(["-q", "--interpreter=mi"]).stderr(stdio.try_clone()?);
                // The answers of all hosts must compare equal, whatever their locales and terminals.
                command.env_remove("LANGUAGE").envs([("LC_ALL", "C.UTF-8"), ("TERM", "dumb")]);
                None
            }
            Tool::Gdbserver => {
                let (ours, theirs) = pair()?;
                command.args(["--once", "--attach", "stdio", &pid.to_string()]).stderr(theirs);
                Some(ours)
            }
        };
        // Relative names of source files and scripts then mean what they mean to the rank.
        if let Some(directory) = system::directory_of(pid) {
            command.current_dir(directory);
        }
        // The proxy's loop waits for every child, and tells `reaped`.
        let child = command.stdin(stdio.try_clone()?).stdout(stdio).process_group(0).spawn()?;
        let tool_pid = Pid::from_raw(child.id().cast_signed());
        tracing::debug!(%pid, %tool_pid, "started {}", tool.name());
        Ok(Self {
            client,
            delays_abort: tool == Tool::Gdb,
            stopped_by_us: false,
            hold: None,
            pid,
            tool,
            tool_pid,
            socket,
            stderr,
            complaint: Vec::new(),
            input: BytesMut::new(),
            credit: WINDOW,
            relay: (tool == Tool::Gdbserver).then(|| Relay::new(pid)),
            regions: Vec::new(),
            leaving: None,
            watched: false,
            exit: None,
        })
    }

    pub fn take_over(&mut self, hold: Option<Hold>) {
        (self.stopped_by_us, self.hold) = (hold.is_some(), hold);
    }

    pub fn tool_pid(&self) -> Pid {
        self.tool_pid
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.leaving.map(|(when, _)| when)
    }

    pub fn order(&mut self, now: Instant, order: Order) {
        match order {
            _ if self.leaving.is_some() => {}
            Order::Input(bytes) => self.take_input(now, &bytes),
            Order::Credit(bytes) => self.credit = WINDOW.min(self.credit.saturating_add(bytes as usize)),
            Order::Stop => self.stop(),
            Order::ClearStop if system::is_traced_under(self.pid, self.tool_pid) => {
                system::resume(self.pid, self.hold.take());
            }
            // The signal goes to the whole group, so that a program started by `shell` gets it too.
            Order::Cancel if self.exit.is_none() => system::signal_group(self.tool_pid, Signal::SIGINT),
            Order::ClearStop | Order::Cancel | Order::ReadScript(_) => {}
            Order::AllowAbort => self.delays_abort = false,
            Order::Release => self.release(now),
        }
    }

    /// Neither tool reads its input while the process runs, so that is stopped first. gdb then takes
    /// its breakpoints out at the end of its input; gdbserver has to be told of each.
    pub fn release(&mut self, now: Instant) {
        if self.leaving.is_some() {
            return;
        }
        self.leaving = Some((now + EXIT_TIMEOUT, Signal::SIGTERM));
        self.stop();
        match &mut self.relay {
            Some(relay) => relay.take_over(&mut self.input),
            None => {
                self.input.clear();
                let _ = self.socket.shutdown(Shutdown::Write);
            }
        }
    }

    pub fn kill(&mut self, now: Instant) {
        if self.exit.is_none() {
            system::signal_group(self.tool_pid, Signal::SIGKILL);
        }
        self.leaving = Some((now + EXIT_TIMEOUT, Signal::SIGKILL));
    }

    pub fn reaped(&mut self, exit: Exit) {
        self.exit = Some(exit);
        if exit != Exit::Code(0) && system::tracer_of(self.pid).is_none() {
            match scrub::remove_breakpoints(self.pid) {
                Ok(count) => tracing::debug!(pid = %self.pid, count, "removed breakpoints that were left"),
                Err(error) => tracing::debug!(pid = %self.pid, %error, "cannot look for breakpoints"),
            }
        }
        if self.stopped_by_us {
            system::resume(self.pid, self.hold.take());
        }
    }

    /// Returns whether the session goes on.
    pub fn advance(&mut self, now: Instant, registry: &Registry, reply: &mut impl FnMut(Reply)) -> bool {
        if !std::mem::replace(&mut self.watched, true) && self.watch(registry).is_err() {
            self.release(now);
        }
        let drained = self.read(reply);
        self.read_stderr();
        self.write();
        match (self.exit, self.leaving) {
            (Some(exit), _) if drained => {
                reply(self.closing_reply(exit));
                return false;
            }
            (None, Some((when, signal))) if when <= now => {
                system::signal_group(self.tool_pid, signal);
                self.leaving = Some((now + EXIT_TIMEOUT, Signal::SIGKILL));
            }
            _ => {}
        }
        true
    }

    /// Events only wake the loop: every session is tried on each turn, since credit and time move them too.
    fn watch(&self, registry: &Registry) -> io::Result<()> {
        let (token, interest) = (Source::Waker.token(0), Interest::READABLE | Interest::WRITABLE);
        let mut sockets = [&self.socket].into_iter().chain(&self.stderr);
        sockets.try_for_each(|socket| registry.register(&mut SourceFd(&socket.as_raw_fd()), token, interest))
    }

    fn take_input(&mut self, now: Instant, bytes: &[u8]) {
        if self.input.len() + self.relay.as_ref().map_or(0, Relay::unfinished) + bytes.len() > MAX_INPUT {
            return self.release(now);
        }
        match &mut self.relay {
            None => self.input.extend_from_slice(bytes),
            Some(relay) => {
                // gdbserver would signal the group that the process leads, and it may lead none.
                if relay.client_sent(bytes, &mut self.input) {
                    self.signal_traced(Signal::SIGINT);
                }
            }
        }
    }

    /// Returns whether all that the tool has written so far has been read.
    fn read(&mut self, reply: &mut impl FnMut(Reply)) -> bool {
        let mut buffer = [0; 16 * 1024];
        loop {
            let room = if self.leaving.is_some() { buffer.len() } else { self.credit.min(buffer.len()) };
            if room == 0 {
                return false;
            }
            let bytes = match self.socket.read(&mut buffer[..room]) {
                Err(error) if error.kind() == ErrorKind::Interrupted => continue,
                Ok(0) | Err(_) => return true,
                Ok(count) => &buffer[..count],
            };
            if let Some(relay) = &mut self.relay {
                relay.server_sent(bytes, &mut self.input);
            }
            if self.leaving.is_some() {
                continue;
            }
            if self.tool == Tool::Gdb && memchr::memmem::find(bytes, b"0x").is_some() {
                let regions = memory::regions(self.pid);
                if !regions.is_empty() && regions != self.regions {
                    self.regions.clone_from(&regions);
                    reply(Reply::Regions(regions));
                }
            }
            self.credit -= bytes.len();
            reply(Reply::Output(Bytes::copy_from_slice(bytes)));
        }
    }

    fn read_stderr(&mut self) {
        let Some(stderr) = &mut self.stderr else { return };
        // The read fails with `WouldBlock` at the end, but what it read until then is kept.
        let _ = stderr.read_to_end(&mut self.complaint);
        self.complaint.drain(..self.complaint.len().saturating_sub(MAX_COMPLAINT));
        // Where a filter refuses all of ptrace, gdbserver says so in its self-test and then hangs.
        if self.exit.is_none() && memchr::memmem::find(&self.complaint, b"Cannot PTRACE_TRACEME").is_some() {
            system::signal_group(self.tool_pid, Signal::SIGKILL);
        }
    }

    fn write(&mut self) {
        while !self.input.is_empty() {
            match self.socket.write(&self.input) {
                Ok(count) => self.input.advance(count),
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) if error.kind() == ErrorKind::WouldBlock => return,
                Err(_) => self.input.clear(),
            }
        }
    }

    fn closing_reply(&self, exit: Exit) -> Reply {
        let said = String::from_utf8_lossy(&self.complaint);
        let name = self.tool.name();
        let complaint = match exit {
            _ if self.leaving.is_some() => None,
            Exit::Code(0) => None,
            Exit::Code(code) => Some(format!("{name} exited with code {code}\n{said}")),
            Exit::Signal { number, .. } => Some(format!("{name} died of signal {number}\n{said}")),
        };
        Reply::Closed { complaint: complaint.map(|text| text.trim_end().to_owned()) }
    }

    fn stop(&mut self) {
        self.stopped_by_us = true;
        self.signal_traced(Signal::SIGSTOP);
    }

    /// Signals the process only while our tool traces it. Otherwise the signal would act on the program, or the
    /// process id might belong to another process by now.
    fn signal_traced(&self, signal: Signal) {
        if system::is_traced_under(self.pid, self.tool_pid) {
            system::signal(self.pid, signal);
        }
    }
}
