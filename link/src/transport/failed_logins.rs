//! Remembers, from one job to the next, which ways of logging in to a host have just failed.
//!
//! sshd 9.8 and later charge a client's address for each connection that ends without a login, and
//! refuse that address once the charges pass 15 s (`PerSourcePenalties`). A job whose first try fails
//! and whose second gets in would lock the whole login node out if it were run a few times in a row.
//! So a try that has failed is skipped for a while. Each record is an empty file, dated by the failure.

use std::cell::{Cell, OnceCell};
use std::fs::{self, DirBuilder};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

/// Long enough that many users of one login node together stay far below sshd's limit.
const KEPT_FOR: Duration = Duration::from_secs(600);

use rankrun_protocol::transport::Host;

#[derive(Clone, Copy)]
pub enum Attempt {
    BuiltInSsh,
    /// A command such as `ssh`, without a terminal on which to ask for a password.
    Unattended,
}

#[derive(Default)]
pub struct FailedLogins {
    directory: OnceCell<Option<PathBuf>>,
    is_pruned: Cell<bool>,
}

impl FailedLogins {
    pub fn is_recent(&self, attempt: Attempt, host: &Host) -> bool {
        self.directory().is_some_and(|directory| is_fresh(&directory.join(file_name(attempt, host))))
    }

    /// Errors are ignored, since without the record the next job merely tries again.
    pub fn record(&self, attempt: Attempt, host: &Host) {
        let Some(directory) = self.directory() else { return };
        if !self.is_pruned.replace(true) {
            let _ = DirBuilder::new().recursive(true).mode(0o700).create(directory);
            for entry in fs::read_dir(directory).into_iter().flatten().flatten() {
                if !is_fresh(&entry.path()) {
                    let _ = fs::remove_file(entry.path());
                }
            }
        }
        let _ = fs::write(directory.join(file_name(attempt, host)), "");
    }

    /// Hosts that share a home directory have different keys and agents, so each has its own folder.
    fn directory(&self) -> Option<&Path> {
        let find = || Some(cache_directory()?.join("failed-logins").join(nix::unistd::gethostname().ok()?));
        self.directory.get_or_init(find).as_deref()
    }
}

/// `$XDG_CACHE_HOME/rankrun` or `~/.cache/rankrun`.
fn cache_directory() -> Option<PathBuf> {
    let chosen = std::env::var_os("XDG_CACHE_HOME").filter(|value| !value.is_empty()).map(PathBuf::from);
    Some(chosen.or_else(|| Some(std::env::home_dir()?.join(".cache")))?.join("rankrun"))
}

fn file_name(attempt: Attempt, host: &Host) -> String {
    let prefix = match attempt {
        Attempt::BuiltInSsh => "built-in",
        Attempt::Unattended => "unattended",
    };
    format!("{prefix}-{host}").replace('/', "%")
}

/// A file server's clock may be ahead of ours, so the age counts in either direction.
fn is_fresh(file: &Path) -> bool {
    let modified = file.metadata().and_then(|metadata| metadata.modified());
    modified.is_ok_and(|time| time.elapsed().unwrap_or_else(|ahead| ahead.duration()) < KEPT_FOR)
}
