//! Which node each rank of a world is on, stored so that its size grows with the pattern and not with the ranks.

use std::ops::Range;

use serde::{Deserialize, Deserializer, Serialize};

use crate::{NodeId, NodeSet, Rank, RankSet};

/// Deals the next ranks to `nodes` consecutive nodes, `each` consecutive ranks to every one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Block {
    pub first: NodeId,
    pub nodes: u32,
    pub each: u32,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Placement {
    #[serde(deserialize_with = "sound_blocks")]
    blocks: Vec<Block>,
}

/// The arithmetic below trusts that no block is empty and that nodes and ranks can be numbered.
fn sound_blocks<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<Block>, D::Error> {
    let blocks = Vec::<Block>::deserialize(from)?;
    let size = blocks.iter().try_fold(0u32, |size, block| {
        block.first.0.checked_add(block.nodes)?;
        size.checked_add(block.nodes.checked_mul(block.each).filter(|&ranks| ranks > 0)?)
    });
    size.map(|_| blocks).ok_or_else(|| serde::de::Error::custom("an impossible placement"))
}

impl Placement {
    /// Places the next `count` ranks on `node`.
    pub fn push(&mut self, node: NodeId, mut count: u32) {
        if count == 0 {
            return;
        }
        if let Some(last) = self.blocks.last_mut()
            && last.first.0 + last.nodes - 1 == node.0
        {
            count += last.each;
            last.nodes -= 1;
            if last.nodes == 0 {
                self.blocks.pop();
            }
        }
        match self.blocks.last_mut() {
            Some(last) if last.each == count && last.first.0 + last.nodes == node.0 => last.nodes += 1,
            _ => self.blocks.push(Block { first: node, nodes: 1, each: count }),
        }
    }

    pub fn blocks(&self) -> &[Block] {
        &self.blocks
    }

    pub fn size(&self) -> u32 {
        self.spans().last().map_or(0, |(_, ranks)| ranks.end)
    }

    /// Every stretch of consecutive ranks on one node, in rank order.
    pub fn runs(&self) -> impl Iterator<Item = (NodeId, Range<u32>)> + '_ {
        self.spans().flat_map(|(block, ranks)| {
            (0..block.nodes).map(move |i| {
                let start = ranks.start + i * block.each;
                (NodeId(block.first.0 + i), start..start + block.each)
            })
        })
    }

    pub fn nodes(&self) -> NodeSet {
        self.nodes_of(&RankSet::everything())
    }

    pub fn node_of(&self, rank: Rank) -> Option<NodeId> {
        self.nodes_of(&RankSet::one(rank)).first()
    }

    /// The nodes that hold at least one of `ranks`.
    pub fn nodes_of(&self, ranks: &RankSet) -> NodeSet {
        let nodes = self.spans().flat_map(|(block, span)| {
            let node = move |rank: u32| block.first.0 + (rank - span.start) / block.each;
            ranks.overlapping(span.start..span.end).map(move |part| (node(part.start), node(part.end - 1) + 1))
        });
        nodes.collect::<Vec<_>>().into()
    }

    pub fn ranks_on(&self, node: NodeId) -> RankSet {
        self.ranks_on_nodes(&NodeSet::one(node))
    }

    pub fn ranks_on_nodes(&self, nodes: &NodeSet) -> RankSet {
        let ranks = self.spans().flat_map(|(block, span)| {
            let rank = move |node: u32| span.start + (node - block.first.0) * block.each;
            let window = block.first.0..block.first.0 + block.nodes;
            nodes.overlapping(window).map(move |part| (rank(part.start), rank(part.end)))
        });
        ranks.collect::<Vec<_>>().into()
    }

    /// Each block with the ranks that it places.
    fn spans(&self) -> impl Iterator<Item = (Block, Range<u32>)> + '_ {
        self.blocks.iter().scan(0u32, |next, &block| {
            let start = *next;
            *next = start.saturating_add(block.nodes.saturating_mul(block.each));
            Some((block, start..*next))
        })
    }
}

/// From the node of each rank in turn.
impl FromIterator<NodeId> for Placement {
    fn from_iter<I: IntoIterator<Item = NodeId>>(nodes: I) -> Self {
        let mut placement = Self::default();
        for node in nodes {
            placement.push(node, 1);
        }
        placement
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_regular_placement_is_one_block() {
        let placement: Placement = (0..10_000).map(|rank| NodeId(rank / 100)).collect();
        assert_eq!(placement.blocks(), [Block { first: NodeId(0), nodes: 100, each: 100 }]);
    }

    #[test]
    fn agrees_with_a_plain_list() {
        let mut random = fastrand::Rng::with_seed(2);
        for _ in 0..500 {
            let list: Vec<_> = (0..random.usize(1..30)).map(|_| NodeId(random.u32(..3))).collect();
            let placement: Placement = list.iter().copied().collect();
            assert_eq!(placement.size() as usize, list.len());
            assert!(placement.runs().flat_map(|(node, ranks)| ranks.map(move |_| node)).eq(list.iter().copied()));
            for (rank, &node) in (0..).map(Rank).zip(&list) {
                assert_eq!(placement.node_of(rank), Some(node));
                assert!(placement.ranks_on(node).contains(rank));
                assert!(!placement.ranks_on(NodeId((node.0 + 1) % 3)).contains(rank));
            }
        }
    }
}
