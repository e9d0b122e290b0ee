//! What `/proc` says about processes.

use std::collections::{HashMap, VecDeque};
use std::fs;
use std::path::Path;
use std::time::Duration;

use nix::unistd::{Pid, SysconfVar, sysconf};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stat {
    pub pid: Pid,
    pub state: char,
    pub parent: Pid,
    pub session: Pid,
    threads: u64,
    cpu_ticks: u64,
    resident_pages: u64,
}

impl Stat {
    pub fn of(pid: Pid) -> Option<Self> {
        Self::parse(pid, &fs::read(format!("/proc/{pid}/stat")).ok()?)
    }

    /// A process whose first thread has left shows as a zombie while the others run.
    pub fn is_alive(&self) -> bool {
        !matches!(self.state, 'Z' | 'X') || self.threads > 1
    }

    pub fn cpu(&self) -> Duration {
        Duration::from_millis(self.cpu_ticks.saturating_mul(1000) / constant(SysconfVar::CLK_TCK))
    }

    pub fn resident_bytes(&self) -> u64 {
        self.resident_pages.saturating_mul(constant(SysconfVar::PAGE_SIZE))
    }

    fn parse(pid: Pid, line: &[u8]) -> Option<Self> {
        // The name before it may hold any bytes, brackets and spaces included.
        let after_name = str::from_utf8(&line[memchr::memrchr(b')', line)? + 1..]).ok()?;
        let fields: Vec<_> = after_name.split_whitespace().collect();
        let number = |index: usize| fields.get(index)?.parse::<u64>().ok();
        Some(Self {
            pid,
            state: fields.first()?.chars().next()?,
            parent: Pid::from_raw(number(1)? as i32),
            session: Pid::from_raw(number(3)? as i32),
            cpu_ticks: number(11)?.checked_add(number(12)?)?,
            threads: number(17)?,
            resident_pages: number(21)?,
        })
    }
}

pub fn all_processes() -> Vec<Stat> {
    numbers_in("/proc").into_iter().map(Pid::from_raw).filter_map(Stat::of).collect()
}

/// Everything below this process, parents first, leaving out the `spared` and what is below them.
pub fn descendants(spared: &[Pid]) -> Vec<Stat> {
    let mut children: HashMap<Pid, Vec<Stat>> = HashMap::new();
    for stat in all_processes().into_iter().filter(|stat| !spared.contains(&stat.pid)) {
        children.entry(stat.parent).or_default().push(stat);
    }
    let mut found = children.remove(&Pid::this()).unwrap_or_default();
    let mut next = 0;
    while let Some(stat) = found.get(next) {
        found.extend(children.remove(&stat.pid).unwrap_or_default());
        next += 1;
    }
    found
}

/// The topmost of `root` and its descendants that `is_wanted`.
pub fn find_in_family(root: Pid, is_wanted: impl Fn(Pid) -> bool) -> Option<Pid> {
    let mut family = VecDeque::from([root]);
    while let Some(pid) = family.pop_front() {
        if is_wanted(pid) {
            return Some(pid);
        }
        family.extend(children(pid));
    }
    None
}

pub fn children(pid: Pid) -> Vec<Pid> {
    let of_thread = |thread| fs::read_to_string(format!("/proc/{pid}/task/{thread}/children")).unwrap_or_default();
    let lists: String = numbers_in(&format!("/proc/{pid}/task")).into_iter().map(of_thread).collect();
    lists.split_whitespace().filter_map(|child| child.parse().ok()).map(Pid::from_raw).collect()
}

/// Whether `pid` has a descriptor that `/proc` shows as `target`, such as `pipe:[4711]`.
pub fn holds(pid: Pid, target: &Path) -> bool {
    let Ok(descriptors) = fs::read_dir(format!("/proc/{pid}/fd")) else { return false };
    descriptors.flatten().any(|entry| fs::read_link(entry.path()).is_ok_and(|link| link == target))
}

/// The entries of a directory whose names are numbers.
pub fn numbers_in(directory: &str) -> Vec<i32> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect()
}

fn constant(name: SysconfVar) -> u64 {
    sysconf(name).ok().flatten().map_or(1, |value| value.max(1) as u64)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_cannot_pose_as_fields() {
        let line = b"7 (a) Z 9 \xff) S 1 2 3 0 -1 0 0 0 0 0 40 2 0 0 20 0 1 0 5 4096 11 0";
        let stat = Stat::parse(Pid::from_raw(7), line).unwrap();
        assert_eq!((stat.state, stat.parent.as_raw(), stat.session.as_raw()), ('S', 1, 3));
        assert_eq!((stat.cpu_ticks, stat.resident_pages), (42, 11));
    }

    #[test]
    fn fuzz_stat() {
        rankrun_fuzz::run(["7 (a b) S 1 2 3 0 -1 0 0 0 0 0 40 2 0 0 20 0 1 0 5 4096 11 0"], |input| {
            Stat::parse(Pid::from_raw(7), input.bytes).map(|stat| (stat.state, stat.cpu(), stat.resident_bytes()))
        });
    }
}
