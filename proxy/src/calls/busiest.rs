//! Says where a rank that holds the others up spends its time. The records know only about calls of MPI, so now and
//! then the stack of the node's busiest rank is sampled.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use rankrun_inrank::calls::Records;
use rankrun_protocol::Instant;
use rankrun_protocol::stack::Frame;
use rankrun_protocol::top::Site;

use crate::inspect::{Pace, on_our_clock};

/// The time between samples is about this share of the job's age, so a long job is disturbed ever less.
const SAMPLES_PER_AGE: u32 = 32;
const SHORTEST_PERIOD: Duration = Duration::from_millis(64);
/// A function is named only if it has this many samples, and this share of the time that they all stand for.
const LEAST_SAMPLES: u64 = 3;
const LEAST_SHARE: f64 = 0.33;

pub struct Schedule {
    began: Instant,
    pub next: Instant,
    /// The time that the latest sample stands for.
    pub period: Duration,
}

impl Schedule {
    pub fn new(now: Instant) -> Self {
        Self { began: now, next: now + SHORTEST_PERIOD, period: SHORTEST_PERIOD }
    }

    /// Whether a sample is due. If so, the next one is planned.
    pub fn take_due(&mut self, now: Instant) -> bool {
        if now < self.next {
            return false;
        }
        let pace = Pace::with_period(SHORTEST_PERIOD.max((now - self.began) / SAMPLES_PER_AGE));
        self.period = pace.period();
        self.next = on_our_clock(now, |time| pace.next_sample(time)) + Duration::from_millis(1);
        true
    }
}

/// A rank's nanoseconds outside MPI up to the moment `now` of the library's clock. `None` while it is in a call, and
/// before its first call or after its last.
pub fn time_at_work(records: &Records, now: u64) -> Option<u64> {
    let thread = records.timing.main_thread(records.threads.load(Relaxed) as usize)?;
    let began = thread.began.load(Relaxed);
    let is_at_work = began != 0 && thread.entered.load(Relaxed) == 0 && thread.has_finalized.load(Relaxed) == 0;
    is_at_work.then(|| now.saturating_sub(began).saturating_sub(thread.in_mpi.load(Relaxed)))
}

/// Where samples have found one rank outside MPI: for each place, their number and the milliseconds they stand for.
#[derive(Default)]
pub struct Places(BTreeMap<Frame, (u64, u64)>);

impl Places {
    pub fn add(&mut self, site: Site, period: Duration) {
        if let Site { in_mpi: false, frame: Some(frame), .. } = site {
            let (samples, millis) = self.0.entry(frame).or_default();
            (*samples, *millis) = (*samples + 1, *millis + period.as_millis() as u64);
        }
    }

    /// The function with the most time, at its line with the most. `None` if no function stands out.
    pub fn hottest(&self) -> Option<Frame> {
        let mut functions = BTreeMap::<_, Vec<_>>::new();
        for (frame, &(samples, millis)) in &self.0 {
            functions.entry((&frame.module, &frame.function)).or_default().push((frame, samples, millis));
        }
        let time_of = |lines: &Vec<(_, u64, u64)>| lines.iter().map(|&(.., millis)| millis).sum::<u64>();
        let total: u64 = functions.values().map(time_of).sum();
        let lines = functions.into_values().max_by_key(time_of)?;
        let samples: u64 = lines.iter().map(|&(_, samples, _)| samples).sum();
        let stands_out = samples >= LEAST_SAMPLES && time_of(&lines) as f64 >= LEAST_SHARE * total as f64;
        lines.into_iter().max_by_key(|&(.., millis)| millis).filter(|_| stands_out).map(|(frame, ..)| frame.clone())
    }
}

#[cfg(test)]
mod tests {
    use rankrun_protocol::stack::Source;

    use super::*;

    /// Each sample is a function, a line and the milliseconds that it stands for.
    fn hottest(samples: &[(&str, u32, u64)]) -> Option<(String, u32)> {
        let mut places = Places::default();
        for &(function, line, millis) in samples {
            let source = Some(Source { file: "mesh.c".into(), line });
            let frame = Some(Frame { function: Some(function.into()), source, ..Frame::default() });
            places.add(Site { in_mpi: function.starts_with("MPI"), call: None, frame }, Duration::from_millis(millis));
        }
        places.hottest().map(|frame| (frame.function.unwrap(), frame.source.unwrap().line))
    }

    #[test]
    fn the_many_early_samples_do_not_outweigh_the_long_rest_of_the_job() {
        let samples =
            [&[("read_mesh", 1, 64); 30][..], &[("refine", 7, 2048), ("refine", 8, 2048), ("refine", 8, 2048)]];
        assert_eq!(hottest(&samples.concat()), Some(("refine".into(), 8)));
    }

    #[test]
    fn nothing_is_named_on_thin_evidence() {
        assert_eq!(hottest(&[("refine", 7, 64); 2]), None);
        assert_eq!(hottest(&[("MPI_Wait", 7, 64); 9]), None);
        assert_eq!(hottest(&[("a", 1, 64), ("b", 2, 64), ("c", 3, 64), ("d", 4, 64)].repeat(5)), None);
    }
}
