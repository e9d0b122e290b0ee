//! The launcher's part in the ranks' wire-up: it describes worlds to PMIx servers, and ends a job whose ranks load
//! MPI libraries that cannot talk to each other.

use std::sync::Arc;

use rankrun_pmi::{NodeSet, WorldId};
use rankrun_protocol::message::Down;
use rankrun_protocol::pmix::Outline;
use rankrun_protocol::report::{FirstCall, Wire};

use super::Job;
use super::event::Cause;

/// What is known of one world's wire-up.
#[derive(Default)]
pub struct Wiring {
    /// Its nodes have been sent its outline.
    is_outlined: bool,
    first_call: Option<FirstCall>,
}

impl Job {
    /// All of the world's nodes are answered when the first of them asks.
    pub(super) fn handle_wants_outline(&mut self, id: WorldId) {
        if self.worlds.get(&id).is_some_and(|world| !world.wiring.is_outlined) {
            self.send_outlines(&[id]);
        }
    }

    /// Tells the nodes of all these worlds about each of them.
    pub(super) fn send_outlines(&mut self, worlds: &[WorldId]) {
        let mut nodes = NodeSet::new();
        for id in worlds {
            nodes.merge(&self.layout.worlds[id.0 as usize].placement.nodes());
        }
        for id in worlds {
            let (Some(spec), Some(world)) = (self.layout.world(*id), self.worlds.get_mut(id)) else { continue };
            world.wiring.is_outlined = true;
            let world = Arc::new(Outline::new(spec, world.asker, |node| self.layout.host(node).into()));
            self.send(Down::Outline { nodes: nodes.clone(), world });
        }
    }

    /// Ranks that begin with different protocols would wait for each other for ever, and so would a parent and its
    /// children.
    pub(super) fn handle_first_call(&mut self, call: FirstCall) {
        let id = call.process.world;
        let Some(world) = self.worlds.get_mut(&id) else { return };
        let sibling = world.wiring.first_call.get_or_insert_with(|| call.clone()).clone();
        let other = self.call_of_parent(id).unwrap_or(sibling);
        if other.wire != call.wire {
            let mut calls = [other, call];
            calls.sort_by_key(|call| call.process);
            self.fail(Cause::MixedLibraries(calls));
        }
    }

    fn call_of_parent(&self, id: WorldId) -> Option<FirstCall> {
        let process = self.worlds.get(&id)?.asker?;
        let wire = if self.layout.world(id)?.is_spawned_through_pmix() { Wire::Pmix } else { Wire::Pmi };
        let known = self.worlds.get(&process.world).and_then(|world| world.wiring.first_call.clone());
        Some(known.filter(|call| call.wire == wire).unwrap_or(FirstCall { process, wire, library: None }))
    }
}
