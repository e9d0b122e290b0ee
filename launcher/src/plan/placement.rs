//! Deals ranks to hosts.

use std::collections::HashMap;

use rankrun_pmi::{NodeId, Placement};

use super::MAX_RANKS_PER_NODE;
use super::access::NodeTable;
use super::slots::{Entry, SlotList};
use crate::options::Error;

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

/// The list with each slot on its own, one from every host before any host's next.
pub fn interleave(list: &SlotList, wanted: u32) -> impl Iterator<Item = &Entry> {
    let mut open: Vec<_> = list.0.iter().collect();
    let rounds = (0..).map_while(move |round| {
        open.retain(|entry| entry.slots > round);
        (!open.is_empty()).then(|| open.clone())
    });
    rounds.flatten().cycle().take(wanted as usize)
}
