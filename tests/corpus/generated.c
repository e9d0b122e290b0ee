/* A correct program that is drawn from a seed: `generated SEED STEPS`, on any number of ranks.
 *
 * All ranks draw the same list of steps, and each takes its part in them in that order. A rank only ever waits for
 * something of the present step or an earlier one, so the program ends even if no message is buffered. The steps
 * favour what is legal and looks wrong: see each one. */
#include <mpi.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define WORLD MPI_COMM_WORLD
#define IGNORE MPI_STATUS_IGNORE
#define COUNT(array) ((int)(sizeof(array) / sizeof *(array)))
/* Makes a collective blocking or not, as all its members have agreed. */
#define EITHER(blocking, nonblocking, ...) (agreed(3) ? blocking(__VA_ARGS__) : nonblocking(__VA_ARGS__, later()))

enum { MOST_RANKS = 32, MOST_PENDING = 4096, COMMUNICATORS = 4, ATTACHED = 1 << 24 };

/* The step's number, and its communicator with this rank's place in it. */
static int step, rank, size;
static MPI_Comm comm;

static MPI_Comm communicators[COMMUNICATORS];
static MPI_Request requests[MOST_PENDING];
static int request_count;
static void *blocks[MOST_PENDING];
static int block_count;
static uint64_t shared_state, own_state;
static int has_threads;

static int draw(uint64_t *state, int choices) {
    *state = *state * 6364136223846793005u + 1442695040888963407u;
    return (int)((*state >> 33) % choices);
}

/* A choice that all members make alike, provided that all of them ask. */
static int agreed(int choices) { return draw(&shared_state, choices); }

/* A choice that each rank makes for itself. */
static int own(int choices) { return draw(&own_state, choices); }

/* A request that stays open until some later step completes it. */
static MPI_Request *later(void) { return &requests[request_count++]; }

/* Memory that lasts as long as those requests. */
static void *memory(size_t bytes) { return blocks[block_count++] = calloc(bytes + 1, 1); }

static void complete(void) {
    static int indices[MOST_PENDING];
    int way = own(7), done = 0, index = 0, count = request_count;
    if (way == 0) MPI_Waitall(count, requests, MPI_STATUSES_IGNORE);
    for (int i = count - 1; way == 1 && i >= 0; i--) MPI_Wait(&requests[i], IGNORE);
    while (way == 2 && index != MPI_UNDEFINED) MPI_Waitany(count, requests, &index, IGNORE);
    while (way == 3 && index != MPI_UNDEFINED) MPI_Waitsome(count, requests, &index, indices, MPI_STATUSES_IGNORE);
    while (way == 4 && !done) MPI_Testall(count, requests, &done, MPI_STATUSES_IGNORE);
    while (way == 5 && !(done && index == MPI_UNDEFINED)) MPI_Testany(count, requests, &index, &done, IGNORE);
    while (way == 6 && index != MPI_UNDEFINED) MPI_Testsome(count, requests, &index, indices, MPI_STATUSES_IGNORE);
    request_count = 0;
    while (block_count > 0) free(blocks[--block_count]);
}

/* A type signature: `length` times a basic type, or times two different ones. */
typedef struct {
    MPI_Datatype first, second;
    int length;
} Signature;

/* One of the many ways to say a signature. `bytes` is the room that it needs. */
typedef struct {
    MPI_Datatype type;
    int count, is_derived;
    size_t bytes;
} Layout;

static Signature agreed_signature(void) {
    MPI_Datatype basic[] = {MPI_INT, MPI_DOUBLE, MPI_CHAR, MPI_FLOAT, MPI_LONG, MPI_UNSIGNED_SHORT, MPI_BYTE};
    int lengths[] = {0, 1, 2, 2, 6, 6, 40, 6000};
    Signature signature = {basic[agreed(COUNT(basic))], MPI_DATATYPE_NULL, lengths[agreed(COUNT(lengths))]};
    if (agreed(4) == 0) signature.second = basic[agreed(COUNT(basic))];
    if (agreed(12) == 0) signature.first = MPI_DOUBLE, signature.second = MPI_INT;
    /* MPICH 4.0 to 4.2 refuse a long message of mixed types, when they cut it within an element. */
    if (signature.second != MPI_DATATYPE_NULL && signature.length > 40) signature.length = 40;
    return signature;
}

