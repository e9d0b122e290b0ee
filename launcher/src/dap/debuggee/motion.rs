//! Resuming and pausing ranks, and choosing the moment to tell the editor that they have stopped.
//!
//! Ranks that stop close together make one stop, so that the editor moves its cursor once. After a `continue`, the
//! ranks that then wait in MPI are paused, and those that still compute go on towards their breakpoint. A step is
//! never cut short, since gdb could not take it up again: its rank is shown as running until the step is done.

use std::time::Duration;

use rankrun_pmi::Process;
use rankrun_protocol::{Instant, Ranks};
use serde_json::{Value, json};

use super::{Attempt, BRIEFLY, Debuggee, Event};
use crate::dap::error::{Result, WAIT, gather};
use crate::dap::request::Motion;
use crate::debugger::{Activity, Kind, Round, Stop, StopReason};
use crate::render::debugger::editor as wording;

/// How long a late stop or a log point's line waits for equal ones from other ranks.
const GATHER: Duration = Duration::from_millis(100);
/// How often the ranks that were left computing are looked at, to see whether they wait in MPI by now.
const LOOK_AGAIN: Duration = Duration::from_secs(2);
/// How long a pause waits for a gdb that is at work, before it interrupts the gdb itself.
const CANCEL_AFTER: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Run {
    moving: Option<Moving>,
    pausing: Option<Pausing>,
    /// The rank that the user last acted on, which the editor goes back to if it stops.
    lead: Option<Process>,
    /// Ranks that were computing when others came to a breakpoint, and when to look at them next.
    stragglers: Option<(Ranks, Instant)>,
    flush_at: Option<Instant>,
}

struct Moving {
    round: Round,
    kind: Kind,
}

struct Pausing {
    ranks: Ranks,
    purpose: Purpose,
    deadline: Instant,
    has_cancelled: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Purpose {
    /// The user has asked for it.
    Stop,
    /// `--check` has found an error.
    Finding,
    /// Those that wait in MPI stay stopped.
    Look,
    /// All go on, but no longer in a step.
    EndStep,
}

impl Run {
    pub(super) fn deadline(&self) -> Option<Instant> {
        let next = match (&self.pausing, &self.moving) {
            (Some(pausing), _) => return Some(pausing.deadline),
            (None, Some(moving)) => moving.round.deadline(),
            (None, None) => self.stragglers.as_ref().map(|(_, at)| *at),
        };
        next.into_iter().chain(self.flush_at).min()
    }
}

impl Debuggee {
    pub(super) fn resume_thread(
        &mut self,
        id: i64,
        motion: Motion,
        alone: bool,
        attempt: &Attempt,
        now: Instant,
    ) -> Result<Value> {
        let lead = if self.findings.has_own_thread(id) { None } else { Some(self.thread(id)?) };
        let one = lead.filter(|_| alone).map(|(process, _)| Ranks::from_iter([process]));
        let ranks = one.clone().unwrap_or_else(|| self.engine.all_attached());
        let (text, kind) = match motion {
            Motion::Continue => ("continue", Kind::Continue),
            Motion::Next => ("next", Kind::Step),
            Motion::StepIn => ("step", Kind::Step),
            Motion::StepOut => ("finish", Kind::Advance),
        };
        self.resume(&ranks, text, kind, lead, attempt, now)?;
        Ok(json!({"allThreadsContinued": one.is_none()}))
    }

    /// Moves those of `ranks` that the editor shows as stopped, so that no stop passes unseen. Each steps in the
    /// thread that stopped, but for the rank of `lead`, where the user has chosen one.
    pub(super) fn resume(
        &mut self,
        ranks: &Ranks,
        text: &str,
        kind: Kind,
        lead: Option<(Process, u32)>,
        attempt: &Attempt,
        now: Instant,
    ) -> Result<()> {
        let among = |chosen: Ranks| ranks.without(&ranks.without(&chosen));
        let is_patient = attempt.waited < BRIEFLY;
        let is_busy = !among(self.ranks_where(|rank, activity| rank.is_shown && activity.is_working())).is_empty();
        if self.run.pausing.is_some() || is_busy && is_patient {
            return Err(WAIT);
        }
        // A rank that is still in an earlier step would stop at its end, and with it the whole job.
        let in_step = among(self.ranks_where(|rank, _| rank.is_stepping && !rank.is_shown));
        if kind == Kind::Continue && !in_step.is_empty() {
            self.begin_pause(in_step, Purpose::EndStep, now);
            self.advance_pause(now);
            return Err(WAIT);
        }
        let movers = among(self.ranks_where(|rank, activity| rank.is_shown && activity == Activity::Stopped));
        if kind != Kind::Continue {
            let thread_of = |process| lead.filter(|lead| lead.0 == process).map(|(_, thread)| thread);
            for (place, line) in gather(movers.iter().map(|process| self.own_frame(process, thread_of(process))))? {
                self.engine.select(place.process, place.frame, line);
            }
        }
        self.dismiss_finding();
        self.engine.command(&movers, text, kind);
        self.run.lead = lead.map(|(process, _)| process).or(self.run.lead);
        self.note_resumed(&movers, kind, now);
        self.tell_continued(&movers);
        Ok(())
    }

