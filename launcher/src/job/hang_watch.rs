//! Sampling at the ranks' stacks when the [`Watcher`] says so, and acting on what it finds.

use std::time::Duration;

use nix::sys::signal::Signal;
use rankrun_pmi::NodeSet;
use rankrun_protocol::Instant;
use rankrun_protocol::check::Involved;
use rankrun_protocol::message::Milestone;
use rankrun_protocol::query::Query;
use rankrun_protocol::report::Chunk;
use rankrun_protocol::stack::Samples;

use super::event::{Cause, Event, Note};
use super::queries::Asker;
use super::{Job, Phase};
use crate::analysis::complete;
use crate::analysis::finding::Finding;
use crate::analysis::watch::{Action, SampleReason, Watcher};

const RECALL_LIMIT: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct HangWatch {
    pub watcher: Watcher,
    is_mpi: bool,
    /// Signals that wait for a verdict.
    held: Vec<Signal>,
    /// Under `--check`, a verdict waits here for the ranks' pending calls, and so does all that follows from it.
    untold: Option<Finding>,
}

impl Job {
    /// `--hang-after`.
    pub fn watch_for_hang(&mut self, limit: Option<Duration>) {
        self.hang_watch.watcher = Watcher::new(limit, Instant::ZERO);
    }

    pub(super) fn handle_milestone(&mut self, now: Instant, milestone: Milestone) {
        match milestone {
            // A job's silence is counted from its first `MPI_Init`.
            Milestone::Initialized if !std::mem::replace(&mut self.hang_watch.is_mpi, true) => {
                self.hang_watch.watcher.handle_output(now)
            }
            Milestone::Initialized | Milestone::SecondProgram => {}
            Milestone::ReadingCrash => self.await_crash_stack(now),
            Milestone::LongWait => self.hang_watch.watcher.handle_long_wait(now),
        }
    }

    /// Returns true if a signal that ends the job will be passed on later, after a verdict.
    pub(super) fn hold_for_verdict(&mut self, now: Instant, signal: Signal) -> bool {
        let is_first = self.is_running() && self.hang_watch.is_mpi && !self.signals.asked_to_end();
        let hold = !self.hang_watch.held.is_empty() || (is_first && self.hang_watch.watcher.hold_signal(now));
        if hold {
            self.hang_watch.held.push(signal);
        }
        self.watch(now);
        hold
    }

    /// The cause is fixed at once, and the ranks are killed after the verdict.
    pub(super) fn time_out_after_verdict(&mut self, now: Instant, cause: Cause) {
        if !self.is_running() || !self.has_started() {
            return self.fail(cause);
        }
        self.fail_after(now + 2 * SampleReason::Timeout.limit(), cause);
        self.causes.close();
        self.hang_watch.watcher.hold_timeout();
        self.watch(now);
    }

    pub(super) fn handle_samples(&mut self, now: Instant, reason: SampleReason, samples: Samples, missing: &NodeSet) {
        self.hang_watch.watcher.handle_samples(reason, complete(samples, self.layout.ranks_on(missing)), now);
        self.watch(now);
    }

    pub(super) fn handle_recalled(&mut self, now: Instant, chunks: &[Chunk]) {
        self.hang_watch.watcher.handle_recent(chunks);
        self.watch(now);
    }

    pub(super) fn watch_deadline(&self) -> Option<Instant> {
        self.hang_watch.watcher.deadline().filter(|_| self.is_watched())
    }

    fn is_watched(&self) -> bool {
        let is_on = self.has_started() && matches!(self.phase, Phase::Running | Phase::Settling(_));
        is_on && self.hang_watch.untold.is_none()
    }

    pub(super) fn release_diagnosis(&mut self, pending: Option<Vec<Involved>>) {
        if let Some(mut finding) = self.hang_watch.untold.take() {
            finding.diagnosis.pending = Some(pending.unwrap_or_default());
            self.emit(Event::Diagnosed(finding));
        }
    }

    pub(super) fn watch(&mut self, now: Instant) {
        while self.is_watched()
            && let Some(action) = self.hang_watch.watcher.poll(now)
        {
            let everyone = NodeSet::everything();
            match action {
                Action::Sample(reason) => {
                    self.ask_for(
                        now,
                        Asker::Watcher(reason),
                        Query::Stacks(reason.request()),
                        everyone,
                        reason.limit(),
                    );
                }
                Action::Recall(ranks) => {
                    self.ask_for(now, Asker::Recall, Query::Recent(ranks), everyone, RECALL_LIMIT);
                }
                Action::Tell(finding) if self.is_checked() => {
                    self.hang_watch.untold = Some(finding);
                    self.want_pending(now, None, None);
                }
                Action::Tell(finding) => self.emit(Event::Diagnosed(finding)),
                Action::CannotWatch(ranks, why) => self.emit(Event::Note(Note::Unwatched { ranks, why })),
                Action::Proceed(SampleReason::Timeout) => self.kill(),
                Action::Proceed(_) => {
                    for signal in std::mem::take(&mut self.hang_watch.held) {
                        self.forward(signal);
                    }
                }
                Action::Hung(limit) => self.fail(Cause::Hung(limit)),
            }
        }
    }
}
