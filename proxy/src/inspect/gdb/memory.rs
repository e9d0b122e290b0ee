//! Memory as a debugger meets it: where a rank's addresses start, and whether the node has room for gdb.

use std::fs;
use std::ops::Range;
use std::path::Path;

use nix::unistd::Pid;
use rankrun_protocol::debug::{Refusal, Region};

use super::system::number_after;
use crate::inspect::procfs::Mapping;

/// What one gdb grows to with an MPI library's symbols.
const GDB_BYTES: u64 = 100 << 20;

const MAX_REGIONS: usize = 4096;

/// Whether `count` more gdbs would not fit, beside those with the ids in `running`, which may still grow.
pub fn shortage(count: usize, running: impl Iterator<Item = Pid>) -> Option<Refusal> {
    let resident = |pid| kilobytes(&format!("/proc/{pid}/status"), "VmRSS:").unwrap_or(GDB_BYTES);
    let needed = count as u64 * GDB_BYTES + running.map(|pid| GDB_BYTES.saturating_sub(resident(pid))).sum::<u64>();
    let cgroups = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let available = kilobytes("/proc/meminfo", "MemAvailable:")?;
    let available = available.min(cgroup_room(Path::new("/sys/fs/cgroup"), &cgroups).unwrap_or(u64::MAX));
    (needed > available).then_some(Refusal::Memory { needed, available })
}

fn kilobytes(file: &str, key: &str) -> Option<u64> {
    Some(number_after(&fs::read(file).ok()?, key)? << 10)
}

/// The least room under the limits of our control group and those above it, which is how a batch
/// system limits a job. Cached files do not count as used, since they give way.
fn cgroup_room(root: &Path, membership: &str) -> Option<u64> {
    let version_1 = membership.lines().find_map(|line| Some(line.split_once(":memory:/")?.1));
    let (group, limit, used) = match version_1 {
        Some(path) => (root.join("memory").join(path), "memory.limit_in_bytes", "total_rss "),
        None => (root.join(membership.lines().find_map(|line| line.strip_prefix("0::/"))?), "memory.max", "anon "),
    };
    let room = |group: &Path| {
        let limit = number_after(&fs::read(group.join(limit)).ok()?, "")?;
        Some(limit.saturating_sub(number_after(&fs::read(group.join("memory.stat")).ok()?, used)?))
    };
    group.ancestors().take_while(|group| group.starts_with(root)).filter_map(room).min()
}

pub fn regions(pid: Pid) -> Vec<Region> {
    // The stack pointer at `exec`, which is moved at random within its page as well.
    let stat = fs::read(format!("/proc/{pid}/stat")).unwrap_or_default();
    let stack_start = String::from_utf8_lossy(&stat)
        .rsplit(')')
        .next()
        .and_then(|rest| rest.split_whitespace().nth(25)?.parse().ok());
    merge(Mapping::all(pid.as_raw()).unwrap_or_default(), stack_start)
}

fn merge(mappings: Vec<Mapping>, stack_start: Option<u64>) -> Vec<Region> {
    let mut regions: Vec<Region> = Vec::new();
    let mut after_file = false;
    for Mapping { range: Range { start, end }, path, .. } in mappings {
        let name = path.to_string_lossy();
        let is_file = name.starts_with('/');
        match regions.last_mut() {
            Some(last) if is_file && last.path == name => last.end = end,
            // What follows a file directly is its zeroed data.
            Some(last) if name.is_empty() && last.end == start && (after_file || last.base.is_none()) => last.end = end,
            _ => {
                let base = if name == "[stack]" { stack_start } else { (!name.is_empty()).then_some(start) };
                regions.push(Region { start, end, base, path: if is_file { name.into() } else { String::new() } });
            }
        }
        after_file = is_file;
    }
    regions.truncate(MAX_REGIONS);
    regions
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_million_gdbs_fit_nowhere() {
        assert!(
            matches!(shortage(1 << 20, std::iter::empty()), Some(Refusal::Memory { needed, .. }) if needed == 100 << 40)
        );
        assert_eq!(shortage(0, std::iter::empty()), None);
    }

    #[test]
    fn the_tightest_control_group_counts() {
        let root = tempfile::tempdir().unwrap();
        for (group, limit, used) in [("job", "1000", 700), ("job/step", "max", 5), ("job/step/task", "900", 5)] {
            let group = root.path().join(group);
            fs::create_dir(&group).unwrap();
            fs::write(group.join("memory.max"), limit).unwrap();
            fs::write(group.join("memory.stat"), format!("anon {used}\nfile 250\nanon_thp 0\n")).unwrap();
        }
        assert_eq!(cgroup_room(root.path(), "0::/job/step/task\n"), Some(300));
        assert_eq!(cgroup_room(root.path(), "0::/\n"), None);
    }

    #[test]
    fn code_and_zeroed_data_share_the_base_of_their_file() {
        static ZEROED: std::sync::atomic::AtomicU8 = std::sync::atomic::AtomicU8::new(0);
        let regions = regions(Pid::this());
        let region = |address: usize| regions.iter().find(|it| (it.start..it.end).contains(&(address as u64))).unwrap();
        let code = region(merge as *const () as usize);
        assert_eq!(Path::new(&code.path), std::env::current_exe().unwrap());
        assert_eq!(region(ZEROED.as_ptr() as usize), code);
    }
}