    pub(super) fn pause(&mut self, ranks: &Ranks, now: Instant) {
        let earlier = self.run.pausing.take().map(|pausing| pausing.ranks).unwrap_or_default();
        self.begin_pause(Ranks::union([ranks, &earlier]), Purpose::Stop, now);
    }

    /// Lets the ranks run from their first stop, unless the user wants to see that.
    pub(super) fn leave_entry(&mut self, now: Instant) {
        if self.stop_on_entry {
            return self.announce(true);
        }
        let all = self.ranks_where(|_, activity| activity == Activity::Stopped);
        let at_main = self.ranks_where(|rank, _| rank.stop.reason == StopReason::Entry);
        // `continue` would pass over a breakpoint on the first line of `main`, where the rank stands already.
        self.engine.command(&all.without(&all.without(&at_main)), "jump *$pc", Kind::Continue);
        self.engine.command(&all.without(&at_main), "continue", Kind::Continue);
        self.note_resumed(&all, Kind::Continue, now);
    }

    pub(super) fn advance_run(&mut self, now: Instant) {
        // One of the user's own gdb commands, or a function that an expression calls, may resume a rank too.
        let escaped = self.ranks_where(|rank, activity| rank.is_shown && activity == Activity::Running);
        escaped.iter().for_each(|process| self.note_moved(process));
        self.tell_continued(&escaped);

        // A crash that the user is looking at goes before a finding.
        let has_crash = self.ranks.values().any(|rank| rank.is_shown && wording::is_exception(&rank.stop));
        if self.run.pausing.is_none() && self.findings.is_due() && !has_crash {
            self.begin_pause(self.engine.all_attached(), Purpose::Finding, now);
        }
        if self.run.pausing.is_none() {
            self.advance_moving(now);
        }
        if self.run.pausing.is_none()
            && self.run.moving.is_none()
            && let Some((stragglers, _)) = self.run.stragglers.take_if(|(_, at)| *at <= now)
            && self.ranks.values().any(|rank| rank.is_shown)
        {
            self.look_at(&stragglers, now);
        }
        self.advance_pause(now);

        let is_free = self.run.pausing.is_none() && self.run.moving.is_none();
        let is_open_ended = self.run.moving.as_ref().is_some_and(|moving| moving.round.is_open_ended(&self.engine));
        let has_news = self.engine.has_reports() || is_free && !self.unannounced().is_empty();
        let may_flush = (is_free || is_open_ended && self.run.pausing.is_none()) && !self.console.is_listening();
        self.run.flush_at = (has_news && may_flush).then(|| self.run.flush_at.unwrap_or(now + GATHER));
        if self.run.flush_at.take_if(|at| *at <= now).is_some() {
            self.take_reports();
            if is_free {
                self.announce(false);
            }
        }
    }

    fn advance_moving(&mut self, now: Instant) {
        let Some(Moving { round, kind }) = &mut self.run.moving else { return };
        // A step does not wait for ranks that were blocked before it began.
        let is_on_its_way = |activity: Activity| activity.is_working() || activity == Activity::Running;
        let has_stepped = *kind != Kind::Continue && self.engine.ranks_where(&round.members, is_on_its_way).is_empty();
        if !round.is_over(&self.engine, now) && !has_stepped {
            return;
        }
        let (kind, running) = (*kind, round.still_running(&self.engine));
        self.run.moving = None;
        if kind != Kind::Continue || self.unannounced().is_empty() || !self.look_at(&running, now) {
            self.take_reports();
            self.announce(true);
        }
    }

