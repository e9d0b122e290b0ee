//! Takes calls on one port number, over UDP and TCP alike, and bounds what strangers can cost.

use std::collections::VecDeque;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use quinn::crypto::rustls::QuicServerConfig;
use quinn::{ConnectionId, ConnectionIdGenerator, Endpoint, EndpointConfig, Incoming};
use rustls::pki_types::CertificateDer;
use serde::de::DeserializeOwned;
use socket2::Type;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::{AbortHandle, JoinSet};
use tokio_rustls::TlsAcceptor;

use super::connection::Connection;
use super::dial::Protocol;
use super::key::{Key, PublicKey, random};
use super::socket::{self, Socket};
use super::tls;
use crate::transport::timeouts::timeout;

/// Past this many unfinished calls of one protocol the oldest is dropped, so that idle strangers keep no one out.
const MOST_UNFINISHED: usize = 256;
/// Past this many, a QUIC caller must first show that it receives at the address that it claims.
const CHECK_ADDRESSES_PAST: usize = 64;
const CALL_TIMEOUT: Duration = Duration::from_secs(20);
const FIRST_MESSAGE_LIMIT: u32 = 4096;

pub struct Listener<T> {
    port: u16,
    endpoint: Endpoint,
    socket: Arc<Socket>,
    tcp: TcpListener,
    acceptor: TlsAcceptor,
    unfinished: JoinSet<Option<Call<T>>>,
    /// One queue for each [`Protocol`], so that a flood of calls on one leaves the other open.
    oldest_first: [VecDeque<AbortHandle>; 2],
}

/// Anyone can get this far. The owner of the listener must check `key`.
pub struct Call<T> {
    pub connection: Connection,
    pub key: PublicKey,
    pub message: T,
}

impl<T: DeserializeOwned + Send + 'static> Listener<T> {
    /// Listens on `address`, or everywhere, at the lowest free one of `ports`, or at any.
    pub fn bind(key: &Key, address: Option<IpAddr>, ports: Option<(u16, u16)>) -> io::Result<Self> {
        let (udp, tcp, port) = bind_both(address, ports)?;
        let tls = tls::server(key);
        let crypto = QuicServerConfig::try_from(tls.clone()).map_err(io::Error::other)?;
        let mut transport = socket::transport_config();
        transport.receive_window((4 * FIRST_MESSAGE_LIMIT).into());
        let mut server = quinn::ServerConfig::with_crypto(Arc::new(crypto));
        server
            .transport_config(Arc::new(transport))
            .migration(false)
            .max_incoming(4 * MOST_UNFINISHED)
            .incoming_buffer_size(16 << 10);
        let (endpoint, socket) = Socket::serve(udp, endpoint_config(key, port), Some(server))?;
        Ok(Self {
            port,
            endpoint,
            socket,
            tcp: TcpListener::from_std(tcp.into())?,
            acceptor: tls.into(),
            unfinished: JoinSet::new(),
            oldest_first: Default::default(),
        })
    }

    pub fn port(&self) -> u16 {
        self.port
    }

    /// The next caller to prove a key and send a message. Dropping the future loses no call.
    pub async fn accept(&mut self) -> Call<T> {
        loop {
            tokio::select! {
                Some(finished) = self.unfinished.join_next() => {
                    if let Ok(Some(call)) = finished {
                        return call;
                    }
                }
                Some(incoming) = self.endpoint.accept() => {
                    if self.unfinished.len() > CHECK_ADDRESSES_PAST && !incoming.remote_address_validated() {
                        let _ = incoming.retry();
                    } else {
                        self.begin(Protocol::Quic, incoming.remote_address(), over_quic(incoming, self.socket.clone()));
                    }
                }
                accepted = self.tcp.accept() => match accepted {
                    Ok((stream, peer)) => self.begin(Protocol::Tcp, peer, over_tcp(stream, peer, self.acceptor.clone())),
                    // Out of descriptors, most likely. The caller stays in the kernel's queue.
                    Err(_) => tokio::time::sleep(Duration::from_millis(20)).await,
                },
            }
        }
    }

    fn begin(
        &mut self,
        protocol: Protocol,
        peer: SocketAddr,
        open: impl Future<Output = io::Result<(Connection, PublicKey)>> + Send + 'static,
    ) {
        let oldest_first = &mut self.oldest_first[protocol as usize];
        oldest_first.retain(|call| !call.is_finished());
        if oldest_first.len() >= MOST_UNFINISHED
            && let Some(oldest) = oldest_first.pop_front()
        {
            oldest.abort();
        }
        let call = async {
            let (mut connection, key) = open.await?;
            let message = connection.receive_at_most(FIRST_MESSAGE_LIMIT).await?;
            io::Result::Ok(Call { connection, key, message })
        };
        oldest_first.push_back(self.unfinished.spawn(async move {
            let outcome = timeout(CALL_TIMEOUT, call).await.unwrap_or_else(|late| Err(late.into()));
            outcome.inspect_err(|error| tracing::debug!("a call from {peer} came to nothing: {error}")).ok()
        }));
    }
}

