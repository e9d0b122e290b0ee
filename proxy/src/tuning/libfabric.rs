//! Sparing MPICH's libfabric its `verbs` provider, where no host of the job has an RDMA adapter.
//!
//! That provider reads all of the kernel's symbols before it looks for a device, and then offers nothing.

use std::path::Path;

use rankrun_protocol::Pid;

use crate::inrank::LinkMap;
use crate::sys::proc;

pub const LIBRARY: &str = "libfabric.so";

/// The variable to supply to the process, unless it has no libfabric, or user or site have chosen providers.
pub fn exclusion(pid: Pid, link_map: &mut LinkMap) -> Option<(&'static str, String)> {
    let library = link_map.path_of(LIBRARY)?;
    let is_chosen = link_map.environment()?.keys().any(|name| name == "FI_PROVIDER" || name.starts_with("FI_VERBS"));
    (!is_chosen && !has_parameter_file(pid, &library)).then(|| ("FI_PROVIDER", "^verbs".into()))
}

/// Whether the site has a file of parameters for the libfabric that process `pid` has loaded from `library`.
pub fn has_parameter_file(pid: Pid, library: &Path) -> bool {
    let files = [library.with_file_name("../etc/libfabric.conf"), "/etc/libfabric.conf".into()];
    files.iter().any(|file| proc::in_root(pid, file).is_none_or(|file| file.exists()))
}
