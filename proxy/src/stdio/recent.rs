//! The last of a rank's output, for the reports of failures and hangs.

use std::collections::VecDeque;

use rankrun_protocol::report::Stream;

/// How many bytes are kept of a rank's two streams together.
const KEPT: usize = 4096;

#[derive(Default)]
pub struct Recent {
    /// Oldest first. Consecutive bytes of one stream are joined in one piece.
    pieces: VecDeque<(Stream, Vec<u8>)>,
    length: usize,
}

impl Recent {
    pub fn push(&mut self, stream: Stream, bytes: &[u8]) {
        // One byte more than is kept lets `trim` see whether the rest begins a line.
        let bytes = &bytes[bytes.len().saturating_sub(KEPT + 1)..];
        self.length += bytes.len();
        self.trim(bytes.len());
        match self.pieces.back_mut() {
            Some((last, piece)) if *last == stream => piece.extend_from_slice(bytes),
            _ => self.pieces.push_back((stream, bytes.to_vec())),
        }
        self.trim(0);
    }

    pub fn pieces(&self) -> impl Iterator<Item = (Stream, &[u8])> {
        self.pieces.iter().map(|(stream, bytes)| (*stream, &bytes[..]))
    }

    /// Drops the oldest bytes, up to the end of a line if there is one. `length` already counts the `pending` bytes
    /// that are about to be stored.
    fn trim(&mut self, pending: usize) {
        while self.length > KEPT.max(pending)
            && let Some((_, oldest)) = self.pieces.front_mut()
        {
            let excess = (self.length - KEPT).min(oldest.len());
            let line_end = memchr::memchr(b'\n', &oldest[excess - 1..]).map(|at| excess + at);
            let cut = line_end.filter(|&end| end < self.length).unwrap_or(excess);
            oldest.drain(..cut);
            self.length -= cut;
            self.pieces.pop_front_if(|(_, oldest)| oldest.is_empty());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keeps_whole_last_lines_of_both_streams_in_order() {
        let mut recent = Recent::default();
        recent.push(Stream::Stderr, b"forgotten\n");
        recent.push(Stream::Stdout, &b"0123456789\n".repeat(1000));
        recent.push(Stream::Stderr, b"why\n");
        let pieces: Vec<_> = recent.pieces().collect();
        assert_eq!(pieces, [(Stream::Stdout, &b"0123456789\n".repeat(372)[..]), (Stream::Stderr, b"why\n")]);
    }

    #[test]
    fn keeps_the_end_of_a_long_line() {
        let mut recent = Recent::default();
        recent.push(Stream::Stdout, &[&[b'x'; 3 * KEPT][..], b"\n"].concat());
        assert_eq!(recent.pieces().map(|(_, bytes)| bytes.len()).collect::<Vec<_>>(), [KEPT]);
    }
}
