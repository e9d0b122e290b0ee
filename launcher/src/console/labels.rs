//! Puts a label before each line, and makes a label's time and colour.

use std::io::{self, Write};
use std::time::{SystemTime, UNIX_EPOCH};

use rankrun_pmi::Rank;

/// Labelled text is gathered up to this size, which stays in the processor's cache.
const BUFFER: usize = 128 << 10;
/// Copying a fixed size is one instruction where `memcpy` is a call, and calls would dominate short lines.
const SHORT: usize = 16;

/// Gathers labelled lines, in memory that does not grow with the labels.
#[derive(Default)]
pub struct Labeller {
    buffer: Vec<u8>,
}

impl Labeller {
    /// `mid_line` says that `data` continues a line that has its label.
    pub fn push(&mut self, label: &[u8], mid_line: bool, data: &[u8], out: &mut impl Write) -> io::Result<()> {
        let padded = [label, &[0; SHORT]].concat();
        let mut start = 0;
        let unfinished = (!data.is_empty() && !data.ends_with(b"\n")).then_some(data.len());
        for end in memchr::memchr_iter(b'\n', data).map(|newline| newline + 1).chain(unfinished) {
            if start > 0 || !mid_line {
                self.append(&padded, label.len());
            }
            self.append(&data[start..], end - start);
            start = end;
            if self.buffer.len() >= BUFFER {
                self.flush(out)?;
            }
        }
        Ok(())
    }

    pub fn flush(&mut self, out: &mut impl Write) -> io::Result<()> {
        let result = out.write_all(&self.buffer);
        self.buffer.clear();
        result
    }

    #[inline(always)]
    fn append(&mut self, bytes: &[u8], length: usize) {
        match bytes.first_chunk::<SHORT>() {
            Some(block) if length <= SHORT => {
                let end = self.buffer.len() + length;
                self.buffer.extend_from_slice(block);
                self.buffer.truncate(end);
            }
            _ => self.buffer.extend_from_slice(&bytes[..length]),
        }
    }
}

/// Neighbouring ranks get different colours. Red is left out, since it reads as an error.
pub fn coloured(label: &[u8], rank: Rank) -> Vec<u8> {
    const COLOURS: [u8; 5] = [36, 32, 33, 35, 34];
    let start = format!("\x1b[{}m", COLOURS[rank.0 as usize % COLOURS.len()]);
    [start.as_bytes(), label, b"\x1b[0m"].concat()
}

/// The local time to the millisecond, and a space.
#[allow(unsafe_code)]
pub fn timestamp(time: SystemTime) -> String {
    let since = time.duration_since(UNIX_EPOCH).unwrap_or_default();
    let seconds = since.as_secs() as libc::time_t;
    // SAFETY: all zeroes is a valid `tm`, and both pointers are to locals that outlive the call.
    let local = unsafe {
        let mut local: libc::tm = std::mem::zeroed();
        libc::localtime_r(&seconds, &mut local);
        local
    };
    let libc::tm { tm_year, tm_mon, tm_mday, tm_hour, tm_min, tm_sec, .. } = local;
    let (year, month, millis) = (tm_year + 1900, tm_mon + 1, since.subsec_millis());
    format!("{year}-{month:02}-{tm_mday:02} {tm_hour:02}:{tm_min:02}:{tm_sec:02}.{millis:03} ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn agrees_with_labelling_line_by_line() {
        let mut random = fastrand::Rng::with_seed(3);
        for _ in 0..300 {
            let label = vec![b'L'; random.usize(1..40)];
            let longest = random.u8(2..40);
            let data: Vec<_> = (0..random.usize(..9000)).map(|_| b'\n' + random.u8(..longest)).collect();
            let mid_line = random.bool();
            let (mut labeller, mut out) = (Labeller::default(), Vec::new());
            labeller.push(&label, mid_line, &data, &mut out).unwrap();
            labeller.flush(&mut out).unwrap();
            let lines = data.split_inclusive(|&byte| byte == b'\n').map(|line| [&label, line].concat());
            let expected = lines.collect::<Vec<_>>().concat();
            assert_eq!(out, expected.get(if mid_line { label.len() } else { 0 }..).unwrap_or_default());
        }
    }
}
