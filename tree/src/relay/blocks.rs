//! The blocks of large fences, which proxies fetch from their parents on demand. Each relay asks
//! for a block once, and keeps it for its other children.
//!
//! A relay has one request under way, and what is wanted meanwhile goes into the next. A parent so
//! gets few messages however many ranks ask, and never has more than one answer queued for a child.

use std::collections::{HashMap, HashSet, VecDeque};

use bytes::Bytes;
use rankrun_pmi::{Fence, NodeId, Release, WorldId};
use rankrun_protocol::message::BlockId;

/// About 2 MB of the smallest blocks, which keeps a link busy and does not hold up a signal for long.
const MOST_AT_ONCE: usize = 64;

#[derive(Default)]
pub struct Blocks {
    known: HashMap<BlockId, Bytes>,
    /// Those that we have asked the parent for, or will.
    wanted: HashSet<BlockId>,
    unasked: VecDeque<BlockId>,
    is_asking: bool,
    requests: Vec<(NodeId, Vec<BlockId>)>,
    tables: u32,
    /// The world that each table belongs to.
    owners: HashMap<u32, WorldId>,
}

impl Blocks {
    /// At the root: turns a complete fence into its release, and keeps what that leaves out.
    pub fn publish(&mut self, fence: &Fence, data: Vec<Bytes>) -> Release {
        let table = self.tables;
        self.tables = self.tables.wrapping_add(1);
        let (release, blocks) = rankrun_pmi::publish(fence, data, table);
        self.known.extend((0..).map(|index| BlockId { table, index }).zip(blocks));
        self.handle_release(fence, &release);
        release
    }

    pub fn handle_release(&mut self, fence: &Fence, release: &Release) {
        if let (Release::Split { table, .. }, Some((world, _))) = (release, fence.members.first()) {
            self.owners.insert(*table, *world);
        }
    }

    /// Frees the blocks of a world that has ended.
    pub fn retire(&mut self, world: WorldId) {
        for (table, _) in self.owners.extract_if(|_, owner| *owner == world) {
            self.known.retain(|block, _| block.table != table);
        }
    }

    pub fn handle_request(&mut self, asker: NodeId, blocks: Vec<BlockId>) {
        let missing = blocks.iter().filter(|block| !self.known.contains_key(block) && self.wanted.insert(**block));
        self.unasked.extend(missing);
        self.requests.push((asker, blocks));
    }

    pub fn handle_answer(&mut self, blocks: &[(BlockId, Bytes)]) {
        self.is_asking = false;
        for (block, data) in blocks {
            self.wanted.remove(block);
            self.known.insert(*block, data.clone());
        }
    }

    /// What to ask the parent for now.
    pub fn poll_request(&mut self) -> Option<Vec<BlockId>> {
        if self.is_asking || self.unasked.is_empty() {
            return None;
        }
        self.is_asking = true;
        Some(self.unasked.drain(..self.unasked.len().min(MOST_AT_ONCE)).collect())
    }

    /// Takes the requests whose blocks are all here.
    pub fn take_answers(&mut self) -> Vec<(NodeId, Vec<(BlockId, Bytes)>)> {
        let known = &self.known;
        let complete = self.requests.extract_if(.., |(_, blocks)| blocks.iter().all(|block| known.contains_key(block)));
        let with_data = |block| (block, known[&block].clone());
        complete.map(|(asker, blocks)| (asker, blocks.into_iter().map(with_data).collect())).collect()
    }
}

#[cfg(test)]
mod tests {
    use std::ops::Range;

    use super::*;

    fn ids(indexes: Range<u32>) -> Vec<BlockId> {
        indexes.map(|index| BlockId { table: 0, index }).collect()
    }

    fn with_data(indexes: Range<u32>) -> Vec<(BlockId, Bytes)> {
        ids(indexes).into_iter().map(|block| (block, block.index.to_string().into())).collect()
    }

    #[test]
    fn only_a_retired_worlds_blocks_are_freed() {
        let mut blocks = Blocks::default();
        let fence = Fence { members: vec![(WorldId(1), rankrun_pmi::RankSet::new())], tag: String::new() };
        blocks.handle_release(&fence, &Release::Split { table: 0, directory: Bytes::new() });
        blocks.handle_answer(&with_data(0..2));
        blocks.retire(WorldId(2));
        assert_eq!(blocks.known.len(), 2);
        blocks.retire(WorldId(1));
        assert_eq!((blocks.known.len(), blocks.owners.len()), (0, 0));
    }

    #[test]
    fn each_block_is_asked_for_once_and_only_one_request_is_under_way() {
        let mut blocks = Blocks::default();
        blocks.handle_request(NodeId(1), ids(0..1));
        assert_eq!(blocks.poll_request(), Some(ids(0..1)));
        blocks.handle_request(NodeId(2), ids(0..20));
        blocks.handle_request(NodeId(3), ids(10..80));
        assert_eq!((blocks.poll_request(), blocks.take_answers()), (None, vec![]));

        for (arrives, asker, answer, next) in
            [(0..1, 1, 0..1, Some(ids(1..65))), (1..65, 2, 0..20, Some(ids(65..80))), (65..80, 3, 10..80, None)]
        {
            blocks.handle_answer(&with_data(arrives));
            assert_eq!(blocks.take_answers(), [(NodeId(asker), with_data(answer))]);
            assert_eq!(blocks.poll_request(), next);
        }
        blocks.handle_request(NodeId(4), ids(7..9));
        assert_eq!((blocks.poll_request(), blocks.take_answers()), (None, vec![(NodeId(4), with_data(7..9))]));
    }
}
