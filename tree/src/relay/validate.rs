//! The root checks that a message names only ranks and nodes that the job has. Later code can then loop over
//! a set without meeting four billion members that a faulty peer made up.

use rankrun_pmi::{NodeSet, RankSet, WorldId};
use rankrun_protocol::message::{Part, Up};

use super::Relay;

impl Relay {
    /// Only the root knows all of the job's ranks and nodes, so a proxy accepts every message.
    pub(super) fn is_valid(&self, message: &Up) -> bool {
        let has_nodes = |nodes: &NodeSet| nodes.last() <= self.specs.keys().next_back().copied();
        let has_ranks = |world: &WorldId, ranks: &RankSet| {
            let (retired, largest) = &self.retired;
            let size = if retired.contains(*world) { Some(*largest) } else { self.worlds.get(world).map(|it| it.size) };
            size.zip(ranks.last()).is_some_and(|(size, last)| last.0 < size)
        };
        match message {
            _ if self.me.is_some() => true,
            Up::Output(chunk) => has_ranks(&chunk.world, &chunk.ranks),
            Up::WantsFiles(node) => self.specs.contains_key(node),
            Up::HandBack(nodes) | Up::Lost { below: nodes, .. } | Up::Unreachable { below: nodes, .. } => {
                has_nodes(nodes)
            }
            Up::Part { nodes, .. } if !has_nodes(nodes) => false,
            Up::Part { part: Part::Ready { obstacles, .. }, .. } => obstacles.iter().all(|(_, nodes)| has_nodes(nodes)),
            Up::Part { part: Part::Ended { world, fates, peaks }, .. } => {
                let mut measured = peaks.iter().flat_map(|(_, ranks)| ranks.worlds());
                fates.iter().all(|(_, ranks)| has_ranks(world, ranks))
                    && measured.all(|(world, ranks)| has_ranks(&world, ranks))
            }
            _ => true,
        }
    }
}
