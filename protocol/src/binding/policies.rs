//! Open MPI's and Intel MPI's ways to share a node among its ranks.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{IdSet, Level};

/// How many objects of each level a job may use on a host.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Shape(pub BTreeMap<Level, u32>);

impl Shape {
    pub fn count(&self, level: Level) -> u32 {
        self.0.get(&level).copied().unwrap_or(0)
    }
}

/// Open MPI's three steps on one node: ranks are mapped to objects, bound within them, and then numbered.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mapping {
    pub map_by: Level,
    /// Each object takes this many ranks before the next one gets any. It is 1 except under `ppr`.
    pub per_object: u32,
    pub bind_to: Level,
    /// `PE=N`: a rank gets this many `bind_to` objects.
    pub width: u32,
    /// What counts as one CPU: a core or a hardware thread.
    pub cpu: Level,
    /// Open MPI 5 fills an object before it binds to the next, and keeps a rank's CPUs in one socket.
    /// Open MPI 4 takes the object that has the fewest ranks.
    pub packs: bool,
    pub numbering: Numbering,
    pub when_full: WhenFull,
}

/// The order in which a node's ranks get their numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Numbering {
    AsMapped,
    /// All ranks of one object come before those of the next.
    Fill(Level),
    /// One rank of each object in turn.
    RoundRobin(Level),
}

/// What happens when an object would get more ranks than it has CPUs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum WhenFull {
    Refuse,
    Overload,
    /// The binding was only a default, so the node's ranks stay unbound.
    LeaveUnbound,
}

/// Objects by their places in the topology, as a rank file or `--cpu-set` names them.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LogicalCpus {
    /// The indices count within this socket, or else within the node.
    pub socket: Option<u32>,
    pub level: Level,
    /// `None` is all of them.
    pub indices: Option<IdSet>,
}

/// Intel MPI's pinning: the node is cut into domains, and each rank gets one.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pinning {
    pub domain: Domain,
    pub order: DomainOrder,
    /// Only the first hardware thread of each core is used.
    pub one_thread_per_core: bool,
    pub excluded: IdSet,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Domain {
    /// An equal share of the node for each rank.
    #[default]
    Auto,
    Object(Level),
    /// This many neighbouring CPUs.
    Size(u32),
    /// These sets in turn, in the kernel's numbers.
    Sets(Vec<IdSet>),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum DomainOrder {
    /// The sockets get equal numbers of ranks, on their first domains.
    #[default]
    Bunch,
    Compact,
    /// Neighbouring ranks go to different sockets.
    Scatter,
    /// Ranks are equally far apart.
    Spread,
}
