//! What `/proc` says about processes.

use std::collections::{HashMap, VecDeque};
use std::fs;
use std::path::Path;
use std::time::Duration;

use nix::unistd::{Pid, SysconfVar, sysconf};

/// A process or thread id. Either opens a directory in `/proc`.
pub type Tid = i32;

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

    /// With that of the children which it has waited for.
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
            cpu_ticks: (11..15).try_fold(0u64, |ticks, index| ticks.checked_add(number(index)?))?,
            threads: number(17)?,
            resident_pages: number(21)?,
        })
    }
}

pub struct Status(String);

impl Status {
    pub fn of(tid: Tid) -> Option<Self> {
        let text = fs::read(format!("/proc/{tid}/status")).ok()?;
        Some(Self(String::from_utf8_lossy(&text).into_owned()))
    }

    fn field(&self, name: &str) -> &str {
        self.0.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':')).unwrap_or_default().trim()
    }

    pub fn name(&self) -> &str {
        self.field("Name")
    }

    /// The letter that `ps` shows.
    pub fn state(&self) -> char {
        self.field("State").chars().next().unwrap_or('X')
    }

    pub fn is_dead(&self) -> bool {
        matches!(self.state(), 'Z' | 'X')
    }

    pub fn process(&self) -> Option<Tid> {
        self.field("Tgid").parse().ok()
    }

    pub fn tracer(&self) -> Option<Tid> {
        self.field("TracerPid").parse().ok().filter(|&pid| pid != 0)
    }

    /// Whether the process neither catches nor ignores `signal`.
    pub fn has_default_action(&self, signal: i32) -> bool {
        !self.catches(signal) && !self.mask_has("SigIgn", signal)
    }

    pub fn catches(&self, signal: i32) -> bool {
        self.mask_has("SigCgt", signal)
    }

    fn mask_has(&self, name: &str, signal: i32) -> bool {
        u64::from_str_radix(self.field(name), 16).unwrap_or(0) & (1 << (signal - 1)) != 0
    }
}

/// The process's threads, the main one first; none if it is gone.
pub fn threads(pid: Tid) -> Vec<Tid> {
    numbers_in(&format!("/proc/{pid}/task"))
}

/// `None` if the kernel has no Yama.
pub fn yama_scope() -> Option<u8> {
    fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope").ok()?.trim().parse().ok()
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

/// `root` and its descendants, the topmost first.
pub fn family(root: Pid) -> impl Iterator<Item = Pid> {
    let (mut waiting, mut last) = (VecDeque::from([root]), None);
    std::iter::from_fn(move || {
        waiting.extend(last.into_iter().flat_map(children));
        last = waiting.pop_front();
        last
    })
}

pub fn find_in_family(root: Pid, is_wanted: impl Fn(Pid) -> bool) -> Option<Pid> {
    family(root).find(|&pid| is_wanted(pid))
}

pub fn children(pid: Pid) -> Vec<Pid> {
    let of_thread = |thread| fs::read_to_string(format!("/proc/{pid}/task/{thread}/children")).unwrap_or_default();
    let lists: String = threads(pid.as_raw()).into_iter().map(of_thread).collect();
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
        let line = b"7 (a) Z 9 \xff) S 1 2 3 0 -1 0 0 0 0 0 30 2 6 4 20 0 1 0 5 4096 11 0";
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
