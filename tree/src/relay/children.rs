//! The shape of the tree below a relay: taking children on, and what follows when one fails or falls silent.

use std::time::Duration;

use rankrun_pmi::{NodeId, NodeSet};
use rankrun_protocol::Problem;
use rankrun_protocol::message::{Down, Up};
use rankrun_protocol::report::Loss;
use rankrun_protocol::spec::NodeSpec;

use super::silence::Verdict;
use super::{Action, Relay};

pub(super) struct Child {
    /// Itself, and all that are reached through it.
    pub nodes: NodeSet,
    pub arrived: bool,
    pub warned: bool,
}

impl Relay {
    pub fn handle_arrived(&mut self, child: NodeId) {
        self.children.entry(child).and_modify(|child| child.arrived = true);
    }

    pub fn handle_unreachable(&mut self, child: NodeId, error: Problem) {
        if self.me.is_some() {
            let Some(Child { nodes, .. }) = self.children.remove(&child) else { return };
            tracing::debug!(%child, %error, "handing back");
            self.actions.push_back(Action::Close(child));
            self.hand_back(nodes);
        } else if let Some(below) = self.below(child) {
            self.up(Up::Unreachable { node: child, below, error });
            self.remove(child);
        }
    }

    pub fn handle_lost(&mut self, child: NodeId, how: Loss) {
        if let Some(below) = self.below(child) {
            self.up(Up::Lost { node: child, below, how });
            self.remove(child);
        }
    }

    /// How long `child` has been silent, told at every tick of [`Tolerance::period`](super::Tolerance::period).
    pub fn handle_silence(&mut self, node: NodeId, silence: Duration) {
        let Some(child) = self.children.get_mut(&node) else { return };
        match self.tolerance.judge(silence) {
            Verdict::GiveUp => self.handle_lost(node, Loss::Silent(silence)),
            Verdict::Warn if !std::mem::replace(&mut child.warned, true) => self.up(Up::Silent { node, silence }),
            Verdict::Fine if !self.ending && std::mem::take(&mut child.warned) => self.up(Up::Heard { node }),
            _ => {}
        }
    }

    /// Cuts `nodes` into at most `fanout` stretches, and gives each to its first node. Stretches
    /// keep neighbouring ranks in one subtree, so that their sets stay short.
    pub(super) fn adopt(&mut self, nodes: &[NodeSpec], fanout: usize) {
        if self.me.is_none() {
            self.specs.extend(nodes.iter().map(|node| (node.id, node.clone())));
        }
        self.folder.adopt(nodes.len(), fanout);
        // Only the launcher can start a proxy on its own machine. If every node is such, any can.
        let mixed = nodes.iter().any(|node| !node.local);
        let (near, mut rest): (Vec<_>, Vec<_>) = nodes.iter().cloned().partition(|node| mixed && node.local);
        let mut stretches: Vec<_> = near.into_iter().map(|node| vec![node]).collect();
        for left in (1..=fanout.clamp(1, rest.len().max(1))).rev() {
            stretches.push(rest.drain(..rest.len().div_ceil(left)).collect());
        }
        stretches.retain(|stretch| !stretch.is_empty());

        self.actions.push_back(Action::Connect(stretches.iter().map(|stretch| stretch[0].clone()).collect()));
        for mut stretch in stretches {
            let nodes = stretch.iter().map(|node| node.id).collect();
            let node = stretch.remove(0);
            let id = node.id;
            self.children.insert(id, Child { nodes, arrived: false, warned: false });
            let messages = [
                Some(Down::Setup { node, settings: self.settings.clone() }),
                // A node that joins a job on hold has missed the word, and would give up on its parent.
                self.tolerance.is_patient().then_some(Down::PauseTimeouts(true)),
                self.suspended.then_some(Down::Suspend(true)),
                (!stretch.is_empty()).then_some(Down::Adopt(stretch)),
            ];
            for message in messages.into_iter().flatten() {
                self.actions.push_back(Action::Send { children: vec![id], message });
            }
        }
    }

    pub(super) fn hand_back(&mut self, nodes: NodeSet) {
        if self.me.is_some() || self.ending {
            self.up(Up::HandBack(nodes.clone()));
            return self.excuse(&nodes);
        }
        // What stopped one proxy, most likely a key that only we have, would stop the others too.
        let specs: Vec<_> = nodes.iter().filter_map(|node| self.specs.get(&node).cloned()).collect();
        self.adopt(&specs, usize::MAX);
        let unstarted = self.worlds.values().filter(|world| !world.started);
        let missed: Vec<_> = unstarted.map(|world| (world.nodes.intersection(&nodes), world.spec.clone())).collect();
        missed.into_iter().for_each(|(nodes, spec)| self.route(&nodes, Down::Prepare(spec)));
    }

    fn below(&self, child: NodeId) -> Option<NodeSet> {
        Some(self.children.get(&child)?.nodes.difference(&NodeSet::one(child)))
    }

    pub(super) fn unroute(&mut self, child: NodeId, nodes: &NodeSet) {
        self.children.entry(child).and_modify(|child| child.nodes = child.nodes.difference(nodes));
    }

    pub(super) fn remove(&mut self, id: NodeId) {
        if let Some(child) = self.children.remove(&id) {
            self.actions.push_back(Action::Close(id));
            self.excuse(&child.nodes);
        }
    }
}
