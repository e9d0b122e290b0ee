//! Finds the place in a stack where the program called MPI or another library. Frames are innermost first.

use super::{Frame, Part};
use crate::symbol;

/// The MPI call that a thread is in.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MpiEntry {
    /// The index of the call's own frame. The frames after it are its callers.
    pub depth: usize,
    /// The standard's name for it.
    pub call: String,
    /// The library has called the program back, as it does for a reduction's operation or an error handler.
    pub called_back: bool,
}

/// The outermost MPI call, which is the one that the program made. MPI libraries call their own functions too.
pub fn mpi_entry(frames: &[Frame]) -> Option<MpiEntry> {
    let call_of = |frame: &Frame| symbol::mpi_call(frame.function.as_deref()?, frame.part, frame.source.is_some());
    let (depth, call) = frames.iter().enumerate().rev().find_map(|(depth, frame)| Some((depth, call_of(frame)?)))?;
    // A library that MPI uses counts as the program's too, but seldom has source lines.
    let callers_module = frames.get(depth + 1).map(|caller| &caller.module);
    let is_users = |frame: &Frame| {
        frame.part == Part::Program && (frame.source.is_some() || Some(&frame.module) == callers_module)
    };
    // In a statically linked MPI, the library's own frames cannot be told from the program's.
    let called_back = frames[depth].part == Part::Mpi && frames[..depth].iter().any(is_users);
    Some(MpiEntry { depth, call, called_back })
}

/// Where a running thread has left the program's own code.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CallSite {
    /// The index of the frame that made the call, or the number of frames if there is none.
    pub depth: usize,
    /// What that frame called, if it called a library function with a known name.
    pub call: Option<String>,
    /// The call is one that may wait for other ranks.
    pub in_mpi: bool,
}

pub fn call_site(frames: &[Frame]) -> CallSite {
    // A rank that runs its own operation for a reduction is computing, and waits for nobody.
    let entry = mpi_entry(frames).filter(|entry| !(entry.called_back && symbol::is_reduction(&entry.call)));
    if let Some(MpiEntry { depth, call, .. }) = entry {
        return CallSite { depth: depth + 1, in_mpi: !symbol::is_local_call(&call), call: Some(call) };
    }
    let Some(depth) = frames.iter().position(|frame| frame.part == Part::Program) else {
        return CallSite { depth: frames.len(), call: None, in_mpi: false };
    };
    match frames[..depth].last() {
        Some(called) if called.part == Part::Mpi => CallSite { depth, call: None, in_mpi: true },
        called => CallSite { depth, call: called.and_then(|frame| frame.function.clone()), in_mpi: false },
    }
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;

    /// From `function@module` words, innermost first.
    pub fn frames(text: &str) -> Vec<Frame> {
        let frame = |word: &str| {
            let (function, module) = word.split_once('@').unwrap_or((word, "cg"));
            let (function, part) = (Some(function.into()), symbol::part_of(module));
            Frame { function, part, module: module.into(), ..Frame::default() }
        };
        text.split(' ').map(frame).collect()
    }

    #[test]
    fn the_call_site_is_where_the_program_made_its_call() {
        for (stack, depth, call, in_mpi) in [
            ("poll@libc.so.6 PMPI_Wait@libmpi.so PMPI_Bcast@libmpi.so solve main", 3, Some("MPI_Bcast"), true),
            ("MPIR_Wait PMPI_Recv main", 2, Some("MPI_Recv"), true),
            ("usleep@libc.so.6 ompi_mpi_finalize@libmpi.so Py_Exit@python3", 2, Some("MPI_Finalize"), true),
            ("progress@libmpi.so main", 1, None, true),
            ("PMPI_Wtime@libmpi.so main", 1, Some("MPI_Wtime"), false),
            ("combine PMPI_Reduce@libmpi.so main", 0, None, false),
            ("malloc PMPI_Recv@libmpi.so main", 2, Some("MPI_Recv"), true),
            ("nanosleep@libc.so.6 sleep@libc.so.6 main", 2, Some("sleep"), false),
            ("poll@libc.so.6 progress@libmpi.so", 2, None, false),
        ] {
            assert_eq!(call_site(&frames(stack)), CallSite { depth, call: call.map(String::from), in_mpi }, "{stack}");
        }
    }

    #[test]
    fn only_the_programs_own_code_counts_as_called_back() {
        let called_back = |stack| mpi_entry(&frames(stack)).unwrap().called_back;
        assert!(called_back("on_error PMPI_Send@libmpi.so main"));
        assert!(!called_back("hwloc_topology_load@libhwloc.so.15 PMPI_Init@libmpi.so main"));
        assert!(!called_back("MPIR_Localcopy PMPI_Allgather main"));
    }
}
