//! What `/proc` says of a watched rank's memory and threads, and what follows from that over time.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use nix::sched::{CpuSet, sched_getaffinity};
use rankrun_pmi::{NodeId, Process};
use rankrun_protocol::top::{Cpu, Cpus, Crowding, Share, WINDOW};
use rankrun_protocol::{Instant, Pid};

use crate::sys::proc::{self, CpuTicks, Scheduled, Stat};

const MOST_THREADS: usize = 1024;
/// A thread is busy if it runs, or would like to, for this share of the time.
const BUSY: Share = Share::percent(60);
const ASLEEP: Share = Share::percent(5);
const IDLE_CPU: Share = Share::percent(75);
/// Memory keeps growing if it has grown in each quarter of at least this time, and by this much in all.
const SHORTEST_GROWTH: Duration = Duration::from_secs(4);
const LEAST_GROWTH: u64 = 4 << 20;

#[derive(Default)]
pub struct Usage {
    /// The letter that `ps` shows.
    pub state: char,
    pub threads: BTreeMap<Pid, Thread>,
    /// Resident bytes, oldest first.
    memory: VecDeque<(Instant, u64)>,
}

/// Its shares are those between the last two readings.
#[derive(Default)]
pub struct Thread {
    counted: Scheduled,
    pub running: Share,
    pub queued: Share,
    /// Known for the main thread and the busy ones.
    cpus: Cpus,
}

impl Thread {
    fn demand(&self) -> Share {
        Share(self.running.0.saturating_add(self.queued.0))
    }
}

impl Usage {
    pub fn read(&mut self, pid: Pid, now: Instant) {
        let Some(stat) = Stat::of(pid) else { return };
        let elapsed = self.memory.back().map(|&(then, _)| now - then);
        self.state = stat.state;
        self.memory.push_back((now, stat.resident_bytes()));
        self.memory.retain(|&(then, _)| now - then <= WINDOW);
        let earlier = std::mem::take(&mut self.threads);
        for id in proc::threads(pid).into_iter().take(MOST_THREADS) {
            let mut thread = Thread { counted: Scheduled::of(id).unwrap_or_default(), ..Thread::default() };
            if let (Some(before), Some(elapsed)) = (earlier.get(&id), elapsed) {
                let share = |time: Duration| Share::of(time.as_micros() as u64, elapsed.as_micros() as u64);
                thread.running = share(thread.counted.running.saturating_sub(before.counted.running)).min(Share::ALL);
                thread.queued = share(thread.counted.queued.saturating_sub(before.counted.queued)).min(Share::ALL);
            }
            if id == pid || thread.demand() >= BUSY {
                thread.cpus = allowed_cpus(id);
            }
            self.threads.insert(id, thread);
        }
    }

    /// The thread that stands for the rank. That is the main one, unless it sleeps while another works.
    pub fn thread_to_sample(&self, pid: Pid) -> Pid {
        if self.threads.get(&pid).is_some_and(|main| main.demand() >= ASLEEP) {
            return pid;
        }
        self.threads.iter().find(|(_, thread)| thread.demand() >= BUSY).map_or(pid, |(&id, _)| id)
    }

    pub fn cpus(&self) -> Cpus {
        let mut cpus = Cpus::new();
        self.threads.values().for_each(|thread| cpus.merge(&thread.cpus));
        cpus
    }

    pub fn resident_bytes(&self) -> u64 {
        self.memory.back().map_or(0, |&(_, bytes)| bytes)
    }

    /// In bytes a second. One large allocation is no growth, and neither is memory that comes and goes.
    pub fn growth(&self) -> Option<u64> {
        let (span, count) = (self.memory.back()?.0 - self.memory.front()?.0, self.memory.len());
        let quarter = |index: usize| self.memory.range(index * count / 4..(index + 1) * count / 4);
        let lows: Vec<_> =
            (0..4).map(|index| quarter(index).copied().min_by_key(|&(_, bytes)| bytes)).collect::<Option<_>>()?;
        let rate = |pair: &[(Instant, u64)]| {
            let ((start, first), (end, last)) = (pair[0], pair[1]);
            (last.saturating_sub(first) as f64 / (end - start).as_secs_f64()) as u64
        };
        let mut rates: Vec<_> = lows.windows(2).map(rate).collect();
        rates.sort();
        // The median leaves out an allocation at the start, which would make a slow leak look fast.
        let (least, median) = (rates[0], rates[1]);
        (span >= SHORTEST_GROWTH && least > 0 && median.saturating_mul(span.as_secs()) >= LEAST_GROWTH)
            .then_some(median)
    }
}

/// Finds the CPUs that have had next to nothing to do.
#[derive(Default)]
pub struct IdleCpus {
    counted: BTreeMap<u32, CpuTicks>,
    pub cpus: Cpus,
}

