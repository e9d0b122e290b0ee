//! Decides what the end of a rank means: whose doing it was, whether it is a failure to report, and how the other
//! ranks are stopped. This is a state machine without I/O, which the proxy and the simulator both run.
//!
//! Whether a reported failure ends the job is for the launcher to decide.

use std::collections::{HashMap, VecDeque};
use std::time::Duration;

use rankrun_pmi::{Fence, Process, RankSet, WorldId};
use rankrun_protocol::memory::Peaks;
use rankrun_protocol::message::{Milestone, Part, Up};
use rankrun_protocol::report::{Agent, Exit, FailureClass, FailureKind, Fate, Obstacle, Stage};
use rankrun_protocol::{Instant, Pid};
use tracing::debug;

use super::table::{Ranks, Slot};

/// How long a tool under `--wrap` gets to write its report.
const TOOL_GRACE: Duration = Duration::from_secs(5);
/// How long a script whose MPI program has failed gets to say so, and to choose its own exit code.
const SCRIPT_GRACE: Duration = Duration::from_secs(1);
/// A process in an uninterruptible wait, as on a dead file server, may outlast SIGKILL.
const UNKILLABLE_AFTER: Duration = Duration::from_secs(10);
const SUCCESS: Exit = Exit::Code(0);

/// After any other call, call [`poll_action`](Self::poll_action) until it yields nothing. Call
/// [`handle_time`](Self::handle_time) after exits, and when [`next_deadline`](Self::next_deadline) has come.
#[derive(Default)]
pub struct Policy {
    histories: HashMap<Slot, History>,
    /// How many failures of each class have been reported.
    reported: HashMap<FailureClass, u32>,
    has_told_of_second_program: bool,
    /// The ranks that have been given time to end, and when that runs out.
    graces: Vec<(Instant, Slot)>,
    phase: Phase,
    actions: VecDeque<Action>,
}

#[derive(Debug, PartialEq)]
pub enum Action {
    Send(Up),
    /// Add the rank's last output and the other evidence, and send the result as [`Up::Failed`].
    Report(Report),
    /// The same, as [`Up::Described`].
    Describe(Report),
    /// The rank is gone. Release what it held, and send `part`, which is this node's `last` for that world or not.
    Ended {
        slot: Slot,
        part: Part,
        last: bool,
    },
    /// Send SIGKILL to the rank's processes.
    Kill(Slot),
    /// Ask the program of a rank under `--wrap` to end, so that its tool can write a report.
    AskToEnd(Slot),
    /// The killing is over, and only the `survivors` have outlived it. Stop waiting for what ranks left behind.
    KillingOver {
        survivors: Vec<Slot>,
    },
}

#[derive(Debug, PartialEq)]
pub struct Report {
    pub slot: Slot,
    pub kind: FailureKind,
    /// How long the rank had run.
    pub after: Duration,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Phase {
    #[default]
    Running,
    Killing {
        give_up_at: Instant,
    },
    Over {
        success: bool,
    },
}

/// What has happened to one rank, as far as it bears on the meaning of its end.
#[derive(Default)]
struct History {
    /// The signals that we passed on to it, except those that it was ignoring.
    signals: Vec<i32>,
    /// We have told it to end.
    stopped: bool,
    /// Its program has crashed, but was kept from dying so that its stack could be read.
    is_crashing: bool,
    /// What became of an MPI program that ended unfinalized, under a wrapper that was still running.
    program_end: Option<ProgramEnd>,
    /// When the rank ended, or before that its MPI program.
    ended_at: Option<Instant>,
}

#[derive(Clone, Copy, PartialEq)]
enum ProgramEnd {
    /// It has been reported as the rank's failure.
    Failed(Exit),
    /// It did not fail, but others may wait for it.
    Left(Exit),
    /// The kernel does not tell how it ended.
    Unknown,
}

impl History {
    fn agent(&self, exit: Exit) -> Agent {
        let is_ours = |number| [libc::SIGKILL, libc::SIGTERM].contains(&number);
        let crashed = matches!(exit, Exit::Signal { number, .. } if !is_ours(number));
        if self.stopped && !crashed {
            return Agent::Rankrun;
        }
        // A program that handles SIGTERM may take its time, and exit with any code. No other signal asks for an exit.
        let signal = exit.signal_behind().unwrap_or(libc::SIGTERM);
        if self.signals.contains(&signal) { Agent::User } else { Agent::Itself }
    }

