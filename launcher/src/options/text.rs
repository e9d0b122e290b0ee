//! The one place that reads the text files which people write: host, rank, configuration and parameter files.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use super::Error;

/// This leaves room for a line for each slot of 10,000 nodes of 100 ranks, several times over.
const MAX_BYTES: u64 = 128 << 20;

/// The text is kept as bytes, since a path or an argument in it need not be UTF-8.
pub struct TextFile {
    pub path: PathBuf,
    bytes: Vec<u8>,
}

impl TextFile {
    /// `what` names the kind of file in an error.
    pub fn read(what: &'static str, path: &Path) -> Result<Self, Error> {
        let bytes = read_text(path).map_err(|source| Error::Unreadable { what, path: path.to_owned(), source })?;
        Ok(Self { path: path.to_owned(), bytes })
    }

    /// As [`Self::read`], for a file that need not be there or be ours to read.
    pub fn read_if_present(what: &'static str, path: &Path) -> Result<Option<Self>, Error> {
        match Self::read(what, path) {
            Err(Error::Unreadable { source, .. }) if source.kind() != io::ErrorKind::InvalidData => Ok(None),
            result => result.map(Some),
        }
    }

    /// The number and words of each line that has any. A word that starts with `#` starts a comment.
    pub fn lines(&self) -> impl Iterator<Item = (usize, Vec<&[u8]>)> {
        let text = self.bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&self.bytes);
        let end = if text.contains(&b'\n') { b'\n' } else { b'\r' };
        let lines = text.split(move |&byte| byte == end).map(|line| {
            let words = line.split(u8::is_ascii_whitespace).filter(|word| !word.is_empty());
            words.take_while(|word| !word.starts_with(b"#")).collect::<Vec<_>>()
        });
        (1..).zip(lines).filter(|(_, words)| !words.is_empty())
    }

    /// The lines of a file that names no paths: as text, with one space between words, and up to any `#`.
    pub fn text_lines(&self) -> impl Iterator<Item = (usize, String)> {
        self.lines().filter_map(|(number, words)| {
            let text = String::from_utf8_lossy(&words.join(&b' ')).into_owned();
            let words: Vec<_> = text.split('#').next()?.split_whitespace().collect();
            (!words.is_empty()).then(|| (number, words.join(" ")))
        })
    }

    pub fn error(&self, line: usize, problem: impl ToString) -> Error {
        Error::BadLine { path: self.path.clone(), line, problem: problem.to_string() }
    }
}

fn read_text(path: &Path) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path)?.take(MAX_BYTES + 1).read_to_end(&mut bytes)?;
    let problem = match bytes.len() as u64 {
        _ if bytes.contains(&0) => "it has NUL bytes, as UTF-16 has; save it as UTF-8".to_owned(),
        0..=MAX_BYTES => return Ok(bytes),
        _ => format!("it is larger than the limit of {} MiB", MAX_BYTES >> 20),
    };
    Err(io::Error::new(io::ErrorKind::InvalidData, problem))
}

/// Splits at blanks outside quotes, and expands nothing. `None` means that a quote is not closed.
pub fn quoted_words(text: &[u8]) -> Option<Vec<OsString>> {
    let mut words = Vec::new();
    let mut word: Option<Vec<u8>> = None;
    let mut quote = None;
    for &byte in text {
        match (quote, byte) {
            (None, b' ' | b'\t' | b'\n') => words.extend(word.take()),
            (None, b'\'' | b'"') => {
                quote = Some(byte);
                word.get_or_insert_default();
            }
            _ if quote == Some(byte) => quote = None,
            _ => word.get_or_insert_default().push(byte),
        }
    }
    quote.is_none().then(|| words.into_iter().chain(word).map(OsString::from_vec).collect())
}
