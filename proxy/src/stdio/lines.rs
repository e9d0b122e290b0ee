//! Cuts a stream at line ends, without I/O, so that ranks do not write into each other's lines.

use std::time::Duration;

use bytes::Bytes;
use rankrun_protocol::Instant;

/// A longer line is sent in pieces, so that memory stays bounded.
const MAX_LINE: usize = 64 << 10;
/// An unfinished line is sent when the rank pauses for this long, so that a prompt shows.
const PAUSE: Duration = Duration::from_millis(100);
/// A line that stops at the end of a full stdio buffer is not a prompt. Its rest comes when the rank runs again,
/// which on a crowded node can take longer than [`PAUSE`].
const PAUSE_AFTER_FULL_BUFFER: Duration = Duration::from_secs(1);
pub const STDIO_BUFFER: usize = 4096;

#[derive(Default)]
pub struct Lines {
    unfinished: Vec<u8>,
    /// The last piece ended within a line.
    mid_line: bool,
    due: Instant,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Piece {
    pub data: Bytes,
    /// It begins within a line.
    pub continues: bool,
}

impl Lines {
    /// The start of a line whose end has not been read yet.
    pub fn unfinished(&self) -> &[u8] {
        &self.unfinished
    }

    /// `text` is the [unfinished](Self::unfinished) line followed by new bytes. Returns the part to send now.
    pub fn push(&mut self, now: Instant, mut text: Bytes) -> Option<Piece> {
        let held = self.unfinished.len();
        let fresh = &text[held..];
        let line_start = memchr::memrchr(b'\n', fresh).map_or(0, |newline| held + newline + 1);
        if fresh.len().is_multiple_of(STDIO_BUFFER) {
            self.due = now + PAUSE_AFTER_FULL_BUFFER;
        } else if held > 0 && line_start == 0 && fresh.contains(&b'\r') {
            // A progress bar may be redrawn without any pause, and must show all the same.
            self.due = self.due.min(now + PAUSE);
        } else {
            self.due = now + PAUSE;
        }
        let cut = if text.len() - line_start > MAX_LINE { text.len() } else { line_start };
        if cut == 0 {
            self.unfinished.extend_from_slice(fresh);
            return None;
        }
        self.unfinished = text[cut..].to_vec();
        text.truncate(cut);
        Some(self.piece(text))
    }

    /// Gives up waiting for the end of the unfinished line.
    pub fn flush(&mut self) -> Option<Piece> {
        let data = std::mem::take(&mut self.unfinished);
        (!data.is_empty()).then(|| self.piece(data.into()))
    }

    /// When the unfinished line, if there is one, has waited long enough.
    pub fn due(&self) -> Option<Instant> {
        (!self.unfinished.is_empty()).then_some(self.due)
    }

    fn piece(&mut self, data: Bytes) -> Piece {
        let continues = std::mem::replace(&mut self.mid_line, data.last() != Some(&b'\n'));
        Piece { data, continues }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn push(lines: &mut Lines, now: Instant, bytes: &[u8]) -> Option<Piece> {
        lines.push(now, [lines.unfinished(), bytes].concat().into())
    }

    #[test]
    fn a_prompt_waits_for_a_pause_and_its_line_then_continues() {
        let mut lines = Lines::default();
        assert_eq!(push(&mut lines, Instant::ZERO, b"a\nN? "), Some(Piece { data: "a\n".into(), continues: false }));
        assert_eq!(lines.due(), Some(Instant::at(PAUSE)));
        assert_eq!(lines.flush(), Some(Piece { data: "N? ".into(), continues: false }));
        assert_eq!(push(&mut lines, Instant::at(PAUSE), b"5\n"), Some(Piece { data: "5\n".into(), continues: true }));
        assert_eq!(lines.due(), None);
    }

    #[test]
    fn more_text_postpones_a_line_and_a_redrawn_progress_bar_does_not() {
        for (more, due) in [(&b"more"[..], PAUSE / 2 + PAUSE), (b"\r20%", PAUSE)] {
            let mut lines = Lines::default();
            push(&mut lines, Instant::ZERO, b"10%");
            push(&mut lines, Instant::at(PAUSE / 2), more);
            assert_eq!(lines.due(), Some(Instant::at(due)));
        }
    }

    #[test]
    fn bytes_are_kept_and_only_long_lines_are_cut() {
        let mut random = fastrand::Rng::with_seed(4);
        let lengths = [0, 1, 80, MAX_LINE - 1, MAX_LINE, MAX_LINE + 1, 5 * MAX_LINE];
        let line = |_| [vec![b'x'; lengths[random.usize(..lengths.len())]], vec![b'\n']].concat();
        let text = (0..100).map(line).collect::<Vec<_>>().concat();
        let (mut lines, mut joined, mut rest) = (Lines::default(), Vec::new(), &text[..]);
        while !rest.is_empty() {
            let longest = random.choice([MAX_LINE, 4 * MAX_LINE]).unwrap();
            let read = rest.split_off(..random.usize(1..=longest.min(rest.len()))).unwrap();
            if let Some(Piece { data, .. }) = push(&mut lines, Instant::ZERO, read) {
                let cut_line = data.len() - memchr::memrchr(b'\n', &data).map_or(0, |newline| newline + 1);
                assert!(cut_line == 0 || cut_line > MAX_LINE);
                joined.extend_from_slice(&data);
            }
            assert!(lines.unfinished().len() <= MAX_LINE);
        }
        assert!(joined == text);
    }
}