    /// How to report a rank that ended with `exit`. Its wrapper's success says nothing about its MPI program.
    fn kind(&self, exit: Exit, stage: Stage) -> FailureKind {
        match self.program_end {
            Some(ProgramEnd::Failed(exit)) => FailureKind::Ended { exit, stage },
            Some(ProgramEnd::Left(left)) if exit == SUCCESS => FailureKind::Ended { exit: left, stage },
            Some(ProgramEnd::Unknown) if exit == SUCCESS => FailureKind::Vanished,
            _ => FailureKind::Ended { exit, stage },
        }
    }
}

impl Policy {
    /// `program` has called `MPI_Init`.
    pub fn handle_init(&mut self, ranks: &mut Ranks, slot: Slot, program: Option<Pid>) {
        let rank = &mut ranks[slot];
        if rank.stage == Stage::NoMpi || rank.program != program {
            rank.programs_begun += 1;
        }
        rank.stage = Stage::Initialized;
        rank.program = program;
        if rank.programs_begun > 1 && !self.has_told_of_second_program {
            self.has_told_of_second_program = true;
            self.actions.push_back(Action::Send(Up::Reached(Milestone::SecondProgram)));
        }
    }

    pub fn handle_finalize(&mut self, ranks: &mut Ranks, slot: Slot) {
        ranks[slot].stage = Stage::Finalized;
    }

    /// We have passed `signal` on to a rank that was not ignoring it.
    pub fn handle_signal(&mut self, slot: Slot, signal: i32) {
        let signals = &mut self.history(slot).signals;
        if !signals.contains(&signal) {
            signals.push(signal);
        }
    }

    /// A rank has called `MPI_Abort` or broken the PMI protocol. It is stopped, since some libraries would carry on.
    pub fn handle_fault(&mut self, now: Instant, ranks: &Ranks, slot: Slot, kind: FailureKind) {
        if !self.history(slot).stopped {
            self.report(now, ranks, slot, kind);
            self.stop(ranks, slot);
        }
    }

    /// The rank is about to die of a crash, and our killing it first would hide that.
    pub fn handle_crashing(&mut self, slot: Slot) {
        self.history(slot).is_crashing = true;
    }

    pub fn handle_not_started(&mut self, now: Instant, ranks: &mut Ranks, slot: Slot, obstacle: Obstacle) {
        self.report(now, ranks, slot, FailureKind::NotStarted(obstacle));
        self.record_end(ranks, slot, Exit::Code(255), Agent::Itself);
    }

    /// A rank's MPI program has ended, and its wrapper has yet to. `exit` is `None` if the kernel does not tell it.
    pub fn handle_program_exit(&mut self, now: Instant, ranks: &Ranks, slot: Slot, exit: Option<Exit>) {
        let (rank, history) = (&ranks[slot], self.history(slot));
        // After `MPI_Finalize` no rank needs the program, so its end is the wrapper's to judge.
        if !rank.is_running() || rank.stage != Stage::Initialized || history.stopped || history.program_end.is_some() {
            return;
        }
        history.ended_at = Some(now);
        let fate =
            Fate { exit: exit.unwrap_or(SUCCESS), stage: rank.stage, by: history.agent(exit.unwrap_or(SUCCESS)) };
        // SIGPIPE is how a script's `| head` ends a program.
        let is_failure = fate.exit != SUCCESS && fate.exit.signal_behind() != Some(libc::SIGPIPE);
        if is_failure && fate.by == Agent::Itself {
            history.program_end = Some(ProgramEnd::Failed(fate.exit));
            self.report(now, ranks, slot, FailureKind::Ended { exit: fate.exit, stage: fate.stage });
        } else {
            history.program_end = Some(exit.map_or(ProgramEnd::Unknown, ProgramEnd::Left));
            self.actions.push_back(Action::Send(Up::ProgramLeft { process: rank.process, fate }));
        }
    }

