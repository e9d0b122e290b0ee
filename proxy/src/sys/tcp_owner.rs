//! Who holds the other end of a TCP connection within this host, as the kernel tells it.

use std::io;
use std::net::{SocketAddr, SocketAddrV4};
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
    // `sock_diag` is a module that a site may have left out, and a container's filter may refuse netlink.
    ask_sock_diag(address, ours)
        .or_else(|_| Ok(find_in_table(&std::fs::read_to_string("/proc/net/tcp")?, address, ours)))
}

fn ask_sock_diag(address: SocketAddrV4, ours: SocketAddrV4) -> io::Result<Option<Owner>> {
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
        // `ENOENT` is no answer either, since it also means that the module for TCP is missing.
        return Err(io::Error::from_raw_os_error(-(&reply[HEADER..]).get_i32_ne()));
    }
    let mut last = &reply[REPLY - 8..];
    Ok((reply[HEADER + 1] == ESTABLISHED).then(|| Owner { uid: last.get_u32_ne(), inode: last.get_u32_ne() }))
}

fn find_in_table(table: &str, address: SocketAddrV4, ours: SocketAddrV4) -> Option<Owner> {
    let hex = |end: SocketAddrV4| format!("{:08X}:{:04X}", u32::from_ne_bytes(end.ip().octets()), end.port());
    let wanted = format!(": {} {} {ESTABLISHED:02X} ", hex(address), hex(ours));
    let (_, rest) = table.split_once(&wanted)?;
    let [_queues, _timer, _retries, uid, _timeouts, inode] = rest.split_whitespace().take(6).collect::<Vec<_>>()[..]
    else {
        return None;
    };
    Some(Owner { uid: uid.parse().ok()?, inode: inode.parse().ok()? })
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
        let (SocketAddr::V4(peer_v4), SocketAddr::V4(ours_v4)) = (peer, ours) else { unreachable!() };
        let in_table = || find_in_table(&std::fs::read_to_string("/proc/net/tcp").unwrap(), peer_v4, ours_v4);
        assert_eq!(in_table(), of(peer, ours).unwrap());
        client.shutdown(std::net::Shutdown::Both).unwrap();
        assert_eq!((of(peer, ours).unwrap(), in_table()), (None, None));
    }
}
