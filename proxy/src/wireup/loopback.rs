//! A TCP port on loopback that admits only our own user.
//!
//! Neither PMI nor PMIx authenticates a caller on TCP, so we ask the kernel whose each connection is.

use std::io;
use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4, TcpListener, TcpStream};
use std::os::fd::AsRawFd;
use std::path::Path;

use mio::unix::SourceFd;
use mio::{Interest, Registry, Token};
use nix::sys::socket::{self, AddressFamily, Backlog, SockFlag, SockType, SockaddrIn};
use nix::unistd::geteuid;
use rankrun_protocol::Pid;
use tracing::debug;

use crate::sys::{proc, tcp_owner};

pub struct Listener {
    socket: TcpListener,
    pub address: SocketAddr,
}

/// The far end of an admitted connection.
#[derive(Clone, Copy)]
pub struct Peer {
    address: SocketAddr,
    listener: SocketAddr,
    inode: u32,
}

impl Listener {
    pub fn open(registry: &Registry, token: Token) -> io::Result<Self> {
        let open = |kind, flags| socket::socket(AddressFamily::Inet, kind, SockFlag::SOCK_CLOEXEC | flags, None);
        let at_port = |port| SockaddrIn::from(SocketAddrV4::new(Ipv4Addr::LOCALHOST, port));
        // Binding succeeds even when the interface is down. Connecting a datagram socket fails then, and sends nothing.
        socket::connect(open(SockType::Datagram, SockFlag::empty())?.as_raw_fd(), &at_port(1))?;

        let socket = open(SockType::Stream, SockFlag::SOCK_NONBLOCK)?;
        socket::bind(socket.as_raw_fd(), &at_port(0))?;
        // All of a node's ranks may call at once.
        socket::listen(&socket, Backlog::MAXCONN)?;
        registry.register(&mut SourceFd(&socket.as_raw_fd()), token, Interest::READABLE)?;
        let socket = TcpListener::from(socket);
        Ok(Self { address: socket.local_addr()?, socket })
    }

    /// The next connection of our own user; those of others are closed unread. It is an error if the kernel does not
    /// say whose a connection is, and that one is closed too.
    pub fn accept(&self) -> io::Result<Option<(TcpStream, Peer)>> {
        loop {
            let (stream, address) = match self.socket.accept() {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(None),
                Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => continue,
                accepted => accepted?,
            };
            match tcp_owner::of(address, self.address)? {
                Some(owner) if owner.uid == geteuid().as_raw() => {
                    return Ok(Some((stream, Peer { address, listener: self.address, inode: owner.inode })));
                }
                owner => debug!(?owner, port = self.address.port(), "turned another user away"),
            }
        }
    }
}

impl Peer {
    /// The process that holds it, among `leader` and its descendants.
    pub fn holder(&self, leader: Pid) -> Option<Pid> {
        let socket = format!("socket:[{}]", self.inode);
        proc::find_in_family(leader, |pid| proc::holds(pid, Path::new(&socket)))
    }

    pub fn is_connected(&self) -> bool {
        !matches!(tcp_owner::of(self.address, self.listener), Ok(None))
    }
}
