//! What is said on a stream before its first frame.
//!
//! The far side speaks first, since a login shell's start-up files may print or read. Its handshake
//! lines begin with a marker, and all else is text for the user. After its last one it waits for one
//! byte, so that we never read into its frames.

use rankrun_protocol::Problem;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use super::self_copy;
use super::transcript::Transcript;
use crate::build_id::build_id;
use crate::transport::explain;
use crate::transport::secure::PublicKey;
use crate::transport::timeouts::{LOGIN_TIMEOUT, timeout};

/// A handshake line has a colon after this. The remote command never has the two side by side, so a
/// shell that echoes the command does not seem to be answering.
pub const MARKER: &str = "@rankrun-link";
pub const GO: [u8; 1] = *b"\n";
pub const STDIO: &str = "stdio";
pub const PROBE: &str = "probe";
const LONGEST_LINE: usize = 8192;
/// More than a working peer ever sends.
const MOST_LINES: usize = 16;

#[derive(Debug, PartialEq, Eq)]
pub enum HandshakeLine {
    /// The binary of this build runs.
    Ready(String),
    /// It asks for a byte, to see whether stdin works.
    Probe,
    NoStdin,
    /// It has no stdin, and will call back with this key.
    Calling(PublicKey),
    Terminal,
    /// The remote command asks for a copy of the binary, for this system and machine.
    Want(String),
    /// A directory cannot hold the copy, and why.
    Unfit(String),
    /// The remote command has no binary to run.
    Missing,
}

impl HandshakeLine {
    pub fn text(&self) -> String {
        let (word, detail) = match self {
            Self::Calling(key) => return format!("{MARKER}:calling {key}\n"),
            Self::Ready(build) => ("ready", build.as_str()),
            Self::Probe => ("probe", ""),
            Self::NoStdin => ("no-stdin", ""),
            Self::Terminal => ("terminal", ""),
            Self::Want(platform) => ("want", platform.as_str()),
            Self::Unfit(why) => ("unfit", why.as_str()),
            Self::Missing => ("missing", ""),
        };
        format!("{MARKER}:{word} {detail}\n")
    }

    fn parse(text: &str) -> Option<Self> {
        let (word, detail) = text.split_once(' ').unwrap_or((text, ""));
        Some(match word {
            "ready" => Self::Ready(detail.into()),
            "probe" => Self::Probe,
            "no-stdin" => Self::NoStdin,
            "calling" => Self::Calling(PublicKey::from_text(detail)?),
            "terminal" => Self::Terminal,
            "want" => Self::Want(detail.into()),
            "unfit" => Self::Unfit(detail.into()),
            "missing" => Self::Missing,
            _ => return None,
        })
    }
}

#[derive(Debug, PartialEq, Eq)]
pub enum Greeting {
    /// The next byte each way belongs to a frame.
    Linked,
    OtherBuild,
    /// The starting command passes no stdin on.
    NoStdin,
    /// The peer will call back with this key.
    Calling(PublicKey),
    /// The stream ended; `copied` if that was after a copy of the binary was sent.
    Ended {
        copied: bool,
    },
}

/// Listens to a new peer, and sends it the binary if it asks.
pub async fn greet(
    mut from_peer: impl AsyncRead + Unpin,
    mut to_peer: impl AsyncWrite + Unpin,
    transcript: &Transcript,
) -> Result<Greeting, Problem> {
    let mut scanner = Scanner::default();
    let (mut copied, mut unfit) = (false, Vec::new());
    for _ in 0..MOST_LINES {
        let Ok(handshake) = timeout(LOGIN_TIMEOUT, scanner.next(&mut from_peer, transcript)).await else {
            return Err(explain::unanswered(&transcript.take()));
        };
        tracing::trace!(?handshake, "greeting");
        match handshake {
            Some(HandshakeLine::Ready(build)) if build != build_id() => return Ok(Greeting::OtherBuild),
            Some(handshake @ (HandshakeLine::Ready(_) | HandshakeLine::Probe)) => {
                // If the peer cannot hear us, the next read tells why.
                let sent = to_peer.write_all(&GO).await.is_ok() && to_peer.flush().await.is_ok();
                if sent && handshake != HandshakeLine::Probe {
                    return Ok(Greeting::Linked);
                }
            }
            Some(HandshakeLine::NoStdin) => return Ok(Greeting::NoStdin),
            Some(HandshakeLine::Calling(key)) => return Ok(Greeting::Calling(key)),
            Some(HandshakeLine::Terminal) => return Err(explain::terminal()),
            Some(HandshakeLine::Want(platform)) => {
                self_copy::send(&platform, &mut to_peer).await?;
                copied = true;
            }
            Some(HandshakeLine::Unfit(why)) => unfit.push(why),
            Some(HandshakeLine::Missing) => return Err(explain::missing(&unfit)),
            None => break,
        }
    }
    Ok(Greeting::Ended { copied })
}

/// Tells handshake lines from other text, in bounded memory.
#[derive(Default)]
struct Scanner {
    pending: Vec<u8>,
}

impl Scanner {
    async fn next(
        &mut self,
        from_peer: &mut (impl AsyncRead + Unpin),
        transcript: &Transcript,
    ) -> Option<HandshakeLine> {
        loop {
            let (text, handshake) = self.scan();
            transcript.add(&text).await;
            if handshake.is_some() {
                return handshake;
            }
            self.pending.reserve(LONGEST_LINE);
            if !matches!(from_peer.read_buf(&mut self.pending).await, Ok(1..)) {
                transcript.add(&std::mem::take(&mut self.pending)).await;
                return None;
            }
        }
    }

    /// Takes the text before the next handshake line, and that line if it is complete.
    fn scan(&mut self) -> (Vec<u8>, Option<HandshakeLine>) {
        let marker = format!("{MARKER}:");
        let mut start = 0;
        while let Some(length) = memchr::memchr(b'\n', &self.pending[start..]) {
            let line = &self.pending[start..start + length];
            if let Some(at) = memchr::memmem::rfind(line, marker.as_bytes())
                && let Some(handshake) =
                    HandshakeLine::parse(String::from_utf8_lossy(&line[at + marker.len()..]).trim_end())
            {
                let mut text: Vec<u8> = self.pending.drain(..=start + length).take(start + at).collect();
                if at > 0 {
                    text.push(b'\n');
                }
                return (text, Some(handshake));
            }
            start += length + 1;
        }
        let end = start.max(self.pending.len().saturating_sub(LONGEST_LINE));
        (self.pending.drain(..end).collect(), None)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn handshake_lines_are_found_in_any_text_however_it_is_cut() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..200 {
            let pieces: [&[u8]; 6] = [b"\n", b"Welcome", b"\xff\0", MARKER.as_bytes(), b":x", &[b'.'; 5000]];
            let mut noise: Vec<u8> = (0..random.usize(..9)).flat_map(|_| pieces[random.usize(..6)]).copied().collect();
            let stream = [&noise[..], HandshakeLine::Ready("abc".into()).text().as_bytes()].concat();
            let (mut scanner, mut text, mut found) = (Scanner::default(), Vec::new(), None);
            for chunk in stream.chunks(random.usize(7..3000)) {
                scanner.pending.extend(chunk);
                let (more, handshake) = scanner.scan();
                text.extend(more);
                found = handshake;
                assert!(scanner.pending.len() <= LONGEST_LINE);
            }
            if noise.last().is_some_and(|&byte| byte != b'\n') {
                noise.push(b'\n');
            }
            assert_eq!(found, Some(HandshakeLine::Ready("abc".into())));
            assert_eq!(text, noise);
        }
    }
}
