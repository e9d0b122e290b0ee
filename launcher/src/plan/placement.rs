//! Deals ranks to hosts, for every dialect and for spawns.

use std::collections::HashMap;

use rankrun_pmi::{NodeId, Placement};
use rankrun_protocol::binding::BindTo;
use rankrun_protocol::spec::NodeSpec;

use super::access::NodeTable;
use super::slots::{Entry, SlotList};
use super::{MAX_RANKS, MAX_RANKS_PER_NODE};
use crate::options::given::count;
use crate::options::table::Key;
use crate::options::{Error, Request};

/// Where the first world's ranks go.
pub struct Placed {
    /// The number of ranks in each segment.
    pub counts: Vec<u32>,
    pub nodes: Vec<NodeSpec>,
    pub placement: Placement,
    /// The binding, if it follows from the placement and not from Hydra's options.
    pub binding: Option<BindTo>,
}

/// The `-n` of each segment.
pub fn asked_counts(request: &Request) -> Result<Vec<Option<u32>>, Error> {
    let asked = |index| request.options.in_segment(index, Key::Count).map(|given| given.parse(count(MAX_RANKS)));
    (0..request.commands.len()).map(|index| asked(index).transpose()).collect()
}

/// Returns `ranks`, unless they are too many for one world together with the `earlier` segments.
pub fn checked_total(earlier: &[u32], ranks: u64) -> Result<u32, Error> {
    let total = ranks + u64::from(earlier.iter().sum::<u32>());
    if total > MAX_RANKS.into() {
        return Err(Error::Impossible(format!("{total} ranks are more than the limit of {MAX_RANKS}")));
    }
    Ok(ranks as u32)
}

/// A world's placement as it grows.
pub struct Dealer<'a> {
    pub table: NodeTable<'a>,
    placement: Placement,
    /// Ranks on each machine, where `None` is this one under any of its names.
    load: HashMap<Option<NodeId>, u32>,
    /// Where the last segment on each list stopped.
    cursors: Vec<(&'a SlotList, Cursor)>,
}

#[derive(Clone, Copy, Default)]
struct Cursor {
    entry: usize,
    taken: u32,
}

impl<'a> Dealer<'a> {
    pub fn new(table: NodeTable<'a>) -> Self {
        Self { table, placement: Placement::default(), load: HashMap::new(), cursors: Vec::new() }
    }

    /// Places the next `count` ranks on one host.
    pub fn give(&mut self, entry: &Entry, count: u32) -> Result<(), Error> {
        if count == 0 {
            return Ok(());
        }
        let node = self.table.add(entry);
        let load = self.load.entry((!self.table.node(node).local).then_some(node)).or_default();
        *load = load.saturating_add(count);
        if *load > MAX_RANKS_PER_NODE {
            let host = &entry.host.name;
            return Err(Error::Impossible(format!(
                "{host} would get more than the limit of {MAX_RANKS_PER_NODE} ranks on one machine; name more hosts"
            )));
        }
        self.placement.push(node, count);
        Ok(())
    }

    /// Gives each host in turn as many ranks as it has slots, and starts over until `count` are placed.
    pub fn cycle(&mut self, list: &'a SlotList, mut count: u32) -> Result<(), Error> {
        let known = self.cursors.iter().position(|(known, _)| std::ptr::eq(*known, list) || *known == list);
        let mut cursor = known.map_or_else(Cursor::default, |place| self.cursors.swap_remove(place).1);
        while count > 0 {
            let entry = &list.0[cursor.entry];
            let share = count.min(entry.slots - cursor.taken);
            self.give(entry, share)?;
            count -= share;
            cursor.taken += share;
            if cursor.taken == entry.slots {
                cursor = Cursor { entry: (cursor.entry + 1) % list.0.len(), taken: 0 };
            }
        }
        self.cursors.push((list, cursor));
        Ok(())
    }

    pub fn finish(self) -> Placement {
        self.placement
    }
}
