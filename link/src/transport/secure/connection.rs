//! One established connection: a few messages to settle what it is for, then a link's bytes.

use std::io;
use std::net::SocketAddr;
use std::pin::{Pin, pin};
use std::time::Duration;

use quinn::{RecvStream, SendStream, VarInt};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpStream, UnixStream};
use tokio::time::{Instant, timeout_at};
use tokio_rustls::TlsStream;

use super::message;
use super::socket::{PortWatch, canonical};

/// A piece is its kind, a 16-bit length, and that many bytes.
const HEADER: usize = 3;
const LONGEST_PIECE: usize = 64 << 10;
const LINK: u8 = 0;
const TEXT: u8 = 1;
/// How long our last bytes may take to arrive.
const LINGER: Duration = Duration::from_secs(60);

pub struct Connection {
    read: Box<dyn AsyncRead + Send + Unpin>,
    write: Box<dyn AsyncWrite + Send + Unpin>,
    peer: SocketAddr,
    quic: Option<Quic>,
}

struct Quic {
    connection: quinn::Connection,
    /// Ready once the peer has every byte up to the end of our stream.
    delivered: Pin<Box<dyn Future<Output = ()> + Send>>,
}

impl Connection {
    pub(super) fn over_quic(
        connection: quinn::Connection,
        streams: (SendStream, RecvStream),
        mut port_watch: PortWatch,
    ) -> Self {
        let watched = connection.clone();
        tokio::spawn(async move {
            tokio::select! {
                () = port_watch.closed() => watched.close(VarInt::default(), b""),
                _ = watched.closed() => {}
            }
        });
        let stopped = streams.0.stopped();
        let delivered = Box::pin(async move { drop(stopped.await) });
        let peer = canonical(connection.remote_address());
        Self { read: Box::new(streams.1), write: Box::new(streams.0), peer, quic: Some(Quic { connection, delivered }) }
    }

    pub(super) fn over_tcp(stream: TlsStream<TcpStream>, peer: SocketAddr) -> Self {
        let (read, write) = tokio::io::split(stream);
        Self { read: Box::new(read), write: Box::new(write), peer: canonical(peer), quic: None }
    }

    pub fn peer(&self) -> SocketAddr {
        self.peer
    }

    pub fn protocol(&self) -> &'static str {
        if self.quic.is_some() { "QUIC" } else { "TLS over TCP" }
    }

    pub async fn send(&mut self, message: &impl Serialize) -> io::Result<()> {
        message::send(&mut self.write, message).await
    }

    pub async fn receive<T: DeserializeOwned>(&mut self) -> io::Result<T> {
        self.receive_at_most(message::LIMIT).await
    }

    pub(super) async fn receive_at_most<T: DeserializeOwned>(&mut self, limit: u32) -> io::Result<T> {
        message::receive(&mut self.read, limit).await
    }

    /// Sends a last message, and gives it a moment to arrive.
    pub async fn send_last(mut self, message: &impl Serialize) {
        let deliver = async {
            if self.send(message).await.is_ok() && self.write.shutdown().await.is_ok() {
                self.delivered().await;
            }
        };
        let _ = tokio::time::timeout(Duration::from_secs(2), deliver).await;
    }

    /// Copies between the connection and `local` until both have ended. A connection that is lost looks to
    /// `local` like one that was closed. Beside the link, `text` goes to the other end's `on_text`.
    pub async fn forward(mut self, mut local: UnixStream, text: impl AsyncRead + Unpin, on_text: impl AsyncFn(&[u8])) {
        if let Some(quic) = &self.quic {
            // The listener kept the window small until the caller was authenticated.
            quic.connection.set_receive_window(VarInt::MAX);
        }
        let deadline = {
            let (local_read, mut local_write) = local.split();
            let mut inward = pin!(async {
                let _ = copy_in(&mut self.read, &mut local_write, on_text).await;
                let _ = local_write.shutdown().await;
            });
            let mut outward = pin!(async {
                let _ = copy_out(local_read, text, &mut self.write).await;
                let _ = self.write.shutdown().await;
                Instant::now() + LINGER
            });
            tokio::select! {
                () = &mut inward => outward.await,
                deadline = &mut outward => {
                    let _ = timeout_at(deadline, inward).await;
                    deadline
                }
            }
        };
        let _ = timeout_at(deadline, self.delivered()).await;
    }

    /// TCP needs no wait, since the kernel goes on sending after we have closed.
    async fn delivered(&mut self) {
        if let Some(quic) = &mut self.quic {
            quic.delivered.as_mut().await;
        }
    }
}

impl Drop for Quic {
    fn drop(&mut self) {
        self.connection.close(VarInt::default(), b"");
    }
}

async fn copy_out(
    mut link: impl AsyncRead + Unpin,
    mut text: impl AsyncRead + Unpin,
    to: &mut (impl AsyncWrite + Unpin),
) -> io::Result<()> {
    let mut piece = Vec::with_capacity(LONGEST_PIECE);
    let mut words = [0; 1024];
    let mut text_open = true;
    loop {
        piece.clear();
        piece.extend([0; HEADER]);
        let kind = tokio::select! {
            // What a dying proxy wrote to stderr must go out before the end of its link.
            biased;
            count = text.read(&mut words), if text_open => {
                piece.extend(&words[..count.unwrap_or(0)]);
                text_open = piece.len() > HEADER;
                TEXT
            }
            count = link.read_buf(&mut piece) => if count? == 0 { return Ok(()) } else { LINK },
        };
        let [high, low] = ((piece.len() - HEADER) as u16).to_be_bytes();
        piece[..HEADER].copy_from_slice(&[kind, high, low]);
        to.write_all(&piece).await?;
        to.flush().await?;
    }
}

async fn copy_in(
    from: &mut (impl AsyncRead + Unpin),
    link: &mut (impl AsyncWrite + Unpin),
    on_text: impl AsyncFn(&[u8]),
) -> io::Result<()> {
    let mut piece = Vec::new();
    loop {
        let mut header = [0; HEADER];
        from.read_exact(&mut header).await?;
        piece.resize(u16::from_be_bytes([header[1], header[2]]).into(), 0);
        from.read_exact(&mut piece).await?;
        match header[0] {
            // We keep reading after our side has closed. Otherwise the peer could block before it reads our last bytes.
            LINK => {
                let _ = link.write_all(&piece).await;
            }
            _ if piece.is_empty() => {}
            _ => on_text(&piece).await,
        }
    }
}
