//! The blocks of large fences, which proxies fetch from their parents on demand. Each relay asks
//! for a block once, and keeps it for its other children.
//!
//! A relay has one request under way, and what is wanted meanwhile goes into the next. A parent so
//! gets few messages however many ranks ask, and never has more than one answer queued for a child.

use std::collections::{HashMap, HashSet, VecDeque};

use bytes::Bytes;
use rankrun_pmi::{Fence, NodeId, Release};

use crate::message::BlockId;

/// About 4 MB of the smallest blocks, which keeps a link busy and does not hold up a signal for long.
const MOST_AT_ONCE: usize = 128;

#[derive(Default)]
pub struct Blocks {
    known: HashMap<BlockId, Bytes>,
    /// Those that we have asked the parent for, or will.
    wanted: HashSet<BlockId>,
    unasked: VecDeque<BlockId>,
    is_asking: bool,
    requests: Vec<(NodeId, Vec<BlockId>)>,
    tables: u32,
}

impl Blocks {
    /// At the root: turns a complete fence into its release, and keeps what that leaves out.
    pub fn publish(&mut self, fence: &Fence, data: Vec<Bytes>) -> Release {
        let table = self.tables;
        self.tables = self.tables.wrapping_add(1);
        let (release, blocks) = rankrun_pmi::publish(fence, data, table);
        self.known.extend((0..).map(|index| BlockId { table, index }).zip(blocks));
        release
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
