//! Makes this node's [`Profile`] from its ranks' records.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use rankrun_inrank::calls::MAX_THREADS;
use rankrun_pmi::{NodeId, Process};
use rankrun_protocol::calls::Unobserved;
use rankrun_protocol::profile::{Flow, Profile, RankProfile, SiteTimes};
use rankrun_protocol::stack::Frame;

use super::Observed;
use super::sites::{Locator, RawSite};

#[derive(Default)]
pub struct Collector {
    /// Ranks that may still run another MPI program, whose times are then added.
    open: BTreeMap<Process, RankTimes>,
    /// Ranks whose sites the reader has yet to find.
    unlocated: Vec<(Process, RankTimes)>,
    profile: Profile,
}

#[derive(Default)]
struct RankTimes {
    world_size: u32,
    span: Duration,
    /// The calls and their time.
    sites: BTreeMap<RawSite, (u64, Duration)>,
    sent: BTreeMap<u32, Flow>,
    busy_in: Option<Frame>,
}

impl Collector {
    /// Takes the times of one MPI program, as they are at the moment `now` of the library's clock.
    pub fn add(&mut self, process: Process, rank: &Observed, now: u64) {
        let records = rank.records();
        let threads = &records.timing.threads[..MAX_THREADS.min(records.threads.load(Relaxed) as usize)];
        let load = |word: &AtomicU64| word.load(Relaxed);
        let began = threads.iter().map(|thread| load(&thread.began)).filter(|&began| began != 0).min();
        let (Some(began), Some(main)) = (began, records.timing.main_thread(threads.len())) else { return };
        let last = threads.iter().max_by_key(|thread| load(&thread.left)).unwrap_or(main);
        let has_finalized = last.has_finalized.load(Relaxed) != 0;
        let end = if has_finalized { load(&last.left) } else { rank.ended.unwrap_or(now) };

        let times = self.open.entry(process).or_default();
        times.world_size = rank.world_size;
        times.span = times.span.saturating_add(Duration::from_nanos(end.saturating_sub(began)));
        times.busy_in = rank.places.hottest().or(times.busy_in.take());
        for site in records.sites.ids() {
            let recorded = &main.sites[site.0 as usize];
            let (calls, mut time) = (load(&recorded.calls), load(&recorded.time));
            // A rank that is killed or hangs is in a call that never returns.
            if let entered @ 1.. = load(&main.entered)
                && main.site.load(Relaxed) == site.0
            {
                time = time.saturating_add(end.saturating_sub(entered));
            }
            if calls > 0 {
                let sum = times.sites.entry(rank.raw_site(site)).or_default();
                *sum = (sum.0.saturating_add(calls), sum.1.saturating_add(Duration::from_nanos(time)));
            }
        }
        for (group, flow) in threads.iter().flat_map(|thread| (0..).zip(&thread.sent)) {
            if let messages @ 1.. = load(&flow.messages) {
                times.sent.entry(group).or_default().add(Flow { messages, bytes: load(&flow.bytes) });
            }
        }
    }

    pub fn add_unobserved(&mut self, process: Process, reason: Unobserved) {
        self.profile.unobserved.entry(reason).or_default().insert(process);
    }

    /// These ranks will run no other program.
    pub fn close(&mut self, is_wanted: impl Fn(Process) -> bool) {
        self.unlocated.extend(self.open.extract_if(.., |&process, _| is_wanted(process)));
    }

    /// Adds the closed ranks whose sites are known to the profile.
    pub fn advance(&mut self, node: NodeId, locator: &mut Locator) {
        self.unlocated.retain(|(process, times)| {
            // Every site is asked for before any is missed, so that the reader gets them together.
            let located: Vec<_> = times.sites.iter().map(|(site, sum)| Some((locator.locate(site)?, *sum))).collect();
            let Some(located) = located.into_iter().collect::<Option<Vec<_>>>() else { return true };
            // A compiler may copy a call, so one source line can have several addresses.
            let (mut sites, mut in_mpi) = (BTreeMap::<_, SiteTimes>::new(), Duration::ZERO);
            for (site, (calls, time)) in located {
                let sum = sites.entry(site).or_default();
                let total = sum.time.saturating_add(time);
                *sum = SiteTimes { ranks: 1, calls: sum.calls.saturating_add(calls), time: total, longest: total };
                in_mpi = in_mpi.saturating_add(time);
            }
            let (span, sites, busy_in) = (times.span, Vec::from_iter(sites), times.busy_in.clone());
            let rank = RankProfile { process: *process, node, span, in_mpi: in_mpi.min(span), sites, busy_in };
            self.profile.merge(Profile::of_rank(rank, times.world_size, times.sent.clone()));
            false
        });
    }

    /// The profile so far, unless some closed rank is not in it yet.
    pub fn complete(&mut self) -> Option<&mut Profile> {
        self.unlocated.is_empty().then_some(&mut self.profile)
    }
}
