//! Moving bytes between the ranks' PMI sockets and the [`Server`]. No rank can block the proxy.

use std::cell::OnceCell;
use std::collections::BTreeMap;
use std::io::{self, IoSliceMut};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use mio::unix::SourceFd;
use mio::{Interest, Registry};
use nix::errno::Errno;
use nix::sys::socket::{self, AddressFamily, ControlMessageOwned, MsgFlags, SockFlag, SockType, sockopt};
use rankrun_pmi::{ClientId, Process, Server};
use rankrun_tree::token::Source;

use super::scheduler::Scheduler;
use crate::sys::tuning;

const READ: usize = 16 << 10;

#[derive(Default)]
pub struct Sockets {
    pub server: Server,
    sockets: BTreeMap<ClientId, Socket>,
    /// Clients that may have sent something.
    scheduler: Scheduler,
    cores: OnceCell<usize>,
    buffer: Vec<u8>,
    control: Vec<u8>,
}

struct Socket {
    fd: OwnedFd,
    readable: bool,
    hung_up: bool,
    /// We ask to be told that it is writable only while it is full. Otherwise each reply that is read would wake us.
    awaits_room: bool,
    /// Its replies are kept back.
    held: bool,
}

impl Sockets {
    /// Returns the rank's end, which blocks, as clients expect.
    pub fn open(&mut self, registry: &Registry, process: Process) -> io::Result<(ClientId, OwnedFd)> {
        let (ours, theirs) = socket::socketpair(AddressFamily::Unix, SockType::Stream, None, SockFlag::SOCK_CLOEXEC)?;
        // This names the sender of each message. `SO_PEERCRED` would name us, who made the pair.
        socket::setsockopt(&ours, sockopt::PassCred, &true)?;
        let client = self.server.connect(process);
        self.add(registry, client, ours)?;
        Ok((client, theirs))
    }

    pub fn add(&mut self, registry: &Registry, client: ClientId, fd: OwnedFd) -> io::Result<()> {
        registry.register(&mut SourceFd(&fd.as_raw_fd()), Source::Pmi.token(client.0), Interest::READABLE)?;
        self.sockets.insert(client, Socket { fd, readable: false, hung_up: false, awaits_room: false, held: false });
        Ok(())
    }

    pub fn fd(&self, client: ClientId) -> Option<BorrowedFd<'_>> {
        Some(self.sockets.get(&client)?.fd.as_fd())
    }

    pub fn handle_ready(&mut self, client: ClientId, hung_up: bool) {
        if let Some(socket) = self.sockets.get_mut(&client) {
            socket.readable = true;
            socket.hung_up |= hung_up;
            self.scheduler.join(client);
        }
    }

    /// Reads once, if the server wants input, and returns whether anything came.
    pub fn read(&mut self, client: ClientId) -> bool {
        let Some(socket) = self.sockets.get_mut(&client) else { return false };
        if !socket.readable || !self.server.wants_input(client) {
            return false;
        }
        if self.buffer.is_empty() {
            (self.buffer, self.control) = (vec![0; READ], nix::cmsg_space!(libc::ucred));
        }
        let mut slices = [IoSliceMut::new(&mut self.buffer)];
        let flags = MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_CMSG_CLOEXEC;
        let count = match socket::recvmsg::<()>(socket.fd.as_raw_fd(), &mut slices, Some(&mut self.control), flags) {
            Ok(message) => {
                if let Some(ControlMessageOwned::ScmCredentials(sender)) = message.cmsgs().into_iter().flatten().next()
                {
                    self.server.set_sender(client, sender.pid() as u32);
                }
                message.bytes
            }
            Err(Errno::EAGAIN) => {
                socket.readable = false;
                return false;
            }
            Err(_) => 0,
        };
        if count == 0 {
            self.close(client);
            return false;
        }
        // A whole PMI-1 line is the last thing that a client sends before it waits. Otherwise more may
        // be there, even after a short read, which stops where the sender changes.
        socket.readable = socket.hung_up || count == READ || self.buffer[count - 1] != b'\n';
        self.server.handle_bytes(client, &self.buffer[..count]);
        true
    }

    /// Returns whether it was held before.
    pub fn set_held(&mut self, client: ClientId, held: bool) -> bool {
        self.sockets.get_mut(&client).is_some_and(|socket| std::mem::replace(&mut socket.held, held))
    }

    pub fn write(&mut self, registry: &Registry, client: ClientId) {
        let Some(socket) = self.sockets.get_mut(&client).filter(|socket| !socket.held) else { return };
        let fd = socket.fd.as_raw_fd();
        while let output @ [_, ..] = self.server.output(client) {
            match socket::send(fd, output, MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_NOSIGNAL) {
                Err(Errno::EAGAIN) => break,
                // A client that has gone may have left an `abort` behind the request that this answers.
                result => self.server.consume(client, result.unwrap_or(output.len())),
            }
        }
        let blocked = !self.server.output(client).is_empty();
        if std::mem::replace(&mut socket.awaits_room, blocked) != blocked {
            let interest = if blocked { Interest::READABLE | Interest::WRITABLE } else { Interest::READABLE };
            let _ = registry.reregister(&mut SourceFd(&fd), Source::Pmi.token(client.0), interest);
        }
        if socket.readable && self.server.wants_input(client) {
            self.scheduler.join(client);
        }
    }

    pub fn next_in_turn(&mut self) -> Option<ClientId> {
        self.scheduler.take()
    }

    /// Enough ranks to keep every core busy. The loop then checks whether those have asked again.
    pub fn served_per_turn(&self) -> usize {
        2 * *self.cores.get_or_init(tuning::cores)
    }

    pub fn has_work(&self) -> bool {
        !self.scheduler.is_empty()
    }

    pub fn close(&mut self, client: ClientId) {
        self.sockets.remove(&client);
        self.server.disconnect(client);
    }
}
