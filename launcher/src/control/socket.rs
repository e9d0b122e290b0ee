//! Where a job's control socket is, and who may use it.
//!
//! Its name is in Linux's abstract namespace: it goes with the process however that dies, and is
//! found whatever `TMPDIR` a terminal has. Such a name has no owner or mode, so both ends check the
//! peer's user id, and a random suffix keeps another user from taking the name first.

use std::io;
use std::os::fd::AsRawFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};

use nix::sys::socket::{AddressFamily, SockFlag, SockType, UnixAddr, connect, getsockopt, socket, sockopt};
use nix::unistd::geteuid;

/// A socket that claims to be one of our user's jobs.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Address {
    pub pid: u32,
    name: String,
}

pub fn listen() -> io::Result<UnixListener> {
    let name = format!("{}{}/{:016x}", prefix(), std::process::id(), fastrand::u64(..));
    let listener = UnixListener::bind_addr(&SocketAddr::from_abstract_name(name)?)?;
    listener.set_nonblocking(true)?;
    Ok(listener)
}

/// In order of process id.
pub fn list() -> io::Result<Vec<Address>> {
    let table = std::fs::read("/proc/net/unix")?;
    let marker = format!(" @{}", prefix());
    let address = |line: &str| {
        let start = line.find(&marker)?;
        let (pid, _) = line[start + marker.len()..].split_once('/')?;
        Some(Address { pid: pid.parse().ok()?, name: line[start + 2..].into() })
    };
    let mut addresses: Vec<_> = String::from_utf8_lossy(&table).lines().filter_map(address).collect();
    // The kernel lists each accepted connection under its listener's name, which gives duplicates.
    addresses.sort();
    addresses.dedup();
    Ok(addresses)
}

impl Address {
    /// A blocking stream. `None` if the job has gone, or the socket is another user's.
    pub fn connect(&self) -> Option<UnixStream> {
        // Non-blocking at first, or an impostor that never accepts could hold us here.
        let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
        let stream = UnixStream::from(socket(AddressFamily::Unix, SockType::Stream, flags, None).ok()?);
        connect(stream.as_raw_fd(), &UnixAddr::new_abstract(self.name.as_bytes()).ok()?).ok()?;
        stream.set_nonblocking(false).ok()?;
        is_ours(&stream).then_some(stream)
    }
}

pub fn is_ours(stream: &UnixStream) -> bool {
    getsockopt(stream, sockopt::PeerCredentials).is_ok_and(|peer| peer.uid() == geteuid().as_raw())
}

fn prefix() -> String {
    format!("rankrun/{}/", geteuid())
}
