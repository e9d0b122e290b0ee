//! One unbroken stretch of watching: its schedule, its samples and its cost.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::time::{Duration, SystemTime};

use rankrun_pmi::{NodeId, Process};
use rankrun_protocol::report::Stage;
use rankrun_protocol::stack::{NoStack, ReadFailure};
use rankrun_protocol::top::{Detail, Overview, Row, Share, State, View, WINDOW};
use rankrun_protocol::{Instant, Pid};

use super::pace::Pace;
use super::tally::Sites;
use super::usage::{self, IdleCpus};
use super::watched::Watched;
use crate::inspect::capture::Capture;
use crate::inspect::reader::Sampled;
use crate::inspect::reader::message::Glimpses;
use crate::inspect::tracer::Tracer;
use crate::ranks::{LocalRank, Ranks};
use crate::sys::{cpu_time, proc};

/// The first review comes early, so that the viewer soon has a picture.
const FIRST_REVIEW: Duration = Duration::from_millis(250);
/// A rank with this many unread samples is not sampled, so a reader that stalls costs little time or memory.
const MOST_UNREAD: usize = 128;
const MOST_SITES_OF_A_RANK: usize = 12;

pub struct Session {
    began: Instant,
    ranks: BTreeMap<Process, Watched>,
    sites: Sites,
    idle: IdleCpus,
    pace: Pace,
    next_round: Instant,
    next_review: Instant,
    last_review: Instant,
    /// The ranks whose turn in this round has not come.
    waiting: VecDeque<Process>,
    /// Threads that have yet to stop. Each stays where it is meanwhile, so its sample gains every round's time.
    awaited: HashMap<Pid, (Process, u64)>,
    is_batch_due: bool,
    /// Our thread's processor time when the round that is under way began.
    round_began: Option<Duration>,
    /// The processor time since the last review that went into stopping ranks, and into all the rest.
    stopping_cost: Duration,
    other_cost: Duration,
}

impl Session {
    pub fn new(ranks: &Ranks, now: Instant) -> Self {
        let mut session = Self {
            began: now,
            ranks: BTreeMap::new(),
            sites: Sites::default(),
            idle: IdleCpus::default(),
            pace: Pace::new(ranks.unfinished()),
            next_round: now,
            next_review: now + FIRST_REVIEW,
            last_review: now,
            waiting: VecDeque::new(),
            awaited: HashMap::new(),
            is_batch_due: false,
            round_began: None,
            stopping_cost: Duration::ZERO,
            other_cost: Duration::ZERO,
        };
        session.read_usage(ranks, now);
        session
    }

    pub fn add_cost(&mut self, cost: Duration) {
        self.other_cost += cost;
    }

    pub fn deadline(&self) -> Instant {
        if self.waiting.is_empty() { self.next_round.min(self.next_review) } else { Instant::ZERO }
    }

    pub fn sample(&mut self, ranks: &Ranks, tracer: &mut Tracer, is_spared: impl Fn(Pid) -> bool, now: Instant) {
        if self.waiting.is_empty() && self.next_round <= now {
            // The clock is read a moment after `now`. The extra millisecond keeps one period from getting two rounds.
            self.next_round = on_our_clock(now, |time| self.pace.next_sample(time)) + Duration::from_millis(1);
            self.waiting = self.ranks.keys().copied().collect();
            self.end_round();
            self.round_began = Some(cpu_time::of_this_thread());
        }
        let Some(process) = self.waiting.pop_front() else { return };
        if let Some(watched) = self.ranks.get_mut(&process)
            && ranks.find(process).is_some_and(|slot| pid_to_watch(&ranks[slot]) == Some(watched.pid))
            && !(watched.is_left_alone(now) || is_spared(watched.pid) || watched.unread.len() >= MOST_UNREAD)
        {
            let (thread, millis) = (watched.usage.thread_to_sample(watched.pid), self.pace.period().as_millis() as u64);
            if let Some((_, stands_for)) = self.awaited.get_mut(&thread) {
                *stands_for += millis;
            } else if let Err(reason) = tracer.glimpse(watched.pid, thread) {
                watched.hide(NoStack::CannotTrace(reason), now);
            } else {
                self.awaited.insert(thread, (process, millis));
            }
        }
        self.end_round_if_complete();
    }

    pub fn handle_capture(&mut self, thread: Pid, capture: Option<&Capture>) {
        let Some((process, millis)) = self.awaited.remove(&thread) else { return };
        if let (Some(watched), Some(capture)) = (self.ranks.get_mut(&process), capture) {
            watched.unread.push((capture.clone(), millis));
            self.is_batch_due |= watched.is_script;
        }
        self.end_round_if_complete();
    }

