//! Dealing a topology's CPUs and memory nodes out to local ranks.

use rankrun_protocol::binding::{BindTo, IdSet, Kind, Membind, Objects};

use super::topology::Topology;
use super::{Error, MemoryPolicy};

/// The CPUs of each local rank, or `None` where it stays unbound.
pub fn cpus(
    topology: &Topology,
    bind_to: &BindTo,
    map_by: Option<&Objects>,
    count: usize,
) -> Result<Vec<Option<IdSet>>, Error> {
    let allowed = &topology.cpus;
    match bind_to {
        BindTo::None => Ok(vec![None; count]),
        BindTo::RoundRobin => {
            let cpus: Vec<_> = allowed.iter().collect();
            let mut turns = cpus.iter().cycle();
            Ok((0..count).map(|_| turns.next().copied().map(IdSet::one)).collect())
        }
        BindTo::User(entries) => {
            let mut entries = entries.iter().flat_map(|(cpus, repeat)| std::iter::repeat_n(cpus, *repeat as usize));
            let checked = |cpus: &IdSet| match cpus.difference(allowed) {
                outside if outside.is_empty() => Ok(cpus.clone()),
                asked => Err(Error::Cpus { asked, allowed: allowed.clone() }),
            };
            (0..count).map(|_| entries.next().map(checked).transpose()).collect()
        }
        BindTo::Objects(bind) => {
            let map = map_by.unwrap_or(bind);
            let (bind_ring, map_ring) = (Ring::of(topology, bind)?, Ring::of(topology, map)?);
            if map_ring.step > map_ring.objects.len() {
                return Err(Error::TooFew { asked: map.clone(), found: map_ring.objects.len() });
            }
            let share = |local| match bind.kind {
                Kind::Level(_) => within_group(&bind_ring, &map_ring, local),
                // Devices that share their CPUs are still two devices, so they are counted, not looked up by CPU.
                _ => Some(union(bind_ring.take_at(local * map_ring.step))),
            };
            let missing = || Error::Missing(bind.kind.clone(), allowed.clone());
            (0..count).map(|local| share(local).ok_or_else(missing).map(Some)).collect()
        }
    }
}

pub fn memory(topology: &Topology, membind: &Membind, cpus: Option<&IdSet>) -> Result<Option<MemoryPolicy>, Error> {
    let allowed: IdSet = topology.memory.iter().map(|(node, _)| *node).collect();
    let nodes = |list: &Option<IdSet>| match list {
        Some(list) if list.is_subset(&allowed) => Ok(list.clone()),
        Some(list) => Err(Error::Nodes { asked: list.difference(&allowed), allowed: allowed.clone() }),
        None => {
            let near = topology.memory.iter().filter(|(_, near)| cpus.is_some_and(|cpus| cpus.intersects(near)));
            let near: IdSet = near.map(|(node, _)| *node).collect();
            Ok(if near.is_empty() { allowed.clone() } else { near })
        }
    };
    Ok(match membind {
        Membind::None => None,
        // Linux has no next-touch policy.
        Membind::FirstTouch | Membind::NextTouch => Some(MemoryPolicy::Local),
        Membind::Bind(list) => Some(MemoryPolicy::Bind(nodes(list)?)),
        Membind::Interleave(list) => Some(MemoryPolicy::Interleave(nodes(list)?)),
    })
}

/// Objects in a circle, taken `step` at a time.
struct Ring {
    objects: Vec<IdSet>,
    step: usize,
}

impl Ring {
    fn of(topology: &Topology, asked: &Objects) -> Result<Ring, Error> {
        let objects = topology.objects(&asked.kind);
        if objects.is_empty() {
            return Err(Error::Missing(asked.kind.clone(), topology.cpus.clone()));
        }
        Ok(Ring { objects, step: asked.count as usize })
    }

    fn take_at(&self, start: usize) -> impl Iterator<Item = &IdSet> {
        let length = self.objects.len();
        (start..start + self.step.min(length)).map(move |index| &self.objects[index % length])
    }
}

/// Ranks take the groups of map objects in turn. A binding smaller than its group moves on within it at each visit.
fn within_group(bind: &Ring, map: &Ring, local: usize) -> Option<IdSet> {
    let groups = (1..).find(|groups| (groups * map.step).is_multiple_of(map.objects.len()))?;
    let group: Vec<_> = map.take_at(local % groups * map.step).collect();
    let mut inside: Vec<usize> = Vec::new();
    for part in &group {
        let touched = (0..bind.objects.len()).filter(|&index| bind.objects[index].intersects(part));
        inside.extend(touched.filter(|index| !inside.contains(index)).collect::<Vec<_>>());
    }
    let from_the_start = union(bind.take_at(*inside.first()?));
    if from_the_start.len() >= union(group.into_iter()).len() {
        return Some(from_the_start);
    }
    let inside = Ring { objects: inside.into_iter().map(|index| bind.objects[index].clone()).collect(), ..*bind };
    Some(union(inside.take_at(local / groups * bind.step)))
}

fn union<'a>(sets: impl Iterator<Item = &'a IdSet>) -> IdSet {
    let mut all = IdSet::default();
    sets.for_each(|set| all.merge(set));
    all
}
