//! Merging on the way up: each [`Part`] is held until the whole subtree has given its share, so a
//! parent hears once from each child however many nodes are behind it.

use std::collections::HashMap;
use std::time::Duration;

use rankrun_pmi::{Fence, Index, NodeSet, RangeSet, WorldId};
use rankrun_protocol::Instant;
use rankrun_protocol::message::Part;
use rankrun_protocol::query::QueryId;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Key {
    Ready(WorldId),
    Fence(Fence),
    Ended(WorldId),
    Answer(QueryId),
}

#[derive(Default)]
pub struct Gathers {
    open: HashMap<Key, Gather>,
    /// Counts gathers as they open, since they must go up in an order that is the same every run.
    opened: u64,
}

struct Gather {
    order: u64,
    awaited: NodeSet,
    /// The shares that have not been sent up yet, merged.
    held: Option<Held>,
}

struct Held {
    nodes: NodeSet,
    part: Part,
    due: Option<Instant>,
}

impl Key {
    pub fn of(part: &Part) -> Self {
        match part {
            Part::Ready { world, .. } => Self::Ready(*world),
            Part::Fence { fence, .. } => Self::Fence(fence.clone()),
            Part::Ended { world, .. } => Self::Ended(*world),
            Part::Answer { id, .. } => Self::Answer(*id),
        }
    }

    /// How long a share waits for the rest. The launcher needs early shares to name slow hosts, to
    /// notice a rank that left, and to answer despite a silent node. A fence is only sent when it is complete.
    fn hold_time(&self) -> Option<Duration> {
        match self {
            Self::Ready(_) => Some(Duration::from_millis(400)),
            Self::Ended(_) => Some(Duration::from_millis(50)),
            Self::Answer(_) => Some(Duration::from_millis(200)),
            Self::Fence(_) => None,
        }
    }
}

impl Gathers {
    pub fn is_open(&self, key: &Key) -> bool {
        self.open.contains_key(key)
    }

    pub fn open(&mut self, key: Key, awaited: NodeSet) {
        if !awaited.is_empty() {
            self.opened += 1;
            self.open.insert(key, Gather { order: self.opened, awaited, held: None });
        }
    }

    /// Drops what is held. Shares that still arrive pass through unmerged.
    pub fn close(&mut self, key: &Key) {
        self.open.remove(key);
    }

    /// Takes a share, and returns all that is held if it was the last.
    pub fn add(&mut self, now: Instant, nodes: NodeSet, part: Part) -> Option<(NodeSet, Part)> {
        let key = Key::of(&part);
        let Some(gather) = self.open.get_mut(&key) else { return Some((nodes, part)) };
        gather.awaited = gather.awaited.difference(&nodes);
        match &mut gather.held {
            Some(held) => {
                held.nodes.merge(&nodes);
                merge(&mut held.part, part);
            }
            None => gather.held = Some(Held { nodes, part, due: key.hold_time().map(|hold_time| now + hold_time) }),
        }
        if !gather.awaited.is_empty() {
            return None;
        }
        self.open.remove(&key)?.held.map(|held| (held.nodes, held.part))
    }

    /// Stops waiting for the nodes that `gone` names for each gather.
    pub fn stop_waiting_for(&mut self, gone: impl Fn(&Key) -> NodeSet) -> Vec<(NodeSet, Part)> {
        for (key, gather) in &mut self.open {
            gather.awaited = gather.awaited.difference(&gone(key));
        }
        let complete = self.take(|gather| gather.awaited.is_empty());
        self.open.retain(|_, gather| !gather.awaited.is_empty());
        complete
    }

    pub fn next_due(&self) -> Option<Instant> {
        self.open.values().filter_map(|gather| gather.held.as_ref()?.due).min()
    }

    pub fn take_due(&mut self, now: Instant) -> Vec<(NodeSet, Part)> {
        self.take(|gather| gather.held.as_ref().is_some_and(|held| held.due.is_some_and(|due| due <= now)))
    }

    fn take(&mut self, wanted: impl Fn(&Gather) -> bool) -> Vec<(NodeSet, Part)> {
        let mut gathers: Vec<_> = self.open.values_mut().filter(|gather| wanted(gather)).collect();
        gathers.sort_by_key(|gather| gather.order);
        gathers.into_iter().filter_map(|gather| gather.held.take()).map(|held| (held.nodes, held.part)).collect()
    }
}

fn merge(held: &mut Part, new: Part) {
    match (held, new) {
        (Part::Ready { obstacles, .. }, Part::Ready { obstacles: more, .. }) => merge_sets(obstacles, more),
        (Part::Fence { data, .. }, Part::Fence { data: more, .. }) => data.extend(more),
        (Part::Ended { fates, peaks, .. }, Part::Ended { fates: more, peaks: more_peaks, .. }) => {
            merge_sets(fates, more);
            peaks.merge(&more_peaks);
        }
        (Part::Answer { answer, .. }, Part::Answer { answer: more, .. }) => answer.merge(more),
        _ => unreachable!("parts with one key are of one kind"),
    }
}

/// Adds to a list that has one set for each distinct value, in order of first appearance.
pub fn merge_sets<K: PartialEq, T: Index>(
    list: &mut Vec<(K, RangeSet<T>)>,
    more: impl IntoIterator<Item = (K, RangeSet<T>)>,
) {
    for (value, set) in more {
        match list.iter_mut().find(|(known, _)| *known == value) {
            Some((_, known)) => known.merge(&set),
            None => list.push((value, set)),
        }
    }
}
