//! The remote command, which finds this build on a host and runs it.
//!
//! The first try runs the first binary that it sees, and asks for a copy if it sees none. Should that
//! binary be another build, or not start, a second try asks for a copy straight away.

use std::fmt::Write;
use std::os::unix::ffi::OsStrExt;

use rankrun_protocol::Problem;

use super::greeting::{Greeting, MARKER};
use super::self_copy;
use crate::build_id::build_id;
use crate::transport::explain;

/// The first argument of the command that starts the far end of a link.
pub const PEER_FLAG: &str = "--rankrun-proxy";

/// What is to run on the far side, and where it may come from.
#[derive(Clone, Copy)]
pub struct PeerOptions {
    pub copy_self: bool,
    pub hybrid_hosts: bool,
    pub role: Option<&'static str>,
}

/// The words after `PEER_FLAG` for a link on stdio; `mode` is `STDIO` or `PROBE`.
pub fn stdio_words(mode: &'static str, role: Option<&'static str>) -> Vec<&'static str> {
    [mode, build_id()].into_iter().chain(role).collect()
}

/// The search on one host.
pub struct Search {
    peer: PeerOptions,
    /// The words after `PEER_FLAG`, which need no quoting.
    words: String,
    second_try: bool,
}

impl Search {
    pub fn new(peer: PeerOptions, words: &[&str]) -> Self {
        Self { peer, words: words.join(" "), second_try: false }
    }

    /// A script for `sh -c`. It has no newline, `!`, single quote or doubled backslash, so between
    /// single quotes it means the same to every login shell.
    pub fn script(&self) -> String {
        let mut script = format!(r#"m={MARKER}; say() {{ echo "$m:$*"; }}; "#);
        let _ = write!(script, r#"run() {{ exec "$1" {PEER_FLAG} {}; }}; "#, self.words);
        if !self.second_try {
            if self.peer.copy_self {
                script += &self_copy::reuse_script();
            }
            // A copy may lie under /tmp, where on the next host anyone could have put a file of the same name.
            let installed = std::env::current_exe().ok().filter(|path| !self_copy::is_copy(path));
            if let Some(path) = installed.filter(|_| !self.peer.hybrid_hosts) {
                let path = quote(path.as_os_str().as_bytes());
                let _ = write!(script, r#"p={path}; [ -f "$p" ] && [ -x "$p" ] && run "$p"; "#);
            }
            script += "command -v rankrun >/dev/null && run rankrun; ";
        }
        if self.peer.copy_self {
            script += &self_copy::install_script();
        }
        script + "say missing"
    }

    /// The script as one line for a login shell.
    pub fn line(&self) -> String {
        format!("sh -c '{}'", self.script())
    }

    /// Takes note of a try whose login worked but gave no link. `Ok` means that another is worth making.
    pub fn try_again(&mut self, greeting: &Greeting, ending: &str, text: &str) -> Result<(), Problem> {
        match greeting {
            Greeting::NoStdin => Err(explain::no_stdin()),
            Greeting::Ended { copied: true } => Err(explain::copy_does_not_run(ending, text)),
            _ if self.peer.copy_self && !self.second_try => {
                self.second_try = true;
                Ok(())
            }
            Greeting::OtherBuild => Err(explain::other_build()),
            _ => Err(explain::ended(ending, text)),
        }
    }
}

/// One word for `sh`, whatever its bytes.
pub fn quote(word: &[u8]) -> String {
    let plain = |byte: &u8| byte.is_ascii_alphanumeric() || b"/._-+".contains(byte);
    let escape = |byte: &u8| if plain(byte) { char::from(*byte).into() } else { format!("\\{byte:03o}") };
    let escaped: String = word.iter().map(escape).collect();
    if word.iter().all(plain) { escaped } else { format!(r#""$(printf "{escaped}")""#) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_path_survives_the_shell() {
        let path: Vec<u8> = b"/".iter().copied().chain(1..=255).collect();
        let script = format!("printf %s {}", quote(&path));
        assert_eq!(std::process::Command::new("sh").args(["-c", &script]).output().unwrap().stdout, path);
    }

    #[test]
    fn the_script_has_nothing_that_a_login_shell_would_touch() {
        let script = Search::new(PeerOptions { copy_self: true, hybrid_hosts: false, role: None }, &["stdio"]).script();
        for special in ["\n", "!", "'", r"\\", &format!("{MARKER}:")] {
            assert!(!script.contains(special), "{special:?} in {script}");
        }
    }
}
