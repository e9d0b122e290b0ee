//! Waiting for children, and making sure that none is left.
#![allow(unsafe_code)]

use std::collections::HashSet;
use std::io;
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{Id, WaitPidFlag, waitid};
use nix::unistd::Pid;
use rankrun_link::transport::PEER_FLAG;
use rankrun_protocol::report::Exit;

use super::proc;

/// A process in an uninterruptible wait, as on a dead file server, may outlast SIGKILL.
pub const UNKILLABLE_AFTER: Duration = Duration::from_secs(10);
/// How long proxies below us on this machine get to leave by themselves, as their links have closed.
/// Killing one together with its keeper would leave its files behind.
const PROXY_GRACE: Duration = Duration::from_secs(2);

/// Makes this process the parent of any descendant that loses its own.
pub fn adopt_orphans() -> io::Result<()> {
    nix::sys::prctl::set_child_subreaper(true).map_err(|errno| {
        io::Error::other(format!(
            "this system refuses PR_SET_CHILD_SUBREAPER ({errno}), without which ranks could be left behind. \
             Under an emulator such as qemu-user, use a rankrun that was built for this processor."
        ))
    })
}

/// The next child or tracee of this thread that has changed, with its raw wait status. Children of
/// other threads, such as an `ssh` of the transports', are theirs to wait for.
pub fn poll_child() -> Option<(Pid, i32)> {
    poll_child_with_peak().map(|(pid, status, _)| (pid, status))
}

/// The same, with the most bytes that the child, or any descendant that it has waited for, has held.
pub fn poll_child_with_peak() -> Option<(Pid, i32, u64)> {
    let mut status = 0;
    // SAFETY: `rusage` is plain numbers, and the call writes only it and one integer.
    let (pid, usage) = unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        (libc::wait4(-1, &mut status, libc::WNOHANG | libc::__WALL | libc::__WNOTHREAD, &mut usage), usage)
    };
    (pid > 0).then(|| (Pid::from_raw(pid), status, usage.ru_maxrss.unsigned_abs() << 10))
}

/// `waitpid` with a raw status, since nix's fails on a death by a real-time signal.
pub fn wait(pid: Pid, flags: i32) -> Option<(Pid, i32)> {
    let mut status = 0;
    // SAFETY: writes one integer.
    let pid = unsafe { libc::waitpid(pid.as_raw(), &mut status, flags) };
    (pid > 0).then(|| (Pid::from_raw(pid), status))
}

/// How a raw wait status says that the process ended, unless it only stopped.
pub fn exit_of(status: i32) -> Option<Exit> {
    if libc::WIFEXITED(status) {
        Some(Exit::Code(libc::WEXITSTATUS(status) as u8))
    } else if libc::WIFSIGNALED(status) {
        Some(Exit::Signal { number: libc::WTERMSIG(status), core_dumped: libc::WCOREDUMP(status) })
    } else {
        None
    }
}

/// Our descendants, at the cost of one call if there are none.
pub fn descendants(spared: &[Pid]) -> Vec<proc::Stat> {
    let peek = WaitPidFlag::WEXITED | WaitPidFlag::WNOHANG | WaitPidFlag::WNOWAIT | WaitPidFlag::__WALL;
    if waitid(Id::All, peek) == Err(nix::Error::ECHILD) { Vec::new() } else { proc::descendants(spared) }
}

/// Kills and reaps every descendant but the `spared`. In a subreaper that is all of them, since a
/// process that forks or detaches meanwhile comes back to us for the next round.
pub fn kill_descendants(spared: &[Pid]) {
    let start = Instant::now();
    loop {
        while let Some((pid, _)) = poll_child() {
            // A thread that we trace stops at its exit even when it is killed.
            let _ = nix::sys::ptrace::detach(pid, None);
        }
        let mut left = descendants(spared);
        let mut leaving = HashSet::new();
        left.retain(|stat| {
            // Parents come first.
            if start.elapsed() < PROXY_GRACE && (leaving.contains(&stat.parent) || is_proxy_or_keeper(stat.pid)) {
                return leaving.insert(stat.pid);
            }
            stat.is_alive() && kill(stat.pid, Signal::SIGKILL).is_ok()
        });
        if left.is_empty() || start.elapsed() > UNKILLABLE_AFTER {
            while poll_child().is_some() {}
            return;
        }
        std::thread::sleep((start.elapsed() / 4).clamp(Duration::from_micros(500), Duration::from_millis(100)));
    }
}

/// Only our own binary's command line is read, since reading that of a process which waits for a
/// dead file server can block.
fn is_proxy_or_keeper(pid: Pid) -> bool {
    proc::executable(pid) == proc::executable(Pid::this())
        && proc::arguments(pid).get(1).is_some_and(|flag| flag == PEER_FLAG)
}
