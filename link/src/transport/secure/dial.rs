//! Calls a listener: at each of its addresses over QUIC, then over TCP, until one answers.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use quinn::crypto::rustls::QuicClientConfig;
use quinn::{ConnectionError, Endpoint, EndpointConfig};
use socket2::Type;
use tokio::net::TcpStream;
use tokio::task::JoinSet;

use super::address::Contact;
use super::connection::Connection;
use super::key::Key;
use super::socket::{self, Socket};
use super::tls;
use crate::transport::timeouts::timeout;

/// The head start of each address over the next.
const NEXT_ADDRESS: Duration = Duration::from_millis(25);
/// The head start of QUIC over TCP.
const NEXT_PROTOCOL: Duration = Duration::from_millis(400);

/// Makes any number of calls with one key and one UDP socket.
#[derive(Clone)]
pub struct Dialer {
    key: Key,
    endpoint: Endpoint,
    socket: Arc<Socket>,
}

/// When several addresses fail, the error that comes last in this order is reported.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, thiserror::Error)]
pub enum DialError {
    #[error("the name does not resolve")]
    UnknownName,
    #[error("{0}")]
    Other(String),
    #[error("nothing listens there")]
    Refused,
    #[error("no answer over UDP or TCP")]
    Silent,
    #[error("what listens there has another key")]
    WrongKey,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Protocol {
    Quic,
    Tcp,
}

impl Dialer {
    pub fn new(key: Key) -> io::Result<Self> {
        let (endpoint, socket) = Socket::serve(socket::bind(Type::DGRAM, None, 0)?, EndpointConfig::default(), None)?;
        Ok(Self { key, endpoint, socket })
    }

    /// The same socket, with another key.
    pub fn with_key(&self, key: Key) -> Self {
        Self { key, ..self.clone() }
    }

    /// A connection to the holder of the contact's key. The listener hears of it with our first message,
    /// so attempts that lose the race have no effect.
    pub async fn dial(&self, contact: &Contact, time_limit: Duration) -> Result<Connection, DialError> {
        let addresses = timeout(time_limit, contact.resolve()).await.map_err(|_| DialError::UnknownName)?;
        let config = tls::client(&self.key, contact.key);
        let mut untried = [Protocol::Quic, Protocol::Tcp]
            .into_iter()
            .flat_map(|protocol| addresses.iter().map(move |address| (protocol, *address)))
            .peekable();
        let mut attempts = JoinSet::new();
        let mut worst = DialError::UnknownName;
        loop {
            let mut wait = time_limit;
            if let Some((protocol, address)) = untried.next() {
                match protocol {
                    Protocol::Quic => attempts.spawn(self.clone().over_quic(address, config.clone())),
                    Protocol::Tcp => attempts.spawn(over_tcp(address, config.clone())),
                };
                if let Some((following, _)) = untried.peek() {
                    wait = if *following == protocol { NEXT_ADDRESS } else { NEXT_PROTOCOL };
                }
            }
            match timeout(wait, attempts.join_next()).await {
                Ok(Some(Ok(Ok(connection)))) => return Ok(connection),
                Ok(Some(Ok(Err(error)))) => worst = worst.max(error),
                Ok(_) => return Err(worst),
                Err(_) if wait == time_limit => return Err(worst.max(DialError::Silent)),
                Err(_) => {}
            }
        }
    }

    async fn over_quic(self, address: SocketAddr, config: Arc<rustls::ClientConfig>) -> Result<Connection, DialError> {
        let mut config = quinn::ClientConfig::new(Arc::new(QuicClientConfig::try_from(config).map_err(other)?));
        config.transport_config(Arc::new(socket::transport_config()));
        let mut port_watch = self.socket.watch(address);
        let connecting = self.endpoint.connect_with(config, address, tls::SERVER_NAME).map_err(other)?;
        let connection = tokio::select! {
            () = port_watch.closed() => return Err(DialError::Refused),
            connected = connecting => connected.map_err(|error| match error {
                ConnectionError::TransportError(_) => DialError::WrongKey,
                error => other(error),
            })?,
        };
        let streams = connection.open_bi().await.map_err(other)?;
        Ok(Connection::over_quic(connection, streams, port_watch))
    }
}

async fn over_tcp(address: SocketAddr, config: Arc<rustls::ClientConfig>) -> Result<Connection, DialError> {
    let connect = async {
        let stream = TcpStream::connect(address).await?;
        stream.set_nodelay(true)?;
        let name = tls::SERVER_NAME.try_into().map_err(io::Error::other)?;
        tokio_rustls::TlsConnector::from(config).connect(name, stream).await
    };
    match connect.await {
        Ok(stream) => Ok(Connection::over_tcp(stream.into(), address)),
        Err(error) => Err(match error.kind() {
            io::ErrorKind::ConnectionRefused => DialError::Refused,
            io::ErrorKind::InvalidData => DialError::WrongKey,
            _ => other(error),
        }),
    }
}

fn other(error: impl ToString) -> DialError {
    DialError::Other(error.to_string())
}
