//! The files that MPICH leaves in shared memory when its ranks are killed: a megabyte for each rank
//! from version 5 on, and before that one whose name it would have removed later in `MPI_Init`.

use std::path::Path;

use rankrun_pmi::{NodeId, RankSet, WorldId};
use rankrun_protocol::spec::WorldSpec;

use super::Node;
use crate::inspect::procfs::Mapping;
use crate::sys::scratch::SHARED_MEMORY;

impl Node {
    /// Has the world's file go with our own folder, however the job ends.
    pub(super) fn adopt_shared_memory(&self, world: WorldId) {
        if let Some(name) = self.ranks.world(world).and_then(|world| file_name(&world.spec, self.spec.id)) {
            // Then the file stays, as under any other launcher.
            let _ = self.scratch.adopt(&Path::new(SHARED_MEMORY).join(name));
        }
    }

    /// For before a signal. The name is random, but it stays only while its maker waits in a barrier.
    pub(super) fn adopt_half_made_shared_memory(&self) {
        let prefix = format!("{SHARED_MEMORY}/mpich_shar_tmp");
        for slot in self.pmi.server.waiting().filter_map(|(process, _)| self.ranks.find(process)) {
            let mappings = Mapping::all(self.pid_of(slot).as_raw()).unwrap_or_default();
            for mapping in mappings.iter().filter(|it| !it.deleted && it.path.to_string_lossy().starts_with(&prefix)) {
                let _ = self.scratch.adopt(&mapping.path);
            }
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
