//! The UDP socket under QUIC, and the settings of its connections.
//!
//! Connections have no idle timeout, so that a stopped process keeps them. QUIC alone would then
//! never notice a killed peer. But that peer's kernel answers our next datagram with "port
//! unreachable", which a stopped or unplugged peer's does not, and this socket listens for that.

use std::collections::HashMap;
use std::io::{self, IoSliceMut};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::AsRawFd;
use std::pin::Pin;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use nix::sys::socket::{ControlMessageOwned, MsgFlags, SockaddrStorage, recvmsg, setsockopt, sockopt};
use quinn::udp::{RecvMeta, Transmit, UdpSocketState};
use quinn::{AsyncUdpSocket, Endpoint, EndpointConfig, ServerConfig, TokioRuntime, TransportConfig, UdpPoller};
use socket2::{Domain, Type};
use tokio::io::Interest;
use tokio::sync::watch;

use super::address::from_storage;
use super::congestion::{PROBE_INTERVAL, Persistent};

/// The size of the send and receive buffers. The kernel grants as much of it as the site allows.
const BUFFER_BYTES: usize = 4 << 20;

#[derive(Debug)]
pub struct Socket {
    io: tokio::net::UdpSocket,
    state: UdpSocketState,
    watched: Mutex<HashMap<SocketAddr, Watched>>,
}

#[derive(Debug)]
struct Watched {
    /// The start of our last datagram, which has the connection's random id. A "port unreachable" must quote
    /// it, so that only someone who sees our traffic could forge one.
    last_sent: Option<DatagramId>,
    refused: watch::Sender<bool>,
}

type DatagramId = [u8; 8];

/// Tells when a peer's kernel says that its port is closed.
pub struct PortWatch {
    socket: Arc<Socket>,
    peer: SocketAddr,
    refused: watch::Receiver<bool>,
}

/// A socket on `address`, or on every address of both families.
pub fn bind(kind: Type, address: Option<IpAddr>, port: u16) -> io::Result<socket2::Socket> {
    let bind_to = |ip: IpAddr| {
        let address = SocketAddr::new(ip, port);
        let socket = socket2::Socket::new(Domain::for_address(address), kind.nonblocking(), None)?;
        if ip.is_ipv6() {
            socket.set_only_v6(false)?;
        }
        // SO_REUSEADDR only skips TIME_WAIT for TCP. For UDP it would let other processes share the port.
        socket.set_reuse_address(kind == Type::STREAM)?;
        socket.bind(&address.into())?;
        Ok(socket)
    };
    match address {
        Some(ip) => bind_to(ip),
        None => bind_to(Ipv6Addr::UNSPECIFIED.into()).or_else(|error: io::Error| match error.kind() {
            io::ErrorKind::AddrInUse => Err(error),
            _ => bind_to(Ipv4Addr::UNSPECIFIED.into()),
        }),
    }
}

pub fn transport_config() -> TransportConfig {
    let mut config = TransportConfig::default();
    config
        .max_idle_timeout(None)
        .keep_alive_interval(Some(PROBE_INTERVAL))
        .congestion_controller_factory(Arc::new(Persistent))
        // A lost first datagram is sent again after three times this.
        .initial_rtt(Duration::from_millis(30))
        .max_concurrent_bidi_streams(1u8.into())
        .max_concurrent_uni_streams(0u8.into())
        .datagram_receive_buffer_size(None)
        // Probing for larger datagrams would double the packets of a short job, and make bulk output only a fifth faster.
        .mtu_discovery_config(None);
    config
}

impl Socket {
    /// Runs QUIC on a bound socket.
    pub fn serve(
        socket: socket2::Socket,
        config: EndpointConfig,
        server: Option<ServerConfig>,
    ) -> io::Result<(Endpoint, Arc<Self>)> {
        setsockopt(&socket, sockopt::Ipv4RecvErr, &true)?;
        if socket.local_addr()?.is_ipv6() {
            setsockopt(&socket, sockopt::Ipv6RecvErr, &true)?;
        }
        socket.set_recv_buffer_size(BUFFER_BYTES)?;
        socket.set_send_buffer_size(BUFFER_BYTES)?;
        let state = UdpSocketState::new((&socket).into())?;
        let io = tokio::net::UdpSocket::from_std(socket.into())?;
        let socket = Arc::new(Self { io, state, watched: Mutex::default() });
        let endpoint = Endpoint::new_with_abstract_socket(config, server, socket.clone(), Arc::new(TokioRuntime))?;
        Ok((endpoint, socket))
    }

