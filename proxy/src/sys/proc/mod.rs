//! The one reader of `/proc`. A thread's id opens a directory there just as a process's does.

pub mod cgroup;
mod cpus;
mod maps;
mod memory;
pub mod network;
mod stat;
mod status;

use std::collections::{HashMap, VecDeque};
use std::ffi::{OsStr, OsString};
use std::fs;
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use nix::unistd::Pid;

pub use self::cpus::{CpuTicks, Scheduled};
pub use self::maps::{FileId, Mapping};
pub use self::memory::Memory;
pub use self::stat::Stat;
pub use self::status::Status;

/// Leads to the binary that we run, even if its name has since gone to another file.
pub const OWN_BINARY: &str = "/proc/self/exe";

/// The path of one of a process's entries, such as `exe`.
pub fn path(pid: Pid, entry: &str) -> PathBuf {
    format!("/proc/{pid}/{entry}").into()
}

/// Where we find the file that the process, perhaps in a container, knows by this path. `None` if the path is relative.
pub fn in_root(pid: Pid, absolute: &Path) -> Option<PathBuf> {
    Some(path(pid, "root").join(absolute.strip_prefix("/").ok()?))
}

/// A path that leads to one of our open files for as long as it is open.
pub fn path_of(file: impl AsFd) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_fd().as_raw_fd()).into()
}

/// The variables that the process was started with. Empty if it is gone.
pub fn environment(pid: Pid) -> HashMap<OsString, OsString> {
    let variable = |entry: &OsString| {
        let (name, value) = entry.as_bytes().split_at(memchr::memchr(b'=', entry.as_bytes())?);
        Some((OsStr::from_bytes(name).into(), OsStr::from_bytes(&value[1..]).into()))
    };
    strings(pid, "environ").iter().filter_map(variable).collect()
}

/// The command line, with the program's name first. This can block if the process waits for a dead file server.
pub fn arguments(pid: Pid) -> Vec<OsString> {
    strings(pid, "cmdline")
}

pub fn executable(pid: Pid) -> Option<PathBuf> {
    fs::read_link(path(pid, "exe")).ok()
}

pub fn working_directory(pid: Pid) -> Option<PathBuf> {
    fs::read_link(path(pid, "cwd")).ok()
}

/// The process's threads, the main one first; none if it is gone.
pub fn threads(pid: Pid) -> Vec<Pid> {
    numbers_in(&path(pid, "task")).map(Pid::from_raw).collect()
}

/// The system call in which a thread sleeps.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SystemCall {
    pub number: i64,
    pub first_argument: u64,
    pub next_arguments: [u64; 3],
    pub sp: u64,
    pub pc: u64,
}

impl SystemCall {
    pub fn of(thread: Pid) -> Option<Self> {
        let text = fs::read_to_string(path(thread, "syscall")).ok()?;
        let hex = |word: &str| u64::from_str_radix(word.strip_prefix("0x")?, 16).ok();
        let [number, first, second, third, fourth, .., sp, pc] = text.split_whitespace().collect::<Vec<_>>()[..] else {
            return None;
        };
        let next_arguments = [hex(second)?, hex(third)?, hex(fourth)?];
        Some(Self {
            number: number.parse().ok()?,
            first_argument: hex(first)?,
            next_arguments,
            sp: hex(sp)?,
            pc: hex(pc)?,
        })
    }
}

/// `kernel.yama.ptrace_scope`, or `None` if the kernel has no Yama.
pub fn yama_scope() -> Option<u8> {
    fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope").ok()?.trim().parse().ok()
}

/// How many more bytes we could use before the host or our control group runs out of memory.
pub fn available_memory() -> Option<u64> {
    let on_host = number_after(&fs::read_to_string("/proc/meminfo").ok()?, "MemAvailable:")? << 10;
    let in_group = cgroup::MemoryGroup::own().and_then(|group| group.room());
    Some(on_host.min(in_group.unwrap_or(u64::MAX)))
}

pub fn total_memory() -> Option<u64> {
    Some(number_after(&fs::read_to_string("/proc/meminfo").ok()?, "MemTotal:")? << 10)
}

pub fn all_processes() -> Vec<Stat> {
    numbers_in(Path::new("/proc")).map(Pid::from_raw).filter_map(Stat::of).collect()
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
        if let Some(last) = last {
            waiting.extend(children(last));
        }
        last = waiting.pop_front();
        last
    })
}

pub fn find_in_family(root: Pid, is_wanted: impl Fn(Pid) -> bool) -> Option<Pid> {
    family(root).find(|&pid| is_wanted(pid))
}

pub fn children(pid: Pid) -> Vec<Pid> {
    let of_thread = |thread| fs::read_to_string(path(pid, &format!("task/{thread}/children"))).unwrap_or_default();
    let lists: String = threads(pid).into_iter().map(of_thread).collect();
    lists.split_whitespace().filter_map(|child| child.parse().ok()).map(Pid::from_raw).collect()
}

/// Whether `pid` has a descriptor that `/proc` shows as `target`, such as `pipe:[4711]`.
pub fn holds(pid: Pid, target: &Path) -> bool {
    descriptors(pid).any(|link| link == target)
}

/// What each descriptor of `pid` links to.
pub fn descriptors(pid: Pid) -> impl Iterator<Item = PathBuf> {
    let entries = fs::read_dir(path(pid, "fd")).into_iter().flatten().flatten();
    entries.filter_map(|entry| fs::read_link(entry.path()).ok())
}

pub fn own_descriptors() -> Vec<RawFd> {
    numbers_in(Path::new("/proc/self/fd")).collect()
}

/// The entries of a directory whose names are numbers.
fn numbers_in(directory: &Path) -> impl Iterator<Item = i32> + use<> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok())
}

/// The number on the line that starts with `key`, in a table such as `/proc/meminfo`.
fn number_after(table: &str, key: &str) -> Option<u64> {
    table.lines().find_map(|line| line.strip_prefix(key))?.split_whitespace().next()?.parse().ok()
}

/// An entry that holds strings, each of which ends with a NUL.
fn strings(pid: Pid, entry: &str) -> Vec<OsString> {
    let bytes = fs::read(path(pid, entry)).unwrap_or_default();
    let strings = bytes.split_inclusive(|&byte| byte == 0);
    strings.map(|string| OsStr::from_bytes(string.strip_suffix(&[0]).unwrap_or(string)).into()).collect()
}
