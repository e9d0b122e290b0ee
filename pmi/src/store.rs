//! One world's key-value space as one node sees it: its own ranks' puts, and what fences brought.

use std::collections::{BTreeSet, HashMap};

use bytes::Bytes;

use crate::Release;
use crate::table::{self, Table};

#[derive(Default)]
pub(crate) struct Store {
    own: HashMap<Bytes, Put>,
    /// The keys of `own` that some node of the world may not have.
    unshared: BTreeSet<Bytes>,
    /// One for each fence that brought data, oldest first.
    layers: Vec<Layer>,
}

struct Put {
    value: Bytes,
    /// The first layer that can hold a newer value.
    newer_from: usize,
}

enum Layer {
    Whole(Vec<Bytes>),
    Split { table: u32, directory: Bytes, blocks: HashMap<u32, Bytes> },
}

/// The block of a split table that has to be fetched before a key can be looked up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct MissingBlock {
    pub table: u32,
    pub block: u32,
}

impl Store {
    /// A store that starts with entries which every node has.
    pub fn new(preput: Vec<(Bytes, Bytes)>) -> Self {
        let own = preput.into_iter().map(|(key, value)| (key, Put { value, newer_from: 0 })).collect();
        Self { own, ..Self::default() }
    }

    pub fn put(&mut self, key: &[u8], value: &[u8]) {
        let key = Bytes::copy_from_slice(key);
        self.unshared.insert(key.clone());
        // The next fence's layer will hold this same value, so only a layer after that can hold a newer one.
        self.own.insert(key, Put { value: Bytes::copy_from_slice(value), newer_from: self.layers.len() + 1 });
    }

    pub fn get(&self, key: &[u8]) -> Result<Option<&[u8]>, MissingBlock> {
        let own = self.own.get(key);
        for layer in self.layers.iter().skip(own.map_or(0, |put| put.newer_from)).rev() {
            if let Some(value) = layer.get(key)? {
                return Ok(Some(value));
            }
        }
        Ok(own.map(|put| &put.value[..]))
    }

    /// This node's data for a fence. What goes to only a part of the world is sent again later.
    pub fn contribution(&mut self, to_whole_world: bool) -> Bytes {
        let entries: Vec<_> = self.unshared.iter().map(|key| (&key[..], &self.own[key].value[..])).collect();
        let data = table::encode(&entries);
        if to_whole_world {
            self.unshared.clear();
        }
        data
    }

    pub fn add_release(&mut self, release: &Release) {
        self.layers.push(match release {
            Release::Whole(parts) if parts.is_empty() => return,
            Release::Whole(parts) => Layer::Whole(parts.clone()),
            Release::Split { table, directory } => {
                Layer::Split { table: *table, directory: directory.clone(), blocks: HashMap::new() }
            }
        });
    }

    pub fn add_block(&mut self, missing: MissingBlock, data: &Bytes) {
        for layer in &mut self.layers {
            if let Layer::Split { table, blocks, .. } = layer
                && *table == missing.table
            {
                blocks.insert(missing.block, data.clone());
            }
        }
    }
}

impl Layer {
    fn get(&self, key: &[u8]) -> Result<Option<&[u8]>, MissingBlock> {
        match self {
            Self::Whole(parts) => Ok(parts.iter().find_map(|part| Table::new(part).get(key))),
            Self::Split { table, directory, blocks } => {
                let Some(block) = Table::new(directory).floor(key) else { return Ok(None) };
                let missing = MissingBlock { table: *table, block: block as u32 };
                Ok(Table::new(blocks.get(&missing.block).ok_or(missing)?).get(key))
            }
        }
    }
}