    /// Returns whether any of `ranks` is to be looked at.
    fn look_at(&mut self, ranks: &Ranks, now: Instant) -> bool {
        let others = self.ranks_where(|rank, activity| rank.is_stepping || activity != Activity::Running);
        let running = self.engine.attached(ranks).without(&others);
        if running.is_empty() {
            return false;
        }
        self.begin_pause(running, Purpose::Look, now);
        true
    }

    fn begin_pause(&mut self, ranks: Ranks, purpose: Purpose, now: Instant) {
        self.run.pausing = Some(Pausing { ranks, purpose, deadline: now + CANCEL_AFTER, has_cancelled: false });
    }

    fn advance_pause(&mut self, now: Instant) {
        let Some(pausing) = &mut self.run.pausing else { return };
        // A gdb that has just been told to resume its rank is still at work, and the rank is stopped once it runs.
        self.engine.interrupt(&self.engine.ranks_where(&pausing.ranks, |activity| activity == Activity::Running));
        let busy = self.engine.ranks_where(&pausing.ranks, |activity| activity == Activity::Busy);
        if !busy.is_empty() && now < pausing.deadline {
            return;
        }
        if !busy.is_empty() && !pausing.has_cancelled {
            (pausing.has_cancelled, pausing.deadline) = (true, now + BRIEFLY);
            if pausing.purpose == Purpose::Stop {
                // Only a rank that is shown as stopped can be busy with a command of the user's.
                let is_shown = |process: &Process| self.ranks.get(process).is_some_and(|rank| rank.is_shown);
                self.engine.interrupt(&busy.iter().filter(is_shown).collect());
            }
            return;
        }
        let Some(Pausing { ranks, purpose, .. }) = self.run.pausing.take() else { return };
        self.take_reports();
        self.finish_pause(&ranks, purpose, now);
    }

    fn finish_pause(&mut self, ranks: &Ranks, purpose: Purpose, now: Instant) {
        let has_crash = self.ranks.values().any(|rank| rank.has_new_stop && wording::is_exception(&rank.stop));
        let goes_on = |stop: &Stop| match (purpose, stop.reason) {
            (Purpose::Look, StopReason::Paused) => !has_crash && !is_in_mpi(stop),
            (Purpose::EndStep, StopReason::Paused | StopReason::Step) => true,
            _ => false,
        };
        let staying = self.ranks_where(|rank, activity| activity != Activity::Stopped || !goes_on(&rank.stop));
        let going = self.engine.attached(ranks).without(&staying);
        self.engine.command(&going, "continue", Kind::Continue);
        for (_, rank) in self.ranks.iter_mut().filter(|(process, _)| ranks.contains(**process)) {
            rank.is_stepping = false;
        }
        for (_, rank) in self.ranks.iter_mut().filter(|(process, _)| going.contains(**process)) {
            rank.has_new_stop = false;
        }
        match purpose {
            Purpose::EndStep => {}
            Purpose::Look => {
                self.run.stragglers = Some((going, now + LOOK_AGAIN)).filter(|(going, _)| !going.is_empty());
                let has_own_stop = |rank: &super::Rank| rank.has_new_stop && rank.stop.reason != StopReason::Paused;
                let is_first = !self.ranks.values().any(|rank| rank.is_shown);
                self.announce(is_first && self.ranks.values().any(has_own_stop));
            }
            Purpose::Finding if !has_crash => {
                (self.run.moving, self.run.stragglers) = (None, None);
                self.note_shown();
                self.show_finding();
            }
            Purpose::Stop | Purpose::Finding => {
                self.run.moving = None;
                self.announce(true);
            }
        }
    }

    fn note_resumed(&mut self, movers: &Ranks, kind: Kind, now: Instant) {
        for process in movers.iter() {
            self.note_moved(process);
            if let Some(rank) = self.ranks.get_mut(&process) {
                (rank.has_new_stop, rank.is_stepping) = (false, kind != Kind::Continue);
            }
        }
        if kind == Kind::Continue {
            self.run.stragglers = None;
        }
        if !movers.is_empty() || kind == Kind::Continue {
            let mut round = Round::new(movers.clone(), true, now);
            round.await_stops(self.ranks_where(|rank, _| !rank.is_shown), true);
            self.run.moving = Some(Moving { round, kind });
        }
    }

