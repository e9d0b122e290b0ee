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
    /// Indexed by id. The entry of a retired world holds only its placement and its programs' names, and is shared with
    /// the worlds that were alike. So take a world's id from its place here, as [`Self::all_worlds`] does.
    pub worlds: Vec<Arc<WorldSpec>>,
    /// The distinct entries of retired worlds.
    pub retired: Vec<Arc<WorldSpec>>,
}

impl Layout {
    pub fn world(&self, world: WorldId) -> Option<&Arc<WorldSpec>> {
        self.worlds.get(world.0 as usize)
    }

    pub fn all_worlds(&self) -> impl Iterator<Item = (WorldId, &WorldSpec)> {
        (0..).map(WorldId).zip(self.worlds.iter().map(Arc::as_ref))
    }

    /// Keeps only what late output and the final report need of a world that has ended.
    pub fn retire(&mut self, id: WorldId) {
        let Some(entry) = self.worlds.get_mut(id.0 as usize) else { return };
        let outline = |segment: &Segment| Segment {
            count: segment.count,
            program: segment.program.clone(),
            ..Segment::default()
        };
        let remains = WorldSpec {
            id: WorldId(u32::MAX),
            name: String::new(),
            parent: None,
            parent_link: None,
            placement: entry.placement.clone(),
            segments: entry.segments.iter().map(outline).collect(),
            preput: Vec::new(),
        };
        if let Some(alike) = self.retired.iter().find(|known| ***known == remains) {
            *entry = alike.clone();
        } else {
            *entry = Arc::new(remains);
            self.retired.push(entry.clone());
        }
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
        for (id, world) in self.all_worlds() {
            ranks.merge(&Ranks::of(id, world.placement.ranks_on_nodes(nodes)));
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
