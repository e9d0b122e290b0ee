//! Open MPI's way to choose each rank's host. Every proxy then binds its own ranks, by [`Policy::binding`].

mod defaults;
mod policy;
mod pool;
mod rank_file;

use rankrun_protocol::Dialect;
use rankrun_protocol::binding::{BindTo, Level};
use rankrun_protocol::spec::NodeSpec;

pub use self::policy::Policy;
use self::policy::{MapBy, RankBy};
use self::pool::{Candidate, Pool};
use self::rank_file::RankFile;
use super::access::{Access, NodeTable};
use super::hardware::Hardware;
use super::host_lists::HostLists;
use super::placement::{Dealer, Placed, asked_counts, checked_total};
use super::slots::SlotList;
use crate::options::{Error, Request};

/// Leaves in `lists` the slots that were found for each host.
pub fn place(
    policy: &Policy,
    request: &Request,
    access: &Access,
    lists: &mut HostLists,
    hardware: &Hardware,
    notes: &mut Vec<String>,
) -> Result<Placed, Error> {
    if let (Some(MapBy::Sequence), Some(path)) = (policy.map_by, &policy.file) {
        (lists.whole, lists.own, lists.whole_allocation) = (SlotList::read(path)?, Vec::new(), false);
    }
    let mut pool = Pool::new(policy, request, access, lists, hardware)?;
    let mut nodes = Vec::new();
    let mut dealer = Dealer::new(NodeTable::new(access, &mut nodes));
    let asked = asked_counts(request)?;
    let mut counts = Vec::new();
    let mut rank_file = None;
    match (policy.map_by, &policy.file) {
        (Some(MapBy::RankFile), Some(path)) => {
            let file = rank_file.insert(RankFile::read(path, &pool.entries(), policy.cpu())?);
            counts = fill_in(&asked, file.rank_count())?;
            for rank in 0..counts.iter().sum() {
                dealer.give(&file.line(rank)?.host, 1)?;
            }
        }
        (Some(MapBy::Sequence), _) => {
            let lines = lists.whole.0.iter().flat_map(|entry| std::iter::repeat_n(entry, entry.mentions as usize));
            let lines: Vec<_> = lines.collect();
            counts = fill_in(&asked, lines.len() as u32)?;
            let total = counts.iter().sum::<u32>() as usize;
            let too_few = || Error::Impossible(format!("--map-by seq needs a line for each of the {total} ranks"));
            for entry in lines.get(..total).ok_or_else(too_few)? {
                dealer.give(entry, 1)?;
            }
        }
        _ => {
            for (index, &count) in asked.iter().enumerate() {
                let candidates = pool.candidates(lists.own_list(index));
                let shares = map(policy, request.dialect(), &pool, &candidates, count, &counts)?;
                counts.push(shares.iter().sum());
                rank(policy, request.dialect(), &mut pool, &candidates, &shares, &mut dealer)?;
            }
        }
    }
    let placement = dealer.finish();
    let is_oversubscribed = pool.check_oversubscription(policy, request.dialect(), notes)?;
    let mut binding = policy.binding(request.dialect(), placement.size(), is_oversubscribed);
    if let Some(file) = rank_file.filter(|_| policy.bind_to != Some(policy::Bind::None)) {
        bind_by_file(&file, &placement, &mut nodes)?;
        binding = BindTo::None;
    }
    let slots = pool.slot_list();
    lists.whole_allocation &= slots.0.iter().map(|entry| &entry.host).eq(lists.whole.0.iter().map(|entry| &entry.host));
    (lists.listed_slots, lists.whole) = (slots.slots(), slots);
    Ok(Placed { counts, nodes, placement, binding: Some(binding) })
}

/// A segment without a count takes what the earlier ones have left of `available`.
fn fill_in(asked: &[Option<u32>], available: u32) -> Result<Vec<u32>, Error> {
    let mut counts = Vec::new();
    for count in asked {
        let left = available.saturating_sub(counts.iter().sum()).max(1);
        counts.push(checked_total(&counts, count.unwrap_or(left).into())?);
    }
    Ok(counts)
}

