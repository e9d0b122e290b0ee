//! Ranks of any world, and their hosts, within sentences.

use rankrun_pmi::NodeSet;
use rankrun_protocol::Ranks;

use crate::job::layout::Layout;
use crate::render::words;

/// The set, cut short if it is scattered.
pub fn brief(ranks: &Ranks) -> String {
    words::shortened(ranks.to_string(), ranks.len())
}

/// `rank 3` or `ranks 0-2`.
pub fn named(ranks: &Ranks) -> String {
    format!("{} {}", by_number(ranks, "rank", "ranks"), brief(ranks))
}

/// [`named`], to begin a sentence with.
pub fn subject(ranks: &Ranks) -> String {
    format!("{} {}", by_number(ranks, "Rank", "Ranks"), brief(ranks))
}

pub fn by_number<'a>(ranks: &Ranks, one: &'a str, many: &'a str) -> &'a str {
    if ranks.len() == 1 { one } else { many }
}

pub fn hosts(ranks: &Ranks, layout: &Layout) -> String {
    let mut nodes = NodeSet::new();
    ranks.worlds().for_each(|(world, ranks)| nodes.merge(&layout.nodes_of(world, ranks)));
    words::hosts(&nodes, layout)
}
