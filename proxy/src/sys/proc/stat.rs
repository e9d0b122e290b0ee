//! `/proc/PID/stat`: a process's state, its relatives and what it has used.

use std::fs;
use std::time::Duration;

use nix::unistd::{Pid, SysconfVar, sysconf};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stat {
    pub pid: Pid,
    /// The letter that `ps` shows.
    pub state: char,
    pub parent: Pid,
    pub session: Pid,
    /// The stack pointer at `exec`, or 0 if we may not know it.
    pub stack_start: u64,
    /// The raw wait status of a zombie.
    pub wait_status: Option<i32>,
    threads: u64,
    cpu_ticks: u64,
    resident_pages: u64,
}

impl Stat {
    pub fn of(pid: Pid) -> Option<Self> {
        Self::parse(pid, &fs::read(super::path(pid, "stat")).ok()?)
    }

    /// A process whose first thread has left shows as a zombie while the others run.
    pub fn is_alive(&self) -> bool {
        !matches!(self.state, 'Z' | 'X') || self.threads > 1
    }

    /// The processor time of the process and of the children that it has waited for.
    pub fn cpu(&self) -> Duration {
        Duration::from_millis(self.cpu_ticks.saturating_mul(1000) / constant(SysconfVar::CLK_TCK))
    }

    pub fn resident_bytes(&self) -> u64 {
        self.resident_pages.saturating_mul(constant(SysconfVar::PAGE_SIZE))
    }

    fn parse(pid: Pid, line: &[u8]) -> Option<Self> {
        // The program's name may hold any bytes, brackets and spaces included.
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
            stack_start: number(25)?,
            wait_status: number(49).map(|status| status as i32),
        })
    }
}

fn constant(name: SysconfVar) -> u64 {
    sysconf(name).ok().flatten().map_or(1, |value| value.max(1) as u64)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_cannot_pose_as_fields() {
        let line = b"7 (a) Z 9 \xff) S 1 2 3 0 -1 0 0 0 0 0 30 2 6 4 20 0 1 0 5 4096 11 0 1 2 900";
        let stat = Stat::parse(Pid::from_raw(7), line).unwrap();
        assert_eq!((stat.state, stat.parent.as_raw(), stat.session.as_raw()), ('S', 1, 3));
        assert_eq!((stat.cpu_ticks, stat.resident_pages, stat.stack_start), (42, 11, 900));
    }

    #[test]
    fn fuzz_stat() {
        rankrun_fuzz::run(["7 (a b) S 1 2 3 0 -1 0 0 0 0 0 40 2 0 0 20 0 1 0 5 4096 11 0 1 2 900"], |input| {
            Stat::parse(Pid::from_raw(7), input.bytes).map(|stat| (stat.state, stat.cpu(), stat.resident_bytes()))
        });
    }
}
