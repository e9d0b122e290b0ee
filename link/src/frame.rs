//! The bytes on a link: frames of a kind, a length and a body.
//!
//! A header is one byte of kind and four of length, little-endian. The kind's low three bits are a
//! class, and the rest say what the body is.

use bytes::BufMut;
use rankrun_protocol::traffic::Class;

/// Sent first by both ends. Builds are matched before a link opens, so this is a second guard.
pub const VERSION: u32 = 1;
pub const HEADER: usize = 5;
/// Longer messages are cut, so that control never waits behind more than this.
pub const MAX_BODY: usize = 128 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// The body is [`VERSION`].
    Hello,
    Heartbeat,
    /// The body is how many more bytes of this class the sender will take.
    Credit(Class),
    /// Part of a message, with more to come.
    Part(Class),
    /// A message, or its last part.
    End(Class),
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum FrameError {
    #[error("a frame of unknown kind {0:#04x}")]
    UnknownKind(u8),
    #[error("a frame of {0} bytes, which is wrong for its kind")]
    BadLength(usize),
    #[error("no greeting at the start")]
    NoHello,
    #[error("link version {0}, where ours is {VERSION}")]
    Version(u32),
    #[error("more {0:?} traffic than it had credit for")]
    Overrun(Class),
}

impl Kind {
    pub fn class(self) -> Class {
        match self {
            Self::Hello | Self::Heartbeat => Class::Control,
            Self::Credit(class) | Self::Part(class) | Self::End(class) => class,
        }
    }

    pub fn write_header(self, length: usize, out: &mut impl BufMut) {
        let what = match self {
            Self::Hello => 1,
            Self::Heartbeat => 2,
            Self::Credit(_) => 3,
            Self::Part(_) => 4,
            Self::End(_) => 5,
        };
        out.put_u8(what << 3 | self.class() as u8);
        out.put_u32_le(length as u32);
    }
}

/// The kind and body length of the frame that `header` opens.
pub fn read_header(&[kind, a, b, c, d]: &[u8; HEADER]) -> Result<(Kind, usize), FrameError> {
    let class = *Class::ALL.get(usize::from(kind & 7)).ok_or(FrameError::UnknownKind(kind))?;
    let (kind, lengths) = match (kind >> 3, class) {
        (1, Class::Control) => (Kind::Hello, 4..=4),
        (2, Class::Control) => (Kind::Heartbeat, 0..=0),
        (3, _) => (Kind::Credit(class), 4..=4),
        (4, _) => (Kind::Part(class), 1..=MAX_BODY),
        (5, _) => (Kind::End(class), 0..=MAX_BODY),
        _ => return Err(FrameError::UnknownKind(kind)),
    };
    let length = u32::from_le_bytes([a, b, c, d]) as usize;
    if lengths.contains(&length) { Ok((kind, length)) } else { Err(FrameError::BadLength(length)) }
}
