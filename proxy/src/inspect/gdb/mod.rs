//! gdb and gdbserver processes for one node's ranks, and the ranks that wait for them.
//!
//! [`Debuggers`] lives in the proxy's loop, which its tools' sockets wake. On each turn the loop calls
//! [`Debuggers::advance`], sends on what [`Debuggers::poll_news`] yields, and comes back by [`Debuggers::deadline`].

pub mod helper;
mod invitation;
mod memory;
mod program;
mod remote;
mod scrub;
mod session;
mod system;

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use mio::Registry;
use nix::sys::signal::Signal;
use nix::unistd::Pid;
use rankrun_pmi::Process;
use rankrun_protocol::debug::{Hold, News, Order, Refusal, Reply, Request, Tool};
use rankrun_protocol::report::Exit;
use rankrun_protocol::script::Script;
use rankrun_protocol::stack::CannotTrace;
use rankrun_protocol::{ClientId, Instant};

use self::invitation::Invitation;
pub use self::program::Program;
use self::session::Session;
use crate::sys::proc;
use crate::sys::ptrace::Stop;

#[derive(Default)]
pub struct Debuggers {
    sessions: BTreeMap<Process, Session>,
    /// Processes that are stopped for a debugger that has not come yet, with their ids.
    held: BTreeMap<Process, (Pid, Hold)>,
    /// Processes that are to be held, at `exec` or else in `MPI_Init`.
    expected: BTreeSet<Process>,
    /// Those that have ended without being held. A short program may end before its debugger is asked for.
    never_stopped: BTreeSet<Process>,
    /// Requests for processes that are not held or free yet.
    waiting: BTreeMap<Process, (ClientId, Tool)>,
    /// Processes that are admitting debuggers, while their requests wait.
    invitations: BTreeMap<Pid, (Process, Invitation)>,
    /// The clients that debug the proxy itself.
    exposed_to: BTreeSet<ClientId>,
    news: VecDeque<News>,
}

/// A rank's process, as the node knows it.
pub enum Found {
    Free(Pid),
    /// It is yet to start, or the proxy is ending its own tracing. [`Debuggers::freed`] follows.
    Later,
    Gone,
}

impl Debuggers {
    pub fn handle(&mut self, now: Instant, client: ClientId, request: Request, find: impl FnMut(Process) -> Found) {
        match request {
            Request::Start { processes, tool, ignore_memory } => {
                let running = self.sessions.values().map(Session::tool_pid);
                match (!ignore_memory).then(|| memory::shortage(processes.len(), running)).flatten() {
                    Some(shortage) => {
                        processes.iter().for_each(|&it| self.reply(client, it, Reply::Refused(shortage.clone())))
                    }
                    None => self.admit(client, processes, tool, find),
                }
            }
            Request::To(process, order) => self.order(now, client, process, order),
            Request::Expose => {
                self.exposed_to.insert(client);
                system::admit_debuggers(true);
                self.news.push_back(News::Exposed { client, pid: Pid::this() });
            }
            Request::Close => {
                if self.exposed_to.remove(&client) && self.exposed_to.is_empty() {
                    system::admit_debuggers(false);
                }
                self.waiting.retain(|_, (asker, _)| *asker != client);
                self.sessions.values_mut().filter(|session| session.client == client).for_each(|it| it.release(now));
            }
            Request::LetGo => self.let_go(),
        }
    }

    /// Notes a rank that `--gdb` wants, before it is started.
    pub fn expect(&mut self, process: Process) {
        self.expected.insert(process);
    }

    pub fn expects(&self, process: Process) -> bool {
        self.expected.contains(&process)
    }

    /// Whether a debugger has `process`, or is about to.
    pub fn claims(&self, process: Process) -> bool {
        self.expects(process)
            || self.held.contains_key(&process)
            || self.waiting.contains_key(&process)
            || self.sessions.contains_key(&process)
    }

    /// Whether an abort of `process` must wait for a debugger's user.
    pub fn delays_abort(&self, process: Process) -> bool {
        self.sessions.get(&process).map_or(self.held.contains_key(&process), |session| session.delays_abort)
    }

    /// Tells the client that has a gdb on `process`. Returns whether there is one that wants the abort to wait.
    pub fn handle_abort(&mut self, now: Instant, process: Process) -> bool {
        let Some(session) = self.sessions.get_mut(&process).filter(|it| it.delays_abort) else { return false };
        // Since 4.1, MPICH returns from an abort, so the rank would be elsewhere by the time that the client answers.
        session.order(now, Order::Stop);
        let client = session.client;
        self.reply(client, process, Reply::Aborting);
        true
    }

    /// The id of `process`, if `client` has a tool on it.
    pub fn pid_for(&self, client: ClientId, process: Process) -> Option<Pid> {
        self.sessions.get(&process).filter(|session| session.client == client).map(|session| session.pid)
    }

    /// Passes on the answer to [`Order::ReadScript`].
    pub fn handle_script(&mut self, pid: Pid, thread: Pid, script: Script) {
        if let Some((&process, session)) = self.sessions.iter().find(|(_, session)| session.pid == pid) {
            self.reply(session.client, process, Reply::Script { thread: thread.as_raw().cast_unsigned(), script });
        }
    }

    /// Notes that `process` has been stopped with SIGSTOP, and is to stay so until a debugger has it.
    pub fn hold(&mut self, process: Process, pid: Pid, hold: Hold) {
        if let Hold::Crashed { cause, .. } = hold {
            self.news.push_back(News::Crashed { process, cause });
        }
        self.expected.remove(&process);
        self.held.insert(process, (pid, hold));
        self.freed(process, pid);
    }

