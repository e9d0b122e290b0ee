//! Messages on a plain stream that needs no credit: four bytes of length, little-endian, and then the body.

use std::io::{self, ErrorKind, Read};

/// A longer body can only come from a peer that speaks another protocol.
pub const LONGEST_BODY: usize = 256 << 20;

pub fn frame(body: &[u8]) -> Vec<u8> {
    [&(body.len() as u32).to_le_bytes(), body].concat()
}

/// Blocks until the next body is whole. `None` means that the peer has closed the stream between two messages.
pub fn read(stream: &mut impl Read) -> io::Result<Option<Vec<u8>>> {
    let mut length = [0; 4];
    if stream.read_exact(&mut length).is_err() {
        return Ok(None);
    }
    let length = u32::from_le_bytes(length) as usize;
    if length > LONGEST_BODY {
        return Err(ErrorKind::InvalidData.into());
    }
    let mut body = vec![0; length];
    stream.read_exact(&mut body)?;
    Ok(Some(body))
}
