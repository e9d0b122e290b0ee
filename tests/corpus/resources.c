/* Buffers that are touched while in use, requests and handles that are forgotten, and arguments that are wrong alone. */
#include "case.h"

static void change_while_sending(int bad, int count, int index) {
    MPI_Request request;
    MPI_Isend(out, count, MPI_INT, right, 0, WORLD, &request);
    out[bad ? index : count]++;
    MPI_Recv(in, count, MPI_INT, left, 0, WORLD, IGNORE);
    MPI_Wait(&request, IGNORE);
}

CASE(small_send_buffer_changed, buffers) { change_while_sending(bad, 4, 2); }

CASE(large_send_buffer_changed, buffers) { change_while_sending(bad, LARGE / 2, 54321); }

CASE(one_variable_for_all_sends, buffers) {
    MPI_Request requests[RANKS - 1];
    for (int to = 1; rank == 0 && to < RANKS; to++) {
        int *value = out + (bad ? 0 : to);
        *value = 100 + to;
        MPI_Isend(value, 1, MPI_INT, to, 0, WORLD, &requests[to - 1]);
    }
    if (rank == 0) MPI_Waitall(RANKS - 1, requests, MPI_STATUSES_IGNORE);
    else MPI_Recv(in, 1, MPI_INT, 0, 0, WORLD, IGNORE);
}

CASE(column_changed_while_sent, buffers) {
    MPI_Request request;
    MPI_Datatype column;
    MPI_Type_vector(4, 1, 4, MPI_INT, &column);
    MPI_Type_commit(&column);
    MPI_Isend(out, 1, column, right, 0, WORLD, &request);
    out[bad ? 8 : 9]++;
    MPI_Recv(in, 4, MPI_INT, left, 0, WORLD, IGNORE);
    MPI_Wait(&request, IGNORE);
    MPI_Type_free(&column);
}

CASE(persistent_buffer_filled_late, buffers) {
    MPI_Request request;
    MPI_Send_init(out, 1, MPI_INT, right, 0, WORLD, &request);
    for (int round = 0; round < 3; round++) {
        if (!bad) out[0]++;
        MPI_Start(&request);
        if (bad) out[0]++;
        MPI_Recv(in, 1, MPI_INT, left, 0, WORLD, IGNORE);
        MPI_Wait(&request, IGNORE);
    }
    MPI_Request_free(&request);
}

CASE(iallreduce_input_changed, buffers) {
    MPI_Request request;
    MPI_Iallreduce(out, in, 2, MPI_INT, MPI_SUM, WORLD, &request);
    out[bad ? 1 : 2]++;
    MPI_Wait(&request, IGNORE);
}

static void receive_twice(int count, MPI_Datatype type, int second_offset) {
    MPI_Request requests[2];
    MPI_Irecv(in, count, type, left, 0, WORLD, &requests[0]);
    MPI_Irecv(in + second_offset, count, type, right, 1, WORLD, &requests[1]);
    MPI_Send(out, 4, MPI_INT, right, 0, WORLD);
    MPI_Send(out, 4, MPI_INT, left, 1, WORLD);
    MPI_Waitall(2, requests, MPI_STATUSES_IGNORE);
}

CASE(same_receive_buffer_twice, buffers) { receive_twice(4, MPI_INT, bad ? 0 : 100); }

CASE(receive_buffers_share_one_element, buffers) { receive_twice(4, MPI_INT, bad ? 3 : 4); }

CASE(columns_overlap, buffers) {
    MPI_Datatype column;
    MPI_Type_vector(4, 1, 4, MPI_INT, &column);
    receive_twice(1, column = committed(column), bad ? 4 : 1);
    MPI_Type_free(&column);
}

CASE(receive_into_pending_send, buffers) {
    MPI_Request request;
    MPI_Isend(out, 4, MPI_INT, right, 0, WORLD, &request);
    MPI_Recv(bad ? out : in, 4, MPI_INT, left, 0, WORLD, IGNORE);
    MPI_Wait(&request, IGNORE);
}

CASE(sendrecv_buffers_overlap, buffers) {
    MPI_Sendrecv(out, 4, MPI_INT, right, 0, out + (bad ? 2 : 4), 4, MPI_INT, left, 0, WORLD, IGNORE);
}

CASE(receive_buffer_read_early, access) {
    MPI_Request request;
    MPI_Irecv(in, 1, MPI_INT, left, 0, WORLD, &request);
    out[1] = in[bad ? 0 : 1];
    MPI_Send(out, 1, MPI_INT, right, 0, WORLD);
    MPI_Wait(&request, IGNORE);
}

CASE(receive_buffer_written_early, access) {
    MPI_Request request;
    MPI_Irecv(in, 1, MPI_INT, left, 0, WORLD, &request);
    in[bad ? 0 : 1] = 5;
    MPI_Send(out, 1, MPI_INT, right, 0, WORLD);
    MPI_Wait(&request, IGNORE);
}

CASE(variable_of_other_type, variables) {
    static double values[4];
    MPI_Bcast(values, 4, bad ? MPI_FLOAT : MPI_DOUBLE, 0, WORLD);
}

CASE(int_variable_summed_as_float, variables) { MPI_Allreduce(out, in, 1, bad ? MPI_FLOAT : MPI_INT, MPI_SUM, WORLD); }

CASE(count_exceeds_array, variables) {
    static struct {
        int values[4], others[4];
    } data;
    MPI_Bcast(data.values, bad ? 6 : 4, MPI_INT, 0, WORLD);
}

