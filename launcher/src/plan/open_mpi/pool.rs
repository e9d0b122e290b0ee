//! The job's hosts as Open MPI sees them: each once, with its slots and the ranks that it has so far.

use std::collections::HashMap;

use rankrun_protocol::Dialect;
use rankrun_protocol::binding::{Level, Shape};

use super::policy::{MapBy, Policy, RankBy};
use crate::options::given::count;
use crate::options::{Error, Request};
use crate::plan::MAX_RANKS;
use crate::plan::access::Access;
use crate::plan::hardware::Hardware;
use crate::plan::host_lists::HostLists;
use crate::plan::slots::{Entry, SlotList, SlotSource};

pub struct Pool {
    hosts: Vec<PooledHost>,
    indices: HashMap<String, usize>,
}

struct PooledHost {
    entry: Entry,
    /// Known only where the placement depends on it.
    shape: Shape,
    /// The slots, or fewer if each rank takes several CPUs.
    room: u32,
    ranks: u32,
}

/// A host that a segment may use.
pub struct Candidate {
    index: usize,
    /// The slots that the segment's own list gives it there.
    slots: u32,
}

/// The slots of a host for which none are listed.
#[derive(Clone, Copy)]
enum DefaultSlots {
    Count(u32),
    OnePer(Level),
}

impl Pool {
    pub fn new(
        policy: &Policy,
        request: &Request,
        access: &Access,
        lists: &HostLists,
        hardware: &Hardware,
    ) -> Result<Self, Error> {
        let mut entries = lists.whole.merged();
        let is_local = |entry: &Entry| access.machine.is_called(&entry.host.name);
        if policy.skips_launch_node {
            entries.retain(|entry| !is_local(entry));
            if entries.is_empty() {
                return Err(Error::Impossible("NOLOCAL leaves no host; name others with --host".into()));
            }
        }
        // Version 4 fills the launcher's own host first, wherever it is listed.
        if request.dialect() == Dialect::OpenMpi4 {
            entries.sort_by_cached_key(|entry| !is_local(entry));
        }
        let names = ["orte_set_default_slots", "prte_set_default_slots"];
        let default_slots = request.parameters.parse(&names, default_slots)?.flatten();
        let default_slots = default_slots.unwrap_or(DefaultSlots::OnePer(policy.cpu()));
        // Hydra gives such a host one slot, unless the user has asked to count hardware threads.
        let counts_cpus = request.dialect().is_open_mpi() || policy.uses_threads;
        let lacks_slots = |entry: &Entry| match entry.source {
            SlotSource::Unlisted => counts_cpus,
            source => source == SlotSource::Cpus,
        };
        let is_wide = policy.cpus_per_rank.is_some_and(|cpus| cpus > 1);
        let needs_shape = |entry: &Entry| match policy.map_by {
            Some(MapBy::RankFile | MapBy::Sequence) => false,
            _ if lacks_slots(entry) && matches!(default_slots, DefaultSlots::OnePer(_)) => true,
            _ if policy.spans || matches!(policy.rank_by, Some(RankBy::Span(_))) => true,
            Some(MapBy::PerObject(_, level)) => level != Level::Machine,
            _ => is_wide && request.dialect() == Dialect::OpenMpi5 && entries.len() > 1,
        };
        let wanted: Vec<_> = entries.iter().filter(|entry| needs_shape(entry)).collect();
        let mut shapes = hardware.shapes(&wanted)?;

        let mut pool = Self { hosts: Vec::new(), indices: HashMap::new() };
        for mut entry in entries {
            let shape = shapes.remove(&entry.host.name).unwrap_or_default();
            if lacks_slots(&entry) {
                entry.slots = match default_slots {
                    DefaultSlots::Count(slots) => slots,
                    DefaultSlots::OnePer(level) => shape.count(level).max(1),
                };
            }
            let room =
                if is_wide { entry.slots.min(wide_ranks(policy, request.dialect(), &shape)) } else { entry.slots };
            pool.indices.insert(entry.host.name.clone(), pool.hosts.len());
            pool.hosts.push(PooledHost { entry, shape, room, ranks: 0 });
        }
        Ok(pool)
    }

