//! The job's life cycle, as a state machine without I/O.

mod causes;
mod check;
pub mod choice;
mod departures;
mod endings;
pub mod event;
mod hang_watch;
pub mod layout;
mod memory;
mod pauses;
mod queries;
mod signals;
mod staging;
mod summary;
#[cfg(test)]
mod tests;
mod wiring;
mod worlds;

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use rankrun_pmi::{NameRequest, NodeSet, Process, Spawn, WorldId};
use rankrun_protocol::Instant;
use rankrun_protocol::check::Involved;
use rankrun_protocol::message::{Down, Part, Up};
use rankrun_protocol::profile::Profile;
use rankrun_protocol::query::Answer;
use rankrun_protocol::report::Obstacle;
use rankrun_protocol::spec::{NodeSpec, Settings, WorldSpec};

use self::causes::{Causes, Conclusion};
use self::check::Checking;
use self::departures::Departures;
use self::event::{Cause, Ended, Event, Outcome};
use self::hang_watch::HangWatch;
use self::layout::Layout;
use self::memory::MemoryWatch;
use self::pauses::Pauses;
use self::queries::Queries;
pub use self::queries::{Recipient, Subscription};
use self::signals::Signals;
use self::staging::Staging;
use self::worlds::World;

/// Call a `handle_*` method, then [`poll_action`](Self::poll_action) until it yields nothing. Call
/// [`handle_time`](Self::handle_time) when [`next_deadline`](Self::next_deadline) has come, and
/// [`conclude`](Self::conclude) when the relay has drained.
pub struct Job {
    pub layout: Layout,
    settings: Arc<Settings>,
    /// Those that have not been retired.
    worlds: BTreeMap<WorldId, World>,
    /// Nodes that were never reached, or were lost.
    gone: NodeSet,
    ended: Vec<Ended>,
    phase: Phase,
    causes: Causes,
    departures: Departures,
    signals: Signals,
    staging: Staging,
    queries: Queries,
    hang_watch: HangWatch,
    memory: MemoryWatch,
    checking: Checking,
    /// The limit, and when it runs out.
    timeout: Option<(Duration, Instant)>,
    pauses: Pauses,
    /// Someone wants the job over, so a stalled reader is not waited for.
    hurried: bool,
    /// Some host may have an RDMA adapter or the like.
    fabric_found: bool,
    /// A rank has failed before any other, and is reported by this time, once its stack has been read.
    crash_stack_due: Option<Instant>,
    /// From the start of the first world until the nodes are asked, in a job that times its calls.
    wants_profile: bool,
    /// With the nodes that did not answer.
    profile: Option<(Profile, NodeSet)>,
    actions: VecDeque<Action>,
}

#[derive(Debug, PartialEq)]
pub enum Action {
    Send(Down),
    Emit(Event),
    /// Plan the world, and answer with [`Job::add_world`] or [`Job::refuse_spawn`].
    Spawn {
        asker: Process,
        request: Spawn,
    },
    Name {
        asker: Process,
        request: NameRequest,
    },
    /// The answer to [`Job::ask`] or [`Job::subscribe`]. `missing` are the nodes that gave none in time.
    Answered {
        recipient: Recipient,
        answer: Answer,
        missing: NodeSet,
    },
    /// The answer to [`Job::ask_for_pending`]. `calls` is `None` without `--check`.
    Pending {
        recipient: Recipient,
        calls: Option<Vec<Involved>>,
    },
    /// The ranks are stopped: stop too, and call [`Job::resume`] afterwards.
    Stop,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Phase {
    Running,
    /// Something has failed. Until this time we wait for reports of an earlier failure that may have caused it.
    Settling(Instant),
    /// Every rank has ended, and the last output is on its way.
    Finishing,
    Killing,
    Concluded,
}

impl Job {
    pub fn new(settings: Arc<Settings>, nodes: Vec<NodeSpec>, world: WorldSpec, timeout: Option<Duration>) -> Self {
        let mut job = Self {
            layout: Layout::default(),
            settings,
            worlds: BTreeMap::new(),
            gone: NodeSet::new(),
            ended: Vec::new(),
            phase: Phase::Running,
            causes: Causes::default(),
            departures: Departures::default(),
            signals: Signals::default(),
            staging: Staging::default(),
            queries: Queries::default(),
            hang_watch: HangWatch::default(),
            memory: MemoryWatch::default(),
            checking: Checking::default(),
            timeout: timeout.map(|limit| (limit, Instant::at(limit))),
            pauses: Pauses::default(),
            hurried: false,
            fabric_found: false,
            crash_stack_due: None,
            wants_profile: false,
            profile: None,
            actions: VecDeque::new(),
        };
        job.add_world(Instant::ZERO, nodes, world, None);
        job
    }

