//! The memory policy of a rank, under `-membind`.

use rankrun_protocol::binding::{IdSet, Membind};

use super::topology::Topology;
use super::{Error, MemoryPolicy};

pub fn policy(topology: &Topology, membind: &Membind, cpus: Option<&IdSet>) -> Result<Option<MemoryPolicy>, Error> {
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
