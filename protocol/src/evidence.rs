//! What a host knows about a failed or stuck job besides its stacks: its network, its shared memory, and what
//! libraries and interpreters have printed.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};

use rankrun_pmi::NodeId;
use serde::{Deserialize, Serialize};

use crate::Ranks;
use crate::memory::Limit;

/// How many different exceptions, and how many different connection faults, travel to the launcher.
const MOST_KINDS: usize = 16;

/// What hosts add to a sample of stacks.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Evidence {
    /// The ranks whose stderr ends in a Python traceback.
    pub exceptions: BTreeMap<Exception, Ranks>,
    pub connections: BTreeMap<ConnectionFault, Ranks>,
    pub networks: BTreeMap<NodeId, Network>,
}

impl Evidence {
    pub fn merge(&mut self, other: Self) {
        merge_bounded(&mut self.exceptions, other.exceptions);
        merge_bounded(&mut self.connections, other.connections);
        self.networks.extend(other.networks);
    }
}

fn merge_bounded<K: Ord>(ours: &mut BTreeMap<K, Ranks>, theirs: BTreeMap<K, Ranks>) {
    for (key, ranks) in theirs {
        if ours.len() < MOST_KINDS || ours.contains_key(&key) {
            ours.entry(key).or_default().merge(&ranks);
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Exception {
    /// The line that names it, such as `KeyError: 'x'`.
    pub summary: String,
    /// The file that raised it, without its directory.
    pub file: String,
    pub line: u32,
}

/// A TCP connection of a rank that does not work. The address is the far end's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum ConnectionFault {
    /// The kernel has had to repeat its request to connect.
    Unanswered(SocketAddr),
    /// The connection is open, but the kernel keeps sending the same data again.
    Unacknowledged(SocketAddr),
    /// The MPI library has printed that it could not connect.
    Failed(Option<SocketAddr>),
    /// Open MPI has printed that a connection led to another process than the one that it was meant for.
    WrongPeer,
}

impl ConnectionFault {
    pub fn peer(self) -> Option<SocketAddr> {
        match self {
            Self::Unanswered(peer) | Self::Unacknowledged(peer) => Some(peer),
            Self::Failed(peer) => peer,
            Self::WrongPeer => None,
        }
    }
}

/// How a host is connected.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Network {
    /// Names the kernel and the network namespace. Two hosts of a job that have the same one are one machine.
    pub identity: String,
    /// The addresses of the interfaces that are up, except for loopback and link-local ones.
    pub interfaces: Vec<Interface>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Interface {
    pub name: String,
    pub address: IpAddr,
    pub prefix_length: u8,
}

impl Network {
    pub fn interface_at(&self, address: IpAddr) -> Option<&Interface> {
        self.interfaces.iter().find(|interface| interface.address == address)
    }
}

impl Interface {
    /// Whether `other` is on this interface's subnet.
    pub fn is_beside(&self, other: IpAddr) -> bool {
        let shared_bits = match (self.address, other) {
            (IpAddr::V4(ours), IpAddr::V4(other)) => (ours.to_bits() ^ other.to_bits()).leading_zeros(),
            (IpAddr::V6(ours), IpAddr::V6(other)) => (ours.to_bits() ^ other.to_bits()).leading_zeros(),
            _ => return false,
        };
        shared_bits >= self.prefix_length.into()
    }
}

/// The state of a host just after one of its ranks has failed.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct HostState {
    /// The room in `/dev/shm`.
    pub shared_memory: Option<Space>,
    pub memory_limit: Option<Limit>,
    pub network: Network,
}

/// The room in a file system, in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Space {
    pub size: u64,
    pub free: u64,
}
