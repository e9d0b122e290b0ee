//! The shape of the tree below a relay: taking children on, and what follows when one fails or falls silent.

use std::time::Duration;

use rankrun_pmi::{NodeId, NodeSet};
use rankrun_protocol::Problem;
use rankrun_protocol::message::{Down, Up};
use rankrun_protocol::report::Loss;
use rankrun_protocol::spec::NodeSpec;

use super::silence::Response;
use super::{Action, Relay};

pub(super) struct Child {
    /// The child itself, and all nodes that are reached through it.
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

    /// How long `child` has been silent, told at every tick of [`LinkTimeout::period`](super::LinkTimeout::period).
    pub fn handle_silence(&mut self, node: NodeId, silence: Duration) {
        let Some(child) = self.children.get_mut(&node) else { return };
        match self.link_timeout.judge(silence) {
            Response::GiveUp => self.handle_lost(node, Loss::Silent(silence)),
            Response::Warn if !std::mem::replace(&mut child.warned, true) => self.up(Up::Silent { node, silence }),
            Response::Fine if !self.ending && std::mem::take(&mut child.warned) => self.up(Up::Heard { node }),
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
        // A node on the launcher's machine must be the launcher's own child, unless all nodes are on that machine.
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
            let mut send = |message| self.actions.push_back(Action::Send { children: vec![id], message });
            send(Down::Setup { node, settings: self.settings.clone() });
            // A node that joins while timeouts are paused has missed that message, and would give up on its parent.
            if self.link_timeout.is_paused() {
                send(Down::PauseTimeouts(true));
            }
            if self.suspended {
                send(Down::Suspend(true));
            }
            if !stretch.is_empty() {
                send(Down::Adopt(stretch));
            }
        }
    }

    /// A proxy passes nodes that it could not reach up to the launcher, which then connects to them itself.
    pub(super) fn hand_back(&mut self, nodes: NodeSet) {
        if self.me.is_some() || self.ending {
            self.up(Up::HandBack(nodes.clone()));
            return self.stop_waiting_for(&nodes);
        }
        // The launcher takes them all as its own children. The likely cause is an SSH key that only the launcher
        // has, and that would stop every other proxy too.
        let specs: Vec<_> = nodes.iter().filter_map(|node| self.specs.get(&node).cloned()).collect();
        self.adopt(&specs, usize::MAX);
        let unstarted = self.worlds.values().filter(|world| !world.started);
        let missed: Vec<_> = unstarted.map(|world| (world.nodes.intersection(&nodes), world.spec.clone())).collect();
        for (nodes, spec) in missed {
            self.route(&nodes, Down::Prepare(spec));
        }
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
            self.stop_waiting_for(&child.nodes);
        }
    }
}
