//! Judges from samples who holds a running job up.
//!
//! Ranks that wait do so inside MPI. So a rank that spends clearly less time there than most is the one they wait for.

use rankrun_protocol::top::{Notable, Overview, Row, Share, Site};

/// Ranks whose shares of time in MPI differ by less than this many points are alike.
const LEAST_GAP: u8 = 10;
/// With fewer samples of each rank, a job is not called balanced.
const ENOUGH_SAMPLES: u32 = 30;
/// With this many samples of all ranks together, their mean is worth stating however few each has.
const ENOUGH_IN_ALL: u64 = 400;
/// How often chance alone may make a rank of a balanced job stand out, at most.
const FALSE_ALARMS: f64 = 0.0005;
/// From this percentage of time in MPI on, communication is what a balanced job is slow for.
const MOSTLY: u8 = 50;
const ALWAYS: u8 = 99;

#[derive(Debug, PartialEq)]
pub enum Slowness<'a> {
    /// No node has answered with any rank.
    Starting,
    TooFewSamples,
    /// No rank can be sampled.
    Hidden,
    Stopped(Few<'a>),
    /// `waiting` is the other ranks' time in MPI.
    HeldUp {
        by: Few<'a>,
        waiting: Share,
    },
    /// Most ranks are busy, and these wait.
    Underworked(Few<'a>),
    AllWaiting,
    Communicating,
    Balanced,
    /// The ranks differ, but by no more than chance explains.
    NoneStandsOut,
    OutsideMpi,
}

/// Some ranks, of which only the first few are known one by one. There is at least one.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Few<'a> {
    pub rows: &'a [Row],
    pub count: u64,
}

impl<'a> Few<'a> {
    pub fn all(overview: &'a Overview, notable: Notable) -> Option<Self> {
        Self::first(overview.extremes(notable), overview.notable.get(&notable)?.count)
    }

    fn first(rows: &'a [Row], count: u64) -> Option<Self> {
        let rows = rows.get(..count as usize).unwrap_or(rows);
        (!rows.is_empty()).then_some(Self { rows, count })
    }
}

impl<'a> Slowness<'a> {
    pub fn of(overview: &'a Overview) -> Self {
        if let Some(stopped) = Few::all(overview, Notable::Stopped) {
            return Self::Stopped(stopped);
        }
        let (Some(&least), Some(&most)) = (overview.histogram.keys().next(), overview.histogram.keys().last()) else {
            return match overview.ranks {
                0 => Self::Starting,
                _ if overview.notable.contains_key(&Notable::Hidden) => Self::Hidden,
                _ => Self::TooFewSamples,
            };
        };
        let (typical, ranks) = (median(overview), overview.sampled());
        let count = |is_counted: &dyn Fn(u8) -> bool| {
            overview.histogram.iter().filter(|(percent, _)| is_counted(**percent)).map(|(_, count)| count).sum()
        };
        let stands_out = |few: &Few<'_>, percent: u8, others: Share| {
            percent.abs_diff(typical) >= LEAST_GAP && is_no_chance(percent, others, few.rows[0].samples, ranks)
        };
        // Ranks that are within a third of the gap from the extreme one are named with it.
        let (busy, idle) = (least + (typical - least) / 3, most - (most - typical) / 3);
        let holders = Few::first(overview.extremes(Notable::LeastInMpi), count(&|percent| percent <= busy));
        let waiters = Few::first(overview.extremes(Notable::MostInMpi), count(&|percent| percent >= idle));
        let (waiting, working) = (mean(overview.histogram.range(busy + 1..)), mean(overview.histogram.range(..idle)));
        let fewest = overview.fewest_samples.unwrap_or(0);
        if let Some(by) = holders.filter(|holders| stands_out(holders, least, waiting)) {
            Self::HeldUp { by, waiting }
        } else if fewest < ENOUGH_SAMPLES && u64::from(fewest) * ranks < ENOUGH_IN_ALL {
            Self::TooFewSamples
        } else if least >= ALWAYS {
            Self::AllWaiting
        } else if least >= MOSTLY {
            Self::Communicating
        } else if let Some(waiters) = waiters.filter(|waiters| stands_out(waiters, most, working)) {
            Self::Underworked(waiters)
        } else if most == 0 {
            Self::OutsideMpi
        } else if most - least < 2 * LEAST_GAP && fewest >= ENOUGH_SAMPLES {
            Self::Balanced
        } else {
            Self::NoneStandsOut
        }
    }

    /// The ranks that the others wait for.
    pub fn culprits(&self) -> &'a [Row] {
        match self {
            Self::Stopped(few) | Self::HeldUp { by: few, .. } => few.rows,
            _ => &[],
        }
    }
}

/// The mean share of time in MPI.
pub fn in_mpi(overview: &Overview) -> Option<Share> {
    (overview.sampled() > 0).then(|| mean(overview.histogram.iter()))
}

pub fn hottest(overview: &Overview, in_mpi: bool) -> Option<&Site> {
    overview.sites.iter().map(|(site, _)| site).find(|site| site.in_mpi == in_mpi)
}

