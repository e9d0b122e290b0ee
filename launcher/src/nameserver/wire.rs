//! The protocol of `hydra_nameserver`.
//!
//! A string is its length with the NUL, then its bytes and the NUL. A request is a count and that
//! many strings, and a reply is one string. Numbers are 32-bit, in the host's byte order.

use std::io::{self, Read};

use bytes::{BufMut, Bytes};
use rankrun_pmi::{NameReply, NameRequest};

/// MPI allows names and ports of a few hundred bytes.
const MAX_STRING: usize = 256 << 10;

pub fn encode_request(request: &NameRequest) -> Vec<u8> {
    let strings: &[&[u8]] = match request {
        NameRequest::Publish { service, port } => &[b"PUBLISH", service, port],
        NameRequest::Lookup { service } => &[b"LOOKUP", service],
        NameRequest::Unpublish { service } => &[b"UNPUBLISH", service],
    };
    let mut bytes = (strings.len() as u32).to_ne_bytes().to_vec();
    for string in strings.iter() {
        put_string(&mut bytes, string);
    }
    bytes
}

pub fn read_request(reader: &mut impl Read) -> io::Result<NameRequest> {
    let count = read_number(reader, 3)?;
    let strings = (0..count).map(|_| read_string(reader)).collect::<io::Result<Vec<_>>>()?;
    match &strings[..] {
        [verb, service, port] if verb == "PUBLISH" => {
            Ok(NameRequest::Publish { service: service.clone(), port: port.clone() })
        }
        [verb, service] if verb == "LOOKUP" => Ok(NameRequest::Lookup { service: service.clone() }),
        [verb, service] if verb == "UNPUBLISH" => Ok(NameRequest::Unpublish { service: service.clone() }),
        _ => Err(garbled()),
    }
}

pub fn encode_reply(request: &NameRequest, reply: &NameReply) -> Vec<u8> {
    let text: &[u8] = match (request, reply) {
        (_, NameReply::Found(port)) => port,
        (_, NameReply::Done) => b"SUCCESS",
        (NameRequest::Lookup { .. }, NameReply::Failed) => b"",
        (_, NameReply::Failed) => b"FAILURE",
    };
    let mut bytes = Vec::new();
    put_string(&mut bytes, text);
    bytes
}

pub fn read_reply(request: &NameRequest, reader: &mut impl Read) -> io::Result<NameReply> {
    let text = read_string(reader)?;
    match (request, &text[..]) {
        (NameRequest::Lookup { .. }, b"") => Ok(NameReply::Failed),
        (NameRequest::Lookup { .. }, _) => Ok(NameReply::Found(text)),
        (_, b"SUCCESS") => Ok(NameReply::Done),
        (_, b"FAILURE") => Ok(NameReply::Failed),
        _ => Err(garbled()),
    }
}

fn put_string(bytes: &mut Vec<u8>, string: &[u8]) {
    bytes.put_u32_ne(string.len() as u32 + 1);
    bytes.put_slice(string);
    bytes.put_u8(0);
}

fn read_string(reader: &mut impl Read) -> io::Result<Bytes> {
    let mut string = vec![0; read_number(reader, MAX_STRING)?];
    reader.read_exact(&mut string)?;
    string.pop_if(|last| *last == 0);
    Ok(string.into())
}

fn read_number(reader: &mut impl Read, most: usize) -> io::Result<usize> {
    let mut bytes = [0; 4];
    reader.read_exact(&mut bytes)?;
    Some(u32::from_ne_bytes(bytes) as usize).filter(|&number| number <= most).ok_or_else(garbled)
}

fn garbled() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "it does not speak the name server's protocol")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_is_counted_strings() {
        let request = NameRequest::Lookup { service: "sea".into() };
        let bytes = b"\x02\0\0\0\x07\0\0\0LOOKUP\0\x04\0\0\0sea\0";
        assert_eq!(encode_request(&request), bytes);
        assert_eq!(read_request(&mut &bytes[..]).unwrap(), request);
        assert!((0..bytes.len()).all(|length| read_request(&mut &bytes[..length]).is_err()));
    }

    #[test]
    fn absurd_lengths_are_refused_unread() {
        for bytes in [&b"GET / HTTP/1.1"[..], b"\x02\0\0\0\xff\xff\xff\x7f"] {
            assert_eq!(read_request(&mut &bytes[..]).unwrap_err().kind(), io::ErrorKind::InvalidData);
        }
    }

    #[test]
    fn fuzz_requests_and_replies() {
        let (service, port) = (Bytes::from("sea"), Bytes::from("tag#0$"));
        let lookup = NameRequest::Lookup { service: service.clone() };
        let reply = encode_reply(&lookup, &NameReply::Found(port.clone()));
        let samples = [encode_request(&lookup), encode_request(&NameRequest::Publish { service, port }), reply];
        rankrun_fuzz::run(samples, |input| {
            let request = read_request(&mut { input.bytes }).ok();
            if let Some(request) = &request {
                assert_eq!(&read_request(&mut &encode_request(request)[..]).unwrap(), request);
            }
            (request, read_reply(&lookup, &mut { input.bytes }).ok())
        });
    }
}
