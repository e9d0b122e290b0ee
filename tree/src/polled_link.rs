//! A [`Link`] in an edge-triggered `mio` loop.

use std::io;

use mio::unix::SourceFd;
use mio::{Interest, Registry, Token};
use rankrun_link::transport::Endpoint;
use rankrun_link::{Link, LinkError, Progress};
use rankrun_protocol::traffic::Message;

/// The limit keeps one busy link from starving the rest of the loop.
const READS_PER_TURN: usize = 4;

pub struct PolledLink {
    pub link: Link,
    token: Token,
    readable: bool,
    /// We poll for writability only while a write is blocked. Otherwise every read by the peer would wake us.
    awaits_room: bool,
}

impl PolledLink {
    pub fn new(token: Token) -> Self {
        Self { link: Link::default(), token, readable: false, awaits_room: false }
    }

    pub fn attach(&mut self, registry: &Registry, endpoint: Endpoint) -> io::Result<()> {
        self.link.attach(endpoint)?;
        let Some((read, _)) = self.link.descriptors() else { return Ok(()) };
        registry.register(&mut SourceFd(&read), self.token, Interest::READABLE)
    }

    pub fn handle_ready(&mut self) {
        self.readable = true;
    }

    /// Whether the loop must come back without waiting for an event.
    pub fn is_readable(&self) -> bool {
        self.readable
    }

    /// What was read before an error is still appended.
    pub fn read<T: Message>(&mut self, messages: &mut Vec<T>) -> Result<(), LinkError> {
        for _ in 0..READS_PER_TURN {
            if self.readable {
                self.readable = false;
                self.readable = self.link.read(messages)? == Progress::More;
            }
        }
        Ok(())
    }

    pub fn write(&mut self, registry: &Registry) -> Result<(), LinkError> {
        let blocked = self.link.write()? == Progress::Blocked;
        if let (true, Some((_, write))) = (blocked != self.awaits_room, self.link.descriptors()) {
            self.awaits_room = blocked;
            let result = match blocked {
                true => registry.register(&mut SourceFd(&write), self.token, Interest::WRITABLE),
                false => registry.deregister(&mut SourceFd(&write)),
            };
            result.map_err(|_| LinkError::Closed)?;
        }
        Ok(())
    }
}
