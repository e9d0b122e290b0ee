//! News that many nodes have at once, of which the launcher needs only the first. Leaving out the
//! rest keeps its work from growing with the size of the job.

use std::collections::HashMap;
use std::mem::replace;
use std::time::Duration;

use rankrun_protocol::Instant;
use rankrun_protocol::message::{Milestone, Up};
use rankrun_protocol::report::FailureClass;

/// Nodes come to a [`Milestone::LongWait`] at about one time, and may do so again later.
const SAME_WAIT: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Dedup {
    failures: HashMap<FailureClass, u32>,
    stranded: bool,
    initialized: bool,
    fabric_found: bool,
    second_program: bool,
    programs_left: u32,
    long_wait: Option<Instant>,
    reading_crash: Option<Instant>,
}

impl Dedup {
    pub fn is_news(&mut self, now: Instant, message: &Up) -> bool {
        match message {
            Up::Failed(failure) => {
                let count = self.failures.entry(failure.kind.class()).or_default();
                *count = count.saturating_add(1);
                *count <= FailureClass::DETAILED
            }
            Up::FabricFound => !replace(&mut self.fabric_found, true),
            Up::Stranded { .. } => !replace(&mut self.stranded, true),
            Up::Reached(Milestone::Initialized) => !replace(&mut self.initialized, true),
            Up::Reached(Milestone::SecondProgram) => !replace(&mut self.second_program, true),
            Up::ProgramLeft { .. } => {
                self.programs_left = self.programs_left.saturating_add(1);
                self.programs_left <= FailureClass::DETAILED
            }
            Up::Reached(Milestone::LongWait) => is_first_for_a_while(&mut self.long_wait, now),
            Up::Reached(Milestone::ReadingCrash) => is_first_for_a_while(&mut self.reading_crash, now),
            _ => true,
        }
    }
}

fn is_first_for_a_while(last: &mut Option<Instant>, now: Instant) -> bool {
    last.take_if(|then| now >= *then + SAME_WAIT);
    let is_first = last.is_none();
    last.get_or_insert(now);
    is_first
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_wait_is_news_again_after_a_while_and_initializing_never() {
        for (milestone, expected) in
            [(Milestone::LongWait, [true, false, true, false]), (Milestone::Initialized, [true, false, false, false])]
        {
            let mut dedup = Dedup::default();
            let times = [0, 900, 1000, 1900].map(Duration::from_millis);
            assert_eq!(times.map(|now| dedup.is_news(Instant::at(now), &Up::Reached(milestone))), expected);
        }
    }
}