    /// Whether a rank goes on if its wrapper ends with `exit` while its MPI program runs. A script may start the
    /// program in the background, and a checkpoint signal kills the script but not the program.
    pub fn outlives_wrapper(&mut self, slot: Slot, exit: Exit) -> bool {
        exit == SUCCESS || self.history(slot).agent(exit) == Agent::User
    }

    /// The process whose exit is the rank's end has ended.
    pub fn handle_exit(&mut self, now: Instant, ranks: &mut Ranks, slot: Slot, exit: Exit) {
        let (stage, history) = (ranks[slot].stage, self.history(slot));
        history.ended_at.get_or_insert(now);
        if let Some(ProgramEnd::Failed(failed)) = history.program_end {
            // A wrapper that fails too has chosen the rank's status.
            let has_chosen = exit != SUCCESS && (matches!(exit, Exit::Code(_)) || !history.stopped);
            return self.record_end(ranks, slot, if has_chosen { exit } else { failed }, Agent::Itself);
        }
        let (by, kind) = (history.agent(exit), history.kind(exit, stage));
        if by == Agent::Itself && (exit != SUCCESS || stage == Stage::Initialized) {
            // The launcher would take a reported signal for the rank's failure, which its wrapper has denied.
            let is_denied = exit == SUCCESS && matches!(history.program_end, Some(ProgramEnd::Left(it)) if it != exit);
            if !is_denied {
                self.report(now, ranks, slot, kind);
            }
        }
        self.record_end(ranks, slot, exit, by);
    }

    /// The launcher blames a rank whose end was not reported in detail.
    pub fn handle_describe(&mut self, ranks: &Ranks, process: Process) {
        let Some(slot) = ranks.find(process) else { return };
        let (rank, history) = (&ranks[slot], self.history(slot));
        let Some(ended_at) = history.ended_at else { return };
        let kind = history.kind(rank.exit.unwrap_or(SUCCESS), rank.stage);
        self.actions.push_back(Action::Describe(Report { slot, kind, after: ended_at - rank.started }));
    }

    /// The job has failed. Tell of all exits so far before this, or they will be taken for our doing.
    pub fn kill(&mut self, now: Instant, ranks: &Ranks) {
        for slot in ranks.running() {
            let history = self.history(slot);
            if ranks[slot].wrapped {
                self.graces.push((now + TOOL_GRACE, slot));
            } else if history.is_crashing || matches!(history.program_end, Some(ProgramEnd::Failed(_))) {
                history.stopped = true;
                self.graces.push((now + SCRIPT_GRACE, slot));
            }
            self.stop(ranks, slot);
        }
        self.phase = Phase::Killing { give_up_at: now + TOOL_GRACE + UNKILLABLE_AFTER };
    }

    /// Every rank of the job has ended.
    pub fn finish(&mut self, success: bool) {
        if self.phase == Phase::Running {
            self.phase = Phase::Over { success };
        }
    }

    pub fn handle_time(&mut self, now: Instant, ranks: &Ranks) {
        let Phase::Killing { give_up_at } = self.phase else { return };
        for (_, slot) in self.graces.extract_if(.., |(until, _)| *until <= now) {
            if ranks.get(slot).is_some_and(|rank| rank.is_running()) {
                self.actions.push_back(Action::Kill(slot));
            }
        }
        if !ranks.any_running() || give_up_at <= now {
            self.phase = Phase::Over { success: false };
            self.actions.push_back(Action::KillingOver { survivors: ranks.running() });
        }
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        let Phase::Killing { give_up_at } = self.phase else { return None };
        Some(self.graces.iter().map(|(until, _)| *until).fold(give_up_at, Instant::min))
    }

