//! A barrier as it travels between nodes, and what the root makes of the data that it gathered.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::table::{self, Entry, Table};
use crate::{RankSet, WorldId};

/// Up to this much of a fence's data is sent to every node.
const MAX_WHOLE: usize = 4 << 20;
const MIN_BLOCK: usize = 32 << 10;
const MAX_BLOCKS: usize = 4096;

/// Identifies one barrier. It is the same on every node.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Fence {
    pub members: Vec<(WorldId, RankSet)>,
    /// Tells apart barriers of the same members.
    pub tag: String,
}

impl Fence {
    /// A tag with this prefix marks data that only `libpmix` can read.
    pub const PMIX: &str = "pmix";

    pub fn is_pmix(&self) -> bool {
        self.tag.starts_with(Self::PMIX)
    }
}

/// What ends a barrier.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Release {
    /// All the data.
    Whole(Vec<Bytes>),
    /// The first key of each block. Nodes fetch the blocks that their ranks ask for.
    Split { table: u32, directory: Bytes },
}

/// Joins every node's data for `fence`. If that is too much to broadcast, it also returns the
/// blocks that nodes may fetch under the number `table`.
pub fn publish(fence: &Fence, parts: Vec<Bytes>, table: u32) -> (Release, Vec<Bytes>) {
    if fence.is_pmix() {
        return (Release::Whole(parts), Vec::new());
    }
    // Counted first, since a list that grows by doubling can take 30 MB too much at a million ranks.
    let every = || parts.iter().flat_map(|part| Table::new(part).entries());
    let mut entries = Vec::with_capacity(every().count());
    entries.extend(every());
    entries.sort_by_key(|entry| entry.0);
    entries.dedup_by_key(|entry| entry.0);
    let total = entries.iter().map(table::size_of_entry).sum();
    if total <= MAX_WHOLE {
        let whole = (total > 0).then(|| table::encode(&entries));
        return (Release::Whole(whole.into_iter().collect()), Vec::new());
    }
    let blocks = cut(&entries, total);
    let first_keys: Vec<Entry<'_>> = blocks.iter().map(|block| (block[0].0, &[][..])).collect();
    (Release::Split { table, directory: table::encode(&first_keys) }, blocks.into_iter().map(table::encode).collect())
}

fn cut<'a, 'b>(entries: &'a [Entry<'b>], mut left: usize) -> Vec<&'a [Entry<'b>]> {
    let target = left.div_ceil(MAX_BLOCKS).max(MIN_BLOCK);
    let (mut blocks, mut start, mut size) = (Vec::new(), 0, 0);
    for (index, entry) in entries.iter().enumerate() {
        size += table::size_of_entry(entry);
        left -= table::size_of_entry(entry);
        if left == 0 || (size >= target && left >= target) {
            blocks.push(&entries[start..=index]);
            (start, size) = (index + 1, 0);
        }
    }
    blocks
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn blocks_are_neither_small_nor_many() {
        let value = [0; 1000];
        for count in [4200, 5001, 200_000] {
            let entries = vec![(&b"key"[..], &value[..]); count];
            let size = |entries: &[Entry<'_>]| entries.iter().map(table::size_of_entry).sum::<usize>();
            let blocks = cut(&entries, size(&entries));
            assert!((100..=MAX_BLOCKS).contains(&blocks.len()));
            assert!(blocks.iter().all(|block| size(block) >= MIN_BLOCK));
            assert_eq!(blocks.iter().map(|block| block.len()).sum::<usize>(), count);
        }
    }

    #[test]
    fn pmix_data_is_passed_on_untouched() {
        let fence = Fence { members: Vec::new(), tag: "pmix 1".into() };
        let parts = vec![Bytes::from(vec![7; MAX_WHOLE]); 2];
        assert_eq!(publish(&fence, parts.clone(), 0), (Release::Whole(parts), Vec::new()));
    }
}
