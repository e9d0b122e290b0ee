//! The two wire formats, decoded to one set of requests and answered through one writer.

mod reply;
mod spawn;
mod v1;
mod v2;

use std::borrow::Cow;
use std::str::FromStr;

pub(crate) use reply::{Header, Reply};

use crate::{NameRequest, Spawn};

/// The longest PMI-1 line, and the longest value in either version.
pub(crate) const MAX_LINE: usize = 64 << 10;
/// The bytes before a PMI-2 message, which hold its length.
const PREFIX: usize = 6;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Version {
    #[default]
    One,
    Two,
}

pub(crate) enum Request<'a> {
    /// Opens a PMI-1 connection in port mode.
    InitAck {
        id: u32,
    },
    /// A singleton's answer to our greeting.
    SingletonInit,
    Init {
        version: u32,
    },
    FullInit {
        id: Option<u32>,
    },
    Maxes,
    AppNum,
    UniverseSize,
    WorldName,
    Put {
        key: Cow<'a, [u8]>,
        value: Cow<'a, [u8]>,
    },
    /// An empty `world` is the caller's.
    Get {
        world: &'a [u8],
        key: Cow<'a, [u8]>,
    },
    PutOnNode {
        key: Cow<'a, [u8]>,
        value: Cow<'a, [u8]>,
    },
    GetOnNode {
        key: Cow<'a, [u8]>,
        wait: bool,
    },
    Barrier,
    /// PMI-1.2.
    GroupBarrier {
        members: &'a str,
        tag: u32,
    },
    Finalize,
    Abort {
        code: i32,
        message: String,
    },
    Name(NameRequest),
    Spawn(Spawn),
    Connect,
    Disconnect,
    Unsupported,
    /// A line of a PMI-1 spawn request that is not its last.
    Partial,
}

pub(crate) struct Message<'a> {
    pub request: Request<'a>,
    /// How the reply starts.
    pub header: Header<'a>,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum Malformed {
    #[error("something that is not PMI")]
    Garbage,
    #[error("an unknown PMI command")]
    UnknownCommand,
    #[error("a PMI command without a valid {0}")]
    Field(&'static str),
    #[error("a PMI line of over {} KB", MAX_LINE >> 10)]
    LongLine,
    #[error("a spawn request of over {} MB", spawn::MAX_BYTES >> 20)]
    LongSpawn,
    /// PMI-1's `init` in the midst of PMI-2.
    #[error("a second init")]
    SecondInit,
}

/// Reads one client's requests.
#[derive(Default)]
pub(crate) struct Decoder {
    pub version: Version,
    /// A PMI-1 spawn request that has not been read to its end. It is the only request with several lines.
    spawn: Option<Box<spawn::Reader>>,
}

impl Decoder {
    /// The length of the first message in `input`, if all of it is there.
    pub fn frame(&self, input: &[u8]) -> Result<Option<usize>, Malformed> {
        match self.version {
            Version::One => v1::frame(input, self.spawn.is_some()),
            Version::Two => v2::frame(input),
        }
    }

    pub fn decode<'a>(&mut self, frame: &'a [u8]) -> Result<Message<'a>, Malformed> {
        match self.version {
            Version::One => v1::decode(frame, &mut self.spawn),
            Version::Two => v2::decode(frame),
        }
    }

    pub fn is_abort(&self, frame: &[u8]) -> bool {
        match self.version {
            Version::One => frame.starts_with(b"cmd=abort"),
            Version::Two => frame[PREFIX..].starts_with(b"cmd=abort;"),
        }
    }
}

fn number<T: FromStr>(text: &[u8]) -> Option<T> {
    str::from_utf8(text).ok()?.trim().parse().ok()
}

fn split_field(field: &[u8]) -> Option<(&[u8], &[u8])> {
    let equals = field.iter().position(|&byte| byte == b'=')?;
    Some((&field[..equals], &field[equals + 1..]))
}

/// Whether `input` starts with `start`, or may when more of it has come.
fn may_start_with(input: &[u8], start: &[u8]) -> bool {
    input.iter().zip(start).all(|(a, b)| a == b)
}
