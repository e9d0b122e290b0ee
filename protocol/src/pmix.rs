//! What the PMIx servers of a job's nodes need from the launcher and from each other.

use std::collections::BTreeMap;

use bytes::Bytes;
use rankrun_pmi::{NodeId, Placement, Process, WorldId};
use serde::{Deserialize, Serialize};

use crate::spec::WorldSpec;

/// What `libpmix` is told of a world, also on a node that has none of its ranks.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Outline {
    pub id: WorldId,
    pub placement: Placement,
    /// How many ranks run each program.
    pub segments: Vec<u32>,
    pub hosts: BTreeMap<NodeId, String>,
    /// The rank that spawned it.
    pub parent: Option<Process>,
}

impl Outline {
    pub fn new(spec: &WorldSpec, parent: Option<Process>, name_of: impl Fn(NodeId) -> String) -> Self {
        let segments = spec.segments.iter().map(|segment| segment.count).collect();
        let hosts = spec.placement.nodes().iter().map(|node| (node, name_of(node))).collect();
        Self { id: spec.id, placement: spec.placement.clone(), segments, hosts, parent }
    }
}

/// From one node to another, for data that no fence carried.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Message {
    /// `from` wants what `process` has put.
    Fetch {
        from: NodeId,
        ticket: u64,
        process: Process,
    },
    Data {
        ticket: u64,
        data: Option<Bytes>,
    },
}
