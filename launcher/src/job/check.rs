//! Runs the inquiries of `--check`: now and then while the job runs, once at its end, and for pending calls.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use rankrun_pmi::NodeSet;
use rankrun_protocol::calls::MpiSite;
use rankrun_protocol::check::{Gap, Involved, Mistake, MistakeKind, Question, Reply};
use rankrun_protocol::query::Query;
use rankrun_protocol::report::{Agent, Exit, Fate, Stage};
use rankrun_protocol::{Instant, Ranks};

use super::event::{Cause, Event, Note};
use super::queries::{Asker, Purpose};
use super::{Action, Job, Phase, Recipient};
use crate::analysis::check::{self, Ending, Fatal, Findings, Inquiry, Memory, Turn};

/// A deadlock takes three or four surveys to prove. A job is surveyed more rarely as it ages.
const SHORTEST_INTERVAL: Duration = Duration::from_millis(400);
const LONGEST_INTERVAL: Duration = Duration::from_millis(1500);
/// A job that ends sooner hears of its mistakes only then, when every rank that makes them has done so.
const FIRST_REVIEW: Duration = Duration::from_secs(5);
const LONGEST_BETWEEN_REVIEWS: Duration = Duration::from_secs(60);
/// How long a question waits for a node. At the end, ranks may have to write their cores first.
const TIMEOUT: Duration = Duration::from_secs(60);
const PENDING_TIMEOUT: Duration = Duration::from_millis(2500);

#[derive(Default)]
pub struct Checking {
    /// Those that have had ranks.
    nodes: NodeSet,
    /// The latest time that is known.
    clock: Instant,
    memory: Memory,
    /// `None` before the ranks start, and during an inquiry.
    next_watch: Option<Instant>,
    last_review: Instant,
    watch: Option<Inquiry<(Memory, Findings)>>,
    /// Who wants to know the pending calls of which ranks. With `None` it is the watch for hangs.
    wanted: VecDeque<(Option<Recipient>, Option<Ranks>)>,
    /// For the first of those.
    pending: Option<Inquiry<Vec<Involved>>>,
    ending: Option<Ending>,
    end: Option<Inquiry<Findings>>,
    /// What is told after the job's last output.
    last_findings: Findings,
    unanswered: NodeSet,
    told: Vec<(MistakeKind, BTreeSet<MpiSite>)>,
    told_gaps: BTreeMap<Gap, Ranks>,
    pub has_error: bool,
}

impl Job {
    pub fn is_checked(&self) -> bool {
        self.settings.check
    }

    /// One [`Action::Pending`] follows. Ranks need not run for this. `None` is every rank.
    pub fn ask_for_pending(&mut self, now: Instant, recipient: Recipient, ranks: Option<Ranks>) {
        if self.is_checked() {
            self.want_pending(now, Some(recipient), ranks);
        } else {
            self.actions.push_back(Action::Pending { recipient, calls: None });
        }
    }

    pub(super) fn want_pending(&mut self, now: Instant, recipient: Option<Recipient>, ranks: Option<Ranks>) {
        self.checking.wanted.push_back((recipient, ranks));
        if self.checking.pending.is_none() {
            self.advance_pending(now, None);
        }
    }

    /// Ranks are being started on these nodes.
    pub(super) fn check_nodes(&mut self, now: Instant, nodes: &NodeSet) {
        if self.is_checked() {
            if self.checking.nodes.is_empty() {
                (self.checking.next_watch, self.checking.last_review) = (Some(now + SHORTEST_INTERVAL), now);
            }
            self.checking.nodes.merge(nodes);
            self.checking.clock = now;
        }
    }

    pub(super) fn check_deadline(&self) -> Option<Instant> {
        self.checking.next_watch.filter(|_| self.is_running())
    }

    pub(super) fn check_if_due(&mut self, now: Instant) {
        self.checking.clock = now;
        if self.check_deadline().is_some_and(|due| due <= now) {
            let checking = &mut self.checking;
            let between_reviews = (now.since_start() / 8).clamp(FIRST_REVIEW, LONGEST_BETWEEN_REVIEWS);
            // Someone who steps through the program wants to hear of a mistake while its call is still in sight.
            let reviews = now - checking.last_review >= between_reviews || self.pauses.is_paused();
            checking.last_review = if reviews { now } else { checking.last_review };
            (checking.next_watch, checking.watch) = (None, Some(check::watch(checking.memory.clone(), reviews)));
            self.advance_watch(now, None);
        }
    }

    /// Call before the nodes are told to end. They then stay until they are dismissed.
    pub(super) fn check_at_end(&mut self) {
        if self.checking.nodes.is_empty() || self.checking.ending.is_some() {
            return;
        }
        self.cancel_for(&Asker::Check(Purpose::Watch));
        let finished = (self.phase == Phase::Finishing).then(|| self.layout.all_ranks());
        let mut exited = Ranks::default();
        for ended in self
            .ended
            .iter()
            .filter(|it| it.fate == Fate { exit: Exit::Code(0), stage: Stage::Initialized, by: Agent::Itself })
        {
            exited.merge(&Ranks::of(ended.world, ended.ranks.clone()));
        }
        self.checking.ending = Some(Ending { finished, exited, fatal: self.causes.failure().and_then(Fatal::of) });
        self.advance_end(self.checking.clock, None);
    }

