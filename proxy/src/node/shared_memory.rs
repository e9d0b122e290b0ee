//! MPICH 5 leaves a megabyte of shared memory behind for each rank that is killed.

use std::path::Path;

use rankrun_pmi::{NodeId, RankSet, WorldId};

use super::Node;
use crate::scratch::SHARED_MEMORY;
use crate::spec::WorldSpec;

impl Node {
    /// Has the world's file go with our own folder, however the job ends.
    pub(super) fn adopt_shared_memory(&self, world: WorldId) {
        if let Some(name) = self.worlds.get(&world).and_then(|world| file_name(&world.spec, self.spec.id)) {
            // Then the file stays, as under any other launcher.
            let _ = self.scratch.adopt(&Path::new(SHARED_MEMORY).join(name));
        }
    }
}

/// The FNV-1a hash of the world's name, and the node's number in the process mapping.
fn file_name(world: &WorldSpec, node: NodeId) -> Option<String> {
    let hash =
        world.name.bytes().fold(0x811c_9dc5_u32, |hash, byte| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193));
    let earlier_ranks = RankSet::from_range(0..world.placement.ranks_on(node).first()?.0);
    Some(format!("mpich_shm_{hash:x}_{}", world.placement.nodes_of(&earlier_ranks).len()))
}
