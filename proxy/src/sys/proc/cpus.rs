//! How busy the host's CPUs are, and how long threads wait for one.

use std::collections::BTreeMap;
use std::fs;
use std::time::Duration;

use nix::unistd::Pid;

/// What the scheduler has counted for a thread since it began.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Scheduled {
    pub running: Duration,
    /// It was ready to run, and another thread had the CPU.
    pub queued: Duration,
}

impl Scheduled {
    pub fn of(thread: Pid) -> Option<Self> {
        let text = fs::read_to_string(super::path(thread, "schedstat")).ok()?;
        let mut times = text.split(' ').map(|word| word.parse().ok().map(Duration::from_nanos));
        Some(Self { running: times.next()??, queued: times.next()?? })
    }
}

/// A CPU's clock ticks since the host started.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CpuTicks {
    pub idle: u64,
    pub all: u64,
}

impl CpuTicks {
    /// By the CPU's number.
    pub fn all() -> BTreeMap<u32, Self> {
        fs::read_to_string("/proc/stat").unwrap_or_default().lines().filter_map(Self::parse).collect()
    }

    fn parse(line: &str) -> Option<(u32, Self)> {
        let (cpu, ticks) = line.strip_prefix("cpu")?.split_once(' ')?;
        // The fields after the eighth count guests' time, which the first two include.
        let ticks: Vec<u64> = ticks.split(' ').take(8).map_while(|word| word.parse().ok()).collect();
        let [_, _, _, idle, waiting_for_disk, ..] = ticks[..] else { return None };
        let all = ticks.iter().try_fold(0u64, |sum, &ticks| sum.checked_add(ticks))?;
        Some((cpu.parse().ok()?, Self { idle: idle + waiting_for_disk, all }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_lines_of_single_cpus_count() {
        assert_eq!(CpuTicks::parse("cpu12 1 2 3 40 5 6 7 8 100 100"), Some((12, CpuTicks { idle: 45, all: 72 })));
        assert_eq!(CpuTicks::parse("cpu  1 2 3 40 5 6 7 8 0 0"), None);
    }

    #[test]
    fn fuzz_cpu_ticks() {
        rankrun_fuzz::run(["cpu12 1 2 3 40 5 6 7 8 0 0"], |input| CpuTicks::parse(&input.text()));
    }
}
