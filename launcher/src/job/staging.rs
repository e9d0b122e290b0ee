//! `--stage`: decides when the files are sent, and to which nodes.
//!
//! A node that lacks the files answers its first `Prepare` with `WantsFiles`, and with `Ready` once it has them. The
//! files are sent when all such nodes of a world have asked, so that they cross each link only once.

use rankrun_pmi::{NodeId, NodeSet};
use rankrun_protocol::message::{Down, Piece};
use rankrun_protocol::{Instant, Problem};

use super::Job;

#[derive(Default)]
pub struct Staging {
    /// The nodes that have asked for the files, and whose transfer has not begun.
    asking: NodeSet,
    /// The nodes of the transfer that is under way.
    receiving: Option<NodeSet>,
    /// The nodes whose transfer has begun or is over.
    supplied: NodeSet,
    /// Why no further node can be given the files.
    problem: Option<Problem>,
}

impl Staging {
    /// Begins a transfer if that is all that a world's `awaited` nodes wait for. If the files cannot be read any more,
    /// returns why, with the nodes that would need them.
    pub fn advance(&mut self, awaited: &NodeSet) -> Option<(Problem, NodeSet)> {
        if self.asking.is_empty() && self.problem.is_none() {
            return None;
        }
        let lacking = awaited.difference(&self.supplied);
        if lacking.is_empty() {
            return None;
        }
        if let Some(problem) = &self.problem {
            return Some((problem.clone(), lacking));
        }
        if self.receiving.is_none() && lacking.is_subset(&self.asking) {
            self.supplied.merge(&self.asking);
            self.receiving = Some(std::mem::take(&mut self.asking));
        }
        None
    }

    /// Those of the `awaited` nodes that hold up a start, leaving out the ones that only wait for their turn.
    pub fn holding_up(&self, awaited: &NodeSet) -> NodeSet {
        let slow = awaited.difference(&self.asking);
        if slow.is_empty() { awaited.clone() } else { slow }
    }
}

impl Job {
    /// While this is true, give [`handle_piece`](Self::handle_piece) the files' next piece as the links have room.
    pub fn wants_piece(&self) -> bool {
        self.is_running() && self.staging.receiving.is_some()
    }

    /// After [`Piece::End`], the next piece is the first one again, for other nodes.
    pub fn handle_piece(&mut self, now: Instant, piece: Result<Piece, Problem>) {
        let Some(nodes) = self.staging.receiving.take() else { return };
        match piece {
            Ok(piece) => {
                if !matches!(piece, Piece::End { .. }) {
                    self.staging.receiving = Some(nodes.clone());
                }
                self.send(Down::FilePiece { nodes, piece });
            }
            Err(problem) => {
                self.staging.supplied = self.staging.supplied.difference(&nodes);
                self.staging.problem = Some(problem);
            }
        }
        if self.staging.receiving.is_none() {
            self.advance_starts(now);
        }
    }

    pub(super) fn handle_wants_files(&mut self, now: Instant, node: NodeId) {
        self.staging.asking.insert(node);
        self.advance_starts(now);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn nodes(range: std::ops::Range<u32>) -> NodeSet {
        NodeSet::from_range(range)
    }

    #[test]
    fn files_go_once_to_all_nodes_of_a_world_and_later_to_new_nodes_only() {
        let mut staging = Staging { asking: nodes(0..2), ..Staging::default() };
        staging.advance(&nodes(0..3));
        assert_eq!((&staging.receiving, staging.holding_up(&nodes(0..3))), (&None, nodes(2..3)));
        staging.asking.insert(NodeId(2));
        staging.advance(&nodes(0..3));
        assert_eq!(staging.receiving, Some(nodes(0..3)));

        staging.asking.insert(NodeId(3));
        staging.advance(&nodes(2..4));
        assert_eq!(staging.receiving.take(), Some(nodes(0..3)));
        staging.advance(&nodes(2..4));
        assert_eq!(staging.receiving, Some(nodes(3..4)));
    }

    #[test]
    fn files_that_cannot_be_read_stop_only_the_nodes_that_lack_them() {
        let problem = Problem::new("it changed", "");
        let mut staging = Staging { supplied: nodes(0..2), problem: Some(problem.clone()), ..Staging::default() };
        assert_eq!(staging.advance(&nodes(0..2)), None);
        assert_eq!(staging.advance(&nodes(1..3)), Some((problem, nodes(2..3))));
    }
}
