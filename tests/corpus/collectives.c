/* Collectives in the wrong order or with arguments that differ, and the groups of MPI_Comm_create. */
#include "case.h"

static const int ones[RANKS] = {1, 1, 1, 1}, places[RANKS] = {0, 4, 8, 12};

CASE(root_skips_gather, order) {
    if (!BAD_ON(0)) MPI_Gather(out, 1, MPI_INT, in, 1, MPI_INT, 0, WORLD);
}

CASE(leaf_skips_bcast, order) {
    if (!BAD_ON(3)) MPI_Bcast(out, 1, MPI_INT, 0, WORLD);
}

CASE(one_skips_barrier, order) {
    if (!BAD_ON(2)) MPI_Barrier(WORLD);
}

CASE(only_root_calls_bcast, order) {
    if (!bad || rank == 0) MPI_Bcast(out, 4, MPI_INT, 0, WORLD);
}

CASE(one_round_too_few, order) {
    for (int round = BAD_ON(1); round < 50; round++) MPI_Allreduce(out, in, 1, MPI_INT, MPI_SUM, WORLD);
}

CASE(skip_after_many_rounds, order) {
    for (int round = 0; round < 2000; round++)
        if (!BAD_ON(0) || round != 1999) MPI_Reduce(out, in, 1, MPI_INT, MPI_SUM, 0, WORLD);
}

CASE(bcast_and_reduce_swapped, order) {
    if (BAD_ON(3)) MPI_Reduce(out, in, 1, MPI_INT, MPI_SUM, 0, WORLD);
    MPI_Bcast(out, 1, MPI_INT, 0, WORLD);
    if (!BAD_ON(3)) MPI_Reduce(out, in, 1, MPI_INT, MPI_SUM, 0, WORLD);
}

CASE(barrier_and_alltoall_swapped, order) {
    if (bad && rank % 2) MPI_Barrier(WORLD);
    MPI_Alltoall(out, 1, MPI_INT, in, 1, MPI_INT, WORLD);
    if (!(bad && rank % 2)) MPI_Barrier(WORLD);
}

CASE(reduce_for_allreduce, order) {
    if (BAD_ON(1)) MPI_Reduce(out, in, 1, MPI_INT, MPI_SUM, 0, WORLD);
    else MPI_Allreduce(out, in, 1, MPI_INT, MPI_SUM, WORLD);
}

CASE(exscan_for_scan, order) {
    if (BAD_ON(3)) MPI_Exscan(out, in, 1, MPI_INT, MPI_SUM, WORLD);
    else MPI_Scan(out, in, 1, MPI_INT, MPI_SUM, WORLD);
}

CASE(gather_for_gatherv, order) {
    if (BAD_ON(2)) MPI_Gather(out, 1, MPI_INT, in, 1, MPI_INT, 0, WORLD);
    else MPI_Gatherv(out, 1, MPI_INT, in, ones, places, MPI_INT, 0, WORLD);
}

CASE(blocking_meets_nonblocking, order) {
    MPI_Request request = MPI_REQUEST_NULL;
    if (BAD_ON(0)) MPI_Bcast(out, 1, MPI_INT, 0, WORLD);
    else MPI_Ibcast(out, 1, MPI_INT, 0, WORLD, &request);
    MPI_Wait(&request, IGNORE);
}

CASE(nonblocking_pair_swapped, order) {
    MPI_Request requests[2];
    if (BAD_ON(1)) MPI_Ibarrier(WORLD, &requests[1]);
    MPI_Iallgather(out, 1, MPI_INT, in, 1, MPI_INT, WORLD, &requests[0]);
    if (!BAD_ON(1)) MPI_Ibarrier(WORLD, &requests[1]);
    MPI_Waitall(2, requests, MPI_STATUSES_IGNORE);
}

CASE(one_skips_split, order) {
    MPI_Comm comm = MPI_COMM_NULL;
    if (!BAD_ON(0)) MPI_Comm_split(WORLD, rank == 0 ? MPI_UNDEFINED : 1, 0, &comm);
    if (comm != MPI_COMM_NULL) MPI_Comm_free(&comm);
}