    /// `missing` are the nodes that gave no answer.
    pub(super) fn handle_check_reply(&mut self, now: Instant, purpose: Purpose, reply: Reply, missing: &NodeSet) {
        match purpose {
            Purpose::Pending => {
                self.advance_pending(now, Some(reply));
                self.watch(now);
            }
            // A node that has answered one question and not the next would seem to agree with everything.
            Purpose::Watch if !missing.is_empty() => self.schedule_watch(now),
            Purpose::Watch => self.advance_watch(now, Some(reply)),
            Purpose::End => {
                self.checking.unanswered.merge(missing);
                self.advance_end(now, missing.is_empty().then_some(reply));
            }
            Purpose::Dismissal => {}
        }
    }

    /// Call when no further message can come.
    pub(super) fn emit_last_findings(&mut self) {
        let mut findings = std::mem::take(&mut self.checking.last_findings);
        self.checking.unanswered.merge(&self.gone.intersection(&self.checking.nodes));
        if !self.checking.unanswered.is_empty() {
            findings.gaps.insert(Gap::Unanswered, self.layout.ranks_on(&self.checking.unanswered));
        }
        self.tell_findings(findings);
    }

    fn advance_watch(&mut self, now: Instant, reply: Option<Reply>) {
        match self.checking.watch.as_mut().map(|inquiry| inquiry.advance(reply)) {
            Some(Turn::Ask(question)) => self.put(now, Purpose::Watch, question),
            Some(Turn::Done((memory, findings))) => {
                // Someone who has a debugger on the job wants to look at the deadlock.
                let ends_job = findings.is_deadlocked && self.settings.debug.is_none() && !self.pauses.is_paused();
                self.checking.memory = memory;
                self.tell_findings(findings);
                self.schedule_watch(now);
                if ends_job && self.is_running() {
                    self.fail(Cause::Deadlock);
                }
            }
            None => {}
        }
    }

    fn schedule_watch(&mut self, now: Instant) {
        let interval = (now.since_start() / 30).clamp(SHORTEST_INTERVAL, LONGEST_INTERVAL);
        (self.checking.watch, self.checking.next_watch) = (None, Some(now + interval));
    }

    /// With no reply, the inquiry begins, or begins again.
    fn advance_end(&mut self, now: Instant, reply: Option<Reply>) {
        let checking = &mut self.checking;
        if reply.is_none() {
            checking.end = checking.ending.clone().map(|ending| check::conclude(checking.memory.clone(), ending));
        }
        match checking.end.as_mut().map(|inquiry| inquiry.advance(reply)) {
            Some(Turn::Ask(question)) => self.put(now, Purpose::End, question),
            Some(Turn::Done(findings)) => {
                (checking.last_findings, checking.end) = (findings, None);
                self.put(now, Purpose::Dismissal, Question::Dismiss);
            }
            None => {}
        }
    }

    fn advance_pending(&mut self, now: Instant, mut reply: Option<Reply>) {
        while let Some((recipient, ranks)) = self.checking.wanted.front().cloned() {
            let calls = match self.checking.pending.get_or_insert_with(|| check::pending(ranks)).advance(reply.take()) {
                Turn::Ask(question) => return self.put(now, Purpose::Pending, question),
                Turn::Done(calls) => Some(calls),
            };
            self.checking.wanted.pop_front();
            self.checking.pending = None;
            match recipient {
                Some(recipient) => self.actions.push_back(Action::Pending { recipient, calls }),
                None => self.release_diagnosis(calls),
            }
        }
    }

    fn put(&mut self, now: Instant, purpose: Purpose, question: Question) {
        let skipped = if purpose == Purpose::End { self.checking.unanswered.clone() } else { NodeSet::new() };
        let timeout = if purpose == Purpose::Pending { PENDING_TIMEOUT } else { TIMEOUT };
        self.ask_for(
            now,
            Asker::Check(purpose),
            Query::Check(question),
            self.checking.nodes.difference(&skipped),
            timeout,
        );
    }

    fn tell_findings(&mut self, Findings { mistakes, gaps, .. }: Findings) {
        for mistake in mistakes.into_iter().filter(|mistake| self.checking.is_news(mistake)).collect::<Vec<_>>() {
            let calls = mistake.calls.iter().chain(&mistake.near_misses);
            self.checking.told.push((mistake.kind, calls.map(|call| call.site.clone()).collect()));
            self.checking.has_error |= mistake.is_error();
            self.emit(Event::Found(Box::new(mistake)));
        }
        for (gap, ranks) in gaps {
            let told = self.checking.told_gaps.entry(gap).or_default();
            let ranks = ranks.without(told);
            if !ranks.is_empty() {
                told.merge(&ranks);
                self.emit(Event::Note(Note::Unchecked { ranks, gap }));
            }
        }
    }
}

impl Checking {
    /// A mistake may be found again with more of its calls, and a deadlock's messages are of course never received.
    fn is_news(&self, mistake: &Mistake) -> bool {
        let sites = mistake.sites();
        !self.told.iter().any(|(kind, told)| match (*kind, mistake.kind) {
            (MistakeKind::Deadlock, MistakeKind::Unreceived) => sites.is_subset(told),
            _ => *kind == mistake.kind && (sites.is_subset(told) || sites.is_superset(told)),
        })
    }
}
