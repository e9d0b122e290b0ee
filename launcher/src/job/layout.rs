//! The nodes and worlds of a job so far. Spawning adds to both.

use std::sync::Arc;

use rankrun_pmi::{NodeId, NodeSet, Process, RankSet, WorldId};
use rankrun_protocol::Ranks;
use rankrun_protocol::spec::{NodeSpec, Segment, WorldSpec};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Layout {
    /// Indexed by id.
    pub nodes: Vec<NodeSpec>,
    /// Indexed by id.
    pub worlds: Vec<Arc<WorldSpec>>,
}

impl Layout {
    pub fn world(&self, world: WorldId) -> Option<&Arc<WorldSpec>> {
        self.worlds.get(world.0 as usize)
    }

    /// The host's name as the user wrote it.
    pub fn host(&self, node: NodeId) -> &str {
        self.nodes.get(node.0 as usize).map_or("an unknown host", |node| &node.host.name)
    }

    pub fn node_of(&self, process: Process) -> Option<NodeId> {
        self.world(process.world)?.placement.node_of(process.rank)
    }

    pub fn nodes_of(&self, world: WorldId, ranks: &RankSet) -> NodeSet {
        self.world(world).map(|world| world.placement.nodes_of(ranks)).unwrap_or_default()
    }

    pub fn nodes_of_ranks(&self, ranks: &Ranks) -> NodeSet {
        let mut nodes = NodeSet::new();
        for (world, ranks) in ranks.worlds() {
            nodes.merge(&self.nodes_of(world, ranks));
        }
        nodes
    }

    /// The ranks of every world that run on `nodes`.
    pub fn ranks_on(&self, nodes: &NodeSet) -> Ranks {
        let mut ranks = Ranks::default();
        for world in &self.worlds {
            ranks.merge(&Ranks::of(world.id, world.placement.ranks_on_nodes(nodes)));
        }
        ranks
    }

    pub fn all_ranks(&self) -> rankrun_protocol::Ranks {
        let mut ranks = rankrun_protocol::Ranks::default();
        for world in &self.worlds {
            ranks.merge(&rankrun_protocol::Ranks::of(world.id, world.ranks()));
        }
        ranks
    }

    pub fn host_of(&self, process: Process) -> &str {
        self.host(self.node_of(process).unwrap_or(NodeId(u32::MAX)))
    }

    pub fn segment_of(&self, process: Process) -> Option<&Segment> {
        let world = self.world(process.world)?;
        world.segments.get(world.segment_of(process.rank)?)
    }
}
