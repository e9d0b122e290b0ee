//! Finds the few entries on which ranks disagree, among millions on which they agree.
//!
//! An entry is dropped at the first vertex that has every rank's share of it. Entries that span subtrees may still be
//! too many to list. They are then added into 16 sums, in such a way that shares which agree add up to zero, and the
//! launcher asks again about the entries behind a sum that is not zero.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry as MapEntry;
use std::hash::Hash;

use serde::{Deserialize, Serialize};

use super::{Mistakes, SiteKey, hash};

const BITS_PER_LEVEL: u32 = 4;
/// How many entries travel.
const MOST_LISTED: usize = 256;
/// How many entries a node holds while it adds up its own ranks.
const MOST_HELD: usize = 1 << 16;

/// The entries whose hashes end in these `bits` bits. The default is all entries.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Scope {
    suffix: u64,
    bits: u32,
}

pub trait Entry<K> {
    fn merge(&mut self, other: Self);
    /// That of a merged entry is the sum of those of its shares, and is zero if they all agree.
    fn weight(&self, key: &K) -> u64;
    /// Returns whether the entry has nothing more to tell, once it has added what it proves to `mistakes`.
    fn settle(&self, key: &K, mistakes: &mut Mistakes<SiteKey>) -> bool;
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Balance<K: Ord, V> {
    scope: Scope,
    /// The entries that are not settled, unless there are `sums`.
    pub entries: BTreeMap<K, V>,
    sums: Option<Box<[u64; 1 << BITS_PER_LEVEL]>>,
}

impl<K: Ord, V> Default for Balance<K, V> {
    fn default() -> Self {
        Self { scope: Scope::default(), entries: BTreeMap::new(), sums: None }
    }
}

impl<K: Ord + Hash, V: Entry<K>> Balance<K, V> {
    pub fn within(scope: Scope) -> Self {
        Self { scope, ..Self::default() }
    }

    /// Adds one rank's share of an entry, if that is in the scope.
    pub fn insert(&mut self, key: K, share: V, mistakes: &mut Mistakes<SiteKey>) {
        if self.scope.bits > 0 && (hash(&key) ^ self.scope.suffix).trailing_zeros() < self.scope.bits {
            return;
        }
        if self.sums.is_some() {
            return self.add_to_sums(&key, &share);
        }
        let entry = match self.entries.entry(key) {
            MapEntry::Vacant(vacant) => vacant.insert_entry(share),
            MapEntry::Occupied(mut occupied) => {
                occupied.get_mut().merge(share);
                occupied
            }
        };
        if entry.get().settle(entry.key(), mistakes) {
            entry.remove();
        } else if self.entries.len() > MOST_HELD {
            self.sum_up();
        }
    }

    /// The parts of the scope in which unlisted shares disagree.
    pub fn unbalanced(&self) -> Vec<Scope> {
        let Scope { suffix, bits } = self.scope;
        let digits = (0..).zip(self.sums.iter().flat_map(|sums| sums.iter())).filter(|&(_, &sum)| sum != 0);
        digits
            .map(|(digit, _): (u64, _)| Scope {
                suffix: suffix | digit.wrapping_shl(bits),
                bits: bits + BITS_PER_LEVEL,
            })
            .collect()
    }

    pub(super) fn merge(&mut self, other: Self, mistakes: &mut Mistakes<SiteKey>) {
        if other.scope.bits > self.scope.bits && other.scope.bits < u64::BITS {
            self.scope = other.scope;
        }
        if let Some(theirs) = other.sums {
            for (ours, theirs) in self.sum_up().iter_mut().zip(*theirs) {
                *ours = ours.wrapping_add(theirs);
            }
        }
        for (key, share) in other.entries {
            self.insert(key, share, mistakes);
        }
    }

    pub(super) fn trim(&mut self) {
        if self.entries.len() > MOST_LISTED {
            self.sum_up();
        }
    }

    fn sum_up(&mut self) -> &mut [u64] {
        for (key, entry) in std::mem::take(&mut self.entries) {
            self.add_to_sums(&key, &entry);
        }
        &mut self.sums.get_or_insert_default()[..]
    }

    fn add_to_sums(&mut self, key: &K, share: &V) {
        let sums = self.sums.get_or_insert_default();
        let digit = hash(key).wrapping_shr(self.scope.bits) as usize % sums.len();
        sums[digit] = sums[digit].wrapping_add(share.weight(key));
    }
}
