//! Gathers what this host knows about a failed or stuck job besides its stacks. A healthy job never gets here.

use rankrun_pmi::{NodeId, Process};
use rankrun_protocol::evidence::{Evidence, HostState, Space};
use rankrun_protocol::report::Stream;
use rankrun_protocol::{Pid, printed};

use crate::ranks::memory;
use crate::sys::proc::{self, network};
use crate::sys::scratch::SHARED_MEMORY;

/// One of this node's ranks.
pub struct Subject<'a> {
    pub process: Process,
    /// The process that runs the program, unless it has ended.
    pub pid: Option<Pid>,
    /// The end of its output, oldest piece first.
    pub output: Vec<(Stream, &'a [u8])>,
}

/// What goes with a sample of the stacks of `ranks`.
pub fn gather<'a>(node: NodeId, ranks: impl Iterator<Item = Subject<'a>>) -> Evidence {
    let stalled = network::stalled_connections();
    let mut found = Evidence::default();
    for Subject { process, pid, output } in ranks {
        let (mut stderr, mut both) = (Vec::new(), Vec::new());
        for (stream, bytes) in output {
            both.extend_from_slice(bytes);
            if stream == Stream::Stderr {
                stderr.extend_from_slice(bytes);
            }
        }
        if let Some(exception) = printed::exception(&stderr) {
            found.exceptions.entry(exception).or_default().insert(process);
        }
        // UCX complains on stdout.
        let mut faults = Vec::from_iter(printed::connection_fault(&both));
        if let Some(pid) = pid.filter(|_| !stalled.is_empty()) {
            faults.extend(proc::descriptors(pid).filter_map(|link| stalled.get(&link)));
        }
        for fault in faults {
            found.connections.entry(fault).or_default().insert(process);
        }
    }
    // Merging keeps the evidence within its bounds.
    let mut evidence = Evidence { networks: [(node, network::describe())].into(), ..Evidence::default() };
    evidence.merge(found);
    evidence
}

/// What goes with the report of a rank's failure.
pub fn host_state() -> Box<HostState> {
    Box::new(HostState { shared_memory: shared_memory(), memory_limit: memory::limit(), network: network::describe() })
}

pub fn shared_memory() -> Option<Space> {
    let room = nix::sys::statvfs::statvfs(SHARED_MEMORY).ok()?;
    if room.blocks() == 0 {
        // A tmpfs without a limit reports a size of zero.
        return Some(Space { size: u64::MAX, free: u64::MAX });
    }
    Some(Space { size: room.blocks() * room.fragment_size(), free: room.blocks_available() * room.fragment_size() })
}
