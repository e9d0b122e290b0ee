//! The launcher's end of the control socket. It never waits for a client.

use std::collections::{BTreeMap, VecDeque};
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::time::{Duration, Instant};

use mio::unix::SourceFd;
use mio::{Interest, Registry, Token};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::resource::{Resource, getrlimit};
use rankrun_link::length_prefixed;
use rankrun_protocol::ClientId;

use super::protocol::{LONGEST_REQUEST, Reply, Request, Summary};
use super::socket;
use crate::job::layout::Layout;

/// Room for a `gdbserver` on each of many ranks. Further clients are turned away.
const MOST_CLIENTS: usize = 256;
/// Clients must leave this many descriptors for the job's links and output files. Only the first few are exempt.
const RESERVED_DESCRIPTORS: u64 = 256;
const EXEMPT_CLIENTS: usize = 4;
/// The limit keeps another user's flood of connections from holding up the loop.
const ACCEPTS_AT_ONCE: usize = 16;
/// How long the end of the job waits for clients to take their last replies.
const LAST_REPLIES_TIMEOUT: Duration = Duration::from_millis(500);
const BOTH_WAYS: Interest = Interest::READABLE.add(Interest::WRITABLE);

#[derive(Debug, PartialEq)]
pub enum Incoming {
    Request(ClientId, Request),
    /// Comes once for every client, whichever end closed.
    Gone(ClientId),
}

/// All its sockets share one token; call [`handle_ready`](Self::handle_ready) when that fires.
pub struct Server {
    listener: UnixListener,
    registry: Registry,
    token: Token,
    clients: BTreeMap<ClientId, Connection>,
    next: u64,
    started: Instant,
}

struct Connection {
    stream: UnixStream,
    input: Vec<u8>,
    output: VecDeque<u8>,
    /// The connection is shut once its output is written.
    closing: bool,
}

impl Server {
    pub fn listen(registry: &Registry, token: Token) -> io::Result<Self> {
        let listener = socket::listen()?;
        registry.register(&mut SourceFd(&listener.as_raw_fd()), token, Interest::READABLE)?;
        let registry = registry.try_clone()?;
        Ok(Self { listener, registry, token, clients: BTreeMap::new(), next: 0, started: Instant::now() })
    }

    pub fn handle_ready(&mut self, layout: &Layout) -> Vec<Incoming> {
        self.accept(layout);
        let mut incoming = Vec::new();
        self.clients.retain(|&id, client| {
            client.write();
            let more = client.read(|request| incoming.push(Incoming::Request(id, request)));
            let source = &mut SourceFd(&client.stream.as_raw_fd());
            // Registering anew makes the token fire again for what is still unread.
            let alive = more.is_ok_and(|more| !more || self.registry.reregister(source, self.token, BOTH_WAYS).is_ok());
            if !alive {
                let _ = self.registry.deregister(source);
                incoming.push(Incoming::Gone(id));
            }
            alive
        });
        incoming
    }

    /// Does nothing if the client has gone. One that lets a whole longest reply pile up is cut off.
    pub fn send(&mut self, id: ClientId, reply: &Reply) {
        if let Some(client) = self.clients.get_mut(&id) {
            client.send(&rankrun_link::encode(reply));
        }
    }

    /// The bytes that the client has yet to take. The token fires as it takes them.
    pub fn backlog(&self, id: ClientId) -> usize {
        self.clients.get(&id).map_or(0, |client| client.output.len())
    }

    /// Closes the connection after what has been sent.
    pub fn close(&mut self, id: ClientId) {
        if let Some(client) = self.clients.get_mut(&id) {
            client.closing = true;
            client.write();
        }
    }

    /// Adds a client within this process, and returns its end of the connection.
    pub fn connect_within(&mut self, layout: &Layout) -> io::Result<UnixStream> {
        let (ours, theirs) = UnixStream::pair()?;
        self.admit(ours, layout)?;
        Ok(theirs)
    }

    pub fn admit(&mut self, stream: UnixStream, layout: &Layout) -> io::Result<ClientId> {
        stream.set_nonblocking(true)?;
        self.registry.register(&mut SourceFd(&stream.as_raw_fd()), self.token, BOTH_WAYS)?;
        let mut client = Connection { stream, input: Vec::new(), output: VecDeque::new(), closing: false };
        client.send(&serde_json::to_vec(&Summary::of(layout, self.started.elapsed().as_secs()))?);
        let id = ClientId(self.next);
        self.clients.insert(id, client);
        self.next += 1;
        Ok(id)
    }

    fn has_room_for(&self, stream: &UnixStream) -> bool {
        // A new descriptor gets the lowest number that is free, so at least that many are in use.
        let needed = stream.as_raw_fd() as u64 + RESERVED_DESCRIPTORS;
        let has_descriptors = getrlimit(Resource::RLIMIT_NOFILE).is_ok_and(|(limit, _)| needed < limit);
        self.clients.len() < if has_descriptors { MOST_CLIENTS } else { EXEMPT_CLIENTS }
    }

    fn refuse(&self, stream: UnixStream, layout: &Layout) -> io::Result<()> {
        stream.set_nonblocking(true)?;
        let summary = Summary { is_full: true, ..Summary::of(layout, self.started.elapsed().as_secs()) };
        let mut client = Connection { stream, input: Vec::new(), output: VecDeque::new(), closing: false };
        client.send(&serde_json::to_vec(&summary)?);
        Ok(())
    }

