//! The base protocol: JSON messages, each behind a `Content-Length` header and an empty line.

use memchr::memmem;
use serde_json::Value;

use super::error::{Error, Result};

const HEADER: &[u8] = b"Content-Length:";
const END_OF_HEADERS: &[u8] = b"\r\n\r\n";
const MAX_HEADERS: usize = 1024;
const MAX_MESSAGE: usize = 4 << 20;

/// After anything that is no message, it goes on at the next header.
#[derive(Default)]
pub struct Decoder {
    buffer: Vec<u8>,
    /// The stretch that is being skipped has had its error.
    skipping: bool,
}

impl Decoder {
    pub fn feed(&mut self, bytes: &[u8]) -> Vec<Result<Value>> {
        self.buffer.extend_from_slice(bytes);
        let (mut messages, mut used) = (Vec::new(), 0);
        loop {
            let rest = &self.buffer[used..];
            if self.skipping {
                let Some(start) = memmem::find(rest, HEADER) else {
                    // The last bytes may be the start of a header.
                    used += rest.len().saturating_sub(HEADER.len());
                    break;
                };
                (used, self.skipping) = (used + start, false);
                continue;
            }
            match body_of(rest) {
                Ok(Some(body)) => {
                    used += body.end;
                    messages.push(serde_json::from_slice(&rest[body]).map_err(|it| Error::Malformed(it.to_string())));
                }
                Ok(None) => break,
                Err(problem) => {
                    (used, self.skipping) = (used + 1, true);
                    messages.push(Err(Error::Malformed(problem)));
                }
            }
        }
        self.buffer.drain(..used);
        messages
    }
}

/// Where the first message's content is, once all of it has come.
fn body_of(bytes: &[u8]) -> std::result::Result<Option<std::ops::Range<usize>>, String> {
    let no_length = || "it has no Content-Length".to_owned();
    let Some(end) = memmem::find(&bytes[..bytes.len().min(MAX_HEADERS)], END_OF_HEADERS) else {
        return if bytes.len() < MAX_HEADERS { Ok(None) } else { Err(no_length()) };
    };
    let headers = String::from_utf8_lossy(&bytes[..end]);
    let mut fields = headers.lines().filter_map(|line| line.split_once(':'));
    let (_, length) = fields.find(|(name, _)| name.eq_ignore_ascii_case("Content-Length")).ok_or_else(no_length)?;
    match length.trim().parse::<usize>() {
        Ok(length @ ..=MAX_MESSAGE) => {
            let start = end + END_OF_HEADERS.len();
            Ok(Some(start..start + length).filter(|body| body.end <= bytes.len()))
        }
        _ => Err(format!("its Content-Length must be a number up to {MAX_MESSAGE}")),
    }
}

pub fn encode(message: &Value) -> Vec<u8> {
    let body = message.to_string();
    format!("Content-Length: {}\r\n\r\n{body}", body.len()).into_bytes()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_message_is_read_however_it_is_cut() {
        let message = json!({"text": "é\r\n\r\nContent-Length: 1"});
        let bytes = [b"Content-Type: x\r\n".as_slice(), &encode(&message), &encode(&message)].concat();
        for size in 1..bytes.len() {
            let mut decoder = Decoder::default();
            let messages: Vec<_> = bytes.chunks(size).flat_map(|piece| decoder.feed(piece)).collect();
            assert_eq!(messages, [Ok(message.clone()), Ok(message.clone())]);
        }
    }

    #[test]
    fn the_message_after_a_broken_one_is_read() {
        let long = "x".repeat(5000);
        let broken = [
            "hello\r\n\r\n",
            "{\"seq\": 1}",
            "Content-Length: -1\r\n\r\n{}",
            "Content-Length: 99999999999999\r\n\r\n{}",
            "Content-Length: 3\r\n\r\n{\"a",
            "Content-Length: 0\r\n\r\n",
            &long,
        ];
        for text in broken {
            for size in [1, 7, 10_000] {
                let (bytes, mut decoder) = ([text.as_bytes(), &encode(&json!(7))].concat(), Decoder::default());
                let messages: Vec<_> = bytes.chunks(size).flat_map(|piece| decoder.feed(piece)).collect();
                assert!(matches!(&messages[..], [Err(_), Ok(last)] if *last == 7), "{text:.40}: {messages:?}");
            }
        }
    }
}
