//! Judges from samples who holds a running job up.
//!
//! Ranks that wait do so inside MPI. So a rank that spends clearly less time there than most is the one they wait for.

use rankrun_protocol::top::{Notable, Overview, Row, Share, Site};

/// Ranks whose shares of time in MPI differ by less than this many points are alike.
const LEAST_GAP: u8 = 10;
/// With fewer samples of a rank, only a gap that chance cannot explain is worth a word.
const ENOUGH_SAMPLES: u32 = 30;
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
        let stands_out = |few: &Few<'_>, percent| is_no_chance(percent, typical, few.rows[0].samples, ranks);
        // Ranks that are within a third of the gap from the extreme one are named with it.
        let (busy, idle) = (least + (typical - least) / 3, most - (most - typical) / 3);
        let holders = Few::first(overview.extremes(Notable::LeastInMpi), count(&|percent| percent <= busy));
        let waiters = Few::first(overview.extremes(Notable::MostInMpi), count(&|percent| percent >= idle));
        if let Some(by) = holders.filter(|holders| stands_out(holders, least)) {
            Self::HeldUp { by, waiting: mean(overview.histogram.range(busy + 1..)) }
        } else if overview.fewest_samples.is_some_and(|samples| samples < ENOUGH_SAMPLES) {
            Self::TooFewSamples
        } else if least >= ALWAYS {
            Self::AllWaiting
        } else if least >= MOSTLY {
            Self::Communicating
        } else if let Some(waiters) = waiters.filter(|waiters| stands_out(waiters, most)) {
            Self::Underworked(waiters)
        } else if most == 0 {
            Self::OutsideMpi
        } else if most - least < 2 * LEAST_GAP {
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

/// Whether a gap between two percentages is large, and more than the unluckiest of so many equal ranks would show.
fn is_no_chance(one: u8, other: u8, samples: u32, ranks: u64) -> bool {
    let middle = ((f64::from(one) + f64::from(other)) / 200.0).clamp(0.1, 0.9);
    let deviation = 100.0 * (middle * (1.0 - middle) / f64::from(samples.max(1))).sqrt();
    // The furthest of N normal values lies about sqrt(2 ln N) deviations out. The rest is the margin.
    let deviations = 3.0 + (2.0 * (ranks as f64).ln()).sqrt() / 1.5;
    one.abs_diff(other) >= LEAST_GAP && f64::from(one.abs_diff(other)) > deviations * deviation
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
            (&[83, 82, 1, 84], 12, "[2] hold up 83%"),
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
    fn chance_alone_blames_no_rank_of_a_balanced_job() {
        let mut random = fastrand::Rng::with_seed(1);
        for (ranks, samples, jobs) in [(2, 20, 100), (4, 300, 100), (64, 10, 100), (50_000, 30, 1)] {
            for job in 0..jobs {
                let truth = [50, 20, 80][job % 3];
                let mut draw = || ((0..samples).filter(|_| random.u8(..100) < truth).count() * 100 / samples) as u8;
                let percents: Vec<_> = (0..ranks).map(|_| draw()).collect();
                let verdict = verdict(&percents, samples as u32);
                assert!(!verdict.contains('['), "{ranks} ranks, {samples} samples, {truth}%: {verdict}");
            }
        }
    }
}
