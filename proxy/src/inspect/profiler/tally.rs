//! Counts where a rank's samples have found it, over a window of time that moves on.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::time::Duration;

use rankrun_protocol::Instant;
use rankrun_protocol::top::{Share, Site, WINDOW};

/// A host with many ranks samples each seldom. There the window grows until it holds this many, up to a limit.
const LEAST_SAMPLES: usize = 100;
const LONGEST_WINDOW: Duration = Duration::from_secs(240);

/// The sites of all ranks on this node, so that each is stored once.
#[derive(Default)]
pub struct Sites {
    all: Vec<Site>,
    ids: BTreeMap<Site, SiteId>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct SiteId(usize);

impl Sites {
    pub fn id_of(&mut self, site: Site) -> SiteId {
        *self.ids.entry(site).or_insert_with_key(|site| {
            self.all.push(site.clone());
            SiteId(self.all.len() - 1)
        })
    }

    pub fn get(&self, id: SiteId) -> &Site {
        &self.all[id.0]
    }

    /// See [`Site::hottest`].
    pub fn hottest(&self, weights: impl IntoIterator<Item = (SiteId, u64)>) -> Vec<(Site, u64)> {
        Site::hottest(weights.into_iter().map(|(id, weight)| (self.get(id).clone(), weight)).collect())
    }
}

#[derive(Default)]
pub struct Tally {
    /// Oldest first, each with when it was counted and the milliseconds that it stands for.
    samples: VecDeque<(Instant, SiteId, u64)>,
    by_site: HashMap<SiteId, u64>,
    total: u64,
}

impl Tally {
    pub fn add(&mut self, now: Instant, site: SiteId, millis: u64) {
        self.samples.push_back((now, site, millis));
        *self.by_site.entry(site).or_default() += millis;
        self.total += millis;
    }

    pub fn forget_old(&mut self, now: Instant) {
        let window = |samples: usize| if samples > LEAST_SAMPLES { WINDOW } else { LONGEST_WINDOW };
        while self.span(now) > window(self.samples.len())
            && let Some((_, site, millis)) = self.samples.pop_front()
        {
            self.by_site.entry(site).and_modify(|sum| *sum -= millis);
            self.total -= millis;
        }
        self.by_site.retain(|_, sum| *sum > 0);
    }

    /// The age of the oldest sample.
    pub fn span(&self, now: Instant) -> Duration {
        self.samples.front().map_or(Duration::ZERO, |&(time, ..)| now - time)
    }

    pub fn samples(&self) -> u32 {
        self.samples.len() as u32
    }

    /// Each site's [`Share`] of the rank's time.
    pub fn shares(&self) -> impl Iterator<Item = (SiteId, u64)> {
        self.by_site.iter().map(|(&site, &millis)| (site, Share::of(millis, self.total).0.into()))
    }

    pub fn in_mpi(&self, sites: &Sites) -> Option<Share> {
        let in_mpi = self.by_site.iter().filter(|(site, _)| sites.get(**site).in_mpi).map(|(_, millis)| millis);
        (self.total > 0).then(|| Share::of(in_mpi.sum(), self.total))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn samples_count_by_their_time_until_they_are_old_and_enough_others_remain() {
        let (mut sites, mut tally) = (Sites::default(), Tally::default());
        let [waiting, working] = [true, false].map(|in_mpi| sites.id_of(Site { in_mpi, call: None, frame: None }));
        (0..100).for_each(|_| tally.add(Instant::from_secs(1), waiting, 48));
        (0..100).for_each(|_| tally.add(Instant::from_secs(9), working, 16));
        let after = [30, 35, 200, 250].map(|second| {
            tally.forget_old(Instant::from_secs(second));
            tally.in_mpi(&sites).map(Share::as_percent)
        });
        assert_eq!(after, [Some(75), Some(0), Some(0), None]);
    }
}
