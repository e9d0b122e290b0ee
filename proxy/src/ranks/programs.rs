//! Watching MPI programs that run under a wrapper, such as a script. They are no children of ours, so `wait` does not
//! tell of their ends.

use std::collections::HashMap;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::time::Duration;

use mio::unix::SourceFd;
use mio::{Interest, Registry};
use rankrun_protocol::report::Exit;
use rankrun_protocol::{Instant, Pid};
use rankrun_tree::token::Source;

use super::table::Slot;
use crate::sys::proc::Stat;
use crate::sys::{pidfd, reap};

/// How often a program is checked if there is no descriptor to announce its end.
const POLL_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Programs {
    watched: HashMap<Slot, Watched>,
    /// The programs whose descriptors have fired.
    ready: Vec<Slot>,
    next_poll: Option<Instant>,
}

struct Watched {
    pid: Pid,
    /// Kernels before 5.3 have none to give.
    pidfd: Option<OwnedFd>,
}

/// A watched program has ended. Before Linux 6.15, only its parent learns how, unless we look before it does.
pub struct Ended {
    pub exit: Option<Exit>,
}

impl Programs {
    /// Call it before the program's PMI `init` is answered, so that it cannot have ended yet.
    pub fn watch(&mut self, now: Instant, registry: &Registry, slot: Slot, pid: Pid, has_spare_descriptor: bool) {
        let token = Source::Program.token(slot.0);
        let register = |fd: &OwnedFd| registry.register(&mut SourceFd(&fd.as_raw_fd()), token, Interest::READABLE);
        let pidfd = if has_spare_descriptor { pidfd::open(pid).ok().filter(|fd| register(fd).is_ok()) } else { None };
        if pidfd.is_none() {
            self.next_poll.get_or_insert(now + POLL_INTERVAL);
        }
        self.watched.insert(slot, Watched { pid, pidfd });
    }

    pub fn forget(&mut self, slot: Slot) {
        self.watched.remove(&slot);
    }

    pub fn slot_of(&self, pid: Pid) -> Option<Slot> {
        self.watched.iter().find(|(_, watched)| watched.pid == pid).map(|(slot, _)| *slot)
    }

    pub fn handle_ready(&mut self, slot: Slot) {
        self.ready.push(slot);
    }

    /// The ranks whose programs may have ended, for [`check`](Self::check).
    pub fn take_due(&mut self, now: Instant) -> Vec<Slot> {
        let mut due = std::mem::take(&mut self.ready);
        if self.next_poll.take_if(|at| *at <= now).is_some() {
            for (slot, _) in self.watched.iter().filter(|(_, watched)| watched.pidfd.is_none()) {
                due.push(*slot);
                self.next_poll = Some(now + POLL_INTERVAL);
            }
        }
        due
    }

    /// If the rank's program has ended, says how and stops watching it.
    pub fn check(&mut self, slot: Slot) -> Option<Ended> {
        let Watched { pid, pidfd } = self.watched.get(&slot)?;
        // Its status is in `/proc` until its parent has waited for it, and with the descriptor afterwards.
        let stat = Stat::of(*pid);
        let status = pidfd.as_ref().and_then(|fd| pidfd::wait_status(fd.as_fd()));
        if status.is_none() && stat.is_some_and(|stat| stat.is_alive()) {
            return None;
        }
        self.watched.remove(&slot);
        Some(Ended { exit: status.or(stat.and_then(|stat| stat.wait_status)).and_then(reap::exit_of) })
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        self.next_poll
    }
}
