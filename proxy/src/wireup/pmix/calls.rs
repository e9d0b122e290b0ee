//! The port at which ranks call for PMIx, and finding out which rank and process each call comes from.

use std::collections::HashMap;
use std::io;
use std::net::{SocketAddr, TcpStream};
use std::os::fd::AsRawFd;

use memchr::{memchr, memmem};
use mio::unix::SourceFd;
use mio::{Interest, Registry};
use nix::errno::Errno;
use nix::sys::socket::{self, MsgFlags};
use rankrun_pmi::{Process, Rank};
use rankrun_protocol::Pid;
use rankrun_tree::token::Source;
use tracing::debug;

use super::describe::world_of;
use crate::wireup::Leaders;
use crate::wireup::loopback::{Listener, Peer};

/// The index in the listener's token. Connections count from the next.
const LISTENER: usize = 0;
/// A client's greeting holds a credential, which is at most a few hundred bytes, before its name.
const LONGEST_GREETING: usize = 4096;

pub struct Calls {
    listener: Listener,
    family: String,
    /// Connections whose greeting has not arrived, by the index in their tokens.
    silent: HashMap<usize, (TcpStream, Peer)>,
    accepted: usize,
}

/// A connection of one of our ranks, from which nothing has been read.
pub struct Call {
    pub stream: TcpStream,
    pub peer: Peer,
    pub process: Process,
    /// The process that we started for the rank, and the one among its descendants that calls.
    pub leader: Pid,
    pub pid: Option<Pid>,
}

impl Calls {
    pub fn listen(registry: &Registry, family: &str) -> io::Result<Self> {
        let listener = Listener::open(registry, Source::Pmix.token(LISTENER))?;
        Ok(Self { listener, family: family.into(), silent: HashMap::new(), accepted: 0 })
    }

    pub fn address(&self) -> SocketAddr {
        self.listener.address
    }

    pub fn handle_ready(&mut self, registry: &Registry, index: usize, leaders: &Leaders) -> io::Result<Option<Call>> {
        if index != LISTENER {
            return Ok(self.identify(registry, index, leaders));
        }
        while let Some((stream, peer)) = self.listener.accept()? {
            self.accepted += 1;
            let token = Source::Pmix.token(self.accepted);
            registry.register(&mut SourceFd(&stream.as_raw_fd()), token, Interest::READABLE)?;
            self.silent.insert(self.accepted, (stream, peer));
        }
        Ok(None)
    }

    /// A client sends its greeting in one piece. One that names no rank of ours is closed.
    fn identify(&mut self, registry: &Registry, index: usize, leaders: &Leaders) -> Option<Call> {
        let fd = self.silent.get(&index)?.0.as_raw_fd();
        let mut greeting = [0; LONGEST_GREETING];
        let length = match socket::recv(fd, &mut greeting, MsgFlags::MSG_PEEK | MsgFlags::MSG_DONTWAIT) {
            Err(Errno::EAGAIN) => return None,
            length => length.unwrap_or(0),
        };
        let (stream, peer) = self.silent.remove(&index)?;
        let _ = registry.deregister(&mut SourceFd(&fd));
        let process = process_in(&greeting[..length], &self.family);
        debug!(?process, "a call for PMIx");
        let (&process, &leader) = leaders.get_key_value(&process?)?;
        Some(Call { stream, peer, process, leader, pid: peer.holder(leader) })
    }
}

/// In every release's greeting, the client's namespace is a C string, and its rank follows in network byte order.
fn process_in(greeting: &[u8], family: &str) -> Option<Process> {
    let rest = &greeting[memmem::find(greeting, family.as_bytes())?..];
    let (namespace, rest) = rest.split_at(memchr(0, rest)?);
    let rank = Rank(u32::from_be_bytes(*rest[1..].first_chunk()?));
    Some(Process { world: world_of(family, str::from_utf8(namespace).ok()?)?, rank })
}

#[cfg(test)]
mod tests {
    use rankrun_pmi::WorldId;

    use super::*;

    const GREETING: &[u8] = b"\xff\xff\xff\xffnative\0\0\0\0\0\0job@3\0\0\0\x01\x024.2.2\0v41\0";

    #[test]
    fn only_a_whole_name_of_this_job_counts() {
        assert_eq!(process_in(GREETING, "job"), Some(Process { world: WorldId(2), rank: Rank(258) }));
        assert_eq!(process_in(GREETING, "other"), None);
        for length in 0..26 {
            assert_eq!(process_in(&GREETING[..length], "job"), None);
        }
    }
}
