//! Which of this node's ranks a debugger has or is to have, and the signals that must wait for it to let go.

use std::collections::{HashMap, HashSet};
use std::path::Path;

use nix::sys::signal::{Signal, kill};
use rankrun_pmi::{Process, WorldId};
use rankrun_protocol::debug::{Hold, Order, Request};
use rankrun_protocol::spec::DebugPlan;
use rankrun_protocol::stack::Fatal;
use rankrun_protocol::{ClientId, Instant, Pid};

use super::Inspector;
use super::gdb::{Debuggers, Found, Program};
use crate::ranks::Ranks;

pub struct Debugging {
    pub debuggers: Debuggers,
    plan: Option<DebugPlan>,
    /// Requests to end, which wait until the debuggers have let go.
    deferred: Vec<Signal>,
    /// Ranks that were handed to a debugger at a crash. When it lets go the signal strikes again, and must kill them.
    crashed: HashSet<Process>,
    /// The function that gdb is to stop in, for each rank that has been started for one and is not held yet.
    entries: HashMap<Process, &'static str>,
}

/// Why a rank is stopped as soon as it has been started.
pub enum Pause {
    ForGdb {
        entry: &'static str,
    },
    /// `--gdb-on-crash` must miss no crash, however early.
    ToFollow,
}

impl Debugging {
    pub fn new(plan: Option<DebugPlan>) -> Self {
        Self {
            debuggers: Debuggers::default(),
            plan,
            deferred: Vec::new(),
            crashed: HashSet::new(),
            entries: HashMap::new(),
        }
    }

    /// A process has only one tracer, so the `inspector` lets go of each rank that the request names.
    pub fn handle_request(
        &mut self,
        now: Instant,
        client: ClientId,
        request: Request,
        ranks: &Ranks,
        inspector: &mut Inspector,
    ) {
        if let Request::To(process, Order::ReadScript(thread)) = request
            && let Some(pid) = self.debuggers.pid_for(client, process)
        {
            return inspector.read_script(pid, Pid::from_raw(thread.cast_signed()));
        }
        self.debuggers.handle(now, client, request, |process| {
            let rank = ranks.find(process).map(|slot| &ranks[slot]).filter(|rank| rank.exit.is_none());
            match rank.map(|rank| rank.pid()) {
                None => Found::Gone,
                Some(None) => Found::Later,
                Some(Some(pid)) => {
                    inspector.release(pid, now);
                    Found::Later
                }
            }
        });
    }

    /// Call this as soon as a world's ranks are known, since a debugger may be asked for before they start.
    pub fn expect(&mut self, world: WorldId, ranks: &Ranks) {
        if let (Some(DebugPlan::AtMain(chosen)), WorldId(0)) = (&self.plan, world) {
            for (_, rank) in ranks.iter().filter(|(_, rank)| chosen.contains(rank.process.rank)) {
                self.debuggers.expect(rank.process);
            }
        }
    }

    pub fn pause_for(&self, process: Process, directory: &Path, program: &Path) -> Option<Pause> {
        let read = || Program::read(&directory.join(program));
        match self.plan.as_ref()? {
            DebugPlan::AtMain(_) if !self.debuggers.expects(process) => None,
            DebugPlan::AtMain(_) => Some(Pause::ForGdb { entry: read()?.entry? }),
            DebugPlan::OnCrash => read().filter(|it| !it.checks_leaks).map(|_| Pause::ToFollow),
        }
    }

    pub fn note_entry(&mut self, process: Process, entry: &'static str) {
        self.entries.insert(process, entry);
    }

    /// The rank is stopped ahead of its entry. It runs on if the debugger has left meanwhile.
    pub fn handle_ready_for_gdb(&mut self, process: Process, pid: Pid) {
        match self.entries.remove(&process).filter(|_| self.debuggers.expects(process)) {
            Some(entry) => self.debuggers.hold(process, pid, Hold::AtExec { entry: entry.into() }),
            None => {
                let _ = kill(pid, Signal::SIGCONT);
                self.debuggers.freed(process, pid);
            }
        }
    }

    /// Whether our own tracing would get in a debugger's way, or would catch one crash twice.
    pub fn has(&self, process: Process) -> bool {
        self.debuggers.claims(process) || self.crashed.contains(&process)
    }

    /// Our own tracing of `pid` has ended.
    pub fn handle_released(&mut self, pid: Pid, ranks: &Ranks) {
        if let Some((_, rank)) = ranks.iter().find(|(_, rank)| rank.pid() == Some(pid)) {
            self.debuggers.freed(rank.process, pid);
        }
    }

    pub fn handle_handed_over(&mut self, process: Process, pid: Pid, thread: Pid, cause: Fatal) {
        self.crashed.insert(process);
        self.debuggers.hold(process, pid, Hold::Crashed { thread: thread.as_raw().cast_unsigned(), cause });
    }

    /// A debugger would keep a request to end from its rank, so it is sent away first. Returns whether the signal waits.
    pub fn defer_signal(&mut self, now: Instant, signal: Signal) -> bool {
        if !matches!(signal, Signal::SIGINT | Signal::SIGTERM | Signal::SIGQUIT) {
            return false;
        }
        self.debuggers.release_all(now);
        if self.debuggers.is_idle() {
            return false;
        }
        self.deferred.push(signal);
        true
    }

    /// The signals that need wait no longer.
    pub fn take_deferred(&mut self) -> Vec<Signal> {
        if self.debuggers.is_idle() { std::mem::take(&mut self.deferred) } else { Vec::new() }
    }
}
