//! What ranks get of this node's hardware: their bindings.

use std::ffi::c_int;
use std::os::fd::AsFd;

use nix::unistd::write;
use rankrun_protocol::Problem;
use rankrun_protocol::binding::IdSet;
use rankrun_protocol::report::Obstacle;
use rankrun_protocol::spec::{NodeSpec, Segment, Settings, WorldSpec};

use crate::bind::{self, Binding, MemoryPolicy};

/// A binding in the terms of the system calls.
#[derive(Default)]
pub struct Confinement {
    pub cpus: Option<Vec<usize>>,
    pub memory: Option<(c_int, Vec<usize>)>,
}

impl Confinement {
    pub fn of(binding: &Binding) -> Self {
        if binding.pretend {
            return Self::default();
        }
        let numbers = |set: &IdSet| set.iter().map(|id| id.0 as usize).collect();
        let memory = binding.memory.as_ref().map(|policy| match policy {
            MemoryPolicy::Local => (libc::MPOL_LOCAL, Vec::new()),
            MemoryPolicy::Bind(nodes) => (libc::MPOL_BIND, numbers(nodes)),
            MemoryPolicy::Interleave(nodes) => (libc::MPOL_INTERLEAVE, numbers(nodes)),
        });
        Self { cpus: binding.cpus.as_ref().map(numbers), memory }
    }
}

/// Writes the line of `-report-bindings` to a rank's new, empty stdout.
pub fn report(binding: &Binding, stdout: impl AsFd) {
    /// Less than any pipe or terminal holds, since we are its only reader and must not block.
    const ROOM: usize = 4096;
    if let Some(line) = &binding.hydra_report {
        let digits = &line.as_bytes()[..line.len().min(ROOM) - 1];
        let _ = write(stdout, &[digits, b"\n"].concat());
    }
}

/// By local rank, for ranks that have this segment's variables.
pub fn bindings(
    settings: &Settings,
    node: &NodeSpec,
    world: &WorldSpec,
    segment: &Segment,
) -> Result<Vec<Binding>, Obstacle> {
    let count = world.placement.ranks_on(node.id).len();
    let request = bind::for_world(&settings.binding, node.binding.as_deref(), world.parent.is_some());
    bind::assign(&request, &segment.env, count).map_err(|error| {
        Obstacle::Other(Problem::new(error.to_string(), "On that host, --dry-run shows what a binding comes to."))
    })
}
