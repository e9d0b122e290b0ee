//! What the kernel says about this host's interfaces and TCP connections.

use std::collections::HashMap;
use std::fs;
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;

use nix::net::if_::InterfaceFlags;
use nix::sys::socket::SockaddrStorage;
use rankrun_protocol::evidence::{ConnectionFault, Interface, Network};

/// The states of a socket, as `/proc/net/tcp` numbers them.
const ESTABLISHED: u8 = 1;
const SYN_SENT: u8 = 2;
/// The kernel doubles its wait each time from at least 0.2 s, so this many repeats of a segment take 3 s or more.
const REPEATS_OF_LOST_DATA: u32 = 4;

pub fn describe() -> Network {
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    let namespace = fs::read_link("/proc/self/ns/net").unwrap_or_default();
    let mut interfaces = Vec::new();
    for entry in nix::ifaddrs::getifaddrs().into_iter().flatten() {
        let (Some(address), Some(mask)) = (entry.address.and_then(ip_of), entry.netmask.and_then(ip_of)) else {
            continue;
        };
        let (is_link_local, prefix_length) = match (address, mask) {
            (IpAddr::V4(address), IpAddr::V4(mask)) => (address.is_link_local(), mask.to_bits().count_ones()),
            (IpAddr::V6(address), IpAddr::V6(mask)) => (address.is_unicast_link_local(), mask.to_bits().count_ones()),
            _ => continue,
        };
        let is_loopback = entry.flags.contains(InterfaceFlags::IFF_LOOPBACK);
        if entry.flags.contains(InterfaceFlags::IFF_UP) && !is_loopback && !is_link_local {
            interfaces.push(Interface { name: entry.interface_name, address, prefix_length: prefix_length as u8 });
        }
    }
    Network { identity: format!("{} {}", boot.trim(), namespace.display()), interfaces }
}

/// Whether this link in `/proc/PID/fd` leads to a socket that carries a stream of bytes, and not separate messages.
/// Older kernels do not say so of a Unix socket.
#[allow(unsafe_code)]
pub fn is_stream_socket(link: &std::path::Path) -> bool {
    let mut name = [0u8; 32];
    // SAFETY: both texts end with a zero, and the kernel writes no more than the buffer's length.
    let length = nix::NixPath::with_nix_path(link, |link| unsafe {
        libc::getxattr(link.as_ptr(), c"system.sockprotoname".as_ptr(), name.as_mut_ptr().cast(), name.len())
    });
    length.is_ok_and(|length| length > 0) && (name.starts_with(b"TCP") || name.starts_with(b"UNIX-STREAM"))
}

fn ip_of(address: SockaddrStorage) -> Option<IpAddr> {
    let v4 = address.as_sockaddr_in().map(|address| address.ip().into());
    v4.or_else(|| address.as_sockaddr_in6().map(|address| address.ip().into()))
}

/// The connections of any process on which the kernel keeps repeating itself.
///
/// Each key is what a descriptor of that socket links to in `/proc`, such as `socket:[4711]`. A receiver that is merely
/// slow does not count, since the kernel then waits for room and repeats nothing.
pub fn stalled_connections() -> HashMap<PathBuf, ConnectionFault> {
    let tables = ["/proc/net/tcp", "/proc/net/tcp6"].map(|table| fs::read_to_string(table).unwrap_or_default());
    tables.iter().flat_map(|table| table.lines()).filter_map(stalled).collect()
}

/// The columns are a number, the two ends, the state, the queues, the timer, the repeats, the user, the probes and the
/// inode.
fn stalled(row: &str) -> Option<(PathBuf, ConnectionFault)> {
    let [_, _, peer, state, _, _, repeats, _, _, inode, ..] = row.split_whitespace().collect::<Vec<_>>()[..] else {
        return None;
    };
    let fault = match (u8::from_str_radix(state, 16).ok()?, u32::from_str_radix(repeats, 16).ok()?) {
        (SYN_SENT, 1..) => ConnectionFault::Unanswered(socket_address(peer)?),
        (ESTABLISHED, REPEATS_OF_LOST_DATA..) => ConnectionFault::Unacknowledged(socket_address(peer)?),
        _ => return None,
    };
    Some((format!("socket:[{inode}]").into(), fault))
}

/// The kernel prints each 32 bits of the address as a number in the processor's byte order.
fn socket_address(text: &str) -> Option<SocketAddr> {
    let (words, port) = text.split_once(':')?;
    let mut bytes = Vec::new();
    for start in (0..words.len()).step_by(8) {
        bytes.extend(u32::from_str_radix(words.get(start..start + 8)?, 16).ok()?.to_ne_bytes());
    }
    let address = match <[u8; 4]>::try_from(bytes) {
        Ok(v4) => IpAddr::from(v4),
        Err(bytes) => IpAddr::from(<[u8; 16]>::try_from(bytes).ok()?).to_canonical(),
    };
    Some(SocketAddr::new(address, u16::from_str_radix(port, 16).ok()?))
}

#[cfg(all(test, target_endian = "little"))]
mod tests {
    use super::*;

    #[test]
    fn only_a_connection_that_repeats_itself_is_stalled() {
        let fault = |peer: &str, state: &str, repeats: u32| {
            let row =
                format!("1: 02004D0A:BBA5 {peer}:0400 {state} 00000001:00000000 01:00000018 {repeats:08X} 0 0 4711 2");
            stalled(&row).inspect(|(link, _)| assert_eq!(link.as_os_str(), "socket:[4711]")).map(|(_, fault)| fault)
        };
        let peer = "10.77.0.3:1024".parse().unwrap();
        assert_eq!(fault("03004D0A", "02", 2), Some(ConnectionFault::Unanswered(peer)));
        assert_eq!(fault("0000000000000000FFFF000003004D0A", "01", 10), Some(ConnectionFault::Unacknowledged(peer)));
        assert_eq!([fault("03004D0A", "02", 0), fault("03004D0A", "01", 3), fault("03004D", "02", 2)], [None; 3]);
    }
}
