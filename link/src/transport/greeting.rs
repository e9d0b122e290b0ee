//! What is said on a stream before its first frame.
//!
//! The far side speaks first, since a login shell's start-up files may print or read. Its remarks are
//! lines that begin with a marker, and all else is text for the user. After its last remark it waits
//! for one byte, so that we never read into its frames.

use rankrun_protocol::Problem;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use super::pace::timeout;
use super::quic::PublicKey;
use super::transcript::Transcript;
use super::{LOGIN_LIMIT, explain, self_copy};
use crate::build_id;

/// A colon follows it in a remark. The remote command holds the two apart, so its echo is no remark.
pub const MARKER: &str = "@rankrun-link";
pub const GO: [u8; 1] = *b"\n";
pub const STDIO: &str = "stdio";
pub const PROBE: &str = "probe";
const LONGEST_REMARK: usize = 8192;
/// More than any honest peer makes.
const MOST_REMARKS: usize = 16;

#[derive(Debug, PartialEq, Eq)]
pub enum Remark {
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

impl Remark {
    pub fn line(&self) -> String {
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
    for _ in 0..MOST_REMARKS {
        let Ok(remark) = timeout(LOGIN_LIMIT, scanner.next(&mut from_peer, transcript)).await else {
            return Err(explain::unanswered(&transcript.take()));
        };
        tracing::trace!(?remark, "greeting");
        match remark {
            Some(Remark::Ready(build)) if build != build_id() => return Ok(Greeting::OtherBuild),
            Some(remark @ (Remark::Ready(_) | Remark::Probe)) => {
                // If the peer cannot hear us, the next read tells why.
                let sent = to_peer.write_all(&GO).await.is_ok() && to_peer.flush().await.is_ok();
                if sent && remark != Remark::Probe {
                    return Ok(Greeting::Linked);
                }
            }
            Some(Remark::NoStdin) => return Ok(Greeting::NoStdin),
            Some(Remark::Calling(key)) => return Ok(Greeting::Calling(key)),
            Some(Remark::Terminal) => return Err(explain::terminal()),
            Some(Remark::Want(platform)) => {
                self_copy::send(&platform, &mut to_peer).await?;
                copied = true;
            }
            Some(Remark::Unfit(why)) => unfit.push(why),
            Some(Remark::Missing) => return Err(explain::missing(&unfit)),
            None => break,
        }
    }
    Ok(Greeting::Ended { copied })
}

/// Tells remarks from other text, in bounded memory.
#[derive(Default)]
struct Scanner {
    pending: Vec<u8>,
}

impl Scanner {
    async fn next(&mut self, from_peer: &mut (impl AsyncRead + Unpin), transcript: &Transcript) -> Option<Remark> {
        loop {
            let (text, remark) = self.scan();
            transcript.add(&text).await;
            if remark.is_some() {
                return remark;
            }
            self.pending.reserve(LONGEST_REMARK);
            if !matches!(from_peer.read_buf(&mut self.pending).await, Ok(1..)) {
                transcript.add(&std::mem::take(&mut self.pending)).await;
                return None;
            }
        }
    }

    /// Takes the text before the next remark, and that remark if it is complete.
    fn scan(&mut self) -> (Vec<u8>, Option<Remark>) {
        let marker = format!("{MARKER}:");
        let mut start = 0;
        while let Some(length) = memchr::memchr(b'\n', &self.pending[start..]) {
            let line = &self.pending[start..start + length];
            if let Some(at) = memchr::memmem::rfind(line, marker.as_bytes())
                && let Some(remark) = Remark::parse(String::from_utf8_lossy(&line[at + marker.len()..]).trim_end())
            {
                let mut text: Vec<u8> = self.pending.drain(..=start + length).take(start + at).collect();
                if at > 0 {
                    text.push(b'\n');
                }
                return (text, Some(remark));
            }
            start += length + 1;
        }
        let end = start.max(self.pending.len().saturating_sub(LONGEST_REMARK));
        (self.pending.drain(..end).collect(), None)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn remarks_are_found_in_any_text_however_it_is_cut() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..200 {
            let pieces: [&[u8]; 6] = [b"\n", b"Welcome", b"\xff\0", MARKER.as_bytes(), b":x", &[b'.'; 5000]];
            let mut noise: Vec<u8> = (0..random.usize(..9)).flat_map(|_| pieces[random.usize(..6)]).copied().collect();
            let stream = [&noise[..], Remark::Ready("abc".into()).line().as_bytes()].concat();
            let (mut scanner, mut text, mut found) = (Scanner::default(), Vec::new(), None);
            for chunk in stream.chunks(random.usize(7..3000)) {
                scanner.pending.extend(chunk);
                let (more, remark) = scanner.scan();
                text.extend(more);
                found = remark;
                assert!(scanner.pending.len() <= LONGEST_REMARK);
            }
            if noise.last().is_some_and(|&byte| byte != b'\n') {
                noise.push(b'\n');
            }
            assert_eq!(found, Some(Remark::Ready("abc".into())));
            assert_eq!(text, noise);
        }
    }
}