    /// Once a second or so, reads what the ranks use and sets the pace by what watching has cost.
    pub fn review(&mut self, ranks: &Ranks, is_reading: bool, now: Instant) {
        if now < self.next_review || !self.waiting.is_empty() {
            return;
        }
        self.end_round();
        let before = cpu_time::of_this_thread();
        let (stopping, other) = (std::mem::take(&mut self.stopping_cost), std::mem::take(&mut self.other_cost));
        // A stopped rank always loses time. The rest of our work takes none from ranks if it finds an idle CPU.
        let has_idle_cpu = self.idle.cpus.intersects(&usage::allowed_cpus(Pid::this()));
        self.pace.handle_cost(stopping + if has_idle_cpu { other / 10 } else { other }, now - self.last_review);
        self.read_usage(ranks, now);
        for watched in self.ranks.values_mut().filter(|watched| is_reading && watched.unread.len() >= MOST_UNREAD) {
            watched.hide(NoStack::Unreadable(ReadFailure::TimedOut), now);
        }
        self.last_review = now;
        self.next_review = on_our_clock(now, |time| self.pace.next_reading(time + FIRST_REVIEW * 2));
        self.is_batch_due = true;
        self.other_cost += cpu_time::of_this_thread() - before;
    }

    pub fn take_batch(&mut self) -> Option<Vec<Sampled<Vec<Capture>>>> {
        if !std::mem::take(&mut self.is_batch_due) {
            return None;
        }
        let unread = self.ranks.iter_mut().filter(|(_, watched)| !watched.unread.is_empty());
        let batch = unread.map(|(&process, it)| Sampled { process, pid: it.pid, result: Ok(it.take_unread()) });
        Some(batch.collect::<Vec<_>>()).filter(|batch| !batch.is_empty())
    }

    pub fn handle_glimpses(&mut self, ranks: Vec<Sampled<Glimpses>>, now: Instant) {
        for Sampled { process, pid, result } in ranks {
            let Some(watched) = self.ranks.get_mut(&process).filter(|watched| watched.pid == pid) else { continue };
            match result {
                Ok(glimpses) => watched.handle_glimpses(glimpses, &mut self.sites, now),
                Err(reason) => watched.hide(reason, now),
            }
        }
    }

    pub fn overview(&self, view: &View, node: NodeId, ranks: &Ranks, now: Instant) -> Overview {
        let (mut rows, mut shares, mut chosen) = (Vec::new(), HashMap::new(), None);
        for (place, (_, rank)) in (0..).zip(ranks.iter()) {
            let mut row = Row::new(rank.process, node, place);
            let watched = self.ranks.get(&rank.process).filter(|watched| pid_to_watch(rank) == Some(watched.pid));
            if let Some(watched) = watched {
                row = watched.describe(row, &self.sites);
                watched.tally.shares().for_each(|(site, share)| *shares.entry(site).or_default() += share);
            } else if rank.exit.is_some() {
                row.state = State::Ended;
            } else if rank.stage == Stage::Finalized {
                row.state = State::Finalized;
            }
            if view.chosen == Some(rank.process) {
                chosen = Some(self.detail(row.clone(), watched));
            }
            rows.push(row);
        }
        let growth: u64 = rows.iter().filter_map(|row| row.growth).sum();
        let room = if growth > 0 { proc::available_memory() } else { None };
        let usages = self.ranks.iter().map(|(&process, watched)| (process, &watched.usage));
        let spans = self.ranks.values().map(|watched| watched.tally.span(self.last_review));
        Overview {
            window: spans.fold((self.last_review.min(now) - self.began).min(WINDOW), Duration::max),
            crowding: usage::crowding(node, usages, &self.idle.cpus).map(|crowding| (crowding, 1)),
            memory_runs_out: room.map(|room| (Duration::from_secs(room / growth), node)),
            chosen,
            ..Overview::of_node(view, rows, self.sites.hottest(shares))
        }
    }

    fn detail(&self, row: Row, watched: Option<&Watched>) -> Detail {
        let sites = self.sites.hottest(watched.into_iter().flat_map(|watched| watched.tally.shares()));
        let sites = sites.into_iter().take(MOST_SITES_OF_A_RANK).map(|(site, share)| (site, Share(share as u32)));
        Detail { row, stack: watched.and_then(|it| it.stack.clone()), sites: sites.collect(), output: Vec::new() }
    }

    /// Also finds the ranks that have begun or ended.
    fn read_usage(&mut self, ranks: &Ranks, now: Instant) {
        let mut earlier = std::mem::take(&mut self.ranks);
        for (_, rank) in ranks.iter() {
            let Some(pid) = pid_to_watch(rank) else { continue };
            let known = earlier.remove(&rank.process).filter(|watched| watched.pid == pid);
            let mut watched = known.unwrap_or_else(|| Watched::new(pid));
            watched.review(&self.sites, now);
            self.ranks.insert(rank.process, watched);
        }
        self.awaited.retain(|_, (process, _)| self.ranks.contains_key(process));
        self.idle.read();
    }

    fn end_round_if_complete(&mut self) {
        if self.waiting.is_empty() && self.awaited.is_empty() {
            self.end_round();
        }
    }

    fn end_round(&mut self) {
        if let Some(began) = self.round_began.take() {
            self.stopping_cost += cpu_time::of_this_thread() - began;
        }
    }
}

/// A rank is left alone after `MPI_Finalize`, since a leak checker is about to trace it, and fails it if we do too.
fn pid_to_watch(rank: &LocalRank) -> Option<Pid> {
    rank.pid().filter(|_| rank.is_running() && rank.stage != Stage::Finalized)
}

/// `next` goes from the time of day to a later one.
pub fn on_our_clock(now: Instant, next: impl Fn(Duration) -> Duration) -> Instant {
    let time = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    now + next(time).saturating_sub(time)
}