static Layout own_layout(Signature signature) {
    int length = signature.length, is_pair = signature.second != MPI_DATATYPE_NULL, half = length / 2;
    MPI_Datatype unit = signature.first, type = MPI_DATATYPE_NULL;
    if (is_pair && signature.first == MPI_DOUBLE && signature.second == MPI_INT && own(2))
        return (Layout){MPI_DOUBLE_INT, length, 0, 16 * length};
    if (!is_pair && unit == MPI_INT && length % 2 == 0 && own(3) == 0) return (Layout){MPI_2INT, half, 0, 4 * length};
    /* Nothing is the same as nothing, in any type. */
    if (length == 0) return (Layout){own(2) ? MPI_SHORT : MPI_DOUBLE, 0, 0, 0};
    if (is_pair)
        MPI_Type_create_struct(2, (int[]){1, 1}, (MPI_Aint[]){0, 8 + 8 * own(2)},
                               (MPI_Datatype[]){signature.first, signature.second}, &unit);
    int count = 1;
    switch (own(9)) {
    case 0: MPI_Type_contiguous(length, unit, &type); break;
    case 1: MPI_Type_vector(length, 1, 2, unit, &type); break;
    case 2: MPI_Type_indexed(3, (int[]){half, 0, length - half}, (int[]){length, 0, 0}, unit, &type); break;
    case 3: MPI_Type_create_resized(unit, 0, 32, &type), count = length; break;
    case 4: MPI_Type_dup(unit, &type), count = length; break;
    case 5:
        MPI_Type_create_subarray(2, (int[]){length, 2}, (int[]){length, 1}, (int[]){0, 1}, MPI_ORDER_C, unit, &type);
        break;
    case 6:
        MPI_Type_create_struct(2, (int[]){0, length}, (MPI_Aint[]){0, 0}, (MPI_Datatype[]){MPI_SHORT, unit}, &type);
        break;
    default:
        if (!is_pair) return (Layout){unit, length, 0, 8 * length};
        MPI_Type_contiguous(1, unit, &type), count = length;
    }
    if (is_pair) MPI_Type_free(&unit);
    MPI_Type_commit(&type);
    return (Layout){type, count, 1, 64 * length};
}

/* A type may be freed while a request still uses it. */
static void forget(Layout layout) {
    if (layout.is_derived) MPI_Type_free(&layout.type);
}

static void run_once(MPI_Request request) {
    MPI_Start(&request);
    MPI_Wait(&request, IGNORE);
    MPI_Request_free(&request);
}

static void send_somehow(Signature signature, int to, int tag) {
    Layout data = own_layout(signature);
    void *buffer = memory(data.bytes), *packed;
    int position = 0, room;
    MPI_Request request;
    switch (own(9)) {
    case 0: MPI_Ssend(buffer, data.count, data.type, to, tag, comm); break;
    case 1: MPI_Bsend(buffer, data.count, data.type, to, tag, comm); break;
    case 2: MPI_Isend(buffer, data.count, data.type, to, tag, comm, later()); break;
    case 3: MPI_Issend(buffer, data.count, data.type, to, tag, comm, later()); break;
    case 4: MPI_Send_init(buffer, data.count, data.type, to, tag, comm, &request), run_once(request); break;
    case 5:
        MPI_Pack_size(data.count, data.type, comm, &room);
        MPI_Pack(buffer, data.count, data.type, packed = memory(room), room, &position, comm);
        MPI_Send(packed, position, MPI_PACKED, to, tag, comm);
        break;
#if MPI_VERSION >= 4
    case 6: MPI_Isend_c(buffer, data.count, data.type, to, tag, comm, later()); break;
#endif
    default: MPI_Send(buffer, data.count, data.type, to, tag, comm);
    }
    forget(data);
}

