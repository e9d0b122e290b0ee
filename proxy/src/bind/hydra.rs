//! The CPUs of a node's ranks under Hydra's `-bind-to` and `-map-by`. `None` leaves a rank unbound.

use rankrun_protocol::binding::{Id, IdSet, Kind, Objects};

use super::Error;
use super::topology::{Topology, union};

pub fn round_robin(topology: &Topology, count: usize) -> Vec<Option<IdSet>> {
    let cpus: Vec<_> = topology.cpus.iter().collect();
    let mut turns = cpus.iter().cycle();
    (0..count).map(|_| turns.next().copied().map(IdSet::one)).collect()
}

/// Each entry has the number of ranks that it serves.
pub fn listed(topology: &Topology, entries: &[(IdSet, u32)], count: usize) -> Result<Vec<Option<IdSet>>, Error> {
    let mut entries = entries.iter().flat_map(|(cpus, repeat)| std::iter::repeat_n(cpus, *repeat as usize));
    let checked = |cpus: &IdSet| match cpus.difference(&topology.cpus) {
        outside if outside.is_empty() => Ok(cpus.clone()),
        asked => Err(Error::Cpus { asked, allowed: topology.cpus.clone() }),
    };
    (0..count).map(|_| entries.next().map(checked).transpose()).collect()
}

pub fn by_objects(
    topology: &Topology,
    bind_to: &Objects,
    map_by: Option<&Objects>,
    count: usize,
) -> Result<Vec<Option<IdSet>>, Error> {
    let map_by = map_by.unwrap_or(bind_to);
    let (bind_ring, map_ring) = (Ring::of(topology, bind_to)?, Ring::of(topology, map_by)?);
    if map_ring.step > map_ring.objects.len() {
        return Err(Error::TooFew { asked: map_by.clone(), found: map_ring.objects.len() });
    }
    let share = |local| match bind_to.kind {
        Kind::Level(_) => within_group(&bind_ring, &map_ring, local),
        // Devices that share their CPUs are still two devices, so they are counted, not looked up by CPU.
        _ => Some(union(bind_ring.take_at(local * map_ring.step))),
    };
    let missing = || Error::Missing(bind_to.kind.clone(), topology.cpus.clone());
    (0..count).map(|local| share(local).ok_or_else(missing).map(Some)).collect()
}

/// The line of `-report-bindings`, with one digit for each CPU.
pub fn report(topology: &Topology, local_rank: usize, cpus: &IdSet) -> String {
    let digits: String = (0..topology.width).map(|cpu| if cpus.contains(Id(cpu)) { '1' } else { '0' }).collect();
    format!("process {local_rank} binding: {digits}\n")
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
    if from_the_start.len() >= union(group).len() {
        return Some(from_the_start);
    }
    let inside = Ring { objects: inside.into_iter().map(|index| bind.objects[index].clone()).collect(), ..*bind };
    Some(union(inside.take_at(local / groups * bind.step)))
}
