//! Sorts MPI calls by what a rank that stays in one is waiting for.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Family {
    /// A barrier, or a collective that moves data.
    Collective,
    /// A collective between the neighbours in a topology.
    Neighbourhood,
    /// A collective that makes, changes or frees a communicator.
    Communicator,
    /// A collective on a window of one-sided communication.
    Window,
    /// A collective on a file.
    File,
    Spawn,
    Init,
    Finalize,
    /// A blocking receive, or a probe.
    Receive,
    Send,
    /// `MPI_Sendrecv` and its kin.
    Exchange,
    /// A wait or a test for a request.
    Request,
    /// A wait for buffered sends to leave their buffer.
    Buffer,
    /// A wait for a window's targets to call `MPI_Win_post`.
    WindowAccess,
    /// A wait for a window's origins to call `MPI_Win_complete`.
    WindowExposure,
    /// A one-sided transfer, or the taking, flushing or releasing of a lock.
    OneSided,
    /// One side of a connection through a port.
    Connect,
    /// A file operation that no other rank takes part in.
    FileSystem,
    /// Work within the rank's own memory.
    Local,
    /// A call that is not known here, or whose name the stack does not show.
    Other,
}

/// The names lack `MPI_`, and a `*` stands for any text. The first family that lists a name has it.
const FAMILIES: &[(Family, &str)] = &[
    (
        Family::Local,
        "Reduce_local Type_* Group_* Info_* Op_* Pack* Unpack* Alloc_mem Free_mem Dims_create Get_count Get_elements* \
         Get_address Cart_coords Cart_rank Cart_shift Comm_create_keyval Comm_create_errhandler Win_create_keyval \
         Win_create_errhandler File_create_errhandler",
    ),
    (Family::Collective, "Barrier* Bcast* Gather* Scatter* Allgather* Alltoall* Reduce* Allreduce* Scan* Exscan*"),
    (Family::Neighbourhood, "Neighbor_*"),
    (
        Family::Communicator,
        "Comm_create* Comm_dup* Comm_split* Comm_free Comm_set_info Comm_disconnect Intercomm_* Cart_create Cart_sub \
         Graph_create Dist_graph_create*",
    ),
    (Family::Window, "Win_create* Win_allocate* Win_fence Win_free Win_set_info"),
    (
        Family::File,
        "File_open File_close File_set_size File_preallocate File_set_info File_set_view File_set_atomicity File_sync \
         File_seek_shared File_*_all File_*_ordered File_*_begin File_*_end",
    ),
    (Family::FileSystem, "File_*"),
    (Family::Spawn, "Comm_spawn*"),
    (Family::Init, "Init Init_thread Session_init"),
    (Family::Finalize, "Finalize Session_finalize"),
    (Family::Receive, "Recv Mrecv Probe Mprobe Iprobe Improbe"),
    (Family::Send, "Send Ssend Rsend"),
    (Family::Exchange, "Sendrecv*"),
    (Family::Request, "Wait* Test* Request_get_status* Parrived"),
    (Family::Buffer, "Bsend Buffer_detach Buffer_flush *_detach_buffer *_flush_buffer"),
    (Family::WindowAccess, "Win_start Win_complete"),
    (Family::WindowExposure, "Win_wait Win_test"),
    (
        Family::OneSided,
        "Win_lock* Win_unlock* Win_flush* Win_sync Put Get Accumulate Get_accumulate Rput Rget Raccumulate \
         Rget_accumulate Fetch_and_op Compare_and_swap",
    ),
    (Family::Connect, "Comm_accept Comm_connect Comm_join Lookup_name"),
];

impl Family {
    /// `call` is spelled as in the standard, such as `MPI_Recv`.
    pub fn of(call: &str) -> Self {
        let name = call.strip_prefix("MPI_").unwrap_or_default();
        // This suffix marks the form that takes large counts.
        let name = name.strip_suffix("_c").unwrap_or(name);
        let matches = |pattern: &str| match pattern.split_once('*') {
            Some((start, end)) => name.strip_prefix(start).is_some_and(|rest| rest.ends_with(end)),
            None => name == pattern,
        };
        FAMILIES.iter().find(|(_, names)| names.split_whitespace().any(matches)).map_or(Self::Other, |row| row.0)
    }

    /// Whether every rank of a communicator, window or file must make the call.
    pub fn is_collective(self) -> bool {
        use Family::*;
        matches!(self, Collective | Neighbourhood | Communicator | Window | File | Spawn | Init)
    }

    /// Whether the call returns whatever the other ranks do.
    pub fn is_independent(self) -> bool {
        matches!(self, Self::FileSystem | Self::Local)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn calls_with_similar_names_are_told_apart() {
        for (call, family) in [
            ("MPI_Reduce_scatter_block_c", Family::Collective),
            ("MPI_Reduce_local", Family::Local),
            ("MPI_Comm_create_group", Family::Communicator),
            ("MPI_Comm_create_keyval", Family::Local),
            ("MPI_File_set_size", Family::File),
            ("MPI_File_write_at_all_c", Family::File),
            ("MPI_File_read_ordered_end", Family::File),
            ("MPI_File_write_at", Family::FileSystem),
            ("MPI_Win_lock_all", Family::OneSided),
            ("MPI_Win_wait", Family::WindowExposure),
            ("MPI_Waitany", Family::Request),
            ("MPI_Sendrecv_replace", Family::Exchange),
            ("MPI_Send_c", Family::Send),
            ("MPI_Get", Family::OneSided),
            ("MPI_Get_count", Family::Local),
            ("MPI_Comm_detach_buffer", Family::Buffer),
            ("MPI_Isend", Family::Other),
            ("sleep", Family::Other),
        ] {
            assert_eq!(Family::of(call), family, "{call}");
        }
    }
}
