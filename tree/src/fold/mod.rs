//! `--fold`: merges equal lines of different ranks, without I/O. Every vertex of the tree folds what
//! passes through it, so the launcher sees a common line once per child and not once per rank.

mod merge;

use std::time::Duration;

use rankrun_protocol::Instant;
use rankrun_protocol::report::Chunk;

/// Output is held until none has come for this long, at a leaf of the tree.
const QUIET: Duration = Duration::from_millis(100);
/// The root waits longer when its output is not a terminal, which merges ranks that are further out of step.
const UNWATCHED_QUIET: Duration = Duration::from_secs(1);
/// Output that never pauses is still passed on after this long.
const LONGEST_HOLD: Duration = Duration::from_secs(1);
const MOST_BYTES: usize = 1 << 20;
const MOST_LINES: usize = 32 << 10;

#[derive(Default)]
pub struct Folder {
    held: Vec<Chunk>,
    bytes: usize,
    lines: usize,
    first: Instant,
    last: Instant,
    /// The levels of the tree below this vertex.
    height: u32,
    unwatched: bool,
}

impl Folder {
    /// `unwatched` is true at the root of a job whose output does not go to a terminal.
    pub fn new(unwatched: bool) -> Self {
        Self { unwatched, ..Self::default() }
    }

    /// Takes note that `nodes` more nodes are reached through this vertex.
    pub fn adopt(&mut self, nodes: usize, fanout: usize) {
        let mut below = nodes;
        let mut height = 0;
        while below > 0 && height < 3 {
            below = below.div_ceil(fanout.max(1)) - 1;
            height += 1;
        }
        self.height = self.height.max(height);
    }

    /// Holds the chunk. If too much is held then, returns all of it, merged.
    pub fn push(&mut self, now: Instant, chunk: Chunk) -> Vec<Chunk> {
        if self.held.is_empty() {
            self.first = now;
        }
        self.last = now;
        self.bytes += chunk.data.len();
        self.lines += memchr::memchr_iter(b'\n', &chunk.data).count().max(1);
        self.held.push(chunk);
        if self.bytes > MOST_BYTES || self.lines > MOST_LINES { self.take() } else { Vec::new() }
    }

    /// When to [`take`](Self::take). Each level waits twice as long as the one below, so that a
    /// vertex still holds its own ranks' lines when the same lines arrive from its whole subtree.
    pub fn due(&self) -> Option<Instant> {
        let quiet = if self.unwatched { UNWATCHED_QUIET } else { QUIET * (1 << self.height) };
        (!self.held.is_empty()).then(|| (self.last + quiet).min(self.first + LONGEST_HOLD + quiet))
    }

    pub fn take(&mut self) -> Vec<Chunk> {
        (self.bytes, self.lines) = (0, 0);
        merge::merge(&std::mem::take(&mut self.held))
    }
}

#[cfg(test)]
mod tests {
    use rankrun_pmi::{Rank, WorldId};
    use rankrun_protocol::report::Stream;

    use super::*;

    fn chunk(ranks: &str, text: &str) -> Chunk {
        let (ranks, data) = (ranks.parse().unwrap(), text.to_owned().into());
        Chunk { world: WorldId(0), ranks, stream: Stream::Stdout, continues: false, data }
    }

    fn fold(chunks: impl IntoIterator<Item = Chunk>) -> Vec<Chunk> {
        let mut folder = Folder::default();
        let mut out: Vec<_> = chunks.into_iter().flat_map(|chunk| folder.push(Instant::ZERO, chunk)).collect();
        out.extend(folder.take());
        out
    }

    fn text_of(chunks: &[Chunk], rank: u32) -> Vec<u8> {
        let own = chunks.iter().filter(|chunk| chunk.ranks.contains(Rank(rank)));
        own.flat_map(|chunk| chunk.data.to_vec()).collect()
    }