    pub fn poll_action(&mut self) -> Option<Action> {
        self.actions.pop_front()
    }

    /// The launcher has said that the job is over, or must be.
    pub fn is_ending(&self) -> bool {
        self.phase != Phase::Running
    }

    /// The job is ending, and no rank is waited for any more.
    pub fn is_over(&self) -> bool {
        matches!(self.phase, Phase::Over { .. })
    }

    pub fn has_succeeded(&self) -> bool {
        self.phase == Phase::Over { success: true }
    }

    pub fn retire(&mut self, slots: &[Slot]) {
        for slot in slots {
            self.histories.remove(slot);
        }
    }

    fn history(&mut self, slot: Slot) -> &mut History {
        self.histories.entry(slot).or_default()
    }

    fn report(&mut self, now: Instant, ranks: &Ranks, slot: Slot, kind: FailureKind) {
        let count = self.reported.entry(kind.class()).or_default();
        if *count < FailureClass::DETAILED {
            *count += 1;
            let after = self.history(slot).ended_at.unwrap_or(now) - ranks[slot].started;
            self.actions.push_back(Action::Report(Report { slot, kind, after }));
        }
    }

    fn stop(&mut self, ranks: &Ranks, slot: Slot) {
        let history = self.history(slot);
        if ranks[slot].is_running() && !history.stopped {
            history.stopped = true;
            self.actions.push_back(if ranks[slot].wrapped { Action::AskToEnd(slot) } else { Action::Kill(slot) });
        }
    }

    fn record_end(&mut self, ranks: &mut Ranks, slot: Slot, exit: Exit, by: Agent) {
        let (process, fate) = (ranks[slot].process, Fate { exit, stage: ranks[slot].stage, by });
        debug!(%process, ?fate, "ended");
        let mut peaks = Peaks::default();
        peaks.insert(&[process].into_iter().collect(), ranks[slot].peak_memory);
        let part = Part::Ended { world: process.world, fates: vec![(fate, RankSet::one(process.rank))], peaks };
        self.actions.push_back(Action::Ended { slot, part, last: ranks.end(slot, exit) });
    }
}

/// Finds one of the `waiting` ranks whose barrier can never complete, because one of its members has ended.
pub fn stranded_in_barrier<'a>(ranks: &Ranks, mut waiting: impl Iterator<Item = (Process, &'a Fence)>) -> Option<Up> {
    waiting.find_map(|(waiter, fence)| {
        fence.members.iter().find_map(|&(world, ref members)| {
            let rank = ranks.world(world)?.departed.intersection(members).first()?;
            Some(Up::Stranded { waiter, departed: Process { world, rank } })
        })
    })
}

/// Finds a PMIx client of `world` that waits for a neighbour which has ended without beginning the same MPI program.
/// Every such program starts with a fence, and `libpmix` hides a fence from us until all of the node's ranks are in it.
pub fn stranded_in_pmix(ranks: &Ranks, world: WorldId) -> Option<Up> {
    let members = || ranks.iter().map(|(_, rank)| rank).filter(move |rank| rank.process.world == world);
    let departed = &ranks.world(world)?.departed;
    let departed =
        members().filter(|rank| departed.contains(rank.process.rank)).min_by_key(|rank| rank.programs_begun)?;
    let waiter = members().find(|rank| {
        rank.is_running() && rank.stage == Stage::Initialized && rank.programs_begun > departed.programs_begun
    })?;
    Some(Up::Stranded { waiter: waiter.process, departed: departed.process })
}

#[cfg(test)]
mod tests;
