//! Where a listener is: the addresses that it gives out, and how a caller resolves them.

use std::io;
use std::net::{IpAddr, SocketAddr};

use nix::net::if_::InterfaceFlags;
use nix::sys::socket::SockaddrStorage;
use serde::{Deserialize, Serialize};

use super::key::PublicKey;
use crate::transport::resolve::resolve;

/// A host of many containers has an address for each. Callers try no more than these.
const MOST_ADDRESSES: usize = 16;

/// What a caller needs in order to reach a listener. None of it is secret.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Contact {
    /// Addresses or host names, the likeliest first.
    pub names: Vec<String>,
    pub port: u16,
    pub key: PublicKey,
}

impl Contact {
    pub(super) async fn resolve(&self) -> Vec<SocketAddr> {
        let mut addresses = Vec::new();
        for name in &self.names {
            for address in resolve(name, self.port).await {
                if !addresses.contains(&address) {
                    addresses.push(address);
                }
            }
        }
        addresses
    }
}

impl std::fmt::Display for Contact {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "port {} of {}", self.port, self.names.join(", "))
    }
}

/// The addresses of this host, or of one interface: IPv4 first, and loopback last.
pub fn own_addresses(interface: Option<&str>) -> io::Result<Vec<IpAddr>> {
    let mut addresses: Vec<IpAddr> = nix::ifaddrs::getifaddrs()?
        .filter(|entry| entry.flags.contains(InterfaceFlags::IFF_UP))
        .filter(|entry| interface.is_none_or(|name| name == entry.interface_name))
        .filter_map(|entry| from_storage(&entry.address?))
        .map(|address| address.ip())
        // A link-local address means nothing without the caller's own name for the link.
        .filter(|ip| !matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local()))
        .collect();
    addresses.sort_by_key(|ip| (ip.is_loopback(), ip.is_ipv6()));
    addresses.truncate(MOST_ADDRESSES);
    match interface {
        Some(name) if addresses.is_empty() => Err(io::Error::other(format!("no interface {name} with an address"))),
        _ => Ok(addresses),
    }
}

pub(super) fn from_storage(address: &SockaddrStorage) -> Option<SocketAddr> {
    let v4 = address.as_sockaddr_in().map(|address| SocketAddr::V4((*address).into()));
    v4.or_else(|| address.as_sockaddr_in6().map(|address| SocketAddr::V6((*address).into())))
}
