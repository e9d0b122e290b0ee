//! The records of the ranks' MPI calls, under `--check` and `--summary`. They stay readable when a rank has ended.

mod busiest;
mod check;
mod profile;
mod sites;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use mio::Waker;
use rankrun_inrank::calls::{Records, SiteId};
use rankrun_inrank::timing;
use rankrun_pmi::{Process, WorldId};
use rankrun_protocol::calls::Unobserved;
use rankrun_protocol::check::SiteKey;
use rankrun_protocol::message::Part;
use rankrun_protocol::note::HostNote;
use rankrun_protocol::profile::Groups;
use rankrun_protocol::query::{Answer, QueryId};
use rankrun_protocol::spec::{Settings, WorldSpec};
use rankrun_protocol::stack::ReadFailure;
use rankrun_protocol::top::Site;
use rankrun_protocol::{Instant, Pid};

use self::busiest::{Places, Schedule};
use self::check::Checking;
use self::profile::Collector;
use self::sites::{Locator, ProgramFiles, RawSite};
use crate::inrank::SharedRecords;
use crate::inspect::reader::Done;
use crate::outbox::Outbox;

/// How long the end of a job waits for the source lines of its profile.
const LOCATE_TIMEOUT: Duration = Duration::from_secs(10);

/// Does nothing in a job with neither option. Call [`work`](Self::work) in each turn of the loop.
pub struct Observer {
    checks: bool,
    times: bool,
    /// The latest MPI program of each rank that has begun one.
    ranks: BTreeMap<Process, Program>,
    checking: Checking,
    locator: Locator,
    collector: Collector,
    /// When the busiest rank is sampled. `None` until a rank is timed.
    schedule: Option<Schedule>,
    /// Whether the collector may get further than it did last time.
    has_news: bool,
    /// The query that waits for the profile, and until when.
    wanted: Option<(QueryId, Instant)>,
}

type Program = Result<Observed, Unobserved>;

/// One MPI program of one rank.
pub struct Observed {
    records: SharedRecords,
    files: Option<Arc<ProgramFiles>>,
    world_size: u32,
    /// When the rank ended, by the library's clock.
    ended: Option<u64>,
    places: Places,
}

impl Observed {
    pub fn records(&self) -> &Records {
        &self.records
    }

    /// The same for a call in every rank of one program.
    fn site_key(&self, site: SiteId) -> SiteKey {
        sites::key_of(&self.records.sites, self.files.as_deref(), site)
    }

    fn raw_site(&self, site: SiteId) -> RawSite {
        RawSite::of(&self.records.sites, self.files.as_deref(), site)
    }
}

impl Observer {
    pub fn new(settings: &Settings, waker: Arc<Waker>) -> Self {
        Self {
            checks: settings.check,
            times: settings.summary,
            ranks: BTreeMap::new(),
            checking: Checking::default(),
            locator: Locator::new(waker),
            collector: Collector::default(),
            schedule: None,
            has_news: false,
            wanted: None,
        }
    }

    pub fn is_on(&self) -> bool {
        self.checks || self.times
    }

    /// The process `pid` is in `MPI_Init`, and has had no reply yet. So it makes no call while its records are set up.
    pub fn handle_init(
        &mut self,
        process: Process,
        world: &WorldSpec,
        pid: Pid,
        records: Result<SharedRecords, Unobserved>,
    ) {
        if !self.is_on() {
            return;
        }
        self.collect(|other| other == process);
        let world_size = world.size();
        if self.checks {
            self.checking.handle_init(process, world, pid, records.as_deref().ok());
        }
        let observed = records.map(|records| {
            records.checks.store(self.checks.into(), Relaxed);
            records.times.store(self.times.into(), Relaxed);
            if process.world == WorldId(0) {
                records.timing.ranks_per_group.store(Groups::peers(world_size).width, Relaxed);
            }
            Observed { records, files: self.locator.files_of(pid), world_size, ended: None, places: Places::default() }
        });
        if let Some(earlier) = self.ranks.insert(process, observed).filter(|_| self.checks) {
            self.checking.keep(process, earlier);
        }
    }

    pub fn handle_ended(&mut self, process: Process) {
        if let Some(Ok(rank)) = self.ranks.get_mut(&process) {
            rank.ended = Some(timing::now());
        }
    }

