//! Puts a label before each line, and makes a label's time and colour.

use std::io::{self, Write};
use std::time::{SystemTime, UNIX_EPOCH};

use rankrun_pmi::Rank;

/// Labelled text is gathered up to this size, which stays in the processor's cache.
const BUFFER: usize = 128 << 10;
/// This many bytes are copied or searched in a few instructions. Library calls would dominate short lines.
const SHORT: usize = size_of::<u128>();

/// Gathers labelled lines, in memory that does not grow with the labels.
#[derive(Default)]
pub struct Labeller {
    buffer: Vec<u8>,
    used: usize,
}

impl Labeller {
    /// `mid_line` says that `data` continues a line that has its label.
    pub fn push(&mut self, label: &[u8], mid_line: bool, mut data: &[u8], out: &mut impl Write) -> io::Result<()> {
        let padded = [label, &[0; SHORT]].concat();
        let mut label_length = if mid_line { 0 } else { label.len() };
        while !data.is_empty() {
            let length = line_length(data);
            self.append(&padded, label_length);
            self.append(data, length);
            (label_length, data) = (label.len(), &data[length..]);
            if self.used >= BUFFER {
                self.flush(out)?;
            }
        }
        Ok(())
    }

    pub fn flush(&mut self, out: &mut impl Write) -> io::Result<()> {
        out.write_all(&self.buffer[..std::mem::take(&mut self.used)])
    }

    #[inline(always)]
    fn append(&mut self, bytes: &[u8], length: usize) {
        let end = self.used + length;
        if self.buffer.len() < end + SHORT {
            self.buffer.resize(2 * (end + SHORT), 0);
        }
        match (bytes.first_chunk::<SHORT>(), self.buffer[self.used..].first_chunk_mut()) {
            (Some(block), Some(place)) if length <= SHORT => *place = *block,
            _ => self.buffer[self.used..end].copy_from_slice(&bytes[..length]),
        }
        self.used = end;
    }
}

/// The length of the first line, with its newline if it has one.
#[inline(always)]
fn line_length(text: &[u8]) -> usize {
    const ONES: u128 = u128::MAX / 0xff;
    if let Some(block) = text.first_chunk() {
        // The XOR turns each newline into a zero byte. Subtracting 1 from every byte then sets the high bit of the first.
        let word = u128::from_le_bytes(*block) ^ (ONES * b'\n' as u128);
        let borrows = word.wrapping_sub(ONES) & !word & (ONES << 7);
        if borrows != 0 {
            return borrows.trailing_zeros() as usize / 8 + 1;
        }
    }
    memchr::memchr(b'\n', text).map_or(text.len(), |newline| newline + 1)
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
            let (label, length) = (vec![b'L'; random.usize(1..40)], random.usize(..9000));
            let usual_length = random.u8(2..40);
            let byte = |_| if random.u8(..usual_length) == 0 { b'\n' } else { random.u8(..) };
            let data: Vec<_> = (0..length).map(byte).collect();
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
