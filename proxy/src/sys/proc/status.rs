//! `/proc/PID/status`: a thread's name, tracer and signals.

use std::fs;

use nix::unistd::Pid;

pub struct Status(String);

impl Status {
    pub fn of(thread: Pid) -> Option<Self> {
        let text = fs::read(super::path(thread, "status")).ok()?;
        Some(Self(String::from_utf8_lossy(&text).into_owned()))
    }

    /// Our own status, which `/proc/self` finds even where `/proc` belongs to another pid namespace.
    pub fn own() -> Option<Self> {
        Some(Self(String::from_utf8_lossy(&fs::read("/proc/self/status").ok()?).into_owned()))
    }

    /// The text of a field such as `Cpus_allowed_list`.
    pub fn field(&self, name: &str) -> Option<&str> {
        self.0.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':')).map(str::trim)
    }

    /// A size such as `VmRSS`. A process that has ended has none.
    pub fn bytes(&self, name: &str) -> Option<u64> {
        self.field(name)?.strip_suffix(" kB")?.parse::<u64>().ok()?.checked_mul(1024)
    }

    pub fn name(&self) -> &str {
        self.field("Name").unwrap_or_default()
    }

    /// The letter that `ps` shows.
    pub fn state(&self) -> char {
        self.field("State").and_then(|state| state.chars().next()).unwrap_or('X')
    }

    pub fn is_dead(&self) -> bool {
        matches!(self.state(), 'Z' | 'X')
    }

    /// The process to which the thread belongs.
    pub fn process(&self) -> Option<Pid> {
        self.pid("Tgid")
    }

    pub fn tracer(&self) -> Option<Pid> {
        self.pid("TracerPid")
    }

    /// Whether the process neither catches nor ignores `signal`.
    pub fn has_default_action(&self, signal: i32) -> bool {
        !self.catches(signal) && !self.mask_has("SigIgn", signal)
    }

    pub fn catches(&self, signal: i32) -> bool {
        self.mask_has("SigCgt", signal)
    }

    pub fn blocks(&self, signal: i32) -> bool {
        self.mask_has("SigBlk", signal)
    }

    /// Whether the thread neither blocks nor ignores `signal`.
    pub fn accepts(&self, signal: i32) -> bool {
        !self.blocks(signal) && !self.mask_has("SigIgn", signal)
    }

    /// Whether `signal` waits for this very thread, and not for the process as a whole.
    pub fn has_pending(&self, signal: i32) -> bool {
        self.mask_has("SigPnd", signal)
    }

    /// Whether `signal` waits for the thread or its process, and is not blocked.
    #[cfg(target_arch = "aarch64")]
    pub fn is_about_to_get(&self, signal: i32) -> bool {
        (self.has_pending(signal) || self.mask_has("ShdPnd", signal)) && !self.blocks(signal)
    }

    fn pid(&self, name: &str) -> Option<Pid> {
        self.field(name)?.parse().ok().filter(|&pid| pid != 0).map(Pid::from_raw)
    }

    fn mask_has(&self, name: &str, signal: i32) -> bool {
        let mask = self.field(name).and_then(|mask| u64::from_str_radix(mask, 16).ok());
        mask.unwrap_or(0) & (1 << (signal - 1)) != 0
    }
}
