//! The CPUs of a node's ranks under Intel MPI's `I_MPI_PIN` variables.

use std::cmp::Reverse;

use rankrun_protocol::binding::{Domain, DomainOrder, IdSet, Kind, Level, Pinning};

use super::Error;
use super::topology::{Topology, union};

/// The CPUs of each local rank.
pub fn pinned(topology: &Topology, pinning: &Pinning, count: usize) -> Result<Vec<Option<IdSet>>, Error> {
    let mut cores = clip(&topology.level(Level::Core), &topology.cpus.difference(&pinning.excluded));
    if pinning.one_thread_per_core && !matches!(pinning.domain, Domain::Sets(_)) {
        cores = cores.iter().filter_map(|core| core.first().map(IdSet::one)).collect();
    }
    let usable = union(&cores);
    let sockets = clip(&topology.level(Level::Socket), &usable);
    let domains = match &pinning.domain {
        _ if count == 0 || cores.is_empty() => Vec::new(),
        Domain::Auto if count > usable.len() => cores,
        Domain::Auto => {
            in_order(share(topology, &cores, count, &[Level::Socket, Level::Numa]), &sockets, pinning.order, count)
        }
        Domain::Object(level) => in_order(clip(&topology.level(*level), &usable), &sockets, pinning.order, count),
        Domain::Size(size) => {
            in_order(of_size(&cores, &sockets, *size as usize, count), &sockets, pinning.order, count)
        }
        Domain::Sets(sets) => clip(sets, &usable),
    };
    if domains.is_empty() && count > 0 {
        return Err(match &pinning.domain {
            Domain::Sets(sets) => Error::Cpus { asked: union(sets), allowed: usable },
            Domain::Object(level) => Error::Missing(Kind::Level(*level), usable),
            Domain::Auto | Domain::Size(_) => Error::AllExcluded(topology.cpus.clone()),
        });
    }
    Ok(domains.into_iter().cycle().take(count).map(Some).collect())
}

/// Cuts `cores` into `count` domains, along the borders of each of `levels` in turn.
fn share(topology: &Topology, cores: &[IdSet], count: usize, levels: &[Level]) -> Vec<IdSet> {
    let Some((&level, lower)) = levels.split_first() else { return share_cores(cores, count) };
    let parts = clip(&topology.level(level), &union(cores));
    let sizes: Vec<_> = parts.iter().map(IdSet::len).collect();
    // Some memory nodes overlap, as those of high-bandwidth memory do, and are then no borders.
    if sizes.iter().sum::<usize>() != union(cores).len() {
        return share(topology, cores, count, lower);
    }
    if count < parts.len() {
        return join_evenly(&parts, count);
    }
    let shares = parts.iter().zip(apportion(&sizes, count));
    shares.flat_map(|(part, ranks)| share(topology, &clip(cores, part), ranks, lower)).collect()
}

/// With more ranks than cores, the last cores are split among several ranks.
fn share_cores(cores: &[IdSet], count: usize) -> Vec<IdSet> {
    if count <= cores.len() {
        return join_evenly(cores, count);
    }
    let reversed_sizes: Vec<_> = cores.iter().rev().map(IdSet::len).collect();
    let shares = cores.iter().zip(apportion(&reversed_sizes, count).into_iter().rev());
    shares.flat_map(|(core, ranks)| join_evenly(&threads(std::slice::from_ref(core)), ranks)).collect()
}

/// Joins neighbouring sets into `count` domains, of which the first are the larger.
fn join_evenly(sets: &[IdSet], count: usize) -> Vec<IdSet> {
    let mut rest = sets;
    let mut domains = Vec::new();
    for left in (1..=count.min(sets.len())).rev() {
        let (own, others) = rest.split_at(rest.len().div_ceil(left));
        domains.push(union(own));
        rest = others;
    }
    domains
}

/// Divides `count` in proportion to `sizes`. Among equals, the first get the remainder.
fn apportion(sizes: &[usize], count: usize) -> Vec<usize> {
    let mut shares = vec![0; sizes.len()];
    for _ in 0..count {
        let room_per_rank = |&index: &usize| Reverse((sizes[index] << 20) / (shares[index] + 1));
        if let Some(roomiest) = (0..sizes.len()).min_by_key(room_per_rank) {
            shares[roomiest] += 1;
        }
    }
    shares
}

/// Domains of `size` CPUs. They stay within sockets if that leaves one for each rank.
fn of_size(cores: &[IdSet], sockets: &[IdSet], size: usize, count: usize) -> Vec<IdSet> {
    let all = threads(cores);
    let size = size.clamp(1, all.len());
    let mut within = Vec::new();
    for socket in sockets {
        within.extend(clip(&all, socket).chunks_exact(size).map(union));
    }
    if within.len() >= count {
        return within;
    }
    (0..count).map(|rank| union(all.iter().cycle().skip(rank * size % all.len()).take(size))).collect()
}

fn in_order(domains: Vec<IdSet>, sockets: &[IdSet], order: DomainOrder, count: usize) -> Vec<IdSet> {
    let socket_of = |domain: &IdSet| sockets.iter().position(|socket| socket.intersects(domain));
    let by_socket: Vec<_> = domains.chunk_by(|a, b| socket_of(a) == socket_of(b)).collect();
    if order == DomainOrder::Compact {
        return domains;
    }
    let sizes: Vec<_> = by_socket.iter().map(|own| own.len()).collect();
    // Each entry is a domain with its place among the chosen ones of its socket.
    let mut chosen = Vec::new();
    for (own, ranks) in by_socket.iter().zip(apportion(&sizes, count.min(domains.len()))) {
        for place in 0..ranks {
            let index = if order == DomainOrder::Bunch { place } else { place * own.len() / ranks };
            chosen.extend(own.get(index).map(|domain| (place, domain.clone())));
        }
    }
    if order == DomainOrder::Scatter {
        chosen.sort_by_key(|(place, _)| *place);
    }
    chosen.into_iter().map(|(_, domain)| domain).collect()
}

/// Each CPU on its own, core by core.
fn threads(cores: &[IdSet]) -> Vec<IdSet> {
    cores.iter().flat_map(IdSet::iter).map(IdSet::one).collect()
}

/// What each of `sets` has of `usable`, if it has any.
fn clip(sets: &[IdSet], usable: &IdSet) -> Vec<IdSet> {
    sets.iter().map(|set| set.intersection(usable)).filter(|set| !set.is_empty()).collect()
}