impl<T> Drop for Listener<T> {
    fn drop(&mut self) {
        // Established connections keep the socket open.
        self.endpoint.set_server_config(None);
    }
}

async fn over_quic(incoming: Incoming, socket: Arc<Socket>) -> io::Result<(Connection, PublicKey)> {
    let connection = incoming.await?;
    let presented = connection.peer_identity().and_then(|any| any.downcast::<Vec<CertificateDer>>().ok());
    let key = callers_key(presented.as_deref().map(Vec::as_slice))?;
    let streams = connection.accept_bi().await?;
    let port_watch = socket.watch(connection.remote_address());
    Ok((Connection::over_quic(connection, streams, port_watch), key))
}

async fn over_tcp(stream: TcpStream, peer: SocketAddr, acceptor: TlsAcceptor) -> io::Result<(Connection, PublicKey)> {
    stream.set_nodelay(true)?;
    let stream = acceptor.accept(stream).await?;
    let key = callers_key(stream.get_ref().1.peer_certificates())?;
    Ok((Connection::over_tcp(stream.into(), peer), key))
}

fn callers_key(presented: Option<&[CertificateDer<'_>]>) -> io::Result<PublicKey> {
    presented.and_then(<[_]>::first).and_then(tls::presented_key).ok_or_else(|| io::Error::other("it showed no key"))
}

fn bind_both(
    address: Option<IpAddr>,
    ports: Option<(u16, u16)>,
) -> io::Result<(socket2::Socket, socket2::Socket, u16)> {
    let bind = |port| {
        let udp = socket::bind(Type::DGRAM, address, port)?;
        let port = udp.local_addr()?.as_socket().map_or(port, |bound| bound.port());
        let tcp = socket::bind(Type::STREAM, address, port)?;
        tcp.listen(4096)?;
        io::Result::Ok((udp, tcp, port))
    };
    // The kernel's choice of a UDP port may be taken for TCP, so it is asked several times.
    let candidates = ports.map_or_else(|| vec![0; 64], |(low, high)| (low..=high).collect());
    let taken = |error: &io::Error| error.kind() == io::ErrorKind::AddrInUse;
    let found = candidates.into_iter().map(bind).find(|outcome| !outcome.as_ref().is_err_and(taken));
    found.unwrap_or_else(|| {
        let problem = match ports {
            Some((low, high)) if low == high => format!("port {low} is taken"),
            Some((low, high)) => format!("ports {low} to {high} are all taken"),
            None => "no port is free".into(),
        };
        Err(io::Error::new(io::ErrorKind::AddrInUse, problem))
    })
}

/// When a daemon restarts on the same port, its old callers get no "port unreachable". The new daemon derives
/// the same reset key as the old one, so that it can tell them itself that their connections are gone.
fn endpoint_config(key: &Key, port: u16) -> EndpointConfig {
    let host = nix::unistd::gethostname().unwrap_or_default();
    let secret = key.sign(&[b"rankrun reset key ", host.as_encoded_bytes(), &port.to_be_bytes()].concat());
    let mut config = EndpointConfig::new(Arc::new(ring::hmac::Key::new(ring::hmac::HMAC_SHA256, &secret)));
    config.cid_generator(|| Box::new(RandomIds));
    config
}

/// quinn's own ids carry a check that is new in each process, and fail it silently after a restart.
struct RandomIds;

impl ConnectionIdGenerator for RandomIds {
    fn generate_cid(&mut self) -> ConnectionId {
        ConnectionId::new(&random::<8>())
    }

    fn cid_len(&self) -> usize {
        8
    }

    fn cid_lifetime(&self) -> Option<Duration> {
        None
    }
}
