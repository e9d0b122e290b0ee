//! Answers the questions of `--check` from the ranks' records.

mod incidents;
mod reading;
mod stillness;
mod threads;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::atomic::Ordering::{Acquire, Relaxed};

use rankrun_inrank::calls::Records;
use rankrun_pmi::Process;
use rankrun_protocol::check::{Gap, Question, Reply, SiteKey, hash};
use rankrun_protocol::message::Part;
use rankrun_protocol::query::{Answer, QueryId};
use rankrun_protocol::spec::WorldSpec;
use rankrun_protocol::{Instant, Pid, Ranks};

use self::reading::Reading;
use self::stillness::Stillness;
use super::sites::RawSite;
use super::{Observed, Observer};
use crate::outbox::Outbox;

/// How many programs that have ended are kept for the job's end, of spawned worlds or from earlier in a script.
const MOST_ENDED: usize = 256;

#[derive(Default)]
pub struct Checking {
    /// For the latest program of each rank: how many it has begun, and whether this one has moved.
    current: BTreeMap<Process, (u64, Stillness)>,
    ended: VecDeque<(Process, Observed)>,
    /// Those of programs that are no longer among the observer's ranks.
    gaps: BTreeMap<Gap, Ranks>,
    /// The query that is answered when the ranks have ended.
    awaits_end: Option<QueryId>,
    is_staying: bool,
    lookups: Vec<Lookup>,
}

/// A query that waits for source lines.
struct Lookup {
    id: QueryId,
    sites: BTreeMap<SiteKey, RawSite>,
    deadline: Instant,
}

impl Checking {
    /// The rank has begun an MPI program, with `records` unless it is not observed.
    pub(super) fn handle_init(&mut self, process: Process, world: &WorldSpec, pid: Pid, records: Option<&Records>) {
        let programs = self.current.get(&process).map_or(0, |(programs, _)| *programs) + 1;
        self.current.insert(process, (programs, Stillness::new(pid)));
        if let Some(checks) = records.map(|records| &records.check) {
            // `MPI_Init` is collective, so the ranks of a world begin their programs in the same order.
            checks.world_name.store(hash((process.world.0, programs)), Relaxed);
            checks.parent_name.store(world.parent_link.filter(|_| programs == 1).unwrap_or(0), Relaxed);
            checks.world_rank.store(process.rank.0, Relaxed);
            checks.world_size.store(world.size(), Relaxed);
        }
    }

    /// Keeps the records of a program that has ended, as long as there is room.
    pub(super) fn keep(&mut self, process: Process, program: super::Program) {
        match program {
            Ok(observed) => self.ended.push_back((process, observed)),
            Err(reason) => self.gaps.entry(Gap::Unobserved(reason)).or_default().insert(process),
        }
        if self.ended.len() > MOST_ENDED
            && let Some((oldest, _)) = self.ended.pop_front()
        {
            self.gaps.entry(Gap::Forgotten).or_default().insert(oldest);
        }
    }

    pub(super) fn retire(&mut self, process: Process) {
        self.current.remove(&process);
    }

    pub(super) fn next_deadline(&self) -> Option<Instant> {
        self.lookups.iter().map(|lookup| lookup.deadline).min()
    }
}

impl Observer {
    /// [`work_on_check`](Self::work_on_check) answers the questions that cannot be answered at once.
    pub fn ask(&mut self, now: Instant, id: QueryId, question: &Question, outbox: &mut Outbox) {
        let reply = match question {
            Question::Survey => self.survey(),
            Question::Stay => return (self.checking.awaits_end, self.checking.is_staying) = (Some(id), true),
            Question::Dismiss => {
                self.checking.is_staying = false;
                Reply::default()
            }
            &Question::Incidents { is_last } => self.incidents(is_last),
            Question::Sites { keys, of, limit } => {
                let sites = self.raw_sites(keys, of);
                return self.checking.lookups.push(Lookup { id, sites, deadline: now + *limit });
            }
            _ => Reply::of(question, &Vec::from_iter(self.readings().filter(Reading::is_trusted))),
        };
        answer(id, reply, outbox);
    }