    /// If a sample is due, the rank that is outside MPI and has been there longest in all. Call it in each turn.
    pub fn rank_to_sample(&mut self, now: Instant) -> Option<Process> {
        if !self.times || self.ranks.is_empty() || !self.schedule.get_or_insert(Schedule::new(now)).take_due(now) {
            return None;
        }
        let (moment, running) = (timing::now(), self.observed().filter(|(_, rank)| rank.ended.is_none()));
        let at_work =
            running.filter_map(|(process, rank)| Some((busiest::time_at_work(rank.records(), moment)?, process)));
        at_work.max().map(|(_, process)| process)
    }

    pub fn next_sample(&self) -> Option<Instant> {
        self.schedule.as_ref().filter(|_| !self.ranks.is_empty()).map(|schedule| schedule.next)
    }

    pub fn handle_sample(&mut self, process: Process, site: Site) {
        if let (Some(Ok(rank)), Some(schedule)) = (self.ranks.get_mut(&process), &self.schedule) {
            rank.places.add(site, schedule.period);
        }
    }

    /// Takes the ranks' times as they are now. [`work`](Self::work) answers, once their sites are found.
    pub fn ask_for_profile(&mut self, id: QueryId, now: Instant) {
        self.collect(|_| true);
        self.collector.close(|_| true);
        self.wanted = Some((id, now + LOCATE_TIMEOUT));
        self.has_news = true;
    }

    /// When an answer is sent even without source lines. `None` if no answer is owed.
    pub fn next_deadline(&self) -> Option<Instant> {
        self.wanted.map(|(_, deadline)| deadline).into_iter().chain(self.checking.next_deadline()).min()
    }

    pub fn get(&self, process: Process) -> Option<&Observed> {
        self.ranks.get(&process)?.as_ref().ok()
    }

    pub fn observed(&self) -> impl Iterator<Item = (Process, &Observed)> {
        self.ranks.iter().filter_map(|(&process, rank)| Some((process, rank.as_ref().ok()?)))
    }

    pub fn unobserved(&self) -> impl Iterator<Item = (Process, Unobserved)> {
        self.ranks.iter().filter_map(|(&process, rank)| Some((process, *rank.as_ref().err()?)))
    }

    pub fn work(&mut self, now: Instant, outbox: &mut Outbox) {
        while let Some(done) = self.locator.reader.poll() {
            self.has_news = true;
            match done {
                Done::Locate(frames) => self.locator.handle_frames(frames),
                Done::LostLines { module, failure } => {
                    outbox.note(HostNote::NoSourceLines { module, timed_out: failure == ReadFailure::TimedOut });
                }
                _ => {}
            }
        }
        if self.wanted.is_some_and(|(_, deadline)| deadline <= now) {
            self.locator.stop();
            self.has_news = true;
        }
        if std::mem::take(&mut self.has_news) {
            self.collector.advance(outbox.node(), &mut self.locator);
        }
        if let Some(profile) = self.collector.complete()
            && let Some((id, _)) = self.wanted.take()
        {
            let profile = Box::new(std::mem::take(profile));
            outbox.contribute(Part::Answer { id, answer: Answer::Profile(profile) }, true);
        }
    }

    /// Frees the records of a spawned world.
    pub fn retire(&mut self, world: WorldId) {
        self.collect(|process| process.world == world);
        self.collector.close(|process| process.world == world);
        self.has_news = true;
        for (process, program) in self.ranks.extract_if(.., |process, _| process.world == world) {
            if self.checks {
                self.checking.retire(process);
                self.checking.keep(process, program);
            }
        }
    }

    /// Kills the reader. Call it before the ranks' processes are waited for.
    pub fn stop(&mut self) {
        self.locator.stop();
    }

    /// Hands these ranks' times to the collector. It must not get the same records twice.
    fn collect(&mut self, is_wanted: impl Fn(Process) -> bool) {
        for (&process, rank) in self.ranks.iter().filter(|(process, _)| self.times && is_wanted(**process)) {
            match rank {
                Ok(rank) => self.collector.add(process, rank, timing::now()),
                Err(reason) => self.collector.add_unobserved(process, *reason),
            }
        }
    }
}