static void receive_somehow(Signature signature, int from, int tag) {
    /* A receive may have room for more than it gets. */
    if (signature.length > 0 || own(2)) signature.length += own(2) * 3;
    Layout data = own_layout(signature);
    void *buffer = memory(data.bytes);
    MPI_Request request;
    MPI_Message message;
    MPI_Status status;
    int way = own(10), found = 0;
    if (way == 0) MPI_Probe(from, tag, comm, &status);
    while (way == 1 && !found) MPI_Iprobe(from, tag, comm, &found, &status);
    if (way == 2) MPI_Mprobe(from, tag, comm, &message, IGNORE);
    while (way == 3 && !found) MPI_Improbe(from, tag, comm, &found, &message, &status);
    switch (way) {
    case 0:
    case 1: MPI_Recv(buffer, data.count, data.type, status.MPI_SOURCE, status.MPI_TAG, comm, IGNORE); break;
    case 2: MPI_Mrecv(buffer, data.count, data.type, &message, &status); break;
    case 3: MPI_Imrecv(buffer, data.count, data.type, &message, later()); break;
    case 4: MPI_Recv_init(buffer, data.count, data.type, from, tag, comm, &request), run_once(request); break;
    case 5:
    case 6:
    case 7: MPI_Irecv(buffer, data.count, data.type, from, tag, comm, later()); break;
    default: MPI_Recv(buffer, data.count, data.type, from, tag, comm, IGNORE);
    }
    forget(data);
}

/* Messages of one pair keep their order, so any tag will do. Any source will only do for a tag that is used once. */
static void one_message(void) {
    int from = agreed(size), to = agreed(size), is_unique = agreed(3) == 0, tag = is_unique ? 100 + step : agreed(3);
    Signature signature = agreed_signature();
    if (from == to) return;
    if (rank == from) send_somehow(signature, to, tag);
    if (rank == to && is_unique) receive_somehow(signature, MPI_ANY_SOURCE, tag);
    if (rank == to && !is_unique) receive_somehow(signature, from, own(3) ? tag : MPI_ANY_TAG);
}

/* The barrier keeps later messages away from the wildcards. */
static void report_to_master(void) {
    int master = agreed(size), value = 0;
    if (rank != master) MPI_Send(&value, 1, MPI_INT, master, own(50), comm);
    for (int worker = 1; rank == master && worker < size; worker++)
        MPI_Recv(&value, 1, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, comm, IGNORE);
    MPI_Barrier(comm);
}

static void shift(void) {
    int wraps = agreed(2), right = (rank + 1) % size, left = (rank + size - 1) % size;
    if (!wraps && rank == 0) left = MPI_PROC_NULL;
    if (!wraps && right == 0) right = MPI_PROC_NULL;
    Signature signature = agreed_signature();
    Layout out = own_layout(signature), in = own_layout(signature);
    void *sent = memory(out.bytes), *got = memory(in.bytes);
    int way = own(3);
    if (way == 0) MPI_Sendrecv(sent, out.count, out.type, right, 1, got, in.count, in.type, left, 1, comm, IGNORE);
    if (way == 1) MPI_Sendrecv_replace(sent, out.count, out.type, right, 1, left, 1, comm, IGNORE);
    if (way == 2) MPI_Irecv(got, in.count, in.type, left, 1, comm, later());
    if (way == 2) MPI_Send(sent, out.count, out.type, right, 1, comm);
    forget(out), forget(in);
}

/* The columns of one matrix interleave without overlapping, and sends may share a buffer. */
static void columns(void) {
    enum { ROWS = 5 };
    int *matrix = memory(ROWS * (size + 1) * sizeof(int));
    MPI_Datatype column;
    MPI_Type_vector(ROWS, 1, size + 1, MPI_INT, &column);
    MPI_Type_commit(&column);
    for (int peer = 0; peer < size; peer++) MPI_Irecv(matrix + peer, 1, column, peer, 2, comm, later());
    for (int peer = 0; peer < size; peer++) MPI_Isend(matrix + size, 1, column, peer, 2, comm, later());
    MPI_Type_free(&column);
}

