//! Sending this binary to a host that lacks it, with nothing there but `sh` and the core utilities.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use data_encoding::HEXLOWER;
use rankrun_protocol::Problem;
use ring::digest::{Context, SHA256};
use tokio::io::{AsyncWrite, AsyncWriteExt};

use crate::build_id::build_id;
use crate::transport::explain;
use crate::transport::timeouts::{LOGIN_TIMEOUT, timeout};

/// Names the running binary even after its file was replaced.
const OWN_BINARY: &str = "/proc/self/exe";
const CHUNK: usize = 64 * 1024;

/// Where a copy may be kept, best first.
const DIRECTORIES: &str =
    r#""${XDG_CACHE_HOME:-$HOME/.cache}/rankrun" "${TMPDIR:-/tmp}/rankrun-bin-$USER" "/var/tmp/rankrun-bin-$USER""#;

/// The binary's own path while that still leads to it, since `ps` would call the process `exe` otherwise.
pub fn own_binary() -> PathBuf {
    let identity = |path: &Path| path.metadata().ok().map(|file| (file.dev(), file.ino()));
    let running = Path::new(OWN_BINARY);
    std::env::current_exe().ok().filter(|path| identity(path) == identity(running)).unwrap_or_else(|| running.into())
}

/// Whether `binary` has the name under which this build is copied to hosts.
pub fn is_copy(binary: &Path) -> bool {
    binary.ends_with(format!("rankrun-{}", build_id()))
}

/// Runs an earlier copy, unless someone else could have put it there.
pub fn reuse_script() -> String {
    let id = build_id();
    format!(
        r#"for d in {DIRECTORIES}; do p=$d/rankrun-{id}; [ -h "$d" ] || {{ [ -O "$d" ] && [ -O "$p" ] && [ -x "$p" ] && run "$p"; }}; done; "#
    )
}

/// Takes a copy into the first directory that will hold it, and runs it. Each job writes a file of its
/// own and names it last, so jobs may do this at the same time. Copies unused for a month are removed.
/// The host's own `/etc/rankrun.conf` can forbid the copy too.
pub fn install_script() -> String {
    let id = build_id();
    let steps = [
        r#"grep -qs "^[^#]*-no-self-copy" /etc/rankrun.conf && { say missing; exit; };"#,
        r#"unfit() { say unfit "$d: ${1##*: }"; }; trap "rm -f \"\$t\"" EXIT; trap exit HUP PIPE TERM;"#,
        &format!("for d in {DIRECTORIES}; do"),
        r#"e=$(umask 077; mkdir -p "$d" 2>&1) || { unfit "$e"; continue; };"#,
        r#"[ -h "$d" ] && { unfit "it is a symbolic link"; continue; };"#,
        r#"[ -O "$d" ] || { unfit "it belongs to another user"; continue; };"#,
        r#"e=$(chmod 700 "$d" 2>&1 && mktemp "$d/rankrun-new.XXXXXX" 2>&1) || { unfit "$e"; continue; };"#,
        r#"t=$e; chmod 700 "$t"; [ -x "$t" ] || { rm -f "$t"; unfit "it is mounted noexec"; continue; };"#,
        r#"say want "$(uname -sm)"; read -r size sum || { say no-stdin; exit; };"#,
        // On a full disk the second `cat` discards the rest, so that the copy for the next directory starts at its first byte.
        r#"e=$(head -c "$size" | { cat 2>&1 >"$t" || cat >/dev/null; });"#,
        r#"[ -n "$e" ] || e=$(sha256sum 2>&1 <"$t") || e="sha256sum is missing or failed";"#,
        // A good copy stays: on NFS, replacing it would crash the hosts that run it already.
        r#"good() { [ -O "$p" ] && [ -x "$p" ] && [ "$(sha256sum <"$p")" = "$sum  -" ]; };"#,
        &format!(r#"p=$d/rankrun-{id}; case $e in "$sum "*)"#),
        r#"e=$(ln "$t" "$p" 2>/dev/null || good || mv -f "$t" "$p" 2>&1) && { rm -f "$t";"#,
        r#"find "$d" -name "rankrun-*" -type f -atime +30 -exec rm -f {} + 2>/dev/null; run "$p"; };;"#,
        r#"*" -") e="the copy arrived damaged";; esac; rm -f "$t"; unfit "$e"; done; "#,
    ];
    steps.join(" ")
}

/// Answers the install script, on a host whose `uname -sm` is `platform`.
pub async fn send(platform: &str, to_peer: &mut (impl AsyncWrite + Unpin)) -> Result<(), Problem> {
    let ours = format!("Linux {}", std::env::consts::ARCH);
    if platform != ours {
        return Err(explain::other_platform(platform, &ours));
    }
    let unreadable = |error: io::Error| {
        Problem::new(format!("cannot read rankrun's binary to copy it: {error}"), "Install rankrun on that host.")
    };
    let mut chunk = header().map_err(unreadable)?.as_bytes().to_vec();
    let binary = File::open(OWN_BINARY).map_err(unreadable)?;
    tracing::debug!("sending a copy of the binary");
    while !chunk.is_empty() {
        let write = async { to_peer.write_all(&chunk).await.and(to_peer.flush().await) };
        // If the peer has gone, the next read tells why.
        if timeout(LOGIN_TIMEOUT, write).await.map_err(|_| explain::unanswered(""))?.is_err() {
            break;
        }
        chunk.clear();
        (&binary).take(CHUNK as u64).read_to_end(&mut chunk).map_err(unreadable)?;
    }
    Ok(())
}

/// The line that precedes the binary: its size and its hash.
fn header() -> io::Result<&'static str> {
    static HEADER: OnceLock<String> = OnceLock::new();
    if let Some(header) = HEADER.get() {
        return Ok(header);
    }
    let (mut binary, mut hash, mut chunk) = (File::open(OWN_BINARY)?, Context::new(&SHA256), vec![0; CHUNK]);
    while let length @ 1.. = binary.read(&mut chunk)? {
        hash.update(&chunk[..length]);
    }
    let header = format!("{} {}\n", binary.metadata()?.len(), HEXLOWER.encode(hash.finish().as_ref()));
    Ok(HEADER.get_or_init(|| header))
}
