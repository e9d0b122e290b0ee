//! The files that MPICH leaves in shared memory when its ranks are killed.

use std::path::{Path, PathBuf};

use rankrun_pmi::{NodeId, RankSet};
use rankrun_protocol::Pid;
use rankrun_protocol::spec::WorldSpec;

use crate::sys::proc::Mapping;
use crate::sys::scratch::SHARED_MEMORY;

/// From version 5 on, MPICH keeps one file on each node, of a megabyte for each rank. Its name holds the FNV-1a hash
/// of the world's name, and the node's number in the process mapping.
pub fn of_world(world: &WorldSpec, node: NodeId) -> PathBuf {
    let hash =
        world.name.bytes().fold(0x811c_9dc5_u32, |hash, byte| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193));
    let first_rank = world.placement.ranks_on(node).first().unwrap_or_default();
    let number = world.placement.nodes_of(&RankSet::from_range(0..first_rank.0)).len();
    Path::new(SHARED_MEMORY).join(format!("mpich_shm_{hash:x}_{number}"))
}

/// Earlier versions make files with random names in `MPI_Init`, and remove them after the next barrier.
pub fn being_set_up(pid: Pid) -> Vec<PathBuf> {
    let prefix = format!("{SHARED_MEMORY}/mpich_shar_tmp");
    let mappings = Mapping::all(pid).unwrap_or_default().into_iter();
    mappings.filter(|it| !it.deleted && it.path.to_string_lossy().starts_with(&prefix)).map(|it| it.path).collect()
}