/* A persistent send's buffer may change between its rounds. */
static void persistent_ring(void) {
    int values[2] = {0};
    MPI_Request pair[2];
    MPI_Recv_init(&values[0], 1, MPI_INT, (rank + size - 1) % size, 0, comm, &pair[0]);
    MPI_Send_init(&values[1], 1, MPI_INT, (rank + 1) % size, 0, comm, &pair[1]);
    for (int round = agreed(4); round > 0; round--) {
        values[1]++;
        MPI_Startall(2, pair);
        MPI_Waitall(2, pair, MPI_STATUSES_IGNORE);
    }
    MPI_Request_free(&pair[0]), MPI_Request_free(&pair[1]);
}

/* A receive that is cancelled needs no message, and a send that is freed needs no wait. */
static void abandon(void) {
    static const int constant;
    int value;
    MPI_Request request;
    MPI_Irecv(&value, 1, MPI_INT, rank, 99, comm, &request);
    MPI_Cancel(&request);
    MPI_Wait(&request, IGNORE);
    MPI_Isend(&constant, 1, MPI_INT, (rank + 1) % size, 2, comm, &request);
    MPI_Request_free(&request);
    MPI_Recv(&value, 1, MPI_INT, (rank + size - 1) % size, 2, comm, IGNORE);
}

/* What only the root reads may be anything on the other ranks, and so may what MPI_IN_PLACE stands for. */
static void rooted(void) {
    int root = agreed(size), kind = agreed(3), is_root = rank == root;
    Signature signature = agreed_signature();
    Layout one = own_layout(signature), each = own_layout(signature);
    void *mine = memory(one.bytes), *all = is_root ? memory(each.bytes * size) : NULL;
    int count = one.count, all_count = is_root ? each.count : 7;
    MPI_Datatype type = one.type, all_type = is_root ? each.type : MPI_DATATYPE_NULL;
    if (kind != 0 && is_root && own(2)) mine = MPI_IN_PLACE, count = 3, type = MPI_DATATYPE_NULL;
    if (kind == 0) EITHER(MPI_Bcast, MPI_Ibcast, mine, count, type, root, comm);
    if (kind == 1) EITHER(MPI_Gather, MPI_Igather, mine, count, type, all, all_count, all_type, root, comm);
    if (kind == 2) EITHER(MPI_Scatter, MPI_Iscatter, all, all_count, all_type, mine, count, type, root, comm);
    forget(one), forget(each);
}

static void all_to_all(void) {
    Signature signature = agreed_signature();
    Layout out = own_layout(signature), in = own_layout(signature);
    void *sent = agreed(3) ? memory(out.bytes * size) : MPI_IN_PLACE, *got = memory(in.bytes * size);
    int count = sent == MPI_IN_PLACE ? 0 : out.count;
    if (agreed(2)) EITHER(MPI_Allgather, MPI_Iallgather, sent, count, out.type, got, in.count, in.type, comm);
    else EITHER(MPI_Alltoall, MPI_Ialltoall, sent, count, out.type, got, in.count, in.type, comm);
    forget(out), forget(in);
}

