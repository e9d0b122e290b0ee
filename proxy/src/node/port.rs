//! `-pmi-port`: PMI over TCP, for ranks behind a wrapper that closes descriptors.
//!
//! The protocol authenticates nobody, so we listen on loopback and ask the kernel who connected.

use std::collections::HashMap;
use std::io;
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::os::fd::AsRawFd;
use std::path::Path;

use mio::Interest;
use mio::unix::SourceFd;
use nix::unistd::geteuid;
use rankrun_pmi::{ClientId, Process, WorldId};
use rankrun_protocol::Problem;
use rankrun_protocol::report::Obstacle;
use rankrun_tree::token::Source;
use tracing::debug;

use super::Node;
use crate::sys::{procfs, tcp_owner};

#[derive(Default)]
pub struct Ports {
    /// One for each world, since a client names only its rank.
    listeners: HashMap<WorldId, TcpListener>,
    /// The inode of the far end of each connection that has not initialised.
    arrivals: HashMap<ClientId, u32>,
}

impl Node {
    pub(super) fn open_port(&mut self, world: WorldId) -> Result<SocketAddr, Obstacle> {
        let mut open = || {
            let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
            listener.set_nonblocking(true)?;
            let token = Source::PmiPort.token(world.0 as usize);
            self.registry.register(&mut SourceFd(&listener.as_raw_fd()), token, Interest::READABLE)?;
            let address = listener.local_addr();
            self.ports.listeners.insert(world, listener);
            address
        };
        open().map_err(|error: io::Error| {
            Obstacle::Other(Problem {
                problem: format!("-pmi-port cannot listen on loopback: {error}"),
                remedy: "Bring the loopback interface up, or leave the option out.".into(),
            })
        })
    }

    pub(super) fn accept_on_port(&mut self, world: WorldId) {
        while let Some(Ok((stream, peer))) = self.ports.listeners.get(&world).map(TcpListener::accept) {
            match stream.local_addr().and_then(|local| tcp_owner::of(peer, local)) {
                Ok(Some(owner)) if owner.uid == geteuid().as_raw() => {
                    let _ = stream.set_nodelay(true);
                    let client = self.pmi.server.connect_port(world);
                    if self.pmi.add(&self.registry, client, stream.into()).is_ok() {
                        self.ports.arrivals.insert(client, owner.inode);
                    }
                }
                Ok(owner) => debug!(?owner, "refused a connection to the PMI port"),
                Err(error) => {
                    self.note(format!("a connection to the PMI port is refused, since its user is unknown: {error}"))
                }
            }
        }
    }

    /// Ties the connection on which `process` has initialised to its rank, and finds who holds it.
    pub(super) fn identify_on_port(&mut self, process: Process) -> Option<u32> {
        let slot = self.ranks.find(process)?;
        let is_it = |client: &ClientId, _: &mut u32| self.pmi.server.process(*client) == Some(process);
        let Some((client, inode)) = self.ports.arrivals.extract_if(is_it).last() else {
            return self.ranks[slot].program.map(|pid| pid.as_raw() as u32);
        };
        self.ranks[slot].client = Some(client);
        let socket = format!("socket:[{inode}]");
        let pid = procfs::find_in_family(self.ranks[slot].leader?, |pid| procfs::holds(pid, Path::new(&socket)))?;
        Some(pid.as_raw() as u32)
    }
}
