//! Ending a rank that runs under `--wrap`, so that its tool lives to write a report.
//!
//! Some tools report when they get SIGTERM, as `perf` does. Others, like `time` and most scripts, report after their
//! program has ended, and SIGTERM would kill them first. So it goes to the program, and to the tools that catch it.
//! A tool that traces the program, as gdb does, sees the signal arrive and needs none of its own.

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::ranks::LocalRank;
use crate::sys::procfs::{self, Stat, Status};

pub fn ask_to_end(rank: &LocalRank) {
    let is_alive = |pid| Stat::of(pid).is_some_and(|stat| stat.is_alive());
    // If the program has ended, the tool is at work on its report already.
    if rank.program.is_none_or(is_alive) {
        let (mut family, mut chosen) = (Vec::from_iter(rank.leader), Vec::from_iter(rank.program));
        while let Some(pid) = family.pop() {
            let children = procfs::children(pid);
            // Until a process has spoken PMI, any that waits for no other may be the program.
            let is_asked = if children.is_empty() { rank.program.is_none() } else { catches(pid, Signal::SIGTERM) };
            if is_asked && rank.program != Some(pid) {
                chosen.push(pid);
            }
            family.extend(children);
        }
        let tracers: Vec<_> = chosen.iter().filter_map(|pid| Status::of(pid.as_raw())?.tracer()).collect();
        chosen.retain(|pid| !tracers.contains(&pid.as_raw()));
        chosen.into_iter().for_each(|pid| _ = kill(pid, Signal::SIGTERM));
    }
    // A tracing tool would take a needless SIGCONT for the reason why its program stopped.
    let is_stopped = |pid| Stat::of(pid).is_some_and(|stat| stat.state == 'T');
    if rank.leader.and_then(|leader| procfs::find_in_family(leader, is_stopped)).is_some() {
        rank.signal(Signal::SIGCONT);
    }
}

fn catches(pid: Pid, signal: Signal) -> bool {
    Status::of(pid.as_raw()).is_some_and(|status| status.catches(signal as i32))
}
