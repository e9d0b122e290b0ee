//! Who holds the other end of a TCP connection within this host, as `sock_diag(7)` tells it.

use std::io;
use std::net::SocketAddr;
use std::os::fd::AsRawFd;

use bytes::{Buf, BufMut};
use nix::sys::socket::{self, AddressFamily, MsgFlags, SockFlag, SockProtocol, SockType};

const SOCK_DIAG_BY_FAMILY: u16 = 20;
const ESTABLISHED: u8 = 1;
/// The lengths of `nlmsghdr`, and of a request and a reply with it.
const HEADER: usize = 16;
const REQUEST: usize = HEADER + 56;
const REPLY: usize = HEADER + 72;

#[derive(Debug, PartialEq)]
pub struct Owner {
    pub uid: u32,
    pub inode: u32,
}

/// The owner of the IPv4 socket at `address` that is connected to `ours`. `None` if it has closed,
/// since the kernel then forgets whose it was.
pub fn of(address: SocketAddr, ours: SocketAddr) -> io::Result<Option<Owner>> {
    let (SocketAddr::V4(address), SocketAddr::V4(ours)) = (address, ours) else { return Ok(None) };
    let mut request = Vec::new();
    request.put_u32_ne(REQUEST as u32);
    request.put_u16_ne(SOCK_DIAG_BY_FAMILY);
    request.put_u16_ne(libc::NLM_F_REQUEST as u16);
    request.put_bytes(0, 8);
    request.put_slice(&[libc::AF_INET as u8, libc::IPPROTO_TCP as u8, 0, 0]);
    request.put_u32_ne(1 << ESTABLISHED);
    request.put_u16(address.port());
    request.put_u16(ours.port());
    for end in [address, ours] {
        request.put_slice(&end.ip().octets());
        request.put_bytes(0, 12);
    }
    // Any interface, and no cookie.
    request.put_u32_ne(0);
    request.put_u64_ne(u64::MAX);

    let kernel = socket::socket(
        AddressFamily::Netlink,
        SockType::Datagram,
        SockFlag::SOCK_CLOEXEC,
        SockProtocol::NetlinkSockDiag,
    )?;
    socket::send(kernel.as_raw_fd(), &request, MsgFlags::empty())?;
    let mut reply = [0; REPLY];
    socket::recv(kernel.as_raw_fd(), &mut reply, MsgFlags::MSG_DONTWAIT)?;
    if (&reply[4..]).get_u16_ne() != SOCK_DIAG_BY_FAMILY {
        let errno = -(&reply[HEADER..]).get_i32_ne();
        return if errno == libc::ENOENT { Ok(None) } else { Err(io::Error::from_raw_os_error(errno)) };
    }
    let mut last = &reply[REPLY - 8..];
    Ok((reply[HEADER + 1] == ESTABLISHED).then(|| Owner { uid: last.get_u32_ne(), inode: last.get_u32_ne() }))
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, TcpStream};

    use super::*;

    #[test]
    fn names_the_client_until_it_closes() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let ours = listener.local_addr().unwrap();
        let client = TcpStream::connect(ours).unwrap();
        let (_accepted, peer) = listener.accept().unwrap();
        let stat = nix::sys::stat::fstat(&client).unwrap();
        assert_eq!(of(peer, ours).unwrap(), Some(Owner { uid: stat.st_uid, inode: stat.st_ino as u32 }));
        client.shutdown(std::net::Shutdown::Both).unwrap();
        assert_eq!(of(peer, ours).unwrap(), None);
    }
}
