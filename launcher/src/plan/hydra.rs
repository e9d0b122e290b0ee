//! Hydra's way to choose each rank's host, which is also Intel's: each host in turn gets as many as it has slots.

use super::access::{Access, NodeTable};
use super::host_lists::HostLists;
use super::placement::{Dealer, Placed, asked_counts, checked_total};
use super::rankmap::RankMap;
use super::slots::{Entry, SlotList, SlotSource};
use crate::options::table::Key;
use crate::options::{Error, Request};

pub fn place(request: &Request, access: &Access, lists: &HostLists) -> Result<Placed, Error> {
    let hosts = &lists.whole.0;
    if let Some(entry) = hosts.iter().find(|entry| entry.source == SlotSource::Cpus) {
        return Err(Error::Impossible(format!(
            "{}:* needs --dialect openmpi; give a number of slots",
            entry.host.name
        )));
    }
    let mut counts = Vec::new();
    for (index, asked) in asked_counts(request)?.into_iter().enumerate() {
        counts.push(checked_total(&counts, asked.map_or_else(|| lists.of_segment(index).slots(), u64::from))?);
    }
    let total = counts.iter().sum();
    let mut nodes = Vec::new();
    let mut dealer = Dealer::new(NodeTable::new(access, &mut nodes));
    if let Some(map) = request.options.parse(Key::RankMap, |text| RankMap::parse(text, hosts.len()))? {
        map.deal(total, |host, count| dealer.give(&hosts[host], count))?;
    } else if HostMapping::of(request)? != HostMapping::Node {
        for (index, &count) in counts.iter().enumerate() {
            dealer.cycle(lists.of_segment(index), count)?;
        }
    } else if lists.own.is_empty() {
        for entry in interleave(&lists.whole, total) {
            dealer.give(entry, 1)?;
        }
    } else {
        for entry in counts.iter().enumerate().flat_map(|(index, &count)| interleave(lists.of_segment(index), count)) {
            dealer.give(entry, 1)?;
        }
    }
    let placement = dealer.finish();
    Ok(Placed { counts, nodes, placement, binding: None })
}

/// The values of Open MPI's `--map-by` that choose only a rank's host, and so fit into Hydra's way.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum HostMapping {
    /// Neither of them was given.
    Absent,
    /// `slot`, which is how ranks are placed anyway.
    Slot,
    /// `node`: one rank to each host in turn.
    Node,
}

impl HostMapping {
    pub fn of(request: &Request) -> Result<Self, Error> {
        let text = request.options.text(Key::MapBy)?.map(|text| text.to_ascii_lowercase());
        Ok(match text.as_deref().map(|text| text.trim_end_matches(":oversubscribe")) {
            Some("slot" | "") => Self::Slot,
            Some("node") => Self::Node,
            _ => Self::Absent,
        })
    }
}

/// The list with each slot on its own, one from every host before any host's next.
fn interleave(list: &SlotList, wanted: u32) -> impl Iterator<Item = &Entry> {
    let mut open: Vec<_> = list.0.iter().collect();
    let rounds = (0..).map_while(move |round| {
        open.retain(|entry| entry.slots > round);
        (!open.is_empty()).then(|| open.clone())
    });
    rounds.flatten().cycle().take(wanted as usize)
}
