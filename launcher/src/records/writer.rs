//! Stores a record from a process of its own.
//!
//! A thread would not do: one that waits for a dead file server can keep the whole launcher from exiting.

use std::ffi::OsString;
use std::io::{self, Read, Write};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, Instant};

use rankrun_proxy::sys::{fork, proc};

use super::folder::Folder;

pub const FLAG: &str = "--internal-store-record";

/// How long an ending launcher waits for the writer, which a batch system would kill along with the job's script.
/// A writer that is slower goes on alone.
const PATIENCE: Duration = Duration::from_millis(100);
/// After this many seconds the writer gives up.
const LIFETIME: u32 = 120;

#[derive(Clone, Copy, PartialEq)]
pub enum Edition {
    /// The job still runs. This one never replaces the last, however late its writer is.
    First,
    Last,
}

pub struct Writing {
    ended: Receiver<io::Result<()>>,
    began: Instant,
}

impl Writing {
    /// A record is a courtesy, so the job is never told that one could not be stored.
    pub fn start(name: String, edition: Edition, text: Vec<u8>) -> Option<Self> {
        let (sender, ended) = mpsc::channel();
        let work = move || sender.send(hand_over(&name, edition, &text));
        std::thread::Builder::new().name("record".into()).spawn(work).ok()?;
        Some(Self { ended, began: Instant::now() })
    }

    pub fn wait_briefly(self) {
        let _ = self.ended.recv_timeout(PATIENCE.saturating_sub(self.began.elapsed()));
    }
}

fn hand_over(name: &str, edition: Edition, text: &[u8]) -> io::Result<()> {
    let mut writer = Command::new(proc::OWN_BINARY)
        .arg0("rankrun")
        .args([FLAG, name, if edition == Edition::First { "first" } else { "last" }, &text.len().to_string()])
        .current_dir("/")
        .stdin(Stdio::piped())
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        // A second Ctrl-C is meant for the job.
        .process_group(0)
        .spawn()?;
    let written = writer.stdin.take().map_or(Ok(()), |mut pipe| pipe.write_all(text));
    writer.wait().and(written)
}

/// The writer's `main`. `words` follow the flag, and the record is on stdin.
pub fn run(words: &[OsString]) -> u8 {
    // Whoever reads a pipe that the launcher inherited must not have to wait for us.
    fork::close_all_but(None);
    nix::unistd::alarm::set(LIFETIME);
    let [name, edition, length] = words else { return 1 };
    let mut text = Vec::new();
    // The text is short of its length if the launcher left while it wrote.
    if io::stdin().read_to_end(&mut text).is_err() || *length != *text.len().to_string() {
        return 1;
    }
    let Some(folder) = Folder::of_user() else { return 1 };
    let stored = if edition == "first" { folder.add(name, &text) } else { folder.replace(name, &text) };
    // Pruning looks at every record, which takes long on a network file system, so it comes second.
    stored.and_then(|()| folder.prune()).is_err().into()
}