    fn accept(&mut self, layout: &Layout) {
        for _ in 0..ACCEPTS_AT_ONCE {
            let Ok((stream, _)) = self.listener.accept() else { return };
            if socket::is_ours(&stream) {
                // A client that cannot be answered sees its connection close.
                let _ = if self.has_room_for(&stream) {
                    self.admit(stream, layout).map(drop)
                } else {
                    self.refuse(stream, layout)
                };
            }
        }
        let _ = self.registry.reregister(&mut SourceFd(&self.listener.as_raw_fd()), self.token, Interest::READABLE);
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let deadline = Instant::now() + LAST_REPLIES_TIMEOUT;
        for client in self.clients.values_mut() {
            while !client.output.is_empty()
                && let Some(left) = deadline.checked_duration_since(Instant::now())
            {
                let timeout = PollTimeout::try_from(left).unwrap_or(PollTimeout::ZERO);
                let _ = poll(&mut [PollFd::new(client.stream.as_fd(), PollFlags::POLLOUT)], timeout);
                client.write();
            }
        }
    }
}

impl Connection {
    fn send(&mut self, body: &[u8]) {
        if self.output.len() > length_prefixed::LONGEST_BODY {
            self.shut();
        } else if !self.closing {
            self.output.extend(length_prefixed::frame(body));
            self.write();
        }
    }

    fn write(&mut self) {
        while !self.output.is_empty() {
            match self.stream.write(self.output.as_slices().0) {
                Ok(written) => {
                    self.output.drain(..written);
                }
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) if error.kind() == ErrorKind::WouldBlock => return,
                Err(_) => return self.shut(),
            }
        }
        if self.closing {
            self.shut();
        }
    }

    /// The next read then meets the end, and the client is reported gone.
    fn shut(&mut self) {
        self.closing = true;
        self.output = VecDeque::new();
        let _ = self.stream.shutdown(std::net::Shutdown::Both);
    }

    /// Reads a bounded amount, and says whether there may be more. An error ends the connection.
    fn read(&mut self, mut deliver: impl FnMut(Request)) -> io::Result<bool> {
        let mut buffer = [0; 16 << 10];
        match self.stream.read(&mut buffer) {
            Ok(0) => return Err(ErrorKind::UnexpectedEof.into()),
            Ok(count) => self.input.extend_from_slice(&buffer[..count]),
            Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(false),
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
        let mut rest = &self.input[..];
        while let Some((length, after)) = rest.split_first_chunk() {
            let length = u32::from_le_bytes(*length) as usize;
            if length > LONGEST_REQUEST {
                return Err(ErrorKind::InvalidData.into());
            }
            let Some((body, after)) = after.split_at_checked(length) else { break };
            deliver(postcard::from_bytes(body).map_err(|_| ErrorKind::InvalidData)?);
            rest = after;
        }
        self.input.drain(..self.input.len() - rest.len());
        Ok(true)
    }
}

#[cfg(test)]
mod tests {
    use super::super::Client;
    use super::*;

    struct Launcher {
        poll: mio::Poll,
        server: Server,
    }

    impl Launcher {
        fn new() -> Self {
            let poll = mio::Poll::new().unwrap();
            Self { server: Server::listen(poll.registry(), Token(0)).unwrap(), poll }
        }

        fn connect(&self) -> UnixStream {
            UnixStream::connect_addr(&self.server.listener.local_addr().unwrap()).unwrap()
        }

        fn wait(&mut self) -> Vec<Incoming> {
            loop {
                self.poll.poll(&mut mio::Events::with_capacity(4), None).unwrap();
                let incoming = self.server.handle_ready(&Layout::default());
                if !incoming.is_empty() {
                    return incoming;
                }
            }
        }
    }

    #[test]
    fn a_reply_larger_than_the_socket_holds_arrives_before_the_close() {
        let mut launcher = Launcher::new();
        let stream = launcher.connect();
        let (may_read, permission) = std::sync::mpsc::channel();
        let client = std::thread::spawn(move || {
            let mut client = Client::over(stream.try_clone().unwrap().into(), stream.into()).unwrap();
            client.send(&Request::Ranks).unwrap();
            permission.recv().unwrap();
            [client.receive().unwrap(), client.receive().unwrap()]
        });
        assert_eq!(launcher.wait(), [Incoming::Request(ClientId(0), Request::Ranks)]);
        let large = Reply::Output(crate::render::samples::chunk("0", &vec![b'x'; 3 << 20]));
        launcher.server.send(ClientId(0), &large);
        assert!(launcher.server.backlog(ClientId(0)) > 0);
        launcher.server.close(ClientId(0));
        may_read.send(()).unwrap();
        assert_eq!(launcher.wait(), [Incoming::Gone(ClientId(0))]);
        assert!(client.join().unwrap() == [Some(large), None]);
    }

    #[test]
    fn a_client_that_talks_nonsense_is_dropped() {
        let mut launcher = Launcher::new();
        for (id, nonsense) in (0..).map(ClientId).zip([&b"GET / HTTP/1.0\n"[..], b"\x01\0\0\0\x7f"]) {
            let mut stream = launcher.connect();
            stream.write_all(nonsense).unwrap();
            assert_eq!(launcher.wait(), [Incoming::Gone(id)]);
        }
    }
}
