//! The messages that a node's parts send towards the launcher.

use rankrun_pmi::{NodeId, NodeSet};
use rankrun_protocol::message::{Part, Up};
use rankrun_protocol::note::HostNote;
use tracing::debug;

/// Holds messages in the order in which they were sent, until the proxy's loop takes them.
pub struct Outbox {
    node: NodeId,
    messages: Vec<Up>,
}

impl Outbox {
    pub fn new(node: NodeId) -> Self {
        Self { node, messages: Vec::new() }
    }

    /// The node that the messages come from.
    pub fn node(&self) -> NodeId {
        self.node
    }

    pub fn push(&mut self, message: Up) {
        self.messages.push(message);
    }

    /// Sends this node's share of something that merges on its way up. Unless it is the `last`, more will follow.
    pub fn contribute(&mut self, part: Part, last: bool) {
        let nodes = if last { NodeSet::one(self.node) } else { NodeSet::new() };
        self.push(Up::Part { nodes, part });
    }

    /// Tells the user something while the job goes on.
    pub fn note(&mut self, note: HostNote) {
        debug!(?note);
        self.push(Up::Note { node: self.node, note });
    }

    pub fn len(&self) -> usize {
        self.messages.len()
    }

    pub fn is_empty(&self) -> bool {
        self.messages.is_empty()
    }

    pub fn take(&mut self) -> Vec<Up> {
        std::mem::take(&mut self.messages)
    }
}
