//! The MPI functions whose calls are observed. A large-count function such as `MPI_Send_c` has its namesake's row.

/// The most arguments that an MPI function has.
pub const MAX_ARITY: usize = 13;

/// Each entry gives a function and its number of arguments, and then the same for its other forms.
macro_rules! calls {
    ($($family:ident { $($name:ident $arity:literal $(, $form:ident $other:ident $other_arity:literal)*;)* })*) => {
        #[allow(non_camel_case_types)]
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[repr(u16)]
        pub enum Call { $($($name, $($other,)*)*)* }

        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Family { $($family),* }

        impl Call {
            pub const ALL: &[Self] = &[$($(Self::$name, $(Self::$other,)*)*)*];
        }

        static NAMES: [&str; Call::ALL.len()] =
            [$($(concat!("MPI_", stringify!($name)), $(concat!("MPI_", stringify!($other)),)*)*)*];

        static ROWS: [Row; Call::ALL.len()] = [$($(
            Row { arity: $arity, family: Family::$family, form: Form::Blocking, blocking: Call::$name },
            $(Row { arity: $other_arity, family: Family::$family, form: Form::$form, blocking: Call::$name },)*
        )*)*];
    };
}

calls! {
    Send {
        Send 6, NonBlocking Isend 7, Persistent Send_init 7;
        Bsend 6, NonBlocking Ibsend 7, Persistent Bsend_init 7;
        Rsend 6, NonBlocking Irsend 7, Persistent Rsend_init 7;
        Ssend 6, NonBlocking Issend 7, Persistent Ssend_init 7;
    }
    Receive {
        Recv 7, NonBlocking Irecv 7, Persistent Recv_init 7;
        Mrecv 5, NonBlocking Imrecv 5;
    }
    SendReceive {
        Sendrecv 12, NonBlocking Isendrecv 12;
        Sendrecv_replace 9, NonBlocking Isendrecv_replace 9;
    }
    Probe {
        Probe 4; Iprobe 5; Mprobe 5; Improbe 6;
    }
    Partitioned {
        Psend_init 9; Precv_init 9; Pready 2; Pready_list 3; Pready_range 3; Parrived 3;
    }
    Start {
        Start 1; Startall 2; Grequest_start 5;
    }
    Completion {
        Wait 2; Waitall 3; Waitany 4; Waitsome 5; Test 3; Testall 4; Testany 5; Testsome 5; Request_get_status 3;
        Request_get_status_all 4; Request_get_status_any 5; Request_get_status_some 5; Request_free 1; Cancel 1;
    }
    Collective {
        Barrier 1, NonBlocking Ibarrier 2, Persistent Barrier_init 3;
        Bcast 5, NonBlocking Ibcast 6, Persistent Bcast_init 7;
        Gather 8, NonBlocking Igather 9, Persistent Gather_init 10;
        Gatherv 9, NonBlocking Igatherv 10, Persistent Gatherv_init 11;
        Scatter 8, NonBlocking Iscatter 9, Persistent Scatter_init 10;
        Scatterv 9, NonBlocking Iscatterv 10, Persistent Scatterv_init 11;
        Allgather 7, NonBlocking Iallgather 8, Persistent Allgather_init 9;
        Allgatherv 8, NonBlocking Iallgatherv 9, Persistent Allgatherv_init 10;
        Alltoall 7, NonBlocking Ialltoall 8, Persistent Alltoall_init 9;
        Alltoallv 9, NonBlocking Ialltoallv 10, Persistent Alltoallv_init 11;
        Alltoallw 9, NonBlocking Ialltoallw 10, Persistent Alltoallw_init 11;
        Reduce 7, NonBlocking Ireduce 8, Persistent Reduce_init 9;
        Allreduce 6, NonBlocking Iallreduce 7, Persistent Allreduce_init 8;
        Reduce_scatter 6, NonBlocking Ireduce_scatter 7, Persistent Reduce_scatter_init 8;
        Reduce_scatter_block 6, NonBlocking Ireduce_scatter_block 7, Persistent Reduce_scatter_block_init 8;
        Scan 6, NonBlocking Iscan 7, Persistent Scan_init 8;
        Exscan 6, NonBlocking Iexscan 7, Persistent Exscan_init 8;
    }
    Neighborhood {
        Neighbor_allgather 7, NonBlocking Ineighbor_allgather 8, Persistent Neighbor_allgather_init 9;
        Neighbor_allgatherv 8, NonBlocking Ineighbor_allgatherv 9, Persistent Neighbor_allgatherv_init 10;
        Neighbor_alltoall 7, NonBlocking Ineighbor_alltoall 8, Persistent Neighbor_alltoall_init 9;
        Neighbor_alltoallv 9, NonBlocking Ineighbor_alltoallv 10, Persistent Neighbor_alltoallv_init 11;
        Neighbor_alltoallw 9, NonBlocking Ineighbor_alltoallw 10, Persistent Neighbor_alltoallw_init 11;
    }
    Communicator {
        Comm_dup 2, NonBlocking Comm_idup 3;
        Comm_dup_with_info 3, NonBlocking Comm_idup_with_info 4;
        Comm_create 3; Comm_create_group 4; Comm_create_from_group 5; Comm_split 4; Comm_split_type 5; Comm_free 1;
        Comm_set_name 2; Comm_set_info 2; Comm_set_errhandler 2; Intercomm_create 6; Intercomm_create_from_groups 8;
        Intercomm_merge 3; Cart_create 6; Cart_sub 3; Graph_create 6; Dist_graph_create 9;
        Dist_graph_create_adjacent 10;
    }
    Group {
        Comm_group 2; Comm_remote_group 2; Win_get_group 2; File_get_group 2; Group_from_session_pset 3; Group_incl 4;
        Group_excl 4; Group_range_incl 4; Group_range_excl 4; Group_union 3; Group_intersection 3; Group_difference 3;
        Group_free 1;
    }
    Datatype {
        Type_contiguous 3; Type_vector 5; Type_create_hvector 5; Type_hvector 5; Type_indexed 5;
        Type_create_hindexed 5; Type_hindexed 5; Type_create_indexed_block 5; Type_create_hindexed_block 5;
        Type_create_struct 5; Type_struct 5; Type_create_subarray 7; Type_create_darray 10; Type_create_resized 4;
        Type_dup 2; Type_commit 1; Type_free 1;
    }
    Operation {
        Op_create 3; Op_free 1;
    }
    Window {
        Win_create 6; Win_create_dynamic 3; Win_allocate 6; Win_allocate_shared 6; Win_attach 3; Win_detach 2;
        Win_free 1;
    }
    OneSided {
        Put 8, NonBlocking Rput 9;
        Get 8, NonBlocking Rget 9;
        Accumulate 9, NonBlocking Raccumulate 10;
        Get_accumulate 12, NonBlocking Rget_accumulate 13;
        Fetch_and_op 7; Compare_and_swap 7;
    }
    Epoch {
        Win_fence 2; Win_post 3; Win_start 3; Win_complete 1; Win_wait 1; Win_test 2; Win_lock 4; Win_unlock 2;
        Win_lock_all 2; Win_unlock_all 1; Win_flush 2; Win_flush_all 1; Win_flush_local 2; Win_flush_local_all 1;
        Win_sync 1;
    }
    File {
        File_open 5; File_close 1; File_delete 2; File_set_view 6; File_set_size 2; File_set_info 2;
        File_set_atomicity 2; File_preallocate 2; File_sync 1; File_seek_shared 3;
        File_read 5, NonBlocking File_iread 5;
        File_read_at 6, NonBlocking File_iread_at 6;
        File_read_all 5, NonBlocking File_iread_all 5;
        File_read_at_all 6, NonBlocking File_iread_at_all 6;
        File_read_shared 5, NonBlocking File_iread_shared 5;
        File_read_ordered 5; File_read_all_begin 4; File_read_all_end 3; File_read_at_all_begin 5;
        File_read_at_all_end 3; File_read_ordered_begin 4; File_read_ordered_end 3;
        File_write 5, NonBlocking File_iwrite 5;
        File_write_at 6, NonBlocking File_iwrite_at 6;
        File_write_all 5, NonBlocking File_iwrite_all 5;
        File_write_at_all 6, NonBlocking File_iwrite_at_all 6;
        File_write_shared 5, NonBlocking File_iwrite_shared 5;
        File_write_ordered 5; File_write_all_begin 4; File_write_all_end 3; File_write_at_all_begin 5;
        File_write_at_all_end 3; File_write_ordered_begin 4; File_write_ordered_end 3;
    }
    Dynamic {
        Comm_spawn 8; Comm_spawn_multiple 9; Comm_get_parent 1; Comm_accept 5; Comm_connect 5; Comm_join 2;
        Comm_disconnect 1;
    }
    Other {
        Comm_rank 2; Comm_size 2; Buffer_attach 2; Buffer_detach 2; Session_init 3; Session_finalize 1; Finalize 0;
        Abort 2; Comm_set_attr 3; Attr_put 3;
    }
}