CASE(skip_in_one_half, order) {
    MPI_Comm comm = half();
    if (!BAD_ON(3)) MPI_Scatter(out, 1, MPI_INT, in, 1, MPI_INT, 0, comm);
    MPI_Comm_free(&comm);
}

CASE(skip_on_intercommunicator, order) {
    MPI_Comm inter = bridge();
    if (!BAD_ON(2)) MPI_Allreduce(out, in, 1, MPI_INT, MPI_MAX, inter);
    MPI_Comm_free(&inter);
}

CASE(collective_on_other_communicator, order) {
    MPI_Comm copy;
    MPI_Comm_dup(WORLD, &copy);
    MPI_Bcast(out, 1, MPI_INT, 0, BAD_ON(0) ? WORLD : copy);
    MPI_Comm_free(&copy);
}

CASE(two_communicators_crossed, order) {
    MPI_Comm copy;
    MPI_Comm_dup(WORLD, &copy);
    MPI_Barrier(BAD_ON(2) ? copy : WORLD);
    MPI_Barrier(BAD_ON(2) ? WORLD : copy);
    MPI_Comm_free(&copy);
}

CASE(one_skips_neighbor_exchange, order) {
    MPI_Comm ring;
    MPI_Cart_create(WORLD, 1, (int[]){RANKS}, (int[]){1}, 0, &ring);
    if (!BAD_ON(1)) MPI_Neighbor_allgather(out, 1, MPI_INT, in, 1, MPI_INT, ring);
    MPI_Comm_free(&ring);
}

CASE(one_skips_file_open, order) {
    MPI_File file;
    if (BAD_ON(1)) return;
    MPI_File_open(WORLD, "scratch", MPI_MODE_CREATE | MPI_MODE_WRONLY, MPI_INFO_NULL, &file);
    MPI_File_close(&file);
}

CASE(bcast_roots_differ, arguments) { MPI_Bcast(out, 1, MPI_INT, BAD_ON(3) ? 3 : 0, WORLD); }

CASE(everyone_is_root, arguments) { MPI_Bcast(out, 1, MPI_INT, bad ? rank : 2, WORLD); }

CASE(reduce_roots_differ, arguments) { MPI_Reduce(out, in, 1, MPI_INT, MPI_SUM, BAD_ON(0) ? 1 : 0, WORLD); }

CASE(igather_roots_differ, arguments) {
    MPI_Request request;
    MPI_Igather(out, 1, MPI_INT, in, 1, MPI_INT, BAD_ON(1) ? 2 : 0, WORLD, &request);
    MPI_Wait(&request, IGNORE);
}

CASE(intercommunicator_roots_differ, arguments) {
    MPI_Comm inter = bridge();
    int root = rank % 2 ? BAD_ON(1) : rank == 0 ? MPI_ROOT : MPI_PROC_NULL;
    MPI_Bcast(out, 1, MPI_INT, root, inter);
    MPI_Comm_free(&inter);
}

CASE(allreduce_operations_differ, arguments) { MPI_Allreduce(out, in, 2, MPI_INT, BAD_ON(2) ? MPI_MAX : MPI_SUM, WORLD); }

CASE(reduce_scatter_operations_differ, arguments) {
    MPI_Reduce_scatter(out, in, ones, MPI_INT, BAD_ON(1) ? MPI_BAND : MPI_BOR, WORLD);
}

static void keep(void *from, void *into, int *count, MPI_Datatype *type) {}

CASE(own_operation_meets_predefined, arguments) {
    MPI_Op op;
    MPI_Op_create(keep, 1, &op);
    MPI_Allreduce(out, in, 1, MPI_INT, BAD_ON(0) ? MPI_SUM : op, WORLD);
    MPI_Op_free(&op);
}

CASE(bcast_float_for_int, arguments) { MPI_Bcast(out, 4, BAD_ON(1) ? MPI_FLOAT : MPI_INT, 0, WORLD); }

CASE(bcast_count_too_large, arguments) { MPI_Bcast(out, BAD_ON(3) ? 8 : 4, MPI_INT, 0, WORLD); }