    /// Call this before answering PMI `init`, so that the rank cannot leave `MPI_Init`.
    pub fn initialized(&mut self, process: Process, pid: Pid) {
        if self.expects(process) {
            system::signal(pid, Signal::SIGSTOP);
            self.hold(process, pid, Hold::AtInit);
        }
    }

    pub fn freed(&mut self, process: Process, pid: Pid) {
        if !self.expects(process)
            && let Some((client, tool)) = self.waiting.remove(&process)
        {
            self.start(client, process, pid, tool);
        }
    }

    pub fn ended(&mut self, process: Process) {
        self.held.remove(&process);
        self.never_stopped.extend(self.expected.take(&process));
        if let Some((client, _)) = self.waiting.remove(&process) {
            self.refuse_ended(client, process);
        }
    }

    /// Takes any status from `waitpid`. Returns true for a stop that was ours, which no one else must act on.
    pub fn handle_wait(&mut self, pid: Pid, status: i32) -> bool {
        let Some((process, mut invitation)) = self.invitations.remove(&pid) else { return false };
        let Some(stop) = Stop::of(status) else { return false };
        if !invitation.handle_stop(stop) {
            self.invitations.insert(pid, (process, invitation));
        } else if let Some((client, tool)) = self.waiting.remove(&process) {
            self.start_tool(client, process, pid, tool);
        }
        true
    }

    /// Tells of a child of the proxy that has been waited for, which may be a tool.
    pub fn reaped(&mut self, pid: Pid, exit: Exit) {
        if let Some(session) = self.sessions.values_mut().find(|session| session.tool_pid() == pid) {
            session.reaped(exit);
        }
    }

    /// Kills the tools, because the parent of a traced process learns of its death only after the tracer has.
    pub fn kill_all(&mut self, now: Instant) {
        for session in self.sessions.values_mut() {
            session.kill(now);
        }
    }

    /// Lets every process go. While it is held, a process acts on no signal but SIGKILL.
    pub fn release_all(&mut self, now: Instant) {
        self.let_go();
        for it in self.sessions.values_mut() {
            it.release(now);
        }
    }

    pub fn is_idle(&self) -> bool {
        self.sessions.is_empty()
    }

    /// Copies bytes to and from the tools. Call it on every turn of the loop.
    pub fn advance(&mut self, now: Instant, registry: &Registry) {
        self.sessions.retain(|&process, session| {
            let client = session.client;
            session.advance(now, registry, &mut |reply| self.news.push_back(News::Reply { client, process, reply }))
        });
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.sessions.values().filter_map(Session::deadline).min()
    }

    pub fn poll_news(&mut self) -> Option<News> {
        self.news.pop_front()
    }

    fn admit(&mut self, client: ClientId, processes: Vec<Process>, tool: Tool, mut find: impl FnMut(Process) -> Found) {
        for process in processes {
            if self.sessions.contains_key(&process) || self.waiting.contains_key(&process) {
                self.reply(
                    client,
                    process,
                    Reply::Refused(Refusal::CannotTrace(CannotTrace::Traced { by: "another console".into() })),
                );
                continue;
            }
            match if self.expects(process) { Found::Later } else { find(process) } {
                Found::Free(pid) => self.start(client, process, pid, tool),
                Found::Later => {
                    self.waiting.insert(process, (client, tool));
                }
                Found::Gone => self.refuse_ended(client, process),
            }
        }
    }

    fn refuse_ended(&mut self, client: ClientId, process: Process) {
        let refusal = if self.never_stopped.remove(&process) { Refusal::NeverStopped } else { Refusal::NotRunning };
        self.reply(client, process, Reply::Refused(refusal));
    }

    fn start(&mut self, client: ClientId, process: Process, pid: Pid, tool: Tool) {
        if invitation::is_needed(pid)
            && let Some(invitation) = Invitation::begin(pid)
        {
            self.invitations.insert(pid, (process, invitation));
        }
        if self.invitations.contains_key(&pid) {
            self.waiting.insert(process, (client, tool));
        } else {
            self.start_tool(client, process, pid, tool);
        }
    }

    fn start_tool(&mut self, client: ClientId, process: Process, pid: Pid, tool: Tool) {
        let reply = match Session::start(client, pid, tool) {
            Ok(mut session) => {
                let hold = self.held.remove(&process).map(|(_, hold)| hold);
                session.take_over(hold.clone());
                self.sessions.insert(process, session);
                Reply::Started { pid, hold, yama: proc::yama_scope() }
            }
            Err(refusal) => Reply::Refused(refusal),
        };
        self.reply(client, process, reply);
    }

    fn order(&mut self, now: Instant, client: ClientId, process: Process, order: Order) {
        match self.sessions.get_mut(&process) {
            Some(session) if session.client == client => session.order(now, order),
            None if order == Order::Release => {
                self.expected.remove(&process);
                if let Some((pid, hold)) = self.held.remove(&process) {
                    system::resume(pid, Some(hold));
                }
                if let Some((asker, _)) = self.waiting.remove(&process) {
                    self.reply(asker, process, Reply::Closed { complaint: None });
                }
            }
            _ => {}
        }
    }

    fn let_go(&mut self) {
        self.expected.clear();
        for (pid, hold) in std::mem::take(&mut self.held).into_values() {
            system::resume(pid, Some(hold));
        }
    }

    fn reply(&mut self, client: ClientId, process: Process, reply: Reply) {
        self.news.push_back(News::Reply { client, process, reply });
    }
}