CASE(isend_never_waited_for, leak) {
    MPI_Request request;
    MPI_Isend(out, 1, MPI_INT, right, 0, WORLD, &request);
    MPI_Recv(in, 1, MPI_INT, left, 0, WORLD, IGNORE);
    if (!bad) MPI_Wait(&request, IGNORE);
}

CASE(irecv_never_waited_for, leak) {
    MPI_Request request;
    MPI_Irecv(in, 1, MPI_INT, left, 0, WORLD, &request);
    MPI_Send(out, 1, MPI_INT, right, 0, WORLD);
    MPI_Barrier(WORLD);
    if (!bad) MPI_Wait(&request, IGNORE);
}

CASE(request_overwritten, leak) {
    MPI_Request requests[3];
    for (int i = 0; i < 3; i++) MPI_Isend(out, 1, MPI_INT, right, 0, WORLD, &requests[bad ? 0 : i]);
    for (int i = 0; i < 3; i++) MPI_Recv(in, 1, MPI_INT, left, 0, WORLD, IGNORE);
    MPI_Waitall(bad ? 1 : 3, requests, MPI_STATUSES_IGNORE);
}

CASE(spare_receive_not_cancelled, leak) {
    MPI_Request request;
    MPI_Irecv(in, 1, MPI_INT, MPI_ANY_SOURCE, 77, WORLD, &request);
    if (!bad) MPI_Cancel(&request), MPI_Wait(&request, IGNORE);
}

CASE(persistent_request_not_freed, leak) {
    MPI_Request request;
    MPI_Recv_init(in, 1, MPI_INT, left, 0, WORLD, &request);
    if (!bad) MPI_Request_free(&request);
}

CASE(communicator_not_freed, leak) {
    MPI_Comm copy;
    for (int round = 0; round < 5; round++) {
        MPI_Comm_dup(WORLD, &copy);
        if (!bad || round == 4) MPI_Comm_free(&copy);
    }
}

CASE(group_not_freed, leak) {
    MPI_Group everyone, others;
    MPI_Comm_group(WORLD, &everyone);
    MPI_Group_excl(everyone, 1, &rank, &others);
    if (!bad) MPI_Group_free(&others);
    MPI_Group_free(&everyone);
}

CASE(type_not_freed, leak) {
    MPI_Datatype row;
    MPI_Type_contiguous(4, MPI_INT, &row);
    MPI_Type_commit(&row);
    if (!bad) MPI_Type_free(&row);
}

CASE(window_not_freed, leak) {
    MPI_Win window;
    MPI_Win_create(in, 64, 4, MPI_INFO_NULL, WORLD, &window);
    if (!bad) MPI_Win_free(&window);
}

static void keep(void *from, void *into, int *count, MPI_Datatype *type) {}

CASE(operation_not_freed, leak) {
    MPI_Op op;
    MPI_Op_create(keep, 1, &op);
    if (!bad) MPI_Op_free(&op);
}

CASE(rank_out_of_range, invalid) {
    MPI_Sendrecv(out, 1, MPI_INT, bad ? rank + 1 : right, 0, in, 1, MPI_INT, left, 0, WORLD, IGNORE);
}

CASE(negative_tag, invalid) { MPI_Sendrecv_replace(out, 1, MPI_INT, right, bad ? -5 : 5, left, 5, WORLD, IGNORE); }

CASE(negative_count, invalid) { MPI_Bcast(out, BAD_ON(1) ? -1 : 1, MPI_INT, 0, WORLD); }

CASE(root_out_of_range, invalid) { MPI_Reduce(out, in, 1, MPI_INT, MPI_SUM, RANKS - !bad, WORLD); }

CASE(null_buffer, invalid) { MPI_Sendrecv(BAD_ON(0) ? NULL : out, 1, MPI_INT, right, 0, in, 1, MPI_INT, left, 0, WORLD, IGNORE); }

CASE(null_communicator, invalid) {
    MPI_Comm comm;
    MPI_Comm_split(WORLD, rank == 0 ? MPI_UNDEFINED : 1, 0, &comm);
    if (rank != 0 || bad) MPI_Barrier(comm), MPI_Comm_free(&comm);
}

CASE(operation_unfit_for_type, invalid) { MPI_Allreduce(out, in, 1, MPI_DOUBLE, bad ? MPI_BXOR : MPI_MAX, WORLD); }

CASE(type_not_committed, invalid) {
    MPI_Datatype row;
    MPI_Type_contiguous(4, MPI_INT, &row);
    if (!bad) MPI_Type_commit(&row);
    MPI_Sendrecv(out, 1, row, right, 0, in, 4, MPI_INT, left, 0, WORLD, IGNORE);
    MPI_Type_free(&row);
}

CASE(type_used_after_free, invalid) {
    MPI_Datatype pair = pair_of(MPI_INT, MPI_INT);
    if (bad) MPI_Type_free(&pair);
    MPI_Bcast(out, 1, pair, 0, WORLD);
    MPI_Type_free(&pair);
}

CASE(grid_larger_than_world, invalid) {
    MPI_Comm grid;
    MPI_Cart_create(WORLD, 2, (int[]){2, 2 + bad}, (int[]){0, 0}, 0, &grid);
    MPI_Comm_free(&grid);
}

/* MPICH takes -1 for MPI_PROC_NULL, and Open MPI for MPI_ANY_SOURCE. */
CASE(edge_receives_from_minus_one, invalid) {
    if (rank + 1 < RANKS) MPI_Send(out, 1, MPI_INT, rank + 1, 0, WORLD);
    if (rank > 0 || bad) MPI_Recv(in, 1, MPI_INT, rank - 1, 0, WORLD, IGNORE);
}

CASE(no_finalize, invalid) {
    if (BAD_ON(2)) exit(0);
}
