//! Cutting a stream at line ends, without I/O, so that ranks do not write into each other's lines.

use std::time::Duration;

use bytes::BytesMut;
use rankrun_protocol::Instant;

/// A line that passes this goes out in pieces, so that memory stays bounded.
pub const MAX_LINE: usize = 64 << 10;
/// A line in which the rank pauses for this long goes out as it is, so that a prompt shows.
const PAUSE: Duration = Duration::from_millis(100);
/// A full stdio buffer is cut anywhere, and is no prompt. The rest comes when the rank runs again,
/// which on a crowded node can take longer than a pause.
const PAUSE_AFTER_FULL_BUFFER: Duration = Duration::from_secs(1);
const STDIO_BUFFER: usize = 4096;

#[derive(Default)]
pub struct Lines {
    partial: Vec<u8>,
    /// The last piece ended within a line.
    midline: bool,
    due: Instant,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Piece {
    pub data: Vec<u8>,
    /// It begins within a line.
    pub continues: bool,
}

impl Lines {
    /// The unfinished line, with room behind it for one read. Whole lines then need no copying.
    pub fn buffer(&self) -> BytesMut {
        let mut buffer = BytesMut::with_capacity(self.partial.len() + MAX_LINE);
        buffer.extend_from_slice(&self.partial);
        buffer
    }

    /// Takes the last [`buffer`](Self::buffer) back, with what was read into it.
    pub fn push(&mut self, now: Instant, buffer: BytesMut) -> Option<Piece> {
        let (held, mut data) = (self.partial.len(), Vec::from(buffer));
        let fresh = &data[held..];
        self.due = now + if fresh.len().is_multiple_of(STDIO_BUFFER) { PAUSE_AFTER_FULL_BUFFER } else { PAUSE };
        let cut = match memchr::memrchr(b'\n', fresh) {
            Some(newline) => held + newline + 1,
            None if data.len() > MAX_LINE => data.len(),
            None => {
                self.partial.extend_from_slice(fresh);
                return None;
            }
        };
        self.partial = data.split_off(cut);
        data.shrink_to_fit();
        Some(self.piece(data))
    }

    pub fn flush(&mut self) -> Option<Piece> {
        let data = std::mem::take(&mut self.partial);
        (!data.is_empty()).then(|| self.piece(data))
    }

    /// When the unfinished line, if there is one, has waited long enough.
    pub fn due(&self) -> Option<Instant> {
        (!self.partial.is_empty()).then_some(self.due)
    }

    pub fn held(&self) -> usize {
        self.partial.len()
    }

    fn piece(&mut self, data: Vec<u8>) -> Piece {
        let continues = std::mem::replace(&mut self.midline, data.last() != Some(&b'\n'));
        Piece { data, continues }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn push(lines: &mut Lines, now: Instant, bytes: &[u8]) -> Option<Piece> {
        let mut buffer = lines.buffer();
        buffer.extend_from_slice(bytes);
        lines.push(now, buffer)
    }

    #[test]
    fn a_prompt_waits_for_a_pause_and_its_line_then_continues() {
        let mut lines = Lines::default();
        assert_eq!(push(&mut lines, Instant::ZERO, b"a\nN? "), Some(Piece { data: b"a\n".into(), continues: false }));
        assert_eq!(lines.due(), Some(Instant::at(PAUSE)));
        assert_eq!(lines.flush(), Some(Piece { data: b"N? ".into(), continues: false }));
        assert_eq!(push(&mut lines, Instant::at(PAUSE), b"5\n"), Some(Piece { data: b"5\n".into(), continues: true }));
        assert_eq!(lines.due(), None);
    }

    #[test]
    fn bytes_are_kept_and_only_long_lines_are_cut() {
        let mut random = fastrand::Rng::with_seed(4);
        let lengths = [0, 1, 80, MAX_LINE - 1, MAX_LINE, 5 * MAX_LINE];
        let text: Vec<_> =
            (0..60).flat_map(|_| [vec![b'x'; lengths[random.usize(..lengths.len())]], vec![b'\n']].concat()).collect();
        let (mut lines, mut joined, mut rest) = (Lines::default(), Vec::new(), &text[..]);
        while !rest.is_empty() {
            let read = rest.split_off(..random.usize(1..=MAX_LINE.min(rest.len()))).unwrap();
            if let Some(Piece { data, .. }) = push(&mut lines, Instant::ZERO, read) {
                assert!(data.ends_with(b"\n") || data.len() > MAX_LINE);
                joined.extend(data);
            }
            assert!(lines.held() <= MAX_LINE);
        }
        assert!(joined == text);
    }
}
