//! Cutting a stream at line ends, without I/O, so that ranks do not write into each other's lines.

use std::time::Duration;

use crate::Time;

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
    due: Time,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Piece {
    pub data: Vec<u8>,
    /// It begins within a line.
    pub continues: bool,
}

impl Lines {
    pub fn push(&mut self, now: Time, bytes: &[u8]) -> Option<Piece> {
        self.due = now + if bytes.len().is_multiple_of(STDIO_BUFFER) { PAUSE_AFTER_FULL_BUFFER } else { PAUSE };
        let cut = match memchr::memrchr(b'\n', bytes) {
            Some(newline) => newline + 1,
            None if self.partial.len() + bytes.len() > MAX_LINE => bytes.len(),
            None => {
                self.partial.extend_from_slice(bytes);
                return None;
            }
        };
        let data = [&self.partial, &bytes[..cut]].concat();
        self.partial = bytes[cut..].to_vec();
        Some(self.piece(data))
    }

    pub fn flush(&mut self) -> Option<Piece> {
        let data = std::mem::take(&mut self.partial);
        (!data.is_empty()).then(|| self.piece(data))
    }

    /// When the unfinished line, if there is one, has waited long enough.
    pub fn due(&self) -> Option<Time> {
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

    #[test]
    fn a_prompt_waits_for_a_pause_and_its_line_then_continues() {
        let mut lines = Lines::default();
        assert_eq!(lines.push(Time::ZERO, b"a\nN? "), Some(Piece { data: b"a\n".into(), continues: false }));
        assert_eq!(lines.due(), Some(PAUSE));
        assert_eq!(lines.flush(), Some(Piece { data: b"N? ".into(), continues: false }));
        assert_eq!(lines.push(PAUSE, b"5\n"), Some(Piece { data: b"5\n".into(), continues: true }));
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
            if let Some(Piece { data, .. }) = lines.push(Time::ZERO, read) {
                assert!(data.ends_with(b"\n") || data.len() > MAX_LINE);
                joined.extend(data);
            }
            assert!(lines.held() <= MAX_LINE);
        }
        assert!(joined == text);
    }
}
