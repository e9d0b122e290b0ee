//! One node's part of a job: its ranks, its PMI server, and the relay for the proxies below it.
//!
//! Nothing here knows the command line or the terminal.

pub mod bind;
pub mod checkup;
pub mod debug;
pub mod etc_hosts;
mod fold;
pub mod keeper;
pub mod logging;
pub mod message;
pub mod node;
mod oom;
pub mod peer;
pub mod pmix;
pub mod relay;
pub mod report;
pub mod scratch;
mod serve;
pub mod spec;
pub mod stacks;
mod step;
pub mod sys;
pub mod token;
pub mod topology_file;
pub mod tree;

use std::io;
use std::time::Duration;

/// The time since a loop began. State machines are told it, so that a simulator can make it up.
pub type Time = Duration;

/// How much of a class of traffic may wait for a link before its source is slowed.
pub const BACKLOG: usize = 256 << 10;

/// Waits for events. A signal ends the wait early, with none.
pub fn wait(poll: &mut mio::Poll, events: &mut mio::Events, timeout: Duration) -> io::Result<()> {
    match poll.poll(events, Some(timeout.min(Duration::from_secs(3600)))) {
        Err(error) if error.kind() == io::ErrorKind::Interrupted => Ok(()),
        result => result,
    }
}