    fn tell_continued(&mut self, movers: &Ranks) {
        let is_all = !self.ranks.values().any(|rank| rank.is_shown);
        for process in movers.iter().take(if is_all { 1 } else { usize::MAX }) {
            let others = self.ranks.get(&process).filter(|_| !is_all).map(|rank| rank.other_threads.clone());
            for thread in [1].into_iter().chain(others.unwrap_or_default()) {
                self.events.push(Event::continued(self.thread_ids.of(process, thread), is_all));
            }
        }
    }

    /// The ranks that are stopped while the editor takes them to be running.
    fn unannounced(&self) -> Ranks {
        self.ranks_where(|rank, activity| !rank.is_shown && activity == Activity::Stopped)
    }

    /// Takes the unannounced ranks as known to the editor. Returns each with its stop and its other threads.
    fn note_shown(&mut self) -> Vec<(Process, Stop, Vec<u32>)> {
        let stopped = self.unannounced();
        let mut stops = Vec::new();
        for (&process, rank) in self.ranks.iter_mut().filter(|(process, _)| stopped.contains(**process)) {
            // A command that fails leaves its rank where it was, without a new stop.
            if !std::mem::take(&mut rank.has_new_stop) {
                rank.stop.reason = StopReason::Paused;
            }
            (rank.is_shown, rank.is_stepping) = (true, false);
            if rank.stop.thread != 1 && !rank.other_threads.contains(&rank.stop.thread) {
                rank.other_threads.push(rank.stop.thread);
            }
            stops.push((process, rank.stop.clone(), rank.other_threads.clone()));
        }
        stops
    }

    /// `is_awaited` says that the user is waiting for this stop. Otherwise only a crash takes the editor's cursor.
    pub(super) fn announce(&mut self, is_awaited: bool) {
        let is_first = !self.ranks.values().any(|rank| rank.is_shown);
        let mut stops = self.note_shown();
        stops.sort_by_key(|(process, stop, _)| (urgency(stop), Some(*process) != self.run.lead));
        let Some((_, first, _)) = stops.first() else { return };
        let takes_cursor = is_awaited || is_first || wording::is_exception(first);
        let is_all = self.ranks.values().all(|rank| rank.is_shown);

        let mut threads = Vec::new();
        for (process, stop, others) in &stops {
            threads.push((*process, stop.thread, Some(stop)));
            let rest = [&1].into_iter().chain(others).filter(|&&thread| thread != stop.thread);
            threads.extend(rest.map(|&thread| (*process, thread, None)));
        }
        // One event for all makes an editor drop every stack that it has, and with it the frame that the user chose.
        let is_one_event = is_all && takes_cursor;
        threads.truncate(if is_one_event { 1 } else { usize::MAX });
        // The stop to show goes last, since dape follows every one.
        for (index, (process, thread, stop)) in threads.into_iter().enumerate().rev() {
            let is_followed = index == 0 && takes_cursor;
            let mut body = json!({
                "reason": stop.map_or("pause", reason),
                "threadId": self.thread_ids.of(process, thread),
                "allThreadsStopped": is_one_event,
                "preserveFocusHint": !is_followed,
            });
            if let Some((name, description)) = stop.and_then(wording::exception) {
                // VS Code puts `description` on the line of the thread, where a long one hides the rank.
                (body["description"], body["text"]) = (name.into(), description.into());
            } else if let Some(stop) = stop.filter(|stop| !is_followed && reason(stop) != "pause") {
                // nvim-dap follows the first stop that is no pause, and by default answers a second with `continue`.
                (body["reason"], body["description"]) = ("pause".into(), wording::paused_on(reason(stop)).into());
            }
            self.events.push(Event::new("stopped", body));
        }
        if !takes_cursor {
            self.invalidate_variables();
        }
    }
}

fn is_in_mpi(stop: &Stop) -> bool {
    stop.stack.call().is_some_and(|call| call.starts_with("MPI_"))
}

/// The stop that the editor shows is the one with the lowest of these.
fn urgency(stop: &Stop) -> u8 {
    match reason(stop) {
        "exception" => 0,
        "breakpoint" => 1,
        "pause" => 3,
        _ => 2,
    }
}

/// The protocol's word for a stop.
fn reason(stop: &Stop) -> &'static str {
    match stop.reason {
        _ if wording::is_exception(stop) => "exception",
        StopReason::Entry | StopReason::InitWithoutMain => "entry",
        StopReason::Breakpoint => "breakpoint",
        StopReason::Step => "step",
        _ => "pause",
    }
}
