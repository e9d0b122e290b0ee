//! A job's use of memory: its course over time in a bounded space, and which ranks stand out.

use std::time::Duration;

use rankrun_protocol::Ranks;
use rankrun_protocol::memory::{Peaks, Reading};

const MOST_POINTS: usize = 240;
const FIRST_STEP: Duration = Duration::from_millis(500);
/// A rank stands out if it is larger than the median rank both by half and by this much.
const NOTABLE_EXCESS: u64 = 16 << 20;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Usage {
    pub peaks: Peaks,
    pub timeline: Timeline,
}

/// Keeps one reading for each step of time, the one with the largest rank. The step doubles whenever room runs out.
#[derive(Clone, Debug, PartialEq)]
pub struct Timeline {
    step: Duration,
    points: Vec<(Duration, Reading)>,
}

impl Default for Timeline {
    fn default() -> Self {
        Self { step: FIRST_STEP, points: Vec::new() }
    }
}

impl Timeline {
    pub fn step(&self) -> Duration {
        self.step
    }

    /// Each reading, with the time since the launcher started.
    pub fn points(&self) -> &[(Duration, Reading)] {
        &self.points
    }

    pub fn push(&mut self, time: Duration, reading: Reading) {
        self.points.push((time, reading));
        self.thin_out();
        while self.points.len() > MOST_POINTS {
            self.step *= 2;
            self.thin_out();
        }
    }

    fn thin_out(&mut self) {
        let step = self.step.as_nanos();
        self.points.dedup_by(|later, kept| {
            let is_same_step = later.0.as_nanos() / step == kept.0.as_nanos() / step;
            if is_same_step && later.1.largest >= kept.1.largest {
                *kept = *later;
            }
            is_same_step
        });
    }
}

/// The peaks of the ordinary ranks, and of those that are far larger.
#[derive(Debug, PartialEq)]
pub struct Spread {
    pub ordinary: Band,
    pub outliers: Option<Band>,
}

#[derive(Debug, PartialEq)]
pub struct Band {
    pub ranks: Ranks,
    pub smallest: u64,
    pub largest: u64,
}

impl Spread {
    pub fn of(peaks: &Peaks) -> Option<Self> {
        let median = median(peaks)?;
        let bound = median.saturating_add((median / 2).max(NOTABLE_EXCESS));
        let (ordinary, outliers): (Vec<_>, Vec<_>) = peaks.iter().partition(|(bytes, _)| *bytes <= bound);
        Some(Self { ordinary: Band::of(&ordinary)?, outliers: Band::of(&outliers) })
    }
}

impl Band {
    fn of(peaks: &[(u64, &Ranks)]) -> Option<Self> {
        let ranks = Ranks::union(peaks.iter().map(|(_, ranks)| *ranks));
        Some(Self { ranks, smallest: peaks.first()?.0, largest: peaks.last()?.0 })
    }
}

/// Of two middle ranks this takes the smaller, so that the larger of two ranks can stand out.
fn median(peaks: &Peaks) -> Option<u64> {
    let count: usize = peaks.iter().map(|(_, ranks)| ranks.len()).sum();
    let mut passed = 0;
    for (bytes, ranks) in peaks.iter() {
        passed += ranks.len();
        if passed * 2 >= count {
            return Some(bytes);
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_week_fits_and_keeps_its_one_spike() {
        let mut timeline = Timeline::default();
        for half_minute in 0..7 * 24 * 120 {
            let largest = if half_minute == 777 { 900 } else { 100 };
            timeline.push(Duration::from_secs(half_minute * 30), Reading { ranks: 1, largest, ..Reading::default() });
        }
        let points = timeline.points();
        assert!((MOST_POINTS / 2..=MOST_POINTS).contains(&points.len()));
        assert!(points.iter().any(|(time, reading)| time.as_secs() == 777 * 30 && reading.largest == 900));
        assert_eq!(points.last().unwrap().0.as_secs(), 7 * 24 * 3600 - 30);
    }
}
