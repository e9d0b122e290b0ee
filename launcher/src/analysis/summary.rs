//! Decides from a job's [`Profile`] whether some ranks held the others up.
//!
//! Ranks that exchange data end at about the same time, so the one with the most time outside MPI is the one that was
//! waited for. That needs neither a barrier nor a common clock.

use std::time::Duration;

use rankrun_pmi::{NodeSet, WorldId};
use rankrun_protocol::Ranks;
use rankrun_protocol::calls::MpiSite;
use rankrun_protocol::memory::Peaks;
use rankrun_protocol::profile::{Groups, Profile, RankProfile};
use rankrun_protocol::stack::shorten_paths;

/// A job is balanced unless the others wait at least this share of its time longer than the busiest rank,
const LEAST_WAIT_SHARE: f64 = 0.1;
/// and spreading the work evenly would save this share. One idle master among many workers is no imbalance.
const LEAST_SAVING_SHARE: f64 = 0.05;
/// Ranks leave `MPI_Init` this far apart on a busy host.
const LEAST_WAIT: Duration = Duration::from_millis(50);

#[derive(Clone, Debug, PartialEq)]
pub struct Summary {
    pub profile: Profile,
    /// The size of the first world.
    pub size: u32,
    /// Nodes whose ranks are not in the profile.
    pub lost: NodeSet,
    /// `None` if the job is balanced.
    pub holdup: Option<Holdup>,
    pub peaks: Peaks,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Holdup {
    /// The ranks that are nearer to the busiest than to the mean. In a very large job some may be missing.
    pub ranks: Ranks,
    pub busiest: RankProfile,
    /// How much longer than the busiest each of the others is in MPI, on average.
    pub wait: Duration,
    /// The call with the largest part of that, and the part.
    pub wait_site: Option<(MpiSite, Duration)>,
}

impl Summary {
    pub fn of(mut profile: Profile, size: u32, lost: NodeSet, peaks: Peaks) -> Self {
        let mut holdup = Holdup::find(&profile, size);
        let mut sites = Vec::from_iter(std::mem::take(&mut profile.sites));
        let mut frames = Vec::from_iter(sites.iter_mut().map(|(site, _)| &mut site.frame));
        if let Some(Holdup { busiest, wait_site, .. }) = &mut holdup {
            frames.extend(&mut busiest.busy_in);
            frames.extend(wait_site.as_mut().map(|(site, _)| &mut site.frame));
        }
        shorten_paths(frames);
        profile.sites.extend(sites);
        Self { profile, size, lost, holdup, peaks }
    }
}

impl Holdup {
    fn find(profile: &Profile, size: u32) -> Option<Self> {
        let busiest = profile.busiest.first()?;
        let mean = profile.total.busy().checked_div(profile.total.ranks)?;
        let saving = busiest.busy().saturating_sub(mean);
        let midway = mean + saving / 2;

        let mut ranks = Ranks::from_iter(profile.busiest.iter().filter(|it| it.busy() > midway).map(|it| it.process));
        for (&cell, times) in &profile.cells {
            let members = Groups::cells(size).ranks_of(cell);
            if times.least_busy > midway && times.ranks as usize == members.len() {
                ranks.merge(&Ranks::of(WorldId(0), members));
            }
        }
        let count = u32::try_from(ranks.len()).ok()?;
        let others = profile.total.ranks.checked_sub(count).filter(|&others| others > 0)?;
        // Each of `ranks` is taken to be like the busiest, whose own times alone are known in full.
        let excess = |of_all: Duration, of_busiest: Duration| {
            (of_all.saturating_sub(of_busiest.saturating_mul(count)) / others).saturating_sub(of_busiest)
        };
        let wait = excess(profile.total.in_mpi, busiest.in_mpi);
        let share = |time: Duration| time.div_duration_f64(profile.longest);
        if wait < LEAST_WAIT || share(wait) < LEAST_WAIT_SHARE || share(saving) < LEAST_SAVING_SHARE {
            return None;
        }
        let wait_at = |site: &MpiSite, of_all| {
            let own = busiest.sites.iter().find(|(own, _)| own == site);
            excess(of_all, own.map_or(Duration::ZERO, |(_, times)| times.time)).min(wait)
        };
        let waits = profile.sites.iter().map(|(site, times)| (site.clone(), wait_at(site, times.time)));
        Some(Self { ranks, busiest: busiest.clone(), wait, wait_site: waits.max_by_key(|(_, wait)| *wait) })
    }
}
