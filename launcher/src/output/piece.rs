//! A piece of text on its way out, and the places that it can go to.

use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;
use rankrun_protocol::report::Stream;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Target {
    Stdout,
    Stderr,
    File(Arc<Path>),
}

pub struct Piece {
    pub target: Target,
    /// The text that goes before each line.
    pub label: Bytes,
    /// The first line continues one that has its label already.
    pub mid_line: bool,
    pub data: Bytes,
}

impl Target {
    /// The names of our own streams stand for those streams. Opening one again would empty the file that it leads to.
    pub fn named(path: &Path) -> Self {
        match path.to_str() {
            Some("/dev/stdout" | "/dev/fd/1" | "/proc/self/fd/1") => Self::Stdout,
            Some("/dev/stderr" | "/dev/fd/2" | "/proc/self/fd/2") => Self::Stderr,
            _ => Self::File(path.into()),
        }
    }
}

impl From<Stream> for Target {
    fn from(stream: Stream) -> Self {
        match stream {
            Stream::Stdout => Self::Stdout,
            Stream::Stderr => Self::Stderr,
        }
    }
}

impl Piece {
    pub fn is_plain(&self) -> bool {
        self.label.is_empty()
    }

    /// The memory that it holds. Backlogs count this, so that a flood of tiny pieces is bounded too.
    pub fn weight(&self) -> usize {
        size_of::<Self>() + self.label.len() + self.data.len()
    }
}

pub fn weight_of(pieces: &[Piece]) -> usize {
    pieces.iter().map(Piece::weight).sum()
}
