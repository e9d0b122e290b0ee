//! The blocks of large fences, which proxies fetch from their parents on demand. Each relay asks
//! for a block once, and keeps it for its other children.

use std::collections::HashMap;

use bytes::Bytes;
use rankrun_pmi::{Fence, NodeId, NodeSet, Release};

use crate::message::BlockId;

#[derive(Default)]
pub struct Blocks {
    known: HashMap<BlockId, Bytes>,
    wanted: HashMap<BlockId, NodeSet>,
    tables: u32,
}

pub enum Lookup {
    Here(Bytes),
    AskParent,
    AlreadyAsked,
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

    pub fn look_up(&mut self, block: BlockId, asker: NodeId) -> Lookup {
        if let Some(data) = self.known.get(&block) {
            return Lookup::Here(data.clone());
        }
        let askers = self.wanted.entry(block).or_default();
        let first = askers.is_empty();
        askers.insert(asker);
        if first { Lookup::AskParent } else { Lookup::AlreadyAsked }
    }

    /// Returns who asked for it.
    pub fn store(&mut self, block: BlockId, data: Bytes) -> NodeSet {
        self.known.insert(block, data);
        self.wanted.remove(&block).unwrap_or_default()
    }
}