/// The last argument of a non-blocking or persistent form is the request that it makes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    /// Also every function that has no other form.
    Blocking,
    NonBlocking,
    Persistent,
}

struct Row {
    arity: u8,
    family: Family,
    form: Form,
    blocking: Call,
}

impl Call {
    /// The reverse of `call as u16`.
    pub fn from_index(index: u16) -> Option<Self> {
        Self::ALL.get(usize::from(index)).copied()
    }

    /// As in C, such as `MPI_Send`.
    pub fn name(self) -> &'static str {
        NAMES[self as usize]
    }

    pub fn arity(self) -> usize {
        ROWS[self as usize].arity.into()
    }

    pub fn family(self) -> Family {
        ROWS[self as usize].family
    }

    pub fn form(self) -> Form {
        ROWS[self as usize].form
    }

    /// Whether it returns at once, and is what a rank repeats while it waits.
    pub fn is_poll(self) -> bool {
        use Call::*;
        let tests = matches!(self, Test | Testall | Testany | Testsome | Request_get_status | Win_test | Parrived);
        tests || matches!(self, Iprobe | Improbe)
    }

    /// The function that this is a form of, such as `Send` for `Isend` and `Send_init`.
    pub fn blocking(self) -> Self {
        ROWS[self as usize].blocking
    }
}