    pub fn entries(&self) -> Vec<&Entry> {
        self.hosts.iter().map(|host| &host.entry).collect()
    }

    pub fn slot_list(&self) -> SlotList {
        SlotList(self.hosts.iter().map(|host| host.entry.clone()).collect())
    }

    /// The hosts of a segment's own list, or else all.
    pub fn candidates(&self, own: Option<&SlotList>) -> Vec<Candidate> {
        let listed = own.map(SlotList::merged).unwrap_or_default().into_iter().filter_map(|entry| {
            let slots = if entry.source == SlotSource::Listed { entry.slots } else { u32::MAX };
            Some(Candidate { index: *self.indices.get(&entry.host.name)?, slots })
        });
        let listed: Vec<_> = listed.collect();
        if listed.is_empty() {
            return (0..self.hosts.len()).map(|index| Candidate { index, slots: u32::MAX }).collect();
        }
        listed
    }

    pub fn free_slots(&self, candidate: &Candidate) -> u32 {
        let host = &self.hosts[candidate.index];
        host.room.saturating_sub(host.ranks).min(candidate.slots).min(self.limit(candidate))
    }

    /// How many more ranks the host's `max_slots` allow.
    pub fn limit(&self, candidate: &Candidate) -> u32 {
        let host = &self.hosts[candidate.index];
        host.entry.max_slots.unwrap_or(u32::MAX).saturating_sub(host.ranks)
    }

    pub fn objects(&self, candidate: &Candidate, level: Level) -> Result<u32, Error> {
        let host = &self.hosts[candidate.index];
        match host.shape.count(level) {
            _ if level == Level::Machine => Ok(1),
            0 => Err(Error::Impossible(format!("{} has no {level}; map by something else", host.entry.host.name))),
            count => Ok(count),
        }
    }

    pub fn take(&mut self, candidate: &Candidate, ranks: u32) -> &Entry {
        let host = &mut self.hosts[candidate.index];
        host.ranks += ranks;
        &host.entry
    }

    /// Whether the default binding is off because a host has more ranks than slots.
    pub fn check_oversubscription(
        &self,
        policy: &Policy,
        dialect: Dialect,
        notes: &mut Vec<String>,
    ) -> Result<bool, Error> {
        let Some(host) = self.hosts.iter().find(|host| host.ranks > host.entry.slots) else { return Ok(false) };
        let (name, slots) = (&host.entry.host.name, host.entry.slots);
        let problem =
            format!("{name} gets {} ranks and has {slots} slot{}", host.ranks, if slots == 1 { "" } else { "s" });
        match policy.may_oversubscribe {
            Some(false) => return Err(Error::Impossible(format!("{problem}, and oversubscription is forbidden"))),
            None if dialect.is_open_mpi() => {
                notes.push(format!("warning: {problem}; list more slots, or allow it with --oversubscribe"));
            }
            _ => {}
        }
        Ok(dialect.is_open_mpi())
    }
}

/// How many ranks of several CPUs fit on a host, if its shape is known.
fn wide_ranks(policy: &Policy, dialect: Dialect, shape: &Shape) -> u32 {
    let (cpus, width) = (shape.count(policy.cpu()), policy.cpus_per_rank.unwrap_or(1));
    let parts = match policy.map_level(dialect, MAX_RANKS) {
        Level::Machine if dialect != Dialect::OpenMpi4 => shape.count(Level::Socket),
        level => shape.count(level),
    };
    match cpus.checked_div(parts).map(|each| each / width * parts) {
        None => u32::MAX,
        Some(0) => (cpus / width).max(1),
        Some(ranks) => ranks,
    }
}

fn default_slots(text: &str) -> Result<Option<DefaultSlots>, String> {
    Ok(Some(match text.to_ascii_lowercase().as_str() {
        "cores" => return Ok(None),
        "hwthreads" => DefaultSlots::OnePer(Level::Thread),
        "sockets" | "packages" => DefaultSlots::OnePer(Level::Socket),
        "numas" => DefaultSlots::OnePer(Level::Numa),
        "none" => DefaultSlots::Count(1),
        number => DefaultSlots::Count(count(MAX_RANKS)(number)?),
    }))
}
