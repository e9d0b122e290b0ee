//! What an MPI library needs from its process manager to join the job: PMI or PMIx, and the node's topology.

pub mod pmix;
pub mod topology_file;
