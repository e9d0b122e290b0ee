//! Puts held lines in an order that brings equal ones together and keeps each rank's own order.
//!
//! A line is *free* once all that its ranks wrote before it has gone out. Equal lines form a group,
//! which goes out as one when all of it is free. When no group is, because ranks wrote the same
//! lines in different orders, the free part of the oldest goes.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::Range;

use rankrun_pmi::{RankSet, WorldId};
use rankrun_protocol::report::Chunk;

/// Lines are joined into chunks of about this size at most, far below the longest message that a link takes.
const MOST_JOINED: usize = 64 << 10;
/// For the same reason, a line goes out more than once if its ranks are scattered over more ranges than this.
const MOST_RANGES: usize = 32 << 10;

struct Line<'a> {
    chunk: usize,
    text: &'a [u8],
    continues: bool,
    group: usize,
}

#[derive(Default)]
struct Group {
    unsent: usize,
    free: Vec<usize>,
}

/// A chunk's lines, how many earlier chunks it waits for, and the chunks that wait for it.
#[derive(Default)]
struct Span {
    lines: Range<usize>,
    waits_for: usize,
    followers: Vec<usize>,
}

#[derive(Default)]
struct Order<'a> {
    lines: Vec<Line<'a>>,
    spans: Vec<Span>,
    /// Numbered as they first appear, so the lowest is the oldest.
    groups: Vec<Group>,
    wholly_free: BTreeSet<usize>,
    partly_free: BTreeSet<usize>,
}

pub fn merge(chunks: &[Chunk]) -> Vec<Chunk> {
    let chunks: Vec<_> = chunks.iter().filter(|chunk| !chunk.data.is_empty()).collect();
    let mut order = Order::default();
    order.group_lines(&chunks);
    order.link_chunks(&chunks);
    let mut merged: Vec<(Chunk, Vec<u8>)> = Vec::new();
    while let Some(lines) = order.next_group() {
        let Line { chunk, text, continues, .. } = order.lines[lines[0]];
        let ranges = lines.iter().flat_map(|&line| chunks[order.lines[line].chunk].ranks.ranges());
        let all_ranks = RankSet::from(ranges.map(|range| (range.start, range.end)).collect::<Vec<_>>());
        let Chunk { world, stream, .. } = *chunks[chunk];
        for ranks in split(all_ranks) {
            match merged.last_mut() {
                Some((last, data))
                    if (last.world, last.stream, &last.ranks) == (world, stream, &ranks)
                        && data.len() + text.len() <= MOST_JOINED =>
                {
                    data.extend_from_slice(text);
                }
                _ => merged.push((Chunk { world, ranks, stream, continues, data: Default::default() }, text.into())),
            }
        }
    }
    merged.into_iter().map(|(chunk, data)| Chunk { data: data.into(), ..chunk }).collect()
}

fn split(ranks: RankSet) -> Vec<RankSet> {
    if ranks.ranges().count() <= MOST_RANGES {
        return vec![ranks];
    }
    let ranges: Vec<_> = ranks.ranges().map(|range| (range.start, range.end)).collect();
    ranges.chunks(MOST_RANGES).map(|part| part.to_vec().into()).collect()
}

impl<'a> Order<'a> {
    /// When a rank repeats a line, its second copy is grouped with the other ranks' second copies. The rest of an
    /// unfinished line is never grouped with a whole line.
    fn group_lines(&mut self, chunks: &[&'a Chunk]) {
        let (mut repeats, mut groups) = (HashMap::new(), HashMap::new());
        for (index, chunk) in chunks.iter().enumerate() {
            let start = self.lines.len();
            for text in chunk.data.split_inclusive(|&byte| byte == b'\n') {
                let continues = chunk.continues && self.lines.len() == start;
                let key = (chunk.world, chunk.stream, continues, text);
                let repeat = repeats.entry((key, chunk.ranks.first())).and_modify(|n| *n += 1).or_insert(0u32);
                let group = *groups.entry((key, *repeat)).or_insert(self.groups.len());
                self.groups.resize_with(self.groups.len().max(group + 1), Group::default);
                self.groups[group].unsent += 1;
                self.lines.push(Line { chunk: index, text, continues, group });
            }
            self.spans.push(Span { lines: start..self.lines.len(), ..Span::default() });
        }
    }

    /// Makes each chunk wait for the last earlier chunk of each of its ranks, working on ranges of ranks.
    fn link_chunks(&mut self, chunks: &[&Chunk]) {
        // Each entry holds the latest chunk of the ranks from its key up to the next key.
        let mut latest = BTreeMap::<(WorldId, u32), Option<usize>>::new();
        for (index, chunk) in chunks.iter().enumerate() {
            for range in chunk.ranks.ranges() {
                let (start, end) = ((chunk.world, range.start), (chunk.world, range.end));
                for edge in [start, end] {
                    let before = latest.range(..=edge).next_back().and_then(|(_, chunk)| *chunk);
                    latest.insert(edge, before);
                }
                for earlier in latest.extract_if(start..end, |_, _| true).filter_map(|(_, chunk)| chunk) {
                    self.spans[earlier].followers.push(index);
                    self.spans[index].waits_for += 1;
                }
                latest.insert(start, Some(index));
            }
            if self.spans[index].waits_for == 0 {
                self.set_free(self.spans[index].lines.start);
            }
        }
    }

    fn next_group(&mut self) -> Option<Vec<usize>> {
        let group = self.wholly_free.pop_first().or_else(|| self.partly_free.pop_first())?;
        let lines = std::mem::take(&mut self.groups[group].free);
        self.groups[group].unsent -= lines.len();
        for &line in &lines {
            let span = &mut self.spans[self.lines[line].chunk];
            if line + 1 < span.lines.end {
                self.set_free(line + 1);
                continue;
            }
            for follower in std::mem::take(&mut span.followers) {
                self.spans[follower].waits_for -= 1;
                if self.spans[follower].waits_for == 0 {
                    self.set_free(self.spans[follower].lines.start);
                }
            }
        }
        Some(lines)
    }

    fn set_free(&mut self, line: usize) {
        let index = self.lines[line].group;
        let group = &mut self.groups[index];
        group.free.push(line);
        if group.free.len() == group.unsent {
            self.partly_free.remove(&index);
            self.wholly_free.insert(index);
        } else {
            self.partly_free.insert(index);
        }
    }
}
