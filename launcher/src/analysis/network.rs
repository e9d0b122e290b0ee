//! Judges from hosts' addresses and ranks' connections whether the network between the hosts is at fault.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use rankrun_pmi::{NodeId, NodeSet};
use rankrun_protocol::Ranks;
use rankrun_protocol::evidence::{ConnectionFault, Evidence, Network};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NetworkFault {
    pub connections: Vec<BrokenConnection>,
    /// An address that several hosts have, if that explains the faults.
    pub duplicate: Option<DuplicateAddress>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct BrokenConnection {
    pub ranks: Ranks,
    pub fault: ConnectionFault,
    /// The job's host that has the far end's address, if only one machine has it.
    pub to: Option<NodeId>,
}

/// An address that different machines have, as each host that runs Docker has 172.17.0.1.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DuplicateAddress {
    pub address: IpAddr,
    /// The names of the interfaces that have it.
    pub interfaces: BTreeSet<String>,
    pub nodes: NodeSet,
}

/// The connections of the `waiting` ranks that do not work, if there are any.
pub fn fault_among(waiting: &Ranks, evidence: &Evidence) -> Option<NetworkFault> {
    let duplicates = duplicate_addresses(&evidence.networks);
    let mut connections = Vec::new();
    let mut duplicate = None;
    for (&fault, ranks) in &evidence.connections {
        let ranks: Ranks = ranks.iter().filter(|&process| waiting.contains(process)).collect();
        let peer = fault.peer().map(|peer| peer.ip());
        let owner = |peer| evidence.networks.iter().find(|(_, network)| network.interface_at(peer).is_some());
        let to = peer.and_then(owner).map(|(&node, _)| node);
        // A connection to a stranger, such as a licence server, is not the MPI library's.
        if ranks.is_empty() || (peer.is_some() && to.is_none()) {
            continue;
        }
        let explanation = match peer {
            Some(peer) => duplicates.iter().find(|duplicate| duplicate.address == peer),
            None => duplicates.first().filter(|_| fault == ConnectionFault::WrongPeer),
        };
        duplicate = duplicate.or(explanation);
        connections.push(BrokenConnection { ranks, fault, to: to.filter(|_| explanation.is_none()) });
    }
    (!connections.is_empty()).then(|| NetworkFault { connections, duplicate: duplicate.cloned() })
}

pub fn duplicate_addresses(networks: &BTreeMap<NodeId, Network>) -> Vec<DuplicateAddress> {
    let mut owners = BTreeMap::<IpAddr, (BTreeSet<&str>, BTreeSet<String>, NodeSet)>::new();
    for (&node, network) in networks {
        for interface in &network.interfaces {
            let (machines, interfaces, nodes) = owners.entry(interface.address).or_default();
            machines.insert(&network.identity);
            interfaces.insert(interface.name.clone());
            nodes.insert(node);
        }
    }
    let duplicates = owners.into_iter().filter(|(_, (machines, ..))| machines.len() > 1);
    duplicates.map(|(address, (_, interfaces, nodes))| DuplicateAddress { address, interfaces, nodes }).collect()
}
