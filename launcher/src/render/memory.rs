//! Sentences about the ranks' memory.

use rankrun_protocol::memory::{Limit, Peaks};
use rankrun_protocol::report::Failure;

use super::words::{named, size};
use crate::analysis::memory::{Band, Spread};

/// `Peak memory: 1.1 GB for most ranks, 3.9 GB for rank 17.` It is `None` if no rank ran.
pub fn peak_sentence(peaks: &Peaks) -> Option<String> {
    let Spread { ordinary, outliers } = Spread::of(peaks)?;
    let who = match &outliers {
        None if ordinary.ranks.len() == 1 => named(&ordinary.ranks),
        None => "each rank".to_owned(),
        Some(outliers) if ordinary.ranks.len() > 2 * outliers.ranks.len() => "most ranks".to_owned(),
        Some(_) => named(&ordinary.ranks),
    };
    let outliers = outliers.map(|band| format!(", {} for {}", sizes(&band), named(&band.ranks)));
    Some(format!("Peak memory: {} for {who}{}.", sizes(&ordinary), outliers.unwrap_or_default()))
}

/// Sizes that are within a tenth of each other are told as the largest.
fn sizes(&Band { smallest, largest, .. }: &Band) -> String {
    if largest - smallest <= largest / 10 || size(smallest) == size(largest) {
        size(largest)
    } else {
        format!("{} to {}", size(smallest), size(largest))
    }
}

/// How large a rank was that died of SIGKILL, and how much it could have had.
pub fn of_killed(failure: &Failure, host: &str) -> Option<String> {
    if failure.signal() != Some(libc::SIGKILL) || failure.peak_memory == 0 {
        return None;
    }
    let limit = match failure.host.memory_limit {
        Some(Limit::ControlGroup(bytes)) => format!("; its control group on {host} is limited to {}", size(bytes)),
        Some(Limit::Host(bytes)) => format!("; {host} has {}, and sets no lower limit", size(bytes)),
        None => String::new(),
    };
    Some(format!("its peak memory: {}{limit}", size(failure.peak_memory)))
}

#[cfg(test)]
mod tests {
    use rankrun_protocol::report::Stage;

    use super::*;
    use crate::render::samples::{death, peaks, signal};

    #[test]
    fn only_ranks_that_are_far_larger_stand_out() {
        let cases: [&[(&str, u64)]; 7] = [
            &[("0-16,18-63", 1126), ("17", 3994)],
            &[("0-31", 1000), ("32-63", 1040)],
            &[("0-31", 1000), ("32-63", 1400)],
            &[("0", 100), ("1", 300)],
            &[("0-8", 10), ("9", 20)],
            &[("0-59", 100), ("60-61", 400), ("62", 800)],
            &[("0", 50)],
        ];
        insta::assert_snapshot!(cases.map(|case| peak_sentence(&peaks(case)).unwrap()).join("\n"), @r"
        Peak memory: 1.1 GB for most ranks, 3.9 GB for rank 17.
        Peak memory: 1.0 GB for each rank.
        Peak memory: 1000 MB to 1.4 GB for each rank.
        Peak memory: 100 MB for rank 0, 300 MB for rank 1.
        Peak memory: 10 MB to 20 MB for each rank.
        Peak memory: 100 MB for most ranks, 400 MB to 800 MB for ranks 60-62.
        Peak memory: 50 MB for rank 0.
        ");
        assert_eq!(peak_sentence(&Peaks::default()), None);
    }

    #[test]
    fn only_sigkill_brings_up_memory() {
        let line = |number| {
            let mut failure = Failure { peak_memory: 3994 << 20, ..death(signal(number), Stage::Initialized, "") };
            failure.host.memory_limit = Some(Limit::ControlGroup(4 << 30));
            of_killed(&failure, "node2")
        };
        let expected = "its peak memory: 3.9 GB; its control group on node2 is limited to 4.0 GB";
        assert_eq!(line(libc::SIGKILL).unwrap(), expected);
        assert_eq!(line(libc::SIGSEGV), None);
    }
}