impl IdleCpus {
    pub fn read(&mut self) {
        let earlier = std::mem::replace(&mut self.counted, CpuTicks::all());
        self.cpus = Cpus::new();
        for (&cpu, now) in &self.counted {
            if let Some(then) = earlier.get(&cpu)
                && Share::of(now.idle.saturating_sub(then.idle), now.all.saturating_sub(then.all)) >= IDLE_CPU
            {
                self.cpus.insert(Cpu(cpu));
            }
        }
    }
}

pub fn allowed_cpus(thread: Pid) -> Cpus {
    let Ok(mask) = sched_getaffinity(thread) else { return Cpus::new() };
    (0..CpuSet::count()).filter(|&cpu| mask.is_set(cpu) == Ok(true)).map(|cpu| Cpu(cpu as u32)).collect()
}

/// The worst case of more busy threads than CPUs that they may use.
pub fn crowding<'a>(node: NodeId, ranks: impl Iterator<Item = (Process, &'a Usage)>, idle: &Cpus) -> Option<Crowding> {
    let mut by_binding = BTreeMap::<&Cpus, Vec<Process>>::new();
    for (process, usage) in ranks {
        for thread in usage.threads.values().filter(|thread| thread.demand() >= BUSY && !thread.cpus.is_empty()) {
            by_binding.entry(&thread.cpus).or_default().push(process);
        }
    }
    let cases = by_binding.keys().rev().filter_map(|&cpus| {
        let within = by_binding.iter().filter(|(theirs, _)| theirs.is_subset(cpus));
        let threads: Vec<_> = within.flat_map(|(_, threads)| threads).copied().collect();
        (threads.len() > cpus.len()).then(|| Crowding {
            node,
            threads: threads.len() as u32,
            ranks: threads.into_iter().collect(),
            cpus: cpus.clone(),
            idle: idle.difference(cpus),
        })
    });
    cases.max_by_key(Crowding::severity)
}

#[cfg(test)]
mod tests {
    use rankrun_pmi::{Rank, WorldId};

    use super::*;

    /// Each rank's threads, as the CPUs that they may use and their demand in percent.
    fn crowded(ranks: &[&[(&str, u8)]]) -> Option<String> {
        let usage = |threads: &&[(&str, u8)]| {
            let thread = |&(cpus, demand): &(&str, u8)| Thread {
                cpus: cpus.parse().unwrap(),
                running: Share::percent(demand / 2),
                queued: Share::percent(demand / 2),
                ..Thread::default()
            };
            Usage { threads: (1..).map(Pid::from_raw).zip(threads.iter().map(thread)).collect(), ..Usage::default() }
        };
        let usages: Vec<_> = ranks.iter().map(usage).collect();
        let ranks = (0..).map(|rank| Process { world: WorldId(0), rank: Rank(rank) }).zip(&usages);
        let Crowding { ranks, threads, cpus, idle, .. } = crowding(NodeId(0), ranks, &"6-7".parse().unwrap())?;
        Some(format!("{threads} threads of {ranks} on {cpus}, idle {idle}"))
    }

    #[test]
    fn only_busy_threads_that_outnumber_their_cpus_are_crowded() {
        assert_eq!(crowded(&[&[("0", 100), ("0", 4)], &[("1", 100)]]), None);
        assert_eq!(crowded(&[&[("0-1", 100)], &[("0-1", 100)]]), None);
        assert_eq!(crowded(&[&[("0", 100)], &[("1", 100)], &[("0", 100)]]).unwrap(), "2 threads of 0,2 on 0, idle 6-7");
        assert_eq!(crowded(&[&[("0", 100)], &[("2", 100); 3]]).unwrap(), "3 threads of 1 on 2, idle 6-7");
        assert_eq!(
            crowded(&[&[("0", 90)], &[("1", 90)], &[("0-1", 90)]]).unwrap(),
            "3 threads of 0-2 on 0-1, idle 6-7"
        );
    }

    #[test]
    fn only_memory_that_goes_on_growing_counts() {
        let growth = |megabytes: &[u64]| {
            let memory = (0..).map(Instant::from_secs).zip(megabytes.iter().map(|size| size << 20)).collect();
            Usage { memory, ..Usage::default() }.growth().map(|bytes| bytes >> 20)
        };
        assert_eq!(growth(&[10, 15, 20, 25, 30, 35]), Some(5));
        assert_eq!(growth(&[10, 60, 20, 70, 30, 80, 40, 80]), Some(5));
        assert_eq!(growth(&[10, 312, 314, 316, 318, 320, 322, 324]), Some(2));
        assert_eq!(growth(&[10, 15, 20]), None);
        assert_eq!(growth(&[10, 10, 10, 500, 500, 500, 500, 500]), None);
        assert_eq!(growth(&[10, 60, 10, 60, 10, 60, 10, 60]), None);
    }
}