fn mean<'a>(histogram: impl Iterator<Item = (&'a u8, &'a u64)>) -> Share {
    let (mut sum, mut ranks) = (0, 0);
    for (&percent, &count) in histogram {
        sum += u64::from(percent) * count;
        ranks += count;
    }
    Share::of(sum, 100 * ranks)
}

/// Of two middle ranks, this takes the one that waits more.
fn median(overview: &Overview) -> u8 {
    let mut below = 0;
    let is_middle = |(_, count): &(&u8, &u64)| {
        below += **count;
        below > overview.sampled() / 2
    };
    overview.histogram.iter().find(is_middle).map_or(0, |(&percent, _)| percent)
}

/// Whether a rank's percentage is further from the others' mean than that of the unluckiest of so many equal ranks.
///
/// This is a likelihood-ratio test. The normal approximation would need several times the samples near 0% and 100%,
/// and a host with a hundred ranks gives each only a few.
fn is_no_chance(percent: u8, others: Share, samples: u32, ranks: u64) -> bool {
    let (own, others, samples, ranks) =
        (f64::from(percent) / 100.0, others.as_fraction(), f64::from(samples), ranks as f64);
    let common = (own + (ranks - 1.0) * others) / ranks;
    let evidence = samples * (divergence(own, common) + (ranks - 1.0) * divergence(others, common));
    evidence > (ranks / FALSE_ALARMS).ln()
}

/// The Kullback-Leibler divergence of a share that was seen from the one that was expected.
fn divergence(seen: f64, expected: f64) -> f64 {
    let term = |seen: f64, expected: f64| if seen > 0.0 { seen * (seen / expected).ln() } else { 0.0 };
    term(seen, expected) + term(1.0 - seen, 1.0 - expected)
}

#[cfg(test)]
mod tests {
    use rankrun_pmi::{NodeId, Process, Rank, WorldId};
    use rankrun_protocol::top::View;

    use super::*;

    fn overview(percents: &[u8], samples: u32) -> Overview {
        let row = |(rank, &percent)| Row {
            in_mpi: Some(Share::percent(percent)),
            samples,
            ..Row::new(Process { world: WorldId(0), rank: Rank(rank) }, NodeId(0), rank)
        };
        Overview::of_node(&View::default(), (0..).zip(percents).map(row).collect(), Vec::new())
    }

    fn verdict(percents: &[u8], samples: u32) -> String {
        let ranks = |few: Few<'_>| few.rows.iter().map(|row| row.process.rank.0).collect::<Vec<_>>();
        match Slowness::of(&overview(percents, samples)) {
            Slowness::HeldUp { by, waiting } => format!("{:?} hold up {}%", ranks(by), waiting.as_percent()),
            Slowness::Underworked(few) => format!("{:?} underworked", ranks(few)),
            other => format!("{other:?}"),
        }
    }

    #[test]
    fn the_rank_that_waits_least_is_named_only_when_the_gap_is_real() {
        for (percents, samples, expected) in [
            (&[83, 82, 1, 84][..], 300, "[2] hold up 83%"),
            (&[83, 83, 0, 83], 12, "[2] hold up 83%"),
            (&[2, 60], 300, "[0] hold up 60%"),
            (&[5, 0, 70, 72], 300, "[1, 0] hold up 71%"),
            (&[3, 2, 90, 4], 300, "[2] underworked"),
            (&[20, 22, 18, 21], 300, "Balanced"),
            (&[20, 45, 40, 42], 10, "TooFewSamples"),
            (&[20, 45, 40, 42], 40, "NoneStandsOut"),
            (&[80, 82, 79], 300, "Communicating"),
            (&[100, 100], 300, "AllWaiting"),
            (&[0, 0], 300, "OutsideMpi"),
            (&[], 0, "Starting"),
        ] {
            assert_eq!(verdict(percents, samples), expected, "{percents:?}");
        }
    }

    #[test]
    fn a_few_samples_of_each_of_many_ranks_are_enough() {
        let mut percents: Vec<_> = (0..128).map(|rank| [70, 80, 90, 100][rank % 4]).collect();
        assert_eq!(verdict(&percents, 10), "Communicating");
        percents[5] = 0;
        assert_eq!(verdict(&percents, 10), "[5] hold up 85%");
        assert_eq!(verdict(&[10; 128], 10), "NoneStandsOut");
    }

    #[test]
    fn chance_alone_blames_no_rank_of_a_balanced_job() {
        let mut random = fastrand::Rng::with_seed(1);
        for (ranks, samples, jobs) in [(2, 20, 100), (4, 300, 100), (64, 10, 100), (128, 5, 100), (50_000, 10, 2)] {
            for job in 0..jobs {
                let truth = [85, 50, 20, 96][job % 4];
                let mut draw = || ((0..samples).filter(|_| random.u8(..100) < truth).count() * 100 / samples) as u8;
                let percents: Vec<_> = (0..ranks).map(|_| draw()).collect();
                let verdict = verdict(&percents, samples as u32);
                assert!(!verdict.contains('['), "{ranks} ranks, {samples} samples, {truth}%: {verdict}");
            }
        }
    }
}
