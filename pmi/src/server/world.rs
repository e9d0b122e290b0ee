//! One world on one node: its description, its store, and the barriers that its local ranks are in.

use std::cell::OnceCell;
use std::collections::{HashMap, VecDeque};

use bytes::Bytes;

use super::fault::{FaultKind, MAX_BARRIERS, MAX_STORED_BY_WORLD};
use super::{ClientId, Event};
use crate::mapping::process_mapping;
use crate::store::Store;
use crate::wire::Header;
use crate::{Fence, NodeId, Placement, Process, Rank, RankSet, Release, WorldId};

#[derive(Clone, Debug, Default)]
pub struct WorldInfo {
    pub id: WorldId,
    /// The name of its key-value space: under 128 bytes, without a space or `;`, unique across runs.
    pub name: String,
    /// The name of the world that spawned it.
    pub parent: Option<String>,
    pub placement: Placement,
    /// The node that this server is on.
    pub node: NodeId,
    /// How many ranks run each program, for `MPI_APPNUM`.
    pub segments: Vec<u32>,
    pub preput: Vec<(Bytes, Bytes)>,
    pub universe_size: Option<u32>,
    pub memory_alloc_kinds: Option<String>,
}

pub(super) struct World {
    pub info: WorldInfo,
    pub size: u32,
    pub local: RankSet,
    pub store: Store,
    /// PMI-2's node attributes.
    pub attributes: HashMap<Vec<u8>, Vec<u8>>,
    /// The memory that local ranks' puts have taken.
    pub stored: usize,
    mapping: OnceCell<Option<String>>,
    universe_size: Option<String>,
    dead: RankSet,
    /// In order of death, as `3,1`.
    dead_list: String,
    barriers: Vec<Barrier>,
}

struct Barrier {
    fence: Fence,
    is_whole_world: bool,
    /// The living local members that have not entered.
    absent: RankSet,
    waiters: Vec<Waiter>,
}

pub(super) struct Waiter {
    pub client: ClientId,
    pub rank: Rank,
    pub header: Header<'static>,
    /// Only a group barrier has a tag. The client's other requests are served while it is in one.
    pub tag: Option<u32>,
}

impl World {
    pub fn new(mut info: WorldInfo) -> Self {
        Self {
            size: info.placement.size(),
            local: info.placement.ranks_on(info.node),
            store: Store::new(std::mem::take(&mut info.preput)),
            attributes: HashMap::new(),
            stored: 0,
            mapping: OnceCell::new(),
            universe_size: info.universe_size.map(|size| size.to_string()),
            dead: RankSet::new(),
            dead_list: String::new(),
            barriers: Vec::new(),
            info,
        }
    }

    pub fn ranks(&self) -> RankSet {
        RankSet::from_range(0..self.size)
    }

    pub fn app_number(&self, rank: Rank) -> usize {
        let mut end = 0u32;
        let holds_rank = |count: &u32| {
            end = end.saturating_add(*count);
            rank.0 < end
        };
        self.info.segments.iter().position(holds_rank).unwrap_or(0)
    }

    /// `Some` if `key` is one that the server answers itself.
    pub fn builtin_value(&self, key: &[u8]) -> Option<Option<&str>> {
        Some(match key {
            b"PMI_process_mapping" => self.mapping.get_or_init(|| process_mapping(&self.info.placement)).as_deref(),
            b"PMI_mpi_memory_alloc_kinds" => self.info.memory_alloc_kinds.as_deref(),
            b"PMI_dead_processes" => Some(&self.dead_list),
            b"universeSize" => self.universe_size.as_deref(),
            _ => return None,
        })
    }

    pub fn enter(
        &mut self,
        members: RankSet,
        tag: String,
        waiter: Waiter,
        events: &mut VecDeque<Event>,
    ) -> Result<(), FaultKind> {
        if !members.contains(waiter.rank) {
            return Err(FaultKind::NotAwaited);
        }
        let fence = Fence { members: vec![(self.info.id, members)], tag };
        let index = match self.barriers.iter().position(|barrier| barrier.fence == fence) {
            Some(index) => index,
            None if self.barriers.len() >= MAX_BARRIERS => return Err(FaultKind::TooManyBarriers),
            None => {
                let members = &fence.members[0].1;
                let absent = members.intersection(&self.local).difference(&self.dead);
                let is_whole_world = members.len() == self.size as usize;
                self.barriers.push(Barrier { fence, is_whole_world, absent, waiters: Vec::new() });
                self.barriers.len() - 1
            }
        };
        let barrier = &mut self.barriers[index];
        if !barrier.absent.contains(waiter.rank) {
            return Err(FaultKind::NotAwaited);
        }
        let rank = RankSet::one(waiter.rank);
        barrier.waiters.push(waiter);
        let entry = barrier.stop_awaiting(&rank, &mut self.store);
        // Each barrier of a part of the world carries the same puts again, and each copy is kept.
        if let (Some(Event::Fence { data, .. }), false) = (&entry, barrier.is_whole_world) {
            self.stored += data.len();
            if self.stored > MAX_STORED_BY_WORLD {
                return Err(FaultKind::Flood);
            }
        }
        events.extend(entry);
        Ok(())
    }

    /// Returns the clients that were waiting in the barrier.
    pub fn release(&mut self, fence: &Fence, release: &Release) -> Vec<Waiter> {
        let is_it = |barrier: &Barrier| barrier.absent.is_empty() && barrier.fence == *fence;
        let Some(index) = self.barriers.iter().position(is_it) else { return Vec::new() };
        self.store.add_release(release);
        self.barriers.swap_remove(index).waiters
    }

    pub fn handle_dead(&mut self, ranks: &RankSet, events: &mut VecDeque<Event>) {
        let ranks = ranks.intersection(&self.ranks()).difference(&self.dead);
        for rank in ranks.iter() {
            let comma = if self.dead_list.is_empty() { "" } else { "," };
            self.dead_list += &format!("{comma}{rank}");
        }
        self.dead.merge(&ranks);
        for barrier in &mut self.barriers {
            barrier.waiters.retain(|waiter| !ranks.contains(waiter.rank));
            events.extend(barrier.stop_awaiting(&ranks, &mut self.store));
        }
    }

    pub fn waiting(&self) -> impl Iterator<Item = (Process, &Fence)> {
        self.barriers.iter().flat_map(|barrier| {
            barrier.waiters.iter().map(|waiter| (Process { world: self.info.id, rank: waiter.rank }, &barrier.fence))
        })
    }
}

impl Barrier {
    /// If `ranks` were the last local members to be missing, returns the event with which the node enters the fence.
    fn stop_awaiting(&mut self, ranks: &RankSet, store: &mut Store) -> Option<Event> {
        if self.absent.is_empty() {
            return None;
        }
        self.absent = self.absent.difference(ranks);
        if !self.absent.is_empty() {
            return None;
        }
        Some(Event::Fence { fence: self.fence.clone(), data: store.contribution(self.is_whole_world) })
    }
}
