//! Looks for signs that the out-of-memory killer sent a SIGKILL. Nothing is read before a rank dies.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, ErrorKind};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use nix::unistd::Pid;
use rankrun_protocol::report::{Exit, FailureKind, OutOfMemory};

use crate::sys::proc::cgroup::MemoryGroup;

/// An older record in the kernel's log is about an earlier process with the same id.
const RECENT_SECONDS: f64 = 120.0;

pub fn evidence(pid: Pid, kind: &FailureKind) -> Option<OutOfMemory> {
    // A shell round the rank reports a SIGKILL as exit code 137.
    let FailureKind::Ended { exit: Exit::Signal { number: libc::SIGKILL, .. } | Exit::Code(137), .. } = kind else {
        return None;
    };
    evidence_under(Path::new("/"), pid)
}

fn evidence_under(root: &Path, pid: Pid) -> Option<OutOfMemory> {
    kernel_log(root, pid).map(OutOfMemory::Logged).or_else(|| control_group(root))
}

/// Many systems let only root read the log.
fn kernel_log(root: &Path, pid: Pid) -> Option<String> {
    let uptime: f64 = fs::read_to_string(root.join("proc/uptime")).ok()?.split(' ').next()?.parse().ok()?;
    let log = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(root.join("dev/kmsg")).ok()?;
    let phrase = format!("Killed process {pid} (");
    let about_rank = |record: Vec<u8>| {
        // PRIORITY,SEQUENCE,MICROSECONDS,FLAGS;TEXT
        let (head, text) = str::from_utf8(&record).ok()?.split_once(';')?;
        let time = head.split(',').nth(2)?.parse::<f64>().ok()? / 1e6;
        let words = text.split(", file-rss").next()?;
        (text.contains(&phrase) && time + RECENT_SECONDS > uptime).then(|| words.to_owned())
    };
    // A broken pipe means that records were overwritten, and the next read goes on after them.
    let records = BufReader::new(log).split(b'\n');
    let records = records.filter(|record| !record.as_ref().is_err_and(|error| error.kind() == ErrorKind::BrokenPipe));
    records.map_while(Result::ok).filter_map(about_rank).last()
}

/// The ranks are in our control group, which counts its kills in either version.
fn control_group(root: &Path) -> Option<OutOfMemory> {
    let group = MemoryGroup::under(root)?;
    let kills = group.kills().filter(|&kills| kills > 0)?;
    Some(OutOfMemory::Counted { kills, limit: group.limit() })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn evidence_in(files: &[(&str, &str)]) -> Option<OutOfMemory> {
        let root = tempfile::tempdir().unwrap();
        for (name, text) in files {
            fs::create_dir_all(root.path().join(name).parent().unwrap()).unwrap();
            fs::write(root.path().join(name), text).unwrap();
        }
        evidence_under(root.path(), Pid::from_raw(4112))
    }

    #[test]
    fn the_kernel_log_counts_if_it_names_the_rank_and_is_recent() {
        let said = "Out of memory: Killed process 4112 (cg) total-vm:9000kB, anon-rss:8000kB";
        let log = format!("3,7,900000000,-;{said}, file-rss:0kB\n3,8,901000000,-;Killed process 41120 (other)\n");
        let at = |uptime| evidence_in(&[("dev/kmsg", &log), ("proc/uptime", uptime)]);
        assert_eq!(at("902.5 100.0\n"), Some(OutOfMemory::Logged(said.into())));
        assert_eq!(at("9000.0 100.0\n"), None);
    }

    #[test]
    fn a_control_group_gives_its_kills_and_the_tightest_limit_above_it() {
        let second_version = [
            ("proc/self/cgroup", "0::/job/step\n"),
            ("sys/fs/cgroup/job/step/memory.events", "oom 3\noom_kill 2\noom_group_kill 0\n"),
            ("sys/fs/cgroup/job/step/memory.max", "max\n"),
            ("sys/fs/cgroup/job/memory.max", "1048576\n"),
        ];
        assert_eq!(evidence_in(&second_version), Some(OutOfMemory::Counted { kills: 2, limit: Some(1 << 20) }));
        let first_version = |counters| {
            evidence_in(&[
                ("proc/self/cgroup", "5:cpu:/\n4:memory:/docker/abc\n0::/\n"),
                ("sys/fs/cgroup/memory/memory.oom_control", counters),
                ("sys/fs/cgroup/memory/memory.limit_in_bytes", "9223372036854771712\n"),
            ])
        };
        assert_eq!(
            first_version("oom_kill_disable 0\noom_kill 1\n"),
            Some(OutOfMemory::Counted { kills: 1, limit: None })
        );
        assert_eq!(first_version("oom_kill_disable 1\noom_kill 0\n"), None);
    }

    /// One input stands for every file, and each parser takes the lines that it knows.
    #[test]
    fn fuzz_evidence() {
        let root = tempfile::tempdir().unwrap();
        let counters = ["sys/fs/cgroup/memory.events", "sys/fs/cgroup/memory/memory.oom_control"];
        let files =
            ["proc/uptime", "dev/kmsg", "proc/self/cgroup", "sys/fs/cgroup/memory.max", counters[0], counters[1]];
        let samples = [
            "902.5 100.0\n3,7,900000000,-;Killed process 4112 (cg) anon-rss:8kB, file-rss:0kB\n",
            "0::/job/step\noom_kill 2\n",
            "4:memory:/docker/abc\noom_kill_disable 0\noom_kill 1\n",
        ];
        rankrun_fuzz::run(samples, |input| {
            for file in files.map(|name| root.path().join(name)).iter().filter(|file| !file.exists()) {
                fs::create_dir_all(file.parent().unwrap()).unwrap();
                std::os::unix::fs::symlink(input.path, file).unwrap();
            }
            evidence_under(root.path(), Pid::from_raw(4112))
        });
    }
}
