//! The socket on which the library inside a rank calls when the rank is about to crash or abort.
//!
//! Nothing is ever sent. The kernel tells us who has connected, and the caller waits until we hang up. A rank keeps no
//! descriptor for this, and unlike a signal, a connection reaches us from another pid namespace.

use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::net::{UnixListener, UnixStream};

use mio::unix::SourceFd;
use mio::{Interest, Registry};
use nix::sys::socket::sockopt::PeerCredentials;
use nix::sys::socket::{self, AddressFamily, Backlog, SockFlag, SockType, UnixAddr};
use rankrun_inrank::SocketName;
use rankrun_protocol::Pid;
use rankrun_tree::token::Source;

/// Any local user can connect, so one turn of the loop takes no more calls than can have been waiting.
const MOST_CALLS: usize = libc::SOMAXCONN as usize + 1;

pub struct CrashSocket {
    listener: UnixListener,
    pub name: SocketName,
}

impl CrashSocket {
    pub fn open(registry: &Registry) -> io::Result<Self> {
        let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
        let fd = socket::socket(AddressFamily::Unix, SockType::Stream, flags, None)?;
        // The kernel answers an empty address by choosing a free abstract name.
        socket::bind(fd.as_raw_fd(), &UnixAddr::new_unnamed())?;
        socket::listen(&fd, Backlog::MAXCONN)?;
        let address: UnixAddr = socket::getsockname(fd.as_raw_fd())?;
        let name = address.as_abstract().and_then(|name| name.try_into().ok()).ok_or(io::ErrorKind::Unsupported)?;
        registry.register(&mut SourceFd(&fd.as_raw_fd()), Source::Crash.token(0), Interest::READABLE)?;
        Ok(Self { listener: fd.into(), name })
    }

    /// Each caller goes on when its connection is dropped.
    pub fn calls(&self) -> impl Iterator<Item = (Pid, UnixStream)> {
        self.listener.incoming().map_while(Result::ok).take(MOST_CALLS).filter_map(|connection| {
            let caller = socket::getsockopt(&connection, PeerCredentials).ok()?;
            Some((Pid::from_raw(caller.pid()), connection))
        })
    }
}
