//! The control group that limits our memory, and so the ranks'. This is how a batch system limits a job.

use std::fs;
use std::path::{Path, PathBuf};

use super::number_after;

pub struct MemoryGroup {
    /// Our group and those above it. A container sees only the upper end, so the first few may not exist.
    folders: Vec<PathBuf>,
    names: &'static Names,
}

/// What differs between the two versions of control groups.
struct Names {
    mount: &'static str,
    limit: &'static str,
    events: &'static str,
    /// The line of `memory.stat` that leaves out cached files, since they give way.
    used: &'static str,
}

const VERSION_1: Names = Names {
    mount: "sys/fs/cgroup/memory",
    limit: "memory.limit_in_bytes",
    events: "memory.oom_control",
    used: "total_rss ",
};
const VERSION_2: Names = Names { mount: "sys/fs/cgroup", limit: "memory.max", events: "memory.events", used: "anon " };

impl MemoryGroup {
    pub fn own() -> Option<Self> {
        Self::under(Path::new("/"))
    }

    /// `root` stands for `/`, so that a test can supply the files.
    pub fn under(root: &Path) -> Option<Self> {
        let table = fs::read_to_string(root.join("proc/self/cgroup")).ok()?;
        let (path, names) = match table.lines().find_map(|line| line.split_once(":memory:/")) {
            Some((_, path)) => (path, &VERSION_1),
            None => (table.lines().find_map(|line| line.strip_prefix("0::/"))?, &VERSION_2),
        };
        let folders = Path::new(path).ancestors().map(|group| root.join(names.mount).join(group)).collect();
        Some(Self { folders, names })
    }

    /// How many processes the out-of-memory killer has ended in the group's life.
    pub fn kills(&self) -> Option<u64> {
        self.folders.iter().find_map(|folder| number_in(folder, self.names.events, "oom_kill "))
    }

    /// The tightest limit on the group, in bytes.
    pub fn limit(&self) -> Option<u64> {
        self.folders.iter().filter_map(|folder| self.limit_of(folder)).min()
    }

    /// How many more bytes fit under every limit.
    pub fn room(&self) -> Option<u64> {
        let room = |folder: &PathBuf| {
            Some(self.limit_of(folder)?.saturating_sub(number_in(folder, "memory.stat", self.names.used)?))
        };
        self.folders.iter().filter_map(room).min()
    }

    fn limit_of(&self, folder: &Path) -> Option<u64> {
        // Version 1 writes "no limit" as a number near 2^63.
        number_in(folder, self.names.limit, "").filter(|&bytes| bytes < 1 << 62)
    }
}

fn number_in(folder: &Path, file: &str, key: &str) -> Option<u64> {
    number_after(&fs::read_to_string(folder.join(file)).ok()?, key)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tightest_group_counts() {
        let root = tempfile::tempdir().unwrap();
        for (group, limit, used) in [("job", "1000", 700), ("job/step", "max", 5), ("job/step/task", "900", 5)] {
            let group = root.path().join("sys/fs/cgroup").join(group);
            fs::create_dir_all(&group).unwrap();
            fs::write(group.join("memory.max"), limit).unwrap();
            fs::write(group.join("memory.stat"), format!("anon {used}\nfile 250\nanon_thp 0\n")).unwrap();
        }
        fs::create_dir_all(root.path().join("proc/self")).unwrap();
        let room_and_limit = |membership| {
            fs::write(root.path().join("proc/self/cgroup"), membership).unwrap();
            let group = MemoryGroup::under(root.path()).unwrap();
            (group.room(), group.limit())
        };
        assert_eq!(room_and_limit("0::/job/step/task\n"), (Some(300), Some(900)));
        assert_eq!(room_and_limit("0::/\n"), (None, None));
    }
}
