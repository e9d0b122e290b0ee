//! The records of the ranks' MPI calls, under `--check` and `--summary`. They stay readable when a rank has ended.

mod sites;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use mio::Waker;
use rankrun_inrank::calls::{Records, SiteId};
use rankrun_pmi::{Process, WorldId};
use rankrun_protocol::Pid;
use rankrun_protocol::calls::{MpiSite, Unobserved};
use rankrun_protocol::spec::Settings;

use self::sites::{Locator, ProgramFiles};
use crate::inrank::SharedRecords;
use crate::outbox::Outbox;

/// Does nothing in a job with neither option. Call [`work`](Self::work) in each turn of the loop.
pub struct Observer {
    checks: bool,
    times: bool,
    /// The latest MPI program of each rank that has begun one.
    ranks: BTreeMap<Process, Result<Observed, Unobserved>>,
    locator: Locator,
}

/// One MPI program of one rank.
pub struct Observed {
    records: SharedRecords,
    files: Option<Arc<ProgramFiles>>,
}

impl Observed {
    pub fn records(&self) -> &Records {
        &self.records
    }
}

impl Observer {
    pub fn new(settings: &Settings, waker: Arc<Waker>) -> Self {
        Self { checks: settings.check, times: settings.summary, ranks: BTreeMap::new(), locator: Locator::new(waker) }
    }

    pub fn is_on(&self) -> bool {
        self.checks || self.times
    }

    /// The process `pid` is in `MPI_Init`, and has had no reply yet. So it makes no call while its records are set up.
    pub fn handle_init(&mut self, process: Process, pid: Pid, records: Result<SharedRecords, Unobserved>) {
        if !self.is_on() {
            return;
        }
        let observed = records.map(|records| {
            records.checks.store(self.checks.into(), Relaxed);
            records.times.store(self.times.into(), Relaxed);
            Observed { records, files: self.locator.files_of(pid) }
        });
        self.ranks.insert(process, observed);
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

    /// `None` while the reader is asked. Its answer fires the waker, and comes even if the file cannot be read.
    pub fn locate(&mut self, process: Process, site: SiteId) -> Option<MpiSite> {
        match self.ranks.get(&process) {
            Some(Ok(rank)) => self.locator.locate(&rank.records().sites, rank.files.as_ref(), site),
            _ => Some(MpiSite::unknown()),
        }
    }

    pub fn work(&mut self, outbox: &mut Outbox) {
        self.locator.work(outbox);
    }

    /// Frees the records of a spawned world.
    pub fn retire(&mut self, world: WorldId) {
        self.ranks.retain(|process, _| process.world != world);
    }

    /// Kills the reader. Call it before the ranks' processes are waited for.
    pub fn stop(&mut self) {
        self.locator.stop();
    }
}
