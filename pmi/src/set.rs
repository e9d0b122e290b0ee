//! Sets of ranks or nodes, kept as ranges so that "all but one of a million" stays small.

use std::fmt;
use std::marker::PhantomData;
use std::ops::Range;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// A typed number, such as a rank, that a [`RangeSet`] can hold.
pub trait Index: Copy {
    fn from_index(index: u32) -> Self;
    fn index(self) -> u32;
}

/// Written and read as `0,4-7`.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(from = "Vec<(u32, u32)>", into = "Vec<(u32, u32)>", bound = "T: Index")]
pub struct RangeSet<T> {
    /// Half-open, sorted, and neither empty nor touching.
    ranges: Vec<(u32, u32)>,
    of: PhantomData<T>,
}

impl<T: Index> RangeSet<T> {
    pub const fn new() -> Self {
        Self { ranges: Vec::new(), of: PhantomData }
    }

    pub fn one(item: T) -> Self {
        Self::from_iter([item])
    }

    pub fn from_range(range: Range<u32>) -> Self {
        let mut set = Self::new();
        set.insert_range(range);
        set
    }

    /// What `all` stands for before the size of the world is known.
    pub fn everything() -> Self {
        Self::from_range(0..u32::MAX)
    }

    pub fn is_empty(&self) -> bool {
        self.ranges.is_empty()
    }

    pub fn len(&self) -> usize {
        self.ranges().map(|range| range.len()).sum()
    }

    pub fn first(&self) -> Option<T> {
        self.ranges.first().map(|&(start, _)| T::from_index(start))
    }

    pub fn last(&self) -> Option<T> {
        self.ranges.last().map(|&(_, end)| T::from_index(end - 1))
    }

    pub fn contains(&self, item: T) -> bool {
        self.overlapping(item.index()..item.index().saturating_add(1)).next().is_some()
    }

    pub fn ranges(&self) -> impl Iterator<Item = Range<u32>> + '_ {
        self.ranges.iter().map(|&(start, end)| start..end)
    }

    pub fn iter(&self) -> impl Iterator<Item = T> + '_ {
        self.ranges().flatten().map(T::from_index)
    }

    pub fn insert(&mut self, item: T) {
        self.insert_range(item.index()..item.index().saturating_add(1));
    }

    pub fn remove(&mut self, item: T) {
        *self = self.difference(&Self::one(item));
    }

    pub fn insert_range(&mut self, Range { mut start, mut end }: Range<u32>) {
        if start >= end {
            return;
        }
        let from = self.ranges.partition_point(|range| range.1 < start);
        let to = self.ranges.partition_point(|range| range.0 <= end);
        if from < to {
            start = start.min(self.ranges[from].0);
            end = end.max(self.ranges[to - 1].1);
        }
        self.ranges.splice(from..to, [(start, end)]);
    }

    /// Adds every item of `other`.
    pub fn merge(&mut self, other: &Self) {
        if other.ranges.len() <= 4 {
            for range in other.ranges() {
                self.insert_range(range);
            }
        } else {
            let mut ranges = std::mem::take(&mut self.ranges);
            ranges.extend_from_slice(&other.ranges);
            *self = ranges.into();
        }
    }

    pub fn intersection(&self, other: &Self) -> Self {
        let (few, many) = if self.ranges.len() <= other.ranges.len() { (self, other) } else { (other, self) };
        let common = few.ranges().flat_map(|range| many.overlapping(range));
        Self { ranges: common.map(|range| (range.start, range.end)).collect(), of: PhantomData }
    }

    pub fn intersects(&self, other: &Self) -> bool {
        self.ranges().any(|range| other.overlapping(range).next().is_some())
    }

    pub fn difference(&self, other: &Self) -> Self {
        let mut ranges = Vec::new();
        for range in self.ranges() {
            let mut start = range.start;
            for hole in other.overlapping(range.clone()) {
                ranges.push((start, hole.start));
                start = hole.end;
            }
            ranges.push((start, range.end));
        }
        ranges.retain(|(start, end)| start < end);
        Self { ranges, of: PhantomData }
    }

    pub fn is_subset(&self, other: &Self) -> bool {
        self.ranges().all(|range| other.overlapping(range.clone()).next() == Some(range))
    }

    /// The parts of the set that lie within `window`.
    pub fn overlapping(&self, window: Range<u32>) -> impl Iterator<Item = Range<u32>> + '_ {
        let from = self.ranges.partition_point(|range| range.1 <= window.start);
        self.ranges[from..]
            .iter()
            .take_while(move |range| range.0 < window.end && window.start < window.end)
            .map(move |range| range.0.max(window.start)..range.1.min(window.end))
    }
}