    /// Call after [`work`](Self::work). `is_over` says that the job is ending, and no rank is waited for any more.
    pub fn work_on_check(&mut self, now: Instant, is_over: bool, outbox: &mut Outbox) {
        if let Some(id) = self.checking.awaits_end.take_if(|_| is_over) {
            answer(id, Reply::default(), outbox);
        }
        self.checking.lookups.retain(|lookup| {
            // Every site is asked for before any is missed, so that the reader gets them together.
            let found: Vec<_> = lookup.sites.values().map(|site| self.locator.locate(site)).collect();
            let is_pending = now < lookup.deadline && found.iter().any(Option::is_none);
            if !is_pending {
                let sites = lookup.sites.iter().zip(found);
                let sites =
                    sites.map(|((&key, raw), site)| (key, site.unwrap_or_else(|| self.locator.without_lines(raw))));
                answer(lookup.id, Reply { sites: sites.collect(), ..Reply::default() }, outbox);
            }
            is_pending
        });
    }

    /// Whether the launcher may still ask about the ranks, although they have ended.
    pub fn is_staying(&self) -> bool {
        self.checking.is_staying
    }

    /// The name of the intercommunicator that the rank is making, if it is in `MPI_Comm_spawn`.
    pub fn spawning(&self, process: Process) -> Option<u64> {
        let records = self.get(process).filter(|_| self.checks)?.records();
        Some(records.check.spawning.load(Acquire)).filter(|&name| name != 0)
    }

    fn readings(&self) -> impl Iterator<Item = Reading<'_>> {
        let ended = self.checking.ended.iter().map(|(process, program)| (*process, program));
        self.observed().chain(ended).map(|(process, program)| Reading::new(process, program))
    }

    fn survey(&mut self) -> Reply {
        let (mut reply, mut current) = (Reply::default(), std::mem::take(&mut self.checking.current));
        let mut note = |reading: &Reading<'_>, is_waiting: bool| {
            let survey = &mut reply.survey;
            (if is_waiting { &mut survey.waiting } else { &mut survey.finalized }).insert(reading.process);
            survey.progress = survey.progress.wrapping_add(hash((reading.process, reading.version(), is_waiting)));
        };
        for (process, program) in self.observed() {
            let reading = Reading::new(process, program);
            if current.get_mut(&process).is_some_and(|(_, stillness)| stillness.is_waiting(&reading)) {
                note(&reading, true);
            }
        }
        for reading in self.readings().filter(|reading| reading.is_trusted() && reading.finalized_at().is_some()) {
            note(&reading, false);
        }
        self.checking.current = current;
        reply
    }

    fn incidents(&self, is_last: bool) -> Reply {
        let mut reply = Reply { gaps: self.checking.gaps.clone(), ..Reply::default() };
        for (process, reason) in self.unobserved() {
            reply.gaps.entry(Gap::Unobserved(reason)).or_default().insert(process);
        }
        for reading in self.readings() {
            incidents::add(&mut reply, &reading, is_last);
        }
        reply
    }

    fn raw_sites(&self, keys: &BTreeSet<SiteKey>, of: &Ranks) -> BTreeMap<SiteKey, RawSite> {
        let mut sites = BTreeMap::new();
        for reading in self.readings().filter(|reading| of.contains(reading.process)) {
            for site in reading.program.records().sites.ids().filter(|site| keys.contains(&reading.key(site.0))) {
                sites.entry(reading.key(site.0)).or_insert_with(|| reading.program.raw_site(site));
            }
        }
        sites
    }
}

fn answer(id: QueryId, reply: Reply, outbox: &mut Outbox) {
    outbox.contribute(Part::Answer { id, answer: Answer::Check(Box::new(reply)) }, true);
}