/* Each pair of ranks has its own count, and some ranks say two MPI_INT where others say one MPI_2INT. */
static void uneven(void) {
    enum { MOST = 4 };
    int pairs[MOST_RANKS][MOST_RANKS], root = agreed(size), kind = agreed(5), per_pair = 1 + own(2);
    for (int i = 0; i < size * size; i++) pairs[i / size][i % size] = agreed(MOST);
    int *sends = memory(3 * size * sizeof(int)), *gets = sends + size, *places = gets + size;
    MPI_Datatype type = per_pair == 2 ? MPI_INT : MPI_2INT, *types = memory(size * sizeof *types);
    for (int peer = 0; peer < size; peer++) {
        sends[peer] = per_pair * pairs[rank][peer];
        gets[peer] = per_pair * pairs[peer][kind == 2 ? root : rank];
        places[peer] = peer * MOST * (kind == 4 ? 8 : per_pair);
        types[peer] = type;
    }
    void *out = memory(size * MOST * 8), *in = memory(size * MOST * 8);
    int *root_gets = rank == root ? gets : NULL, *root_sends = rank == root ? sends : NULL;
    if (kind == 0) EITHER(MPI_Gatherv, MPI_Igatherv, out, sends[root], type, in, root_gets, places, type, root, comm);
    if (kind == 1) EITHER(MPI_Scatterv, MPI_Iscatterv, out, root_sends, places, type, in, gets[root], type, root, comm);
    if (kind == 2) EITHER(MPI_Allgatherv, MPI_Iallgatherv, out, sends[root], type, in, gets, places, type, comm);
    if (kind == 3) EITHER(MPI_Alltoallv, MPI_Ialltoallv, out, sends, places, type, in, gets, places, type, comm);
    if (kind == 4) EITHER(MPI_Alltoallw, MPI_Ialltoallw, out, sends, places, types, in, gets, places, types, comm);
}

static void keep(void *from, void *into, int *count, MPI_Datatype *type) {}

static void reduction(void) {
    int count = 1 + agreed(5), root = agreed(size), kind = agreed(7), is_own = agreed(4) == 0;
    int *counts = memory(size * sizeof(int));
    for (int peer = 0; peer < size; peer++) counts[peer] = 1 + agreed(count);
    MPI_Datatype type = agreed(2) ? MPI_INT : MPI_DOUBLE;
    MPI_Op op = agreed(2) ? MPI_SUM : MPI_MAX, spare = MPI_OP_NULL;
    /* The spare gives the same operation another handle on some ranks. */
    if (is_own && own(2)) MPI_Op_create(keep, 1, &spare);
    if (is_own) MPI_Op_create(keep, 1, &op);
    void *in = memory(8 * count * size), *out = memory(8 * count * size);
    if (agreed(2) && (kind != 0 || rank == root)) out = MPI_IN_PLACE;
    if (kind == 0) EITHER(MPI_Reduce, MPI_Ireduce, out, rank == root ? in : NULL, count, type, op, root, comm);
    if (kind == 1) EITHER(MPI_Allreduce, MPI_Iallreduce, out, in, count, type, op, comm);
    if (kind == 2) EITHER(MPI_Scan, MPI_Iscan, out, in, count, type, op, comm);
    if (kind == 3) EITHER(MPI_Exscan, MPI_Iexscan, out, in, count, type, op, comm);
    if (kind == 4) EITHER(MPI_Reduce_scatter, MPI_Ireduce_scatter, out, in, counts, type, op, comm);
    if (kind == 5) EITHER(MPI_Reduce_scatter_block, MPI_Ireduce_scatter_block, out, in, count, type, op, comm);
#if MPI_VERSION >= 4
    MPI_Request request;
    if (kind == 6) MPI_Allreduce_init(out, in, count, type, op, comm, MPI_INFO_NULL, &request), run_once(request);
#endif
    if (is_own) complete(), MPI_Op_free(&op);
    if (spare != MPI_OP_NULL) MPI_Op_free(&spare);
}

static void barrier(void) { EITHER(MPI_Barrier, MPI_Ibarrier, comm); }

static MPI_Group group_of(int count, const int *members) {
    MPI_Group everyone, group;
    MPI_Comm_group(comm, &everyone);
    MPI_Group_incl(everyone, count, members, &group);
    MPI_Group_free(&everyone);
    return group;
}

static void neighbours(void) {
    int values[3] = {0};
    MPI_Comm line;
    MPI_Cart_create(comm, 1, &size, (int[]){0}, agreed(2), &line);
    MPI_Neighbor_allgather(values, 1, MPI_INT, values + 1, 1, MPI_INT, line);
    MPI_Comm_free(&line);
}