    pub fn watch(self: &Arc<Self>, peer: SocketAddr) -> PortWatch {
        let peer = canonical(peer);
        let fresh = || Watched { last_sent: None, refused: watch::Sender::new(false) };
        let refused = self.watched().entry(peer).or_insert_with(fresh).refused.subscribe();
        PortWatch { socket: self.clone(), peer, refused }
    }

    fn watched(&self) -> MutexGuard<'_, HashMap<SocketAddr, Watched>> {
        self.watched.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Takes one entry off the kernel's queue of errors, or fails with `WouldBlock`.
    fn take_error(&self) -> io::Result<()> {
        let mut quoted = [0; 1 + size_of::<DatagramId>()];
        let mut control = [0; 256];
        let mut buffers = [IoSliceMut::new(&mut quoted)];
        let flags = MsgFlags::MSG_ERRQUEUE;
        let message = recvmsg::<SockaddrStorage>(self.io.as_raw_fd(), &mut buffers, Some(&mut control), flags)?;
        let refused = message.cmsgs().into_iter().flatten().any(|control| match control {
            ControlMessageOwned::Ipv4RecvErr(error, _) | ControlMessageOwned::Ipv6RecvErr(error, _) => {
                error.ee_errno == libc::ECONNREFUSED as u32
            }
            _ => false,
        });
        let Some(peer) = message.address.as_ref().and_then(from_storage) else { return Ok(()) };
        let peer = canonical(peer);
        let mut watched = self.watched();
        if refused
            && watched.get(&peer).is_some_and(|entry| entry.last_sent == datagram_id(&quoted))
            && let Some(entry) = watched.remove(&peer)
        {
            entry.refused.send_replace(true);
        }
        Ok(())
    }
}

impl PortWatch {
    pub async fn closed(&mut self) {
        loop {
            tokio::select! {
                biased;
                _ = self.refused.wait_for(|refused| *refused) => return,
                _ = self.socket.io.async_io(Interest::ERROR, || self.socket.take_error()) => {}
            }
        }
    }
}

impl Drop for PortWatch {
    fn drop(&mut self) {
        let mut watched = self.socket.watched();
        // After a "port unreachable" the entry is gone, and one of the same address belongs to a new connection.
        if !*self.refused.borrow() && watched.get(&self.peer).is_some_and(|entry| entry.refused.receiver_count() == 1) {
            watched.remove(&self.peer);
        }
    }
}

impl AsyncUdpSocket for Socket {
    fn create_io_poller(self: Arc<Self>) -> Pin<Box<dyn UdpPoller>> {
        Box::pin(AlwaysWritable)
    }

    fn try_send(&self, transmit: &Transmit) -> io::Result<()> {
        if let Some(entry) = self.watched().get_mut(&canonical(transmit.destination)) {
            entry.last_sent = datagram_id(transmit.contents);
        }
        // The first try may only have collected an error that an earlier datagram drew. A datagram
        // that fails twice counts as lost, which QUIC mends.
        if self.state.try_send((&self.io).into(), transmit).is_err() {
            let _ = self.state.try_send((&self.io).into(), transmit);
        }
        Ok(())
    }

    fn poll_recv(
        &self,
        cx: &mut Context,
        buffers: &mut [IoSliceMut<'_>],
        meta: &mut [RecvMeta],
    ) -> Poll<io::Result<usize>> {
        loop {
            ready!(self.io.poll_recv_ready(cx))?;
            // An error here concerns one peer, and quinn would take it for the end of the socket.
            if let Ok(count) = self.io.try_io(Interest::READABLE, || self.state.recv((&self.io).into(), buffers, meta))
            {
                return Poll::Ready(Ok(count));
            }
        }
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        self.io.local_addr()
    }

    fn max_transmit_segments(&self) -> usize {
        self.state.max_gso_segments()
    }

    fn max_receive_segments(&self) -> usize {
        self.state.gro_segments()
    }
}

/// Tokio takes a socket that once had an error for writable ever after, so waiting would spin.
#[derive(Debug)]
struct AlwaysWritable;

impl UdpPoller for AlwaysWritable {
    fn poll_writable(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}

/// Skips the first byte, which differs from one datagram to the next.
fn datagram_id(datagram: &[u8]) -> Option<DatagramId> {
    datagram.get(1..)?.first_chunk().copied()
}

pub fn canonical(address: SocketAddr) -> SocketAddr {
    SocketAddr::new(address.ip().to_canonical(), address.port())
}
