//! Each rank's recent output, in memory that does not grow with the job.
//!
//! It is kept here and not asked of the proxies, so that live output follows it with no gap or repeat.

use std::collections::HashMap;

use bytes::Bytes;
use rankrun_protocol::report::Chunk;

const PER_RANK: usize = 8 << 10;
/// Each rank keeps this much however many ranks there are, since less would not be worth reading.
const LEAST_PER_RANK: usize = 512;
const IN_ALL: usize = 2 << 20;
/// A history of up to this size is never trimmed.
const SMALL: usize = 128 << 10;
/// About what a chunk costs beyond its text.
const OVERHEAD: usize = 128;

#[derive(Default)]
pub struct History {
    chunks: Vec<Chunk>,
    weight: usize,
    /// The weight after the last trimming.
    kept: usize,
}

impl History {
    pub fn push(&mut self, chunk: &Chunk) {
        // One byte more than is ever shown, so that `trim` sees that the chunk's start is missing.
        let data = Bytes::copy_from_slice(&chunk.data[chunk.data.len().saturating_sub(PER_RANK + 1)..]);
        self.weight += data.len() + OVERHEAD;
        self.chunks.push(Chunk { data, ranks: chunk.ranks.clone(), ..*chunk });
        // Trimming whenever the size has doubled keeps the history small enough to stay in the CPU's cache.
        if self.weight > (2 * self.kept).clamp(SMALL, 2 * IN_ALL) {
            self.trim();
        }
    }

    /// Oldest first.
    pub fn recent(&mut self) -> &[Chunk] {
        self.trim();
        &self.chunks
    }

    /// Gives every rank an equal share, so that a talkative one does not push out a quiet one.
    fn trim(&mut self) {
        let mut room: HashMap<_, _> = self.chunks.iter().map(|chunk| ((chunk.world, &chunk.ranks), 0)).collect();
        let share = (IN_ALL / room.len().max(1)).clamp(LEAST_PER_RANK, PER_RANK + OVERHEAD);
        for room in room.values_mut() {
            *room = share;
        }
        let (mut kept, mut weight) = (Vec::new(), 0);
        for chunk in self.chunks.iter().rev() {
            let room = room.entry((chunk.world, &chunk.ranks)).or_default();
            let data = last_lines(&chunk.data, room.saturating_sub(OVERHEAD));
            *room = room.saturating_sub(chunk.data.len() + OVERHEAD);
            if data.len() < chunk.data.len() {
                *room = 0;
            }
            if !data.is_empty() && weight < IN_ALL {
                weight += data.len() + OVERHEAD;
                kept.push(Chunk { data, ranks: chunk.ranks.clone(), ..*chunk });
            }
        }
        kept.reverse();
        (self.chunks, self.weight, self.kept) = (kept, weight, weight);
    }
}

/// The last whole lines that fit in `room`. If one line is longer than any rank's share, its end is kept.
fn last_lines(data: &Bytes, room: usize) -> Bytes {
    let Some(excess) = data.len().checked_sub(room + 1) else { return data.clone() };
    let tail = &data[excess..];
    let start = match memchr::memchr(b'\n', &tail[..room]) {
        Some(newline) => newline + 1,
        None if room >= PER_RANK => 1,
        None => tail.len(),
    };
    Bytes::copy_from_slice(&tail[start..])
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::render::samples::chunk;

    fn text_of(history: &mut History, rank: &str) -> String {
        let chunks = history.recent().iter().filter(|chunk| chunk.ranks.to_string() == rank);
        chunks.map(|chunk| str::from_utf8(&chunk.data).unwrap()).collect()
    }

    #[test]
    fn a_talkative_rank_keeps_an_unbroken_tail_and_a_quiet_one_its_line() {
        let mut random = fastrand::Rng::with_seed(4);
        let mut history = History::default();
        history.push(&chunk("1", b"quiet\n"));
        let (mut all, mut numbers) = (String::new(), 0..);
        for round in 0..1500 {
            let text: String = numbers.by_ref().take(random.usize(1..2000)).map(|n| format!("{n}\n")).collect();
            history.push(&chunk("0", text.as_bytes()));
            all += &text;
            if round % 400 == 399 {
                let tail = text_of(&mut history, "0");
                assert!(tail.len() > PER_RANK / 2 && all.ends_with(&format!("\n{tail}")));
            }
        }
        assert_eq!(text_of(&mut history, "1"), "quiet\n");
    }

    #[test]
    fn memory_is_bounded_however_many_ranks_speak() {
        let mut history = History::default();
        for rank in 0..50_000 {
            history.push(&chunk(&rank.to_string(), b"a line of a usual length from one of many ranks\n"));
            assert!(history.weight <= 2 * IN_ALL);
        }
        assert!(!text_of(&mut history, "49999").is_empty());
    }
}
