//! This node's use of [`Debuggers`]: holding ranks for them, and getting our own tracing out of their way.

use std::collections::HashSet;
use std::path::Path;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use rankrun_pmi::{Process, WorldId};
use rankrun_protocol::debug::{Hold, News, Reply, Request};
use rankrun_protocol::message::Up;
use rankrun_protocol::report::Stage;
use rankrun_protocol::spec::DebugPlan;
use rankrun_protocol::{ClientId, Instant};

use super::Node;
use crate::inspect::gdb::{Debuggers, Found, Program};
use crate::ranks::Slot;

#[derive(Default)]
pub struct Debugging {
    pub debuggers: Debuggers,
    /// Requests to end, which wait until the debuggers have let go.
    deferred: Vec<Signal>,
    /// Ranks that have been handed over at a crash. Their next is to kill them.
    crashed: HashSet<Process>,
}

/// Why a rank is stopped as soon as it has been started.
pub enum Pause {
    ForGdb {
        entry: &'static str,
    },
    /// `--gdb-on-crash` must miss no crash, however early.
    ToFollow,
}

impl Node {
    pub(super) fn handle_debug(&mut self, now: Instant, client: ClientId, request: Request) {
        let (ranks, inspector) = (&self.ranks, &mut self.inspection);
        self.debugging.debuggers.handle(now, client, request, |process| {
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

    /// Call it as soon as the ranks are known, since a debugger may be asked for before they start.
    pub(super) fn expect_debugger(&mut self, world: WorldId) {
        if let (Some(DebugPlan::AtMain(chosen)), WorldId(0)) = (&self.settings.debug, world) {
            let here = self.ranks.iter().map(|(_, rank)| rank.process);
            here.filter(|process| chosen.contains(process.rank)).for_each(|it| self.debugging.debuggers.expect(it));
        }
    }

    pub(super) fn pause_for(&self, process: Process, directory: &Path, program: &Path) -> Option<Pause> {
        let read = || Program::read(&directory.join(program));
        match self.settings.debug.as_ref()? {
            DebugPlan::AtMain(_) if !self.debugging.debuggers.expects(process) => None,
            DebugPlan::AtMain(_) => Some(Pause::ForGdb { entry: read()?.entry? }),
            DebugPlan::OnCrash => read().filter(|it| !it.checks_leaks).map(|_| Pause::ToFollow),
        }
    }

    pub(super) fn started_for_debugging(&mut self, slot: Slot, pid: Pid, pause: Option<Pause>) {
        let process = self.ranks[slot].process;
        match pause {
            Some(Pause::ForGdb { entry }) => {
                return self.debugging.debuggers.hold(process, pid, Hold::AtExec { entry: entry.into() });
            }
            Some(Pause::ToFollow) => {
                self.watch_for_crash(process, pid);
                let _ = kill(pid, Signal::SIGCONT);
            }
            None => {}
        }
        self.debugging.debuggers.freed(process, pid);
    }

    /// Whether our own tracing would get in a debugger's way, or would catch one crash twice.
    pub(super) fn is_debugged(&self, process: Process) -> bool {
        self.debugging.debuggers.claims(process) || self.debugging.crashed.contains(&process)
    }

    pub(super) fn handle_let_go(&mut self, pid: Pid) {
        if let Some((_, rank)) = self.ranks.iter().find(|(_, rank)| rank.pid() == Some(pid)) {
            self.debugging.debuggers.freed(rank.process, pid);
        }
    }

    pub(super) fn handle_handed_over(&mut self, process: Process, pid: Pid, thread: u32, signal: i32) {
        self.debugging.crashed.insert(process);
        self.debugging.debuggers.hold(process, pid, Hold::Crashed { thread, signal });
    }

    /// A debugger would keep a request to end from its rank, so it is sent away first.
    pub(super) fn defer_signal(&mut self, now: Instant, signal: Signal) -> bool {
        if !matches!(signal, Signal::SIGINT | Signal::SIGTERM | Signal::SIGQUIT) {
            return false;
        }
        self.debugging.debuggers.release_all(now);
        let waits = !self.debugging.debuggers.is_idle();
        self.debugging.deferred.extend(waits.then_some(signal));
        waits
    }

    pub(super) fn serve_debuggers(&mut self, now: Instant) {
        self.debugging.debuggers.advance(now, &self.registry);
        while let Some(news) = self.debugging.debuggers.poll_news() {
            if let News::Reply { process, reply: Reply::Closed { .. }, .. } = news
                && let Some(slot) = self.ranks.find(process)
                && (self.ranks[slot].stage, self.ranks[slot].exit) == (Stage::Initialized, None)
                && !self.policy.is_ending()
            {
                self.watch_for_crash(process, self.pid_of(slot));
            }
            self.outbox.push(Up::Debug(news));
        }
        if self.debugging.debuggers.is_idle() {
            std::mem::take(&mut self.debugging.deferred).into_iter().for_each(|signal| self.signal_all(signal));
        }
    }
}
