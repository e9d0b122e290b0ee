//! The CPUs of a node's ranks under Open MPI's `--map-by`, `--bind-to` and `--rank-by`, and under its rank files.

use rankrun_protocol::binding::{IdSet, Kind, Level, LogicalCpus, Mapping, Numbering, WhenFull};

use super::Error;
use super::topology::{Topology, union};

/// The CPUs of each local rank, or `None` where it stays unbound.
pub fn mapped(topology: &Topology, mapping: &Mapping, count: usize) -> Result<Vec<Option<IdSet>>, Error> {
    match map_and_bind(topology, mapping, count) {
        Ok(ranks) => Ok(number(topology, mapping.numbering, ranks).into_iter().map(|rank| Some(rank.cpus)).collect()),
        Err(_) if mapping.when_full == WhenFull::LeaveUnbound => Ok(vec![None; count]),
        Err(error) => Err(error),
    }
}

/// Ranks take the entries in turn.
pub fn listed(topology: &Topology, entries: &[Vec<LogicalCpus>], count: usize) -> Result<Vec<Option<IdSet>>, Error> {
    let mut ranks = Vec::new();
    for entry in entries.iter().cycle().take(count) {
        let sets = entry.iter().map(|cpus| find(topology, cpus)).collect::<Result<Vec<_>, _>>()?;
        ranks.push(Some(union(&sets)));
    }
    ranks.resize(count, None);
    Ok(ranks)
}

struct MappedRank {
    /// The object that the rank was mapped to.
    location: IdSet,
    cpus: IdSet,
}

/// An object that ranks are bound to.
struct Target {
    cpus: IdSet,
    socket: Option<usize>,
    capacity: usize,
    ranks: usize,
}

fn map_and_bind(topology: &Topology, mapping: &Mapping, count: usize) -> Result<Vec<MappedRank>, Error> {
    let locations = objects(topology, mapping.map_by)?;
    let (cpus, sockets) = (objects(topology, mapping.cpu)?, topology.level(Level::Socket));
    let mut targets: Vec<_> = (objects(topology, mapping.bind_to)?.into_iter())
        .map(|object| Target {
            socket: sockets.iter().position(|socket| socket.intersects(&object)),
            capacity: cpus.iter().filter(|cpu| cpu.intersects(&object)).count(),
            ranks: 0,
            cpus: object,
        })
        .collect();
    let mut ranks = Vec::new();
    for index in 0..count {
        let first = index / mapping.per_object.max(1) as usize % locations.len();
        let turns = locations.iter().cycle().skip(first).take(locations.len());
        // A batch system may have left the objects with different numbers of CPUs, so a full one is passed over.
        let mut with_room = turns.filter_map(|location| Some((location, choose(&targets, location, mapping, false)?)));
        let overloaded = || {
            let allowed = mapping.when_full == WhenFull::Overload;
            Some((&locations[first], choose(&targets, &locations[first], mapping, true).filter(|_| allowed)?))
        };
        let Some((location, chosen)) = with_room.next().or_else(overloaded) else {
            let (width, kind) = (mapping.width, Kind::Level(mapping.bind_to));
            return Err(Error::Overloaded { ranks: count, width, kind, allowed: topology.cpus.clone() });
        };
        for &target in &chosen {
            targets[target].ranks += 1;
        }
        let cpus = union(chosen.iter().map(|&target| &targets[target].cpus));
        ranks.push(MappedRank { location: location.clone(), cpus });
    }
    Ok(ranks)
}

/// The indices of the targets for one more rank in `location`.
fn choose(targets: &[Target], location: &IdSet, mapping: &Mapping, may_overload: bool) -> Option<Vec<usize>> {
    let width = mapping.width as usize;
    let is_usable =
        |target: &Target| target.cpus.intersects(location) && (may_overload || target.ranks < target.capacity);
    let mut usable: Vec<_> = (0..targets.len()).filter(|&index| is_usable(&targets[index])).collect();
    if may_overload || !mapping.packs {
        usable.sort_by_key(|&index| targets[index].ranks);
    } else {
        let mut by_socket = usable.chunk_by(|&a, &b| targets[a].socket == targets[b].socket);
        if let Some(in_one_socket) = by_socket.find(|run| run.len() >= width) {
            return Some(in_one_socket[..width].to_vec());
        }
    }
    usable.get(..width).map(<[usize]>::to_vec)
}

fn number(topology: &Topology, numbering: Numbering, mut ranks: Vec<MappedRank>) -> Vec<MappedRank> {
    match numbering {
        Numbering::AsMapped => ranks,
        Numbering::Fill(level) => {
            let objects = topology.level(level);
            ranks.sort_by_cached_key(|rank| objects.iter().position(|object| object.intersects(&rank.location)));
            ranks
        }
        Numbering::RoundRobin(level) => {
            let objects = topology.level(level);
            let mut numbered = Vec::new();
            loop {
                let before = numbered.len();
                for object in &objects {
                    if let Some(next) = ranks.iter().position(|rank| rank.location.intersects(object)) {
                        numbered.push(ranks.remove(next));
                    }
                }
                if numbered.len() == before {
                    numbered.append(&mut ranks);
                    return numbered;
                }
            }
        }
    }
}

fn find(topology: &Topology, asked: &LogicalCpus) -> Result<IdSet, Error> {
    let pick = |objects: &[IdSet], level, index: u32| {
        let missing = Error::NoSuchObject { kind: Kind::Level(level), index, found: objects.len() };
        objects.get(index as usize).cloned().ok_or(missing)
    };
    let mut candidates = objects(topology, asked.level)?;
    if let Some(socket) = asked.socket {
        let socket = pick(&objects(topology, Level::Socket)?, Level::Socket, socket)?;
        candidates.retain(|object| object.intersects(&socket));
    }
    if let Some(indices) = &asked.indices {
        candidates = indices.iter().map(|index| pick(&candidates, asked.level, index.0)).collect::<Result<_, _>>()?;
    }
    Ok(union(&candidates))
}

fn objects(topology: &Topology, level: Level) -> Result<Vec<IdSet>, Error> {
    let objects = topology.level(level);
    if objects.is_empty() {
        return Err(Error::Missing(Kind::Level(level), topology.cpus.clone()));
    }
    Ok(objects)
}
