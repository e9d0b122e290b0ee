//! Joins the debugger's [`Hub`] to the job, the control socket and the console of `--gdb`.

use std::io;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use mio::Events;
use rankrun_protocol::message::{Directed, Down};
use rankrun_protocol::spec::Settings;
use rankrun_protocol::{Instant, Problem};

use super::Launcher;
use crate::control::Reply;
use crate::control::debug::{Hub, HubAction};
use crate::debug_console::Resident;
use crate::job::choice::Choice;
use crate::job::event::Cause;

/// How long the job's end waits for the console's last words, which a stalled reader could hold up.
const LAST_WORDS: Duration = Duration::from_secs(5);

pub struct Debugging {
    pub hub: Hub,
    resident: Option<Resident>,
    /// The user has given our stdin to ranks.
    stdin_taken: bool,
}

impl Debugging {
    pub fn new(settings: &Settings) -> Self {
        let hub = Hub::new(settings.debug.clone(), settings.transport.clone());
        Self { hub, resident: None, stdin_taken: !settings.stdin.is_empty() }
    }

    /// While our own console is open, Ctrl-C stops the ranks and leaves the job alone.
    pub fn takes_interrupt(&self) -> bool {
        self.open_console().inspect(|console| console.interrupt()).is_some()
    }

    fn open_console(&self) -> Option<&Resident> {
        self.resident.as_ref().filter(|console| console.is_open())
    }
}

impl Launcher {
    pub(super) fn act_for_debugger(&mut self, now: Instant, action: HubAction) {
        match action {
            HubAction::Tell(client, tell) => self.requests.server.send(client, &Reply::Debug(tell)),
            HubAction::Send(node, client, request) => {
                self.tree.send_down(now, Down::To { node, message: Directed::Debug(client, request) })
            }
            HubAction::Holding(holding) => self.job.hold_deadlines(now, holding),
            HubAction::OpenConsole { focus, owns_job } => self.open_console(focus, owns_job),
            HubAction::EndJob { failed: false } => self.job.kill(),
            HubAction::EndJob { failed: true } => self.job.fail(Cause::Other(Problem {
                problem: "the job was ended, since no rank could be debugged".into(),
                remedy: String::new(),
            })),
        }
    }

    pub(super) fn admit_editor(&mut self, socket: UnixStream) -> io::Result<()> {
        self.debugging.hub.set_editor(self.requests.server.admit(socket, &self.job.layout)?);
        self.console.label_ranks();
        Ok(())
    }

    /// The job is over, and the report needs the terminal that our own console has.
    pub(super) fn close_debugger(&mut self, events: &mut Events) -> io::Result<()> {
        let deadline = self.clock.now() + LAST_WORDS;
        while self.debugging.open_console().is_some() && self.clock.now() < deadline {
            self.deliver(self.clock.now());
            // The ranks' last lines go before the console's.
            if self.console.backlog() == 0 {
                for client in self.debugging.hub.clients() {
                    self.requests.server.close(client);
                }
            }
            self.wait(events, deadline)?;
        }
        self.console.divert(None);
        Ok(())
    }

    fn open_console(&mut self, focus: Choice, owns_job: bool) {
        let socket = self.requests.server.connect_within(&self.job.layout).map_err(Into::into);
        match socket
            .and_then(|socket| Resident::open(socket, focus, owns_job, self.debugging.stdin_taken, self.waker.clone()))
        {
            Ok(console) => {
                self.console.divert(console.diversion());
                self.console.label_ranks();
                self.debugging.resident = Some(console);
            }
            Err(error) if owns_job => {
                self.job.fail(Cause::Other(Problem { problem: error.to_string(), remedy: String::new() }))
            }
            Err(error) => {
                self.console.say(&error.to_string());
                self.debugging.hub.give_up_console(&self.job.layout);
            }
        }
    }
}