impl<T: Index> Default for RangeSet<T> {
    fn default() -> Self {
        Self::new()
    }
}

/// A set from a peer is built this way too, so the ranges may be in any order and may overlap.
impl<T: Index> From<Vec<(u32, u32)>> for RangeSet<T> {
    fn from(mut ranges: Vec<(u32, u32)>) -> Self {
        ranges.retain(|(start, end)| start < end);
        ranges.sort();
        ranges.dedup_by(|next, kept| {
            let touches = next.0 <= kept.1;
            if touches {
                kept.1 = kept.1.max(next.1);
            }
            touches
        });
        Self { ranges, of: PhantomData }
    }
}

impl<T> From<RangeSet<T>> for Vec<(u32, u32)> {
    fn from(set: RangeSet<T>) -> Self {
        set.ranges
    }
}

impl<T: Index> FromIterator<T> for RangeSet<T> {
    fn from_iter<I: IntoIterator<Item = T>>(items: I) -> Self {
        let singles = items.into_iter().map(|item| (item.index(), item.index().saturating_add(1)));
        singles.collect::<Vec<_>>().into()
    }
}

impl<T: Index> fmt::Display for RangeSet<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let parts = self.ranges().map(|range| match range.len() {
            1 => range.start.to_string(),
            _ => format!("{}-{}", range.start, range.end - 1),
        });
        f.pad(&parts.collect::<Vec<_>>().join(","))
    }
}

impl<T: Index> fmt::Debug for RangeSet<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "[{self}]")
    }
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0:?} is not a set of ranks; write one like 0,4-7 or all")]
pub struct ParseSetError(String);

impl<T: Index> FromStr for RangeSet<T> {
    type Err = ParseSetError;

    fn from_str(text: &str) -> Result<Self, ParseSetError> {
        if text == "all" {
            return Ok(Self::everything());
        }
        let range = |item: &str| {
            let (first, last) = item.split_once('-').unwrap_or((item, item));
            let (first, last) = (first.trim().parse::<u32>().ok()?, last.trim().parse::<u32>().ok()?);
            (first <= last).then_some((first, last.checked_add(1)?))
        };
        let ranges: Option<Vec<_>> = text.split(',').map(range).collect();
        ranges.map(Self::from).ok_or_else(|| ParseSetError(text.to_owned()))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use crate::{Rank, RankSet};

    #[test]
    fn text_is_read_in_any_order_and_written_folded() {
        assert_eq!("7,0,4-6, 5".parse::<RankSet>().unwrap().to_string(), "0,4-7");
        for bad in ["", "3-1", "1,,2", "x", "-1", "4294967295"] {
            assert!(bad.parse::<RankSet>().is_err(), "{bad}");
        }
    }

    #[test]
    fn agrees_with_a_plain_set() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..500 {
            let mut draw = || (0..random.usize(..30)).map(|_| Rank(random.u32(..40))).collect::<BTreeSet<_>>();
            let (a, b) = (draw(), draw());
            let fold = |set: &BTreeSet<Rank>| set.iter().copied().collect::<RankSet>();
            let mut union = fold(&a);
            union.merge(&fold(&b));
            assert_eq!(union, fold(&(&a | &b)));
            assert_eq!(fold(&a).intersection(&fold(&b)), fold(&(&a & &b)));
            assert_eq!(fold(&a).difference(&fold(&b)), fold(&(&a - &b)));
            assert_eq!(fold(&a).is_subset(&fold(&b)), a.is_subset(&b));
            assert_eq!(fold(&a).intersects(&fold(&b)), !a.is_disjoint(&b));
            assert!(fold(&a).iter().eq(a.iter().copied()));
        }
    }
}
