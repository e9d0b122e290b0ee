//! What the profiler keeps of one rank.

use std::time::Duration;

use rankrun_protocol::stack::{Activity, NoStack, Stack};
use rankrun_protocol::top::{Row, Share, Site, State};
use rankrun_protocol::{Instant, Pid};

use super::tally::{Sites, Tally};
use super::usage::Usage;
use crate::inspect::capture::Capture;
use crate::inspect::reader::message::Glimpses;

/// How long a rank whose stack cannot be had is left alone.
const RETRY: Duration = Duration::from_secs(3);

pub struct Watched {
    pub pid: Pid,
    pub usage: Usage,
    pub tally: Tally,
    pub stack: Option<Stack>,
    /// Samples that the reader has yet to get, and the milliseconds that each stands for.
    pub unread: Vec<(Capture, u64)>,
    /// The milliseconds of the samples that the reader has now.
    being_read: Vec<u64>,
    /// A script's frames are not in the copy of the stack. They must be read before the rank moves on.
    pub is_script: bool,
    work: Option<Site>,
    hidden: Option<(NoStack, Instant)>,
}

impl Watched {
    pub fn new(pid: Pid) -> Self {
        let (usage, tally, stack, unread, being_read, is_script, work, hidden) = Default::default();
        Self { pid, usage, tally, stack, unread, being_read, is_script, work, hidden }
    }

    pub fn hide(&mut self, reason: NoStack, now: Instant) {
        self.hidden = Some((reason, now + RETRY));
    }

    pub fn is_left_alone(&self, now: Instant) -> bool {
        self.hidden.as_ref().is_some_and(|(_, until)| now < *until)
    }

    /// The answer goes to [`handle_glimpses`](Self::handle_glimpses).
    pub fn take_unread(&mut self) -> Vec<Capture> {
        let captures;
        (captures, self.being_read) = self.unread.drain(..).unzip();
        captures
    }

    pub fn handle_glimpses(&mut self, glimpses: Glimpses, sites: &mut Sites, now: Instant) {
        for (site, millis) in glimpses.sites.into_iter().zip(self.being_read.drain(..)) {
            self.tally.add(now, sites.id_of(site), millis);
        }
        (self.stack, self.is_script, self.hidden) = (glimpses.last, glimpses.is_script, None);
        // A rank that is named after its first samples should not have to wait a second for its place.
        if self.work.is_none() {
            self.find_work(sites);
        }
    }

    /// Brings up to date what takes too long to work out for every question.
    pub fn review(&mut self, sites: &Sites, now: Instant) {
        self.usage.read(self.pid, now);
        self.tally.forget_old(now);
        self.find_work(sites);
    }

    fn find_work(&mut self, sites: &Sites) {
        let outside_mpi = self.tally.shares().filter(|&(site, _)| !sites.get(site).in_mpi);
        self.work = sites.hottest(outside_mpi).into_iter().next().map(|(site, _)| site);
    }

    pub fn describe(&self, row: Row, sites: &Sites) -> Row {
        let threads = || self.usage.threads.values();
        Row {
            state: self.state(),
            samples: self.tally.samples(),
            in_mpi: self.tally.in_mpi(sites),
            now: self.stack.as_ref().filter(|_| self.hidden.is_none()).map(Site::of),
            work: self.work.clone(),
            resident_bytes: self.usage.resident_bytes(),
            growth: self.usage.growth(),
            threads: threads().len() as u32,
            cpu: Share(threads().map(|thread| thread.running.0).sum()),
            queued: threads().map(|thread| thread.queued).max().unwrap_or_default(),
            cpus: self.usage.cpus(),
            ..row
        }
    }

    fn state(&self) -> State {
        match (self.usage.state, &self.hidden, self.stack.as_ref().map(|stack| stack.activity)) {
            ('T', ..) => State::Stopped,
            (_, Some((reason, _)), _) => State::Hidden(reason.clone()),
            (.., Some(Activity::Stopped)) => State::Stopped,
            ('D', ..) | (.., Some(Activity::Disk)) => State::Disk,
            (.., Some(Activity::Mpi)) => State::InMpi,
            (.., Some(Activity::Running)) => State::Running,
            (.., Some(Activity::Sleeping)) => State::Sleeping,
            (.., None) => State::Unknown,
        }
    }
}