    pub fn handle_up(&mut self, now: Instant, message: Up) {
        match message {
            Up::Output(chunk) => {
                self.departures.forget_confirmations();
                self.hang_watch.watcher.handle_output(now);
                self.emit(Event::Output(chunk));
            }
            Up::Reached(milestone) => {
                self.departures.handle_milestone(now, milestone);
                self.handle_milestone(now, milestone);
            }
            Up::Part { nodes, part } => match part {
                Part::Ready { world, obstacles } => self.handle_ready(now, world, &nodes, obstacles),
                Part::Ended { world, fates, peaks } => {
                    self.memory.usage.peaks.merge(&peaks);
                    self.handle_ended(now, world, fates);
                }
                Part::Answer { id, answer } => self.handle_answer(now, id, &nodes, answer),
                // The root of the relay releases fences itself.
                Part::Fence { .. } => {}
            },
            Up::Failed(failure) => self.handle_failure(now, failure),
            Up::Described(failure) => self.causes.add_details(failure),
            Up::ProgramLeft { process, fate } => self.handle_departure(now, process, fate),
            Up::Stranded { waiter, departed } => self.handle_stranded(now, waiter, departed),
            Up::Spawn { asker, request } if self.is_running() => {
                self.actions.push_back(Action::Spawn { asker, request })
            }
            Up::FabricFound => self.fabric_found = true,
            Up::WantsOutline(world) => self.handle_wants_outline(world),
            Up::WantsFiles(node) => self.handle_wants_files(now, node),
            Up::FirstCall(call) => self.handle_first_call(call),
            Up::Unserved { node, problem } => {
                self.fail(Cause::NotReady(vec![(NodeSet::one(node), Obstacle::Other(problem))]))
            }
            Up::Name { asker, request } => self.actions.push_back(Action::Name { asker, request }),
            Up::Unreachable { node, below, error } => self.handle_unreachable(now, node, below, error),
            Up::Lost { node, below, how } => {
                self.gone.insert(node);
                self.gone.merge(&below);
                self.fail(Cause::ProxyLost { node, below, how });
                self.advance_queries(now);
            }
            Up::Silent { node, silence } => self.emit(Event::Silent { node, silence }),
            Up::Examined(_) | Up::Debug(_) | Up::PmiRequests(_) => {}
            Up::Heard { node } => self.emit(Event::Heard { node }),
            Up::Text { node, text } => self.emit(Event::HostText { node, text }),
            Up::Log { node, record } => self.emit(Event::Log { node, record }),
            Up::Note { node, note } => self.emit(Event::Note(event::Note::Host(node, note))),
            Up::Spawn { .. } | Up::To { .. } | Up::Fetch(_) | Up::HandBack(_) | Up::Done => {}
        }
    }

    pub fn handle_time(&mut self, now: Instant) {
        self.check_if_due(now);
        if matches!(self.phase, Phase::Settling(until) if until <= now) {
            self.kill();
        }
        self.advance_queries(now);
        self.watch_worlds(now);
        self.check_departures(now);
        self.watch(now);
        self.ask_for_memory(now);
        if !self.pauses.is_paused()
            && let Some((limit, _)) = self.timeout.take_if(|(_, at)| *at <= now)
        {
            self.time_out(now, limit);
        }
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        let settled = if let Phase::Settling(until) = self.phase { Some(until) } else { None };
        let timeout = self.timeout.filter(|_| !self.pauses.is_paused()).map(|(_, at)| at);
        [
            settled,
            timeout,
            self.queries.next_deadline(),
            self.worlds_deadline(),
            self.departures_deadline(),
            self.watch_deadline(),
            self.memory_deadline(),
            self.check_deadline(),
        ]
        .into_iter()
        .flatten()
        .min()
    }

    pub fn poll_action(&mut self) -> Option<Action> {
        self.actions.pop_front()
    }

    /// Ends the job now. The first cause stands, whatever comes after it.
    pub fn fail(&mut self, cause: Cause) {
        self.causes.propose(cause);
        self.kill();
    }

    /// Pauses deadlines and link timeouts, until as many calls with `false` have followed.
    pub fn hold_deadlines(&mut self, now: Instant, hold: bool) {
        let was_paused = self.pauses.is_paused();
        if hold {
            self.pauses.add(now);
        } else {
            let length = self.pauses.remove(now);
            if let Some((_, at)) = &mut self.timeout {
                *at += length;
            }
        }
        if self.pauses.is_paused() != was_paused {
            self.send(Down::PauseTimeouts(hold));
            self.hang_watch.watcher.pause(hold, now);
            self.departures.forget_confirmations();
        }
    }

    /// Emits the last event, and returns the exit status.
    pub fn conclude(&mut self, now: Instant, ended_at: Timestamp) -> u8 {
        self.phase = Phase::Concluded;
        self.causes.add_peaks(&self.memory.usage.peaks);
        let Conclusion { status, cause, first_failure } = self.causes.conclude(&self.ended, self.settings.dialect);
        if !self.memory.usage.peaks.is_empty() || !self.memory.usage.timeline.points().is_empty() {
            self.emit(Event::Memory(self.memory.usage.clone()));
        }
        self.emit_summary(now);
        self.release_diagnosis(None);
        self.emit_last_findings();
        let status = status.max(self.checking.has_error.into());
        self.emit(Event::Finished(Outcome {
            status,
            cause,
            first_failure,
            ended: self.ended.clone(),
            elapsed: now.since_start(),
            ended_at,
        }));
        status
    }

    /// Nothing has gone wrong so far, and some rank has yet to end.
    pub fn is_running(&self) -> bool {
        self.phase == Phase::Running
    }

    pub fn is_hurried(&self) -> bool {
        self.hurried
    }

    fn time_out(&mut self, now: Instant, limit: Duration) {
        self.hurried = true;
        self.time_out_after_verdict(now, Cause::TimedOut(limit));
    }

    /// As [`fail`](Self::fail), but first waits `until` for a report of an earlier failure.
    fn fail_after(&mut self, until: Instant, cause: Cause) {
        self.causes.propose(cause);
        if self.is_running() {
            self.phase = Phase::Settling(until);
        }
    }

    /// Ends the job now, with no cause of its own.
    pub fn kill(&mut self) {
        if !matches!(self.phase, Phase::Killing | Phase::Concluded) {
            self.phase = Phase::Killing;
            self.causes.close();
            self.ask_for_profile();
            self.check_at_end();
            self.send(Down::Kill);
        }
    }

    fn send(&mut self, message: Down) {
        self.actions.push_back(Action::Send(message));
    }

    fn emit(&mut self, event: Event) {
        self.actions.push_back(Action::Emit(event));
    }
}