/* The two groups of an intercommunicator pass different roots, and may send different amounts. */
static void across_groups(void) {
    int cut = 1 + agreed(size), is_upper = rank >= cut, member = is_upper ? rank - cut : rank, values[4] = {0};
    if (cut == size) return;
    MPI_Comm local, inter, merged;
    /* No open receive may take the leaders' messages. */
    complete();
    MPI_Comm_split(comm, is_upper, rank, &local);
    MPI_Intercomm_create(local, 0, comm, is_upper ? 0 : cut, 98, &inter);
    int root = is_upper ? cut - 1 : member == cut - 1 ? MPI_ROOT : MPI_PROC_NULL;
    MPI_Bcast(values, root == MPI_PROC_NULL ? 1 : 2, MPI_INT, root, inter);
    MPI_Reduce(values, values + 2, 2, MPI_INT, MPI_SUM, root, inter);
    MPI_Allgather(values, 1 + is_upper, MPI_INT, memory(8 * size), 2 - is_upper, MPI_INT, inter);
    if (member == 0) MPI_Sendrecv_replace(values, 4, MPI_INT, 0, 5, MPI_ANY_SOURCE, 5, inter, IGNORE);
    MPI_Intercomm_merge(inter, !is_upper, &merged);
    MPI_Barrier(merged);
    MPI_Comm_free(&merged), MPI_Comm_free(&inter), MPI_Comm_free(&local);
}

static void one_sided(void) {
    int right = (rank + 1) % size, left = (rank + size - 1) % size, value = 1, result, *cells;
    MPI_Win window;
    MPI_Request request;
    MPI_Win_allocate(4 * sizeof(int), sizeof(int), MPI_INFO_NULL, comm, &cells, &window);
    for (int epoch = agreed(3); epoch >= 0; epoch--) {
        int kind = agreed(4);
        MPI_Group origin = group_of(1, &left), target = group_of(1, &right);
        if (kind == 0) MPI_Win_fence(MPI_MODE_NOPRECEDE, window);
        if (kind == 1) MPI_Win_lock(MPI_LOCK_EXCLUSIVE, right, 0, window);
        if (kind == 2) MPI_Win_lock_all(0, window);
        if (kind == 3) MPI_Win_post(origin, 0, window), MPI_Win_start(target, 0, window);
        MPI_Put(&value, 1, MPI_INT, own(4) ? right : MPI_PROC_NULL, 0, 1, MPI_INT, window);
        MPI_Accumulate(&value, 1, MPI_INT, right, 1, 1, MPI_INT, MPI_SUM, window);
        if (kind == 2) MPI_Rget(&result, 1, MPI_INT, left, 2, 1, MPI_INT, window, &request), MPI_Wait(&request, IGNORE);
        if (kind == 2) MPI_Win_flush(right, window), value++;
        if (kind == 0) MPI_Win_fence(MPI_MODE_NOSUCCEED, window);
        if (kind == 1) MPI_Win_unlock(right, window);
        if (kind == 2) MPI_Win_unlock_all(window);
        if (kind == 3) MPI_Win_complete(window), MPI_Win_wait(window);
        MPI_Group_free(&origin), MPI_Group_free(&target);
        MPI_Barrier(comm);
    }
    MPI_Win_free(&window);
}

static void *send_right(void *copy) {
    MPI_Ssend(&step, 1, MPI_INT, (rank + 1) % size, 0, *(MPI_Comm *)copy);
    return NULL;
}

/* Every rank sends before any receives, which would be a deadlock without the second thread. */
static void two_threads(void) {
    if (!has_threads) return;
    int value;
    pthread_t thread;
    MPI_Comm copy;
    MPI_Comm_dup(comm, &copy);
    pthread_create(&thread, NULL, send_right, &copy);
    MPI_Recv(&value, 1, MPI_INT, (rank + size - 1) % size, 0, copy, IGNORE);
    pthread_join(thread, NULL);
    MPI_Comm_free(&copy);
}

static void dawdle(void) {
    if (rank == agreed(size)) usleep(1000 * own(20));
}

