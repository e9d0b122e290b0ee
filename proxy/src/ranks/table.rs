//! The table of this node's ranks and their worlds, which all parts of a node read. It does no I/O.

use std::collections::{BTreeMap, HashMap};
use std::ops::{Index, IndexMut};
use std::sync::Arc;

use rankrun_pmi::{Process, RankSet, WorldId};
use rankrun_protocol::report::{Exit, Stage};
use rankrun_protocol::spec::WorldSpec;
use rankrun_protocol::{Instant, Pid};

/// Names a rank on this node. Slots count up from 0, and none is used twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Slot(pub usize);

pub struct LocalRank {
    pub process: Process,
    /// Its index among its world's ranks on this node.
    pub local_index: usize,
    /// The process that we started, whose id is also that of the rank's group, and of its session unless it shares ours.
    pub leader: Option<Pid>,
    /// The process that last called `MPI_Init`. Under a wrapper script that is not the leader.
    pub program: Option<Pid>,
    pub started: Instant,
    pub stage: Stage,
    /// How many MPI programs it has begun. A script may run several in turn.
    pub programs_begun: u32,
    /// It runs under `--wrap`, so it is asked to end before it is killed.
    pub wrapped: bool,
    pub exit: Option<Exit>,
    /// The most bytes that it is known to have held.
    pub peak_memory: u64,
    /// The kernel starts a child's peak at its parent's, so a peak up to this one may be ours and not the rank's.
    pub inherited_peak: u64,
}

pub struct LocalWorld {
    pub spec: Arc<WorldSpec>,
    /// The ranks on any node that have ended, as far as the launcher has told us.
    pub departed: RankSet,
    /// How many of its ranks on this node have yet to end.
    unfinished: usize,
}

#[derive(Default)]
pub struct Ranks {
    ranks: BTreeMap<Slot, LocalRank>,
    worlds: BTreeMap<WorldId, LocalWorld>,
    by_process: HashMap<Process, Slot>,
    /// The children whose exits are the ranks' ends.
    awaited: HashMap<Pid, Slot>,
    slots_used: usize,
}

impl LocalRank {
    /// The process to inspect and to name in a report.
    pub fn pid(&self) -> Option<Pid> {
        self.program.or(self.leader)
    }

    pub fn is_running(&self) -> bool {
        self.leader.is_some() && self.exit.is_none()
    }
}

impl Ranks {
    pub fn add_world(&mut self, spec: Arc<WorldSpec>) {
        self.worlds.insert(spec.id, LocalWorld { spec, departed: RankSet::new(), unfinished: 0 });
    }

    pub fn world(&self, world: WorldId) -> Option<&LocalWorld> {
        self.worlds.get(&world)
    }

    pub fn worlds(&self) -> impl Iterator<Item = &LocalWorld> {
        self.worlds.values()
    }

    pub fn add_departed(&mut self, world: WorldId, ranks: &RankSet) {
        if let Some(world) = self.worlds.get_mut(&world) {
            world.departed.merge(ranks);
        }
    }

    /// Adds a rank that has yet to start.
    pub fn add(&mut self, process: Process, local_index: usize) -> Slot {
        let slot = Slot(self.slots_used);
        self.slots_used += 1;
        if let Some(world) = self.worlds.get_mut(&process.world) {
            world.unfinished += 1;
        }
        self.by_process.insert(process, slot);
        let rank = LocalRank {
            process,
            local_index,
            leader: None,
            program: None,
            started: Instant::ZERO,
            stage: Stage::NoMpi,
            programs_begun: 0,
            wrapped: false,
            exit: None,
            peak_memory: 0,
            inherited_peak: 0,
        };
        self.ranks.insert(slot, rank);
        slot
    }

    /// Records a rank's end, and returns whether it was the last of its world on this node.
    pub fn end(&mut self, slot: Slot, exit: Exit) -> bool {
        self[slot].exit = Some(exit);
        let world = self[slot].process.world;
        let Some(world) = self.worlds.get_mut(&world) else { return false };
        world.unfinished -= 1;
        world.unfinished == 0
    }

    /// Forgets a world whose ranks have all ended. Returns their slots, which must not be used again.
    pub fn retire(&mut self, world: WorldId) -> Vec<Slot> {
        self.worlds.remove(&world);
        self.by_process.retain(|process, _| process.world != world);
        self.ranks.extract_if(.., |_, rank| rank.process.world == world).map(|(slot, _)| slot).collect()
    }

    /// `None` if the rank's world has been retired.
    pub fn get(&self, slot: Slot) -> Option<&LocalRank> {
        self.ranks.get(&slot)
    }

    /// Counts those that have yet to start or have ended too.
    pub fn count(&self) -> usize {
        self.ranks.len()
    }

    pub fn find(&self, process: Process) -> Option<Slot> {
        self.by_process.get(&process).copied()
    }

    /// In the order in which the ranks were added.
    pub fn iter(&self) -> impl Iterator<Item = (Slot, &LocalRank)> {
        self.ranks.iter().map(|(slot, rank)| (*slot, rank))
    }

    pub fn running(&self) -> Vec<Slot> {
        self.iter().filter(|(_, rank)| rank.is_running()).map(|(slot, _)| slot).collect()
    }

    /// How many ranks run here, or are about to.
    pub fn unfinished(&self) -> usize {
        self.worlds.values().map(|world| world.unfinished).sum()
    }

    pub fn any_running(&self) -> bool {
        !self.awaited.is_empty()
    }

    /// Makes the exit of our child `pid` the end of the rank.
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
        &self.ranks[&slot]
    }
}

impl IndexMut<Slot> for Ranks {
    fn index_mut(&mut self, slot: Slot) -> &mut LocalRank {
        self.ranks.get_mut(&slot).expect("a slot is not used after its world has been retired")
    }
}
