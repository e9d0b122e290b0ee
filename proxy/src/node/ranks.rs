//! The table of this node's ranks.

use std::collections::HashMap;
use std::ops::{Index, IndexMut};

use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use rankrun_pmi::{ClientId, Process};
use rankrun_protocol::Instant;
use rankrun_protocol::report::{Exit, Stage};

/// A rank's place in the table.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Slot(pub usize);

pub struct LocalRank {
    pub process: Process,
    /// Its index among its world's ranks on this node.
    pub local_index: usize,
    /// The process that we started, whose id is also that of the rank's group and session.
    pub leader: Option<Pid>,
    /// The sender of PMI `init`, which under a wrapper script is not the leader.
    pub speaker: Option<Pid>,
    pub client: Option<ClientId>,
    pub started: Instant,
    pub stage: Stage,
    /// It runs under `--wrap`, so it is asked to end before it is killed.
    pub wrapped: bool,
    /// We have told it to end, so its end is no news.
    pub condemned: bool,
    pub exit: Option<Exit>,
}

#[derive(Default)]
pub struct Ranks {
    ranks: Vec<LocalRank>,
    by_process: HashMap<Process, Slot>,
    /// The children whose exits are the ranks' ends.
    awaited: HashMap<Pid, Slot>,
}

impl LocalRank {
    /// The process to look into.
    pub fn pid(&self) -> Option<Pid> {
        self.speaker.or(self.leader)
    }

    pub fn is_running(&self) -> bool {
        self.leader.is_some() && self.exit.is_none()
    }

    pub fn signal(&self, signal: Signal) {
        let Some(leader) = self.leader else { return };
        // It may have gone already.
        let _ = killpg(leader, signal);
        // A wrapper such as `timeout` or an interactive shell gives the program a group of its own.
        if let Some(speaker) = self.speaker.filter(|&speaker| speaker != leader && self.is_running())
            && let Ok(group) = nix::unistd::getpgid(Some(speaker))
            && group != leader
            && matches!(signal, Signal::SIGKILL | Signal::SIGSTOP | Signal::SIGCONT)
        {
            let _ = nix::sys::signal::kill(speaker, signal);
        }
    }
}

impl Ranks {
    pub fn add(&mut self, process: Process, local_index: usize) -> Slot {
        let slot = Slot(self.ranks.len());
        self.by_process.insert(process, slot);
        self.ranks.push(LocalRank {
            process,
            local_index,
            leader: None,
            speaker: None,
            client: None,
            started: Instant::ZERO,
            stage: Stage::Silent,
            wrapped: false,
            condemned: false,
            exit: None,
        });
        slot
    }

    pub fn find(&self, process: Process) -> Option<Slot> {
        self.by_process.get(&process).copied()
    }

    pub fn iter(&self) -> impl Iterator<Item = (Slot, &LocalRank)> {
        (0..).map(Slot).zip(&self.ranks)
    }

    pub fn running(&self) -> Vec<Slot> {
        self.iter().filter(|(_, rank)| rank.is_running()).map(|(slot, _)| slot).collect()
    }

    pub fn any_running(&self) -> bool {
        !self.awaited.is_empty()
    }

    pub fn await_child(&mut self, pid: Pid, slot: Slot) {
        self.awaited.insert(pid, slot);
    }

    pub fn take_child(&mut self, pid: Pid) -> Option<Slot> {
        self.awaited.remove(&pid)
    }
}

impl Index<Slot> for Ranks {
    type Output = LocalRank;

    fn index(&self, slot: Slot) -> &LocalRank {
        &self.ranks[slot.0]
    }
}

impl IndexMut<Slot> for Ranks {
    fn index_mut(&mut self, slot: Slot) -> &mut LocalRank {
        &mut self.ranks[slot.0]
    }
}
