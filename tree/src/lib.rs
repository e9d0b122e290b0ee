//! The launch tree: the half of the event loop that the launcher and every proxy share.
//!
//! [`relay`] routes messages down and merges them on the way up, without I/O. [`links`] connects it to the children.
//! Nothing here knows how a rank is started or what a user typed.

mod clock;
mod fold;
pub mod links;
pub mod logging;
pub mod polled_link;
pub mod relay;
pub mod token;

use std::io;
use std::time::Duration;

pub use clock::Clock;

/// How much of a class of traffic may wait for a link before its source is slowed.
pub const BACKLOG: usize = 256 << 10;

/// Waits for events. A signal ends the wait early, with none.
pub fn wait(poll: &mut mio::Poll, events: &mut mio::Events, timeout: Duration) -> io::Result<()> {
    match poll.poll(events, Some(timeout.min(Duration::from_secs(3600)))) {
        Err(error) if error.kind() == io::ErrorKind::Interrupted => Ok(()),
        result => result,
    }
}
