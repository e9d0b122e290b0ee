//! Reads a job from a stored record or any `--events` file, also one that a kill has cut short.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use crate::render::json::{self, JobRecord, ReadError};
use crate::render::words;

const LONGEST_LINE: u64 = 256 << 20;
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

#[derive(Debug, thiserror::Error)]
pub enum Unreadable {
    #[error("{}", words::os_error(.error))]
    Io {
        #[from]
        error: io::Error,
    },
    #[error("{0}; use the rankrun that wrote it")]
    Newer(ReadError),
    #[error("it holds no events; it should be the UTF-8 file that --events wrote")]
    NoEvents,
    #[error("line {0} is far too long for an event, so --events did not write this file")]
    LineTooLong(usize),
}

pub struct Found {
    pub record: JobRecord,
    /// How many whole lines were no events, and the number of the first. `--events -` mixes the ranks' lines in.
    pub skipped: Option<(usize, usize)>,
}

pub fn read_file(path: &Path) -> Result<Found, Unreadable> {
    read(BufReader::new(File::open(path)?))
}

pub fn read(mut input: impl BufRead) -> Result<Found, Unreadable> {
    let mut found = Found { record: JobRecord::default(), skipped: None };
    let mut newer = None;
    let mut line = Vec::new();
    for number in 1.. {
        line.clear();
        match (&mut input).take(LONGEST_LINE).read_until(b'\n', &mut line)? as u64 {
            0 => break,
            LONGEST_LINE => return Err(Unreadable::LineTooLong(number)),
            _ => {}
        }
        match json::read(line.strip_prefix(BYTE_ORDER_MARK).unwrap_or(&line)) {
            Ok(event) => found.record.add(event),
            // A kill leaves half a line at the end.
            Err(_) if line.trim_ascii().is_empty() || !line.ends_with(b"\n") => {}
            Err(error) => {
                found.skipped.get_or_insert((0, number)).0 += 1;
                if matches!(error, ReadError::Version(_)) {
                    newer = Some(error);
                }
            }
        }
    }
    if found.record.lines().is_empty() { Err(newer.map_or(Unreadable::NoEvents, Unreadable::Newer)) } else { Ok(found) }
}

#[cfg(test)]
mod tests;