CASE(allreduce_long_for_double, arguments) { MPI_Allreduce(out, in, 1, BAD_ON(2) ? MPI_LONG : MPI_DOUBLE, MPI_SUM, WORLD); }

CASE(gather_total_as_receive_count, arguments) { MPI_Gather(out, 2, MPI_INT, in, bad ? 2 * RANKS : 2, MPI_INT, 0, WORLD); }

CASE(allgather_types_differ, arguments) { MPI_Allgather(out, 2, MPI_INT, in, bad ? 1 : 2, bad ? MPI_DOUBLE : MPI_INT, WORLD); }

CASE(scatter_struct_fields_swapped, arguments) {
    MPI_Datatype type = BAD_ON(2) ? pair_of(MPI_DOUBLE, MPI_INT) : pair_of(MPI_INT, MPI_DOUBLE);
    MPI_Scatter(out, 1, type, in, 1, type, 0, WORLD);
    MPI_Type_free(&type);
}

CASE(bcast_vector_of_other_type, arguments) {
    MPI_Datatype column;
    MPI_Type_vector(3, 1, 4, bad ? MPI_UNSIGNED : MPI_INT, &column);
    MPI_Type_commit(&column);
    MPI_Bcast(out, rank ? 3 : 1, rank ? MPI_INT : column, 0, WORLD);
    MPI_Type_free(&column);
}

CASE(gatherv_one_sends_less, arguments) {
    MPI_Gatherv(out, rank + !BAD_ON(2), MPI_INT, in, (int[]){1, 2, 3, 4}, places, MPI_INT, 0, WORLD);
}

CASE(scatterv_one_expects_more, arguments) { MPI_Scatterv(out, ones, places, MPI_INT, in, 1 + BAD_ON(3), MPI_INT, 1, WORLD); }

CASE(allgatherv_counts_differ, arguments) {
    MPI_Allgatherv(out, 1, MPI_INT, in, (int[]){1 + BAD_ON(3), 1, 1, 1}, places, MPI_INT, WORLD);
}

CASE(alltoallv_one_pair_differs, arguments) {
    MPI_Alltoallv(out, ones, places, MPI_INT, in, (int[]){1, 1, 1 + BAD_ON(0), 1}, places, MPI_INT, WORLD);
}

CASE(alltoallw_one_type_differs, arguments) {
    MPI_Datatype sent[] = {MPI_INT, MPI_INT, MPI_INT, MPI_INT}, got[] = {BAD_ON(1) ? MPI_FLOAT : MPI_INT, MPI_INT, MPI_INT, MPI_INT};
    MPI_Alltoallw(out, ones, places, sent, in, ones, places, got, WORLD);
}

CASE(in_place_on_one_rank_only, arguments) { MPI_Allreduce(BAD_ON(0) ? out : MPI_IN_PLACE, in, 1, MPI_INT, MPI_SUM, WORLD); }

static void create_from(MPI_Comm parent, int count, int *members) {
    MPI_Group everyone, group;
    MPI_Comm comm;
    MPI_Comm_group(WORLD, &everyone);
    MPI_Group_incl(everyone, count, members, &group);
    MPI_Comm_create(parent, group, &comm);
    if (comm != MPI_COMM_NULL) MPI_Comm_free(&comm);
    MPI_Group_free(&group);
    MPI_Group_free(&everyone);
}

CASE(groups_overlap, groups) { create_from(WORLD, 2, rank < 2 ? (int[]){0, 1} : BAD_ON(2) ? (int[]){1, 2} : (int[]){2, 3}); }

CASE(group_in_other_order, groups) { create_from(WORLD, 2, BAD_ON(1) ? (int[]){1, 0} : (int[]){0, 1}); }

CASE(each_passes_the_other_team, groups) { create_from(WORLD, 2, (rank < 2) != bad ? (int[]){0, 1} : (int[]){2, 3}); }

CASE(group_is_no_subset, groups) {
    MPI_Comm parent = half();
    create_from(parent, 2, (int[]){rank % 2, bad ? 1 - rank % 2 : 2 + rank % 2});
    MPI_Comm_free(&parent);
}