/// How many of a segment's ranks each candidate gets. `earlier` are the counts of the segments before it.
fn map(
    policy: &Policy,
    dialect: Dialect,
    pool: &Pool,
    candidates: &[Candidate],
    asked: Option<u32>,
    earlier: &[u32],
) -> Result<Vec<u32>, Error> {
    let sum = |room: &[u32]| room.iter().copied().map(u64::from).sum::<u64>();
    let objects = |level| candidates.iter().map(|own| pool.objects(own, level)).collect::<Result<Vec<_>, _>>();
    let (all_at_once, one_each) = (vec![u32::MAX; candidates.len()], vec![1; candidates.len()]);
    let mut shares = vec![0; candidates.len()];
    let mut add = |count, steps: &[u32], room: &[u32]| {
        let mut given = 0;
        for (host, ranks) in in_turns(count, steps, room) {
            shares[host] += ranks;
            given += ranks;
        }
        given
    };
    let free: Vec<_> = candidates.iter().map(|own| pool.free_slots(own)).collect();
    if let Some(MapBy::PerObject(each, level)) = policy.map_by {
        let room: Vec<_> = objects(level)?.iter().map(|objects| objects.saturating_mul(each)).collect();
        let count = checked_total(earlier, asked.map_or(sum(&room), u64::from))?;
        // A smaller job stays within the hosts' slots if it can.
        let within_slots: Vec<_> = room.iter().zip(&free).map(|(&room, &free)| room.min(free)).collect();
        let fits =
            dialect.is_open_mpi() && policy.may_oversubscribe != Some(true) && sum(&within_slots) >= count.into();
        if add(count, &all_at_once, if fits { &within_slots } else { &room }) < count {
            let kind = if level == Level::Machine { "host".to_owned() } else { level.to_string() };
            let problem = format!("{each} for each {kind} makes {} ranks, and -n asks for {count}", sum(&room));
            return Err(Error::Impossible(format!("{problem}; name more hosts, or leave -n out")));
        }
        return Ok(shares);
    }
    let count = checked_total(earlier, asked.map_or(sum(&free).max(1), u64::from))?;
    let steps = match policy.map_by {
        Some(MapBy::Node) => one_each.clone(),
        Some(MapBy::Object(level)) if policy.spans => objects(level)?,
        _ => all_at_once,
    };
    // By node, too many ranks are dealt as if the hosts had no slots.
    let ignores_slots = policy.map_by == Some(MapBy::Node) && u64::from(count) > sum(&free);
    let within_slots = if ignores_slots { vec![0; free.len()] } else { free };
    let excess = count - add(count, &steps, &within_slots);
    let spare: Vec<_> =
        candidates.iter().zip(&within_slots).map(|(own, &taken)| pool.limit(own).saturating_sub(taken)).collect();
    if add(excess, &one_each, &spare) < excess {
        return Err(Error::Impossible(format!("{count} ranks are more than the hosts' max_slots allow")));
    }
    Ok(shares)
}

/// Numbers a segment's ranks across the hosts.
fn rank(
    policy: &Policy,
    dialect: Dialect,
    pool: &mut Pool,
    candidates: &[Candidate],
    shares: &[u32],
    dealer: &mut Dealer,
) -> Result<(), Error> {
    let count = shares.iter().sum();
    let step = |candidate| match policy.ranking(dialect) {
        RankBy::Node => Ok(1),
        RankBy::Span(level) => pool.objects(candidate, level.unwrap_or(policy.map_level(dialect, count))),
        _ => Ok(u32::MAX),
    };
    let steps = candidates.iter().map(step).collect::<Result<Vec<_>, _>>()?;
    for (host, ranks) in in_turns(count, &steps, shares) {
        dealer.give(pool.take(&candidates[host], ranks), ranks)?;
    }
    Ok(())
}

/// Goes round the hosts, giving each up to its step at a visit and up to its room in all, until `count` are given or
/// no room is left. Returns each visit's host and ranks.
fn in_turns(mut count: u32, steps: &[u32], room: &[u32]) -> Vec<(usize, u32)> {
    let mut open: Vec<_> = room.iter().copied().enumerate().collect();
    let mut visits = Vec::new();
    while count > 0 && !open.is_empty() {
        open.retain_mut(|(host, room)| {
            let ranks = count.min(*room).min(steps[*host].max(1));
            if ranks > 0 {
                visits.push((*host, ranks));
            }
            count -= ranks;
            *room -= ranks;
            *room > 0
        });
    }
    visits
}

fn bind_by_file(file: &RankFile, placement: &rankrun_pmi::Placement, nodes: &mut [NodeSpec]) -> Result<(), Error> {
    let mut entries = vec![Vec::new(); nodes.len()];
    for (node, ranks) in placement.runs() {
        for rank in ranks {
            entries[node.0 as usize].push(file.line(rank)?.cpus.clone());
        }
    }
    for (node, entries) in nodes.iter_mut().zip(entries) {
        node.binding = Some(BindTo::Listed(entries).into());
    }
    Ok(())
}