    #[test]
    fn common_lines_merge_around_those_that_differ() {
        let ranks =
            [("0", "start\nI am 0\nstep\nstep\n"), ("1", "start\nI am 1\nodd\nstep\nstep\n"), ("2-3", "start\nstep\n")];
        let expected =
            [("0-3", "start\n"), ("0", "I am 0\n"), ("1", "I am 1\nodd\n"), ("0-3", "step\n"), ("0-1", "step\n")];
        assert_eq!(
            fold(ranks.map(|(ranks, text)| chunk(ranks, text))),
            expected.map(|(ranks, text)| chunk(ranks, text))
        );
    }

    #[test]
    fn streams_worlds_and_parts_of_lines_stay_apart() {
        let chunks = [
            chunk("0", "a\n"),
            Chunk { stream: Stream::Stderr, ..chunk("1", "a\n") },
            Chunk { world: WorldId(1), ..chunk("2", "a\n") },
            Chunk { continues: true, ..chunk("3", "a\n") },
            chunk("4", "a"),
        ];
        assert_eq!(fold(chunks.clone()), chunks);
    }

    #[test]
    fn equal_prompts_merge() {
        assert_eq!(fold([chunk("0", "a\nN? "), chunk("1", "a\nN? ")]), [chunk("0-1", "a\nN? ")]);
    }

    #[test]
    fn each_rank_keeps_its_lines_in_order_through_two_levels() {
        let mut random = fastrand::Rng::with_seed(5);
        for _ in 0..300 {
            let mut draw = |ranks: std::ops::Range<u32>| -> Vec<_> {
                let mut one = || {
                    let text: String = (0..random.usize(1..8)).flat_map(|_| [random.char('a'..='d'), '\n']).collect();
                    chunk(&random.u32(ranks.clone()).to_string(), &text)
                };
                (0..12).map(|_| one()).collect()
            };
            let (left, right) = (draw(0..4), draw(4..8));
            let folded = fold([fold(left.clone()), fold(right.clone())].concat());
            let all = [left, right].concat();
            for rank in 0..8 {
                assert_eq!(text_of(&folded, rank), text_of(&all, rank));
            }
        }
    }

    #[test]
    fn ten_thousand_equal_ranks_become_one_chunk() {
        let folded = fold((0..10_000).map(|rank| chunk(&rank.to_string(), "a\nb\n")));
        assert_eq!(folded, [chunk("0-9999", "a\nb\n")]);
    }

    #[test]
    fn no_chunk_is_too_long_for_a_link() {
        let many_lines = fold((0..5).map(|part| chunk("0", &format!("{part:0999}\n").repeat(260))));
        assert_eq!(text_of(&many_lines, 0).len(), 5 * 260_000);
        let scattered: Vec<_> = (0..300_000).map(|index| (2 * index, 2 * index + 1)).collect();
        let many_ranges = fold([Chunk { ranks: scattered.into(), ..chunk("0", "a\n") }]);
        assert_eq!(many_ranges.iter().map(|chunk| chunk.ranks.len()).sum::<usize>(), 300_000);
        for chunk in many_lines.iter().chain(&many_ranges) {
            assert!(rankrun_link::encode(chunk).len() < rankrun_link::channel::MAX_CREDITED_MESSAGE / 2);
        }
    }

    #[test]
    fn holding_is_bounded_in_time_and_size() {
        let mut folder = Folder::default();
        assert_eq!(folder.due(), None);
        folder.push(Instant::ZERO, chunk("0", "a\n"));
        assert_eq!(folder.due(), Some(Instant::at(QUIET)));
        folder.adopt(100, 32);
        assert_eq!(folder.due(), Some(Instant::at(4 * QUIET)));
        folder.push(Instant::at(2 * LONGEST_HOLD), chunk("0", "a\n"));
        assert_eq!(folder.due(), Some(Instant::at(LONGEST_HOLD + 4 * QUIET)));
        assert!(!folder.push(Instant::ZERO, chunk("0", &"\n".repeat(MOST_LINES))).is_empty());
        assert_eq!(folder.due(), None);
    }
}
