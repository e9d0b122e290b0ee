//! Chooses which hosts try to connect to which, and judges what came of it.

use std::collections::{BTreeMap, BTreeSet};

use rankrun_pmi::{NodeId, NodeSet};
use rankrun_protocol::doctor::Facts;
use rankrun_protocol::evidence::{Interface, Network};

use super::{Finding, Visit};
use crate::analysis::network::{DuplicateAddress, duplicate_addresses};

/// Each host is tried by this many others at most, so that the test's size grows only with the number of hosts.
const MOST_CALLERS: usize = 8;

/// A connection that one host is to try.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Route {
    pub from: NodeId,
    pub to: NodeId,
    pub interface: Interface,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Attempt {
    pub route: Route,
    /// `None` if the connection was made.
    pub errno: Option<i32>,
}

/// Pairs of hosts that are one machine get no route, since their ranks do not need the network.
pub fn routes(visits: &[Visit]) -> Vec<Route> {
    let hosts: Vec<_> = reached(visits).collect();
    let duplicates = duplicate_addresses(&networks(visits));
    let callers = MOST_CALLERS.min(hosts.len().saturating_sub(1));
    let mut routes = Vec::new();
    for (index, &(to, callee)) in hosts.iter().enumerate() {
        for turn in 0..callers {
            // The callers are spread over the list, so that some are in other racks.
            let (from, caller) = hosts[(index + 1 + turn * (hosts.len() - 1) / callers) % hosts.len()];
            if caller.network.identity != callee.network.identity {
                let interfaces = entrances(callee, &caller.network, &duplicates);
                routes.extend(interfaces.into_iter().map(|interface| Route { from, to, interface }));
            }
        }
    }
    routes
}

/// The interfaces of `callee` at which an MPI library on the `caller` would look for it.
fn entrances(callee: &Facts, caller: &Network, duplicates: &[DuplicateAddress]) -> Vec<Interface> {
    let is_unique = |interface: &Interface| duplicates.iter().all(|duplicate| duplicate.address != interface.address);
    let usable =
        callee.network.interfaces.iter().filter(|interface| interface.address.is_ipv4() && is_unique(interface));
    let on_same_subnet = |theirs: &&Interface| caller.interfaces.iter().any(|ours| ours.is_beside(theirs.address));
    let near: Vec<_> = usable.clone().filter(on_same_subnet).cloned().collect();
    if !near.is_empty() {
        return near;
    }
    let named = usable.clone().find(|interface| callee.addresses.contains(&interface.address));
    Vec::from_iter(named.or(usable.clone().next()).cloned())
}

/// Has an entry, which may be empty, for each host whose network was checked.
pub(super) fn findings(visits: &[Visit]) -> BTreeMap<NodeId, Vec<Finding>> {
    let mut findings = BTreeMap::<_, Vec<_>>::new();
    for DuplicateAddress { address, interfaces, nodes } in duplicate_addresses(&networks(visits)) {
        for node in nodes.iter() {
            findings
                .entry(node)
                .or_default()
                .push(Finding::DuplicateAddress { address, interfaces: interfaces.clone() });
        }
    }
    for (node, facts) in reached(visits) {
        match &visits[node.0 as usize].attempts {
            Ok(attempts) if attempts.is_empty() => {}
            Ok(attempts) => findings.entry(node).or_default().extend(blocked(attempts, facts)),
            Err(error) => findings.entry(node).or_default().push(Finding::NetworkUntested { error: error.clone() }),
        }
    }
    findings
}

/// Returns one finding for each way in which `attempts` to connect to one host failed.
fn blocked(attempts: &[Attempt], callee: &Facts) -> Vec<Finding> {
    let callers: NodeSet = attempts.iter().map(|attempt| attempt.route.from).collect();
    let got_through: NodeSet =
        attempts.iter().filter(|attempt| attempt.errno.is_none()).map(|attempt| attempt.route.from).collect();
    let mut failures = BTreeMap::<i32, (NodeSet, BTreeSet<String>)>::new();
    for Attempt { route, errno } in attempts {
        if let Some(errno) = errno {
            let (from, interfaces) = failures.entry(*errno).or_default();
            from.insert(route.from);
            interfaces.insert(route.interface.name.clone());
        }
    }
    let has_rdma = callee.limits.soft_locked_memory.is_some();
    let finding = |(errno, (from, interfaces)): (i32, (NodeSet, _))| Finding::Blocked {
        has_other_way: has_rdma || from.is_subset(&got_through),
        from: (from != callers).then_some(from),
        interfaces,
        errno,
    };
    failures.into_iter().map(finding).collect()
}

fn reached(visits: &[Visit]) -> impl Iterator<Item = (NodeId, &Facts)> {
    (0..).map(NodeId).zip(visits).filter_map(|(node, visit)| Some((node, visit.facts.as_ref().ok()?)))
}

fn networks(visits: &[Visit]) -> BTreeMap<NodeId, Network> {
    reached(visits).map(|(node, facts)| (node, facts.network.clone())).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each host has `eth0` on a shared subnet, `docker0` at the usual address, and a private bridge.
    fn visits(count: u8, identity: fn(u8) -> String) -> Vec<Visit> {
        let interface =
            |name: &str, address: [u8; 4]| Interface { name: name.into(), address: address.into(), prefix_length: 24 };
        let visit = |host| {
            let interfaces = vec![
                interface("docker0", [172, 17, 0, 1]),
                interface("eth0", [10, 0, 0, host]),
                interface("virbr0", [192, 168, host, 1]),
            ];
            let facts = Facts { network: Network { identity: identity(host), interfaces }, ..Facts::default() };
            Visit { facts: Ok(facts), noisy: false, attempts: Ok(Vec::new()) }
        };
        (1..=count).map(visit).collect()
    }

    #[test]
    fn every_host_calls_and_is_called_by_a_few_others_on_the_shared_network() {
        for (count, each) in [(1, 0), (2, 1), (9, 8), (10, 8), (200, 8)] {
            let routes = routes(&visits(count, |host| host.to_string()));
            assert!(routes.iter().all(|route| route.interface.name == "eth0" && route.from != route.to));
            for node in (0..count.into()).map(NodeId) {
                let callers: NodeSet = routes.iter().filter(|route| route.to == node).map(|route| route.from).collect();
                assert_eq!((callers.len(), routes.iter().filter(|route| route.from == node).count()), (each, each));
            }
        }
    }

    #[test]
    fn hosts_that_are_one_machine_are_not_tested() {
        let visits = visits(3, |_| "the same".into());
        assert_eq!((routes(&visits), findings(&visits)), (Vec::new(), BTreeMap::new()));
    }
}