/* Libraries give a new communicator the handle of one that was just freed. */
static void replace_communicator(MPI_Comm *place) {
    int kind = agreed(6), order[MOST_RANKS], cut = 1 + agreed(size), is_first = 0;
    for (int i = 0; i < size; i++) {
        int other = agreed(i + 1);
        order[i] = i, order[i] = order[other], order[other] = i;
    }
    for (int i = 0; i < cut; i++) is_first |= order[i] == rank;
    complete();
    if (*place != MPI_COMM_NULL) MPI_Comm_free(place);
    /* MPI_Comm_create takes different groups, if no two of them overlap. */
    MPI_Group group = is_first || kind == 4 ? group_of(cut, order) : group_of(size - cut, order + cut);
    if (kind == 0) MPI_Comm_idup(comm, place, later()), complete();
    if (kind == 1) MPI_Comm_split(comm, own(6) ? own(2) : MPI_UNDEFINED, own(9), place);
    if (kind == 2) MPI_Comm_split_type(comm, MPI_COMM_TYPE_SHARED, -rank, MPI_INFO_NULL, place);
    if (kind == 3 || kind == 4) MPI_Comm_create(comm, group, place);
    if (kind == 5) MPI_Comm_create_group(comm, group, 7, place);
    MPI_Group_free(&group);
}

static void (*const kinds[])(void) = {
    one_message, one_message, one_message, one_message, one_message, one_message, report_to_master, shift,
    shift,       columns,     abandon,     rooted,      rooted,      all_to_all,  persistent_ring,  uneven,
    reduction,   barrier,     neighbours,  one_sided,   two_threads, dawdle,      across_groups,    complete,
};

static void take_step(void) {
    int chosen = agreed(COMMUNICATORS + 2), replaces = agreed(10) == 0;
    comm = replaces || chosen >= COMMUNICATORS ? WORLD : communicators[chosen];
    if (comm == MPI_COMM_NULL) return;
    MPI_Comm_rank(comm, &rank);
    MPI_Comm_size(comm, &size);
    if (replaces) replace_communicator(&communicators[chosen % COMMUNICATORS]);
    else kinds[agreed(COUNT(kinds))]();
    if (request_count > MOST_PENDING / 2 || block_count > MOST_PENDING / 2) complete();
}

int main(int argc, char **argv) {
    if (argc != 3) return fputs("usage: generated SEED STEPS\n", stderr), 2;
    uint64_t seed = strtoull(argv[1], NULL, 10);
    int provided, world_rank, attached_size, wants_threads = seed % 4 == 3;
#if MPICH_NUMVERSION / 100000 == 400
    /* With threads, MPICH 4.0 on UCX hangs in these programs, under its own launcher too. */
    wants_threads = 0;
#endif
    MPI_Init_thread(&argc, &argv, wants_threads ? MPI_THREAD_MULTIPLE : MPI_THREAD_SINGLE, &provided);
    has_threads = wants_threads && provided == MPI_THREAD_MULTIPLE;
    MPI_Comm_rank(WORLD, &world_rank);
    MPI_Comm_size(WORLD, &size);
    if (size > MOST_RANKS) MPI_Abort(WORLD, 2);
    void *attached = malloc(ATTACHED);
    MPI_Buffer_attach(attached, ATTACHED);
    for (int i = 0; i < COMMUNICATORS; i++) MPI_Comm_dup(WORLD, &communicators[i]);

    uint64_t steps_state = seed;
    own_state = seed * MOST_RANKS + world_rank;
    for (step = 0; step < atoi(argv[2]); step++) {
        /* Ranks in different communicators draw differently within a step, so each step starts afresh. */
        shared_state = draw(&steps_state, INT32_MAX);
        take_step();
    }

    complete();
    MPI_Buffer_detach(&attached, &attached_size);
    for (int i = 0; i < COMMUNICATORS; i++)
        if (communicators[i] != MPI_COMM_NULL) MPI_Comm_free(&communicators[i]);
    return MPI_Finalize();
}
