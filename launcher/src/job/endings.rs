//! What the end of a rank does to the job: it ends the job if the rank failed, or if others wait for it.

use std::time::Duration;

use rankrun_pmi::{NodeSet, Process};
use rankrun_protocol::Instant;
use rankrun_protocol::message::Directed;
use rankrun_protocol::query::Query;
use rankrun_protocol::report::{Agent, Exit, Failure, FailureKind, Fate, RankStatus, Stage};
use rankrun_protocol::stack::{CRASH_READING_TIMEOUT, Samples};
use tracing::debug;

use super::departures::{Departure, Finding};
use super::event::{Cause, Ended, Event, Note};
use super::queries::Asker;
use super::{Job, Phase};
use crate::analysis::complete;
use crate::analysis::waits::Waits;
use crate::analysis::watch::SampleReason;

/// A rank that misses a crashed peer may abort, and that news can arrive first. So an abort or an exit is taken for the
/// cause only after this long.
const SETTLING_TIME: Duration = Duration::from_millis(100);
const STATUS_TIMEOUT: Duration = Duration::from_secs(5);

impl Job {
    pub(super) fn handle_failure(&mut self, now: Instant, mut failure: Failure) {
        // With a communicator of one rank, MPICH's `MPI_Abort` only exits, and a code of 256 then looks like success.
        if failure.kind == (FailureKind::Ended { exit: Exit::Code(0), stage: Stage::Initialized })
            && let Some(code) = failure.told_abort_code().filter(|&code| code != 0)
        {
            failure.kind = FailureKind::Aborted { code, message: String::new() };
        }
        let was_awaited = failure.backtrace.is_some() && self.crash_stack_due.take().is_some_and(|due| now < due);
        let (exit, stage) = match failure.kind {
            FailureKind::Ended { exit, stage } => (exit, stage),
            FailureKind::Vanished => return self.causes.add_details(failure),
            FailureKind::Aborted { .. } => return self.blame(now, failure, was_awaited),
            FailureKind::BadPmi(_) | FailureKind::NotStarted(_) => return self.fail(Cause::Rank(failure)),
        };
        self.causes.observe(failure.process, Fate { exit, stage, by: Agent::Itself });
        match exit {
            Exit::Code(code) if code == 0 || (stage != Stage::Initialized && !self.settings.ends_on_error_code) => {
                self.causes.add_details(failure);
            }
            _ if !self.settings.auto_cleanup && self.is_running() => {
                self.causes.add_details(failure.clone());
                self.emit(Event::Survived(failure));
            }
            _ => self.blame(now, failure, was_awaited),
        }
    }

    /// Reading a stack delays the news of a failure, which a later failure must not overtake.
    pub(super) fn await_crash_stack(&mut self, now: Instant) {
        if self.is_running() {
            self.crash_stack_due = Some(now + CRASH_READING_TIMEOUT + STATUS_TIMEOUT);
        }
    }

    fn blame(&mut self, now: Instant, failure: Failure, was_awaited: bool) {
        let is_crash = matches!(failure.kind, FailureKind::Ended { exit: Exit::Signal { .. }, .. });
        let cause = Cause::Rank(failure);
        if was_awaited && matches!(self.phase, Phase::Settling(_)) {
            self.causes.put_first(cause);
            self.kill();
        } else if let Some(due) = self.crash_stack_due.filter(|&due| now < due) {
            self.fail_after(due, cause);
        } else if is_crash {
            self.fail(cause);
        } else {
            self.fail_after(now + SETTLING_TIME, cause);
        }
    }

    /// `process` stands for all the ranks that ended with it in the same way.
    pub(super) fn handle_rank_ended(&mut self, now: Instant, process: Process, fate: Fate) {
        if self.causes.observe(process, fate) && self.causes.details_of(process).is_none() {
            self.tell(process, Directed::Describe(process));
        }
        self.handle_departure(now, process, fate);
        // A rank that dies of another forwarded signal leaves the rest running. Ctrl-C is meant to end them all.
        if fate.by == Agent::User && fate.exit.signal_behind() == Some(libc::SIGINT) {
            self.kill();
        }
    }

    pub(super) fn handle_departure(&mut self, now: Instant, process: Process, fate: Fate) {
        if !self.goes_on_without(fate) {
            self.departures.handle_departure(now, Departure { process, fate });
        }
    }

    /// Under `-disable-auto-cleanup` the other ranks are told of such a death, and cope with it themselves.
    pub(super) fn goes_on_without(&self, fate: Fate) -> bool {
        fate.stage == Stage::Initialized && !self.settings.auto_cleanup
    }

    /// `waiter` is in a PMI barrier of which `departed` is a member.
    pub(super) fn handle_stranded(&mut self, now: Instant, waiter: Process, departed: Process) {
        if let Some(fate) = Ended::fate_of(&self.ended, departed) {
            self.end_for_desertion(now, Departure { process: departed, fate }, Some(waiter));
        }
    }

    pub(super) fn departures_deadline(&self) -> Option<Instant> {
        self.departures.next_deadline().filter(|_| self.may_check_departures())
    }

    pub(super) fn check_departures(&mut self, now: Instant) {
        if self.may_check_departures() && self.departures.begin_check(now) {
            self.ask_for(now, Asker::Departures, Query::Status, NodeSet::everything(), STATUS_TIMEOUT);
        }
    }

    pub(super) fn handle_departure_statuses(&mut self, now: Instant, statuses: &[RankStatus]) {
        if self.departures.handle_statuses(now, statuses) && self.is_running() {
            let query = Query::Stacks(SampleReason::Asked.request());
            self.ask_for(now, Asker::Departures, query, NodeSet::everything(), SampleReason::Asked.limit());
        }
    }

    /// `missing` are the nodes that gave no samples in time.
    pub(super) fn handle_departure_stacks(&mut self, now: Instant, samples: Samples, missing: &NodeSet) {
        let mut waits = Waits::default();
        // Ranks that have been suspended or held by a debugger meanwhile only seem to wait.
        if self.may_check_departures() {
            waits = Waits::of(&complete(samples, self.layout.ranks_on(missing)));
        }
        debug!(?waits, "checked whether ranks wait for one that left");
        match self.departures.handle_waits(now, &waits) {
            Some(Finding::Deserted { departure, waiting }) => self.end_for_desertion(now, departure, waiting),
            Some(Finding::Unverifiable(Departure { process, .. })) => {
                self.emit(Event::Note(Note::UnverifiedDeparture(process)));
            }
            None => {}
        }
    }

    fn may_check_departures(&self) -> bool {
        self.is_running() && !self.pauses.is_paused()
    }

    fn end_for_desertion(&mut self, now: Instant, Departure { process, fate }: Departure, waiting: Option<Process>) {
        if let (Agent::User, Some(signal)) = (fate.by, fate.exit.signal_behind()) {
            self.causes.observe(process, fate);
            return self.fail(Cause::Signalled { signal, killed_by_us: false });
        }
        let failure = self.causes.details_of(process).cloned().unwrap_or_else(|| {
            // The answer comes before the last message of the rank's node.
            self.tell(process, Directed::Describe(process));
            Failure::without_details(process, FailureKind::Ended { exit: fate.exit, stage: fate.stage })
        });
        self.fail_after(now + SETTLING_TIME, Cause::Deserted { failure, waiting });
    }
}
