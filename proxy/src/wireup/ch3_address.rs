//! The name or address at which MPICH's ch3 device has the other ranks connect to this node.
//!
//! The name by which the user listed a host chooses its network, as in `node1-ib`. But `MPI_Init` fails on a name that
//! does not resolve there, such as an alias in `~/.ssh/config`. Without the variable, MPICH takes the host's own name.

use std::net::{IpAddr, ToSocketAddrs, UdpSocket};
use std::sync::{OnceLock, mpsc};
use std::time::Duration;

use rankrun_protocol::spec::{NodeSpec, WorldSpec};

use crate::sys::etc_hosts;

pub const VARIABLE: &str = "MPIR_CVAR_CH3_INTERFACE_HOSTNAME";
/// How long a slow name server may delay the start.
const LOOKUP_TIMEOUT: Duration = Duration::from_millis(500);

pub fn of(node: &NodeSpec, world: &WorldSpec) -> Option<String> {
    // A proxy serves one host, so one answer holds for all its worlds.
    static CHOSEN: OnceLock<Option<String>> = OnceLock::new();
    let name = &node.host.name;
    if name.parse::<IpAddr>().is_ok() {
        return Some(name.clone());
    }
    // The job is on this machine alone, perhaps under made-up host names.
    if node.local && (world.placement.nodes().len() == 1 || !is_own_name(name)) {
        return None;
    }
    CHOSEN.get_or_init(|| choose(name, node.local)).clone()
}

fn choose(name: &str, is_local: bool) -> Option<String> {
    let is_listed = |is_wanted: fn(IpAddr) -> bool| etc_hosts::names_of(is_wanted).contains(&name.to_ascii_lowercase());
    if is_listed(|address| address.is_loopback()) {
        return None;
    }
    if is_listed(|address| address.is_ipv4()) {
        return Some(name.into());
    }
    // Whatever the name stood for, this is where our parent reached us.
    let connection = std::env::var("SSH_CONNECTION").unwrap_or_default();
    let reached_at = connection.split(' ').nth(2).and_then(|address| address.parse().ok());
    if let Some(address) = reached_at.filter(|&address| !is_local && is_usable(address)) {
        return Some(address.to_string());
    }
    (!is_own_name(name) && resolves_to_us(name)).then(|| name.into())
}

fn resolves_to_us(name: &str) -> bool {
    let ((sender, receiver), name) = (mpsc::channel(), name.to_owned());
    let look_up = move || {
        let addresses = (name.as_str(), 0).to_socket_addrs();
        let _ = sender.send(addresses.is_ok_and(|mut addresses| addresses.any(|address| is_usable(address.ip()))));
    };
    std::thread::Builder::new().spawn(look_up).is_ok() && receiver.recv_timeout(LOOKUP_TIMEOUT) == Ok(true)
}

/// Whether other hosts could reach this one at `address`. Only a host's own addresses can be bound.
fn is_usable(address: IpAddr) -> bool {
    address.is_ipv4() && !address.is_loopback() && UdpSocket::bind((address, 0)).is_ok()
}

fn is_own_name(name: &str) -> bool {
    let short = |name: &str| name.split('.').next().map(str::to_ascii_lowercase);
    nix::unistd::gethostname().is_ok_and(|own| short(&own.to_string_lossy()) == short(name))
}
