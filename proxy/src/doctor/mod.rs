//! One host's part in `rankrun doctor`. The launcher judges the answers, since it can compare hosts.

mod facts;

use std::io;
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::socket::{self, AddressFamily, SockFlag, SockType, SockaddrStorage, sockopt};
use rankrun_link::reason;
use rankrun_protocol::doctor::{Answer, Step};

/// This outlasts the kernel's second repeat of a lost request, and its search for a host that is absent.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(4);
/// How many ports are tried, from the lowest one that the user has given MPI.
const PORTS_TO_TRY: usize = 64;

#[derive(Default)]
pub struct Doctor {
    /// Nothing is ever accepted from it or read. The kernel completes the handshakes by itself.
    listener: Option<TcpListener>,
}

impl Doctor {
    /// Blocks, and may change the working directory, so the process should have no other work.
    pub fn answer(&mut self, step: &Step) -> Answer {
        match step {
            Step::Examine(request) => Answer::Facts(Box::new(facts::examine(request))),
            Step::Listen { lowest_port } => {
                let port = self.listen(lowest_port.unwrap_or(0));
                Answer::Listening(port.map_err(|error| reason(&error)))
            }
            Step::Connect(addresses) => Answer::Connections(connect_all(addresses)),
        }
    }

    /// Port 0 lets the kernel choose.
    fn listen(&mut self, lowest_port: u16) -> io::Result<u16> {
        let ports = (lowest_port..=u16::MAX).take(PORTS_TO_TRY);
        let addresses: Vec<_> = ports.map(|port| SocketAddr::from((Ipv4Addr::UNSPECIFIED, port))).collect();
        Ok(self.listener.insert(TcpListener::bind(&addresses[..])?).local_addr()?.port())
    }
}

/// Tries all of `addresses` side by side, and returns the error number of each that fails.
fn connect_all(addresses: &[SocketAddr]) -> Vec<Option<i32>> {
    let sockets: Vec<_> = addresses.iter().map(|&address| begin_connecting(address)).collect();
    let deadline = Instant::now() + CONNECT_TIMEOUT;
    let result = |socket: nix::Result<OwnedFd>| finish_connecting(&socket?, deadline);
    sockets.into_iter().map(|socket| result(socket).err().map(|errno| errno as i32)).collect()
}

fn begin_connecting(address: SocketAddr) -> nix::Result<OwnedFd> {
    let flags = SockFlag::SOCK_NONBLOCK | SockFlag::SOCK_CLOEXEC;
    let socket = socket::socket(AddressFamily::Inet, SockType::Stream, flags, None)?;
    match socket::connect(socket.as_raw_fd(), &SockaddrStorage::from(address)) {
        Ok(()) | Err(Errno::EINPROGRESS) => Ok(socket),
        Err(errno) => Err(errno),
    }
}

fn finish_connecting(socket: &OwnedFd, deadline: Instant) -> nix::Result<()> {
    loop {
        let left =
            PollTimeout::try_from(deadline.saturating_duration_since(Instant::now())).unwrap_or(PollTimeout::MAX);
        match poll(&mut [PollFd::new(socket.as_fd(), PollFlags::POLLOUT)], left) {
            Err(Errno::EINTR) => {}
            Err(errno) => return Err(errno),
            Ok(0) => return Err(Errno::ETIMEDOUT),
            Ok(_) => break,
        }
    }
    match socket::getsockopt(socket, sockopt::SocketError)? {
        0 => Ok(()),
        errno => Err(Errno::from_raw(errno)),
    }
}
