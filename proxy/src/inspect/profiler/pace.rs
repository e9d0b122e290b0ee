//! When to sample, so that watching stays cheap on a host of any size and in a job of any size.
//!
//! Ranks that work in step all lose whatever time one of them loses. So the budget is a share of one CPU, however many
//! the host has, and all hosts take their samples at the same moments of the time of day. Within each period that
//! moment is random, or a program whose steps take about a period would always be seen in the same place.

use std::time::Duration;

/// The period at level 0. Each level doubles it.
const SHORTEST_PERIOD_MS: u64 = 16;
const HIGHEST_LEVEL: u32 = 7;
/// Samples are read once a second, or at most once in four periods.
const LEAST_READING_LEVEL: u32 = 6;
const LEVELS_PER_READING: u32 = 2;
const BUDGET: f64 = 0.008;
/// What a sample is taken to cost until that has been measured.
const GUESSED_COST: Duration = Duration::from_micros(200);

/// Times here are those since 1970.
pub struct Pace {
    level: u32,
    /// The share of a CPU that sampling would have taken at level 0, by the measurement before this one.
    previous_load: f64,
}

impl Pace {
    pub fn new(ranks: usize) -> Self {
        let load = GUESSED_COST.as_secs_f64() * ranks as f64 * 1000.0 / SHORTEST_PERIOD_MS as f64;
        Self { level: level_for(load), previous_load: load }
    }

    /// The slowest pace whose period is no longer than this.
    pub fn with_period(period: Duration) -> Self {
        let periods = (period.as_millis() as u64 / SHORTEST_PERIOD_MS).max(1);
        Self { level: periods.ilog2().min(HIGHEST_LEVEL), previous_load: 0.0 }
    }

    pub fn period(&self) -> Duration {
        Duration::from_millis(SHORTEST_PERIOD_MS << self.level)
    }

    /// Takes what watching has cost over some time. A single high cost, as of reading symbols, changes nothing.
    pub fn handle_cost(&mut self, cost: Duration, over: Duration) {
        let load = cost.as_secs_f64() / over.as_secs_f64().max(0.001) * f64::from(1 << self.level);
        let earlier = std::mem::replace(&mut self.previous_load, load);
        self.level = self.level.clamp(level_for(load.min(earlier)), level_for(load.max(earlier)));
    }

    /// The moment of the first period after the one that holds `time`.
    pub fn next_sample(&self, time: Duration) -> Duration {
        let random = |slot: u64, level: u32| fastrand::Rng::with_seed(slot << 4 | u64::from(level)).u64(..);
        let mut slot = time.as_millis() as u64 / (SHORTEST_PERIOD_MS << self.level) + 1;
        // Choosing one half of the period again and again makes a slow host's moments a subset of a fast host's.
        for level in (1..=self.level).rev() {
            slot = 2 * slot + random(slot, level) % 2;
        }
        Duration::from_millis(slot * SHORTEST_PERIOD_MS + random(slot, 0) % SHORTEST_PERIOD_MS)
    }

    pub fn next_reading(&self, time: Duration) -> Duration {
        let interval = SHORTEST_PERIOD_MS << (self.level + LEVELS_PER_READING).max(LEAST_READING_LEVEL);
        Duration::from_millis((time.as_millis() as u64 / interval + 1) * interval)
    }
}

fn level_for(load: f64) -> u32 {
    (0..HIGHEST_LEVEL).find(|level| load / f64::from(1 << level) <= BUDGET).unwrap_or(HIGHEST_LEVEL)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn moments(level: u32) -> Vec<Duration> {
        let pace = Pace { level, previous_load: 0.0 };
        let first = pace.next_sample(Duration::from_secs(1 << 30));
        let all = std::iter::successors(Some(first), |&time| Some(pace.next_sample(time)));
        all.take_while(|time| time.as_secs() < (1 << 30) + 64).collect()
    }

    #[test]
    fn a_slow_host_samples_only_when_a_fast_one_does() {
        let (fast, slow) = (moments(1), moments(4));
        assert_eq!((fast.len(), slow.len()), (1999, 249));
        assert!(slow.iter().all(|moment| fast.contains(moment)));
    }

    #[test]
    fn a_program_in_step_with_the_period_is_seen_everywhere() {
        let moments = moments(1);
        let in_first_quarter = moments.iter().filter(|time| time.as_millis() % 32 < 8).count();
        assert!(in_first_quarter.abs_diff(moments.len() / 4) < moments.len() / 30, "{in_first_quarter}");
    }

    #[test]
    fn the_rate_follows_a_lasting_cost_and_ignores_a_single_one() {
        let mut pace = Pace { level: 0, previous_load: 0.0 };
        let mut period_after = |micros_a_round: u64| {
            pace.handle_cost(Duration::from_micros(micros_a_round), pace.period());
            pace.period().as_millis()
        };
        assert_eq!([100, 9000, 100, 1000, 1000, 100, 100].map(&mut period_after), [16, 16, 16, 16, 128, 128, 16]);
    }
}
