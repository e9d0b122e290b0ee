/* Mistakes for --check to find, on three ranks. The arguments name the cases to run, and "right" runs the correct twin
 * of each. The tests find a line by the comment at its end. */
#include <mpi.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define WORLD MPI_COMM_WORLD
#define IGNORE MPI_STATUS_IGNORE

static int rank, size, wrong = 1;
static int in[1024], out[1024];
static char *self;

static void operators(void) {
    MPI_Allreduce(out, in, 1, MPI_INT, wrong && rank == 1 ? MPI_MAX : MPI_SUM, WORLD); /* operators */
}

static void signatures(void) {
    MPI_Request request;
    MPI_Ibcast(in, 4, wrong && rank == 2 ? MPI_FLOAT : MPI_INT, 0, WORLD, &request); /* signatures */
    MPI_Wait(&request, IGNORE);
}

static void arrays(void) {
    int counts[] = {1, 2, wrong ? 4 : 3}, offsets[] = {0, 10, 20};
    MPI_Gatherv(out, rank + 1, MPI_INT, in, counts, offsets, MPI_INT, 0, WORLD); /* arrays */
}

/* The mistake is one call among thousands, long before the end. */
static void buried(void) {
    for (int step = 0; step < 6000; step++) {
        MPI_Op op = wrong && rank == 2 && step == 1000 ? MPI_MIN : MPI_SUM;
        MPI_Reduce(out, in, 1, MPI_INT, op, 0, WORLD); /* buried */
        MPI_Bcast(in, 1, MPI_INT, 2, WORLD);
    }
}

static void roots(void) {
    MPI_Reduce(out, in, 1, MPI_INT, MPI_SUM, wrong && rank == 1 ? 1 : 0, WORLD); /* roots */
}

static void order(void) {
    if (wrong && rank == 0) MPI_Barrier(WORLD); /* order early */
    MPI_Bcast(in, 1, MPI_INT, 1, WORLD); /* order late */
    if (!wrong || rank != 0) MPI_Barrier(WORLD);
}

static void tags(void) {
    MPI_Request request;
    if (rank == 0) {
        MPI_Send(out, 1, MPI_INT, 1, 7, WORLD); /* tags send */
        MPI_Recv(in, 1, MPI_INT, 1, 7, WORLD, IGNORE); /* tags first */
    } else if (rank == 1) {
        MPI_Irecv(in, 1, MPI_INT, 0, wrong ? 8 : 7, WORLD, &request); /* tags second */
        MPI_Wait(&request, IGNORE); /* tags wait */
        MPI_Send(out, 1, MPI_INT, 0, 7, WORLD);
    }
}

static void sends(void) {
    int next = (rank + 1) % size, previous = (rank + size - 1) % size;
    if (!wrong && rank == 0) MPI_Recv(in, 1, MPI_INT, previous, 3, WORLD, IGNORE);
    MPI_Ssend(out, 1, MPI_INT, next, 3, WORLD); /* sends */
    if (wrong || rank != 0) MPI_Recv(in, 1, MPI_INT, previous, 3, WORLD, IGNORE);
}

static void buffered(void) {
    if (rank == 2) return;
    if (!wrong && rank == 0) MPI_Recv(in, 1, MPI_INT, 1, 4, WORLD, IGNORE);
    MPI_Send(out, 1, MPI_INT, 1 - rank, 4, WORLD); /* buffered */
    if (wrong || rank == 1) MPI_Recv(in, 1, MPI_INT, 1 - rank, 4, WORLD, IGNORE);
}

static void unreceived(void) {
    if (rank == 0) MPI_Send(out, 2, MPI_INT, 1, 5, WORLD); /* unreceived */
    if (rank == 1 && !wrong) MPI_Recv(in, 2, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, IGNORE);
}

/* The same structure as two datatypes, or with its fields in another order. */
static void types(void) {
    int lengths[] = {2, 1};
    MPI_Aint offsets[] = {0, 16};
    MPI_Datatype fields[] = {MPI_INT, MPI_DOUBLE}, pair, record;
    MPI_Type_contiguous(2, MPI_INT, &pair);
    if (rank == 1) lengths[0] = 1, fields[0] = wrong ? MPI_DOUBLE : pair, fields[1] = wrong ? pair : MPI_DOUBLE;
    MPI_Type_create_struct(2, lengths, offsets, fields, &record);
    MPI_Type_commit(&record);
    if (rank == 0) MPI_Send(out, 3, record, 1, 6, WORLD); /* types send */
    if (rank == 1) MPI_Recv(in, 5, record, 0, 6, WORLD, IGNORE); /* types receive */
    MPI_Type_free(&record);
    MPI_Type_free(&pair);
}

static void changed(void) {
    MPI_Request request;
    if (rank == 2) MPI_Recv(in, 1024, MPI_INT, 1, 9, WORLD, IGNORE);
    if (rank != 1) return;
    MPI_Send_init(out, 1024, MPI_INT, 2, 9, WORLD, &request); /* changed send */
    MPI_Start(&request);
    if (wrong) out[333]++;
    MPI_Wait(&request, IGNORE); /* changed wait */
    MPI_Request_free(&request);
}

static void overlap(void) {
    MPI_Request requests[2];
    if (rank != 0) return (void)MPI_Send(out, wrong ? 8 : 4, MPI_INT, 0, 10, WORLD);
    MPI_Irecv(in, 8, MPI_INT, 1, 10, WORLD, &requests[0]); /* overlap first */
    MPI_Irecv(in + 4, 8, MPI_INT, 2, 10, WORLD, &requests[1]); /* overlap second */
    MPI_Waitall(2, requests, MPI_STATUSES_IGNORE);
}

static void epoch(void) {
    MPI_Win window;
    int *memory;
    MPI_Win_allocate(sizeof in, sizeof(int), MPI_INFO_NULL, WORLD, &memory, &window);
    if (!wrong) MPI_Win_fence(0, window);
    if (rank == 0) MPI_Put(out, 1, MPI_INT, 1, 0, 1, MPI_INT, window); /* epoch */
    MPI_Win_fence(0, window);
    MPI_Win_free(&window);
}

static void leaks(void) {
    for (int round = 0; round < 3; round++) {
        MPI_Datatype type;
        MPI_Request request;
        MPI_Type_vector(2, 1, 2, MPI_INT, &type); /* leaks type */
        MPI_Recv_init(in, 1, MPI_INT, 0, 11, WORLD, &request); /* leaks request */
        if (!wrong) MPI_Type_free(&type), MPI_Request_free(&request);
    }
}

static void refused(void) {
    if (rank == 1) MPI_Send(out, 1, MPI_INT, wrong ? size : MPI_PROC_NULL, 0, WORLD); /* refused */
    MPI_Barrier(WORLD);
}

static void teams(void) {
    MPI_Comm team, between;
    int is_second = rank > 0;
    MPI_Comm_split(WORLD, is_second, -rank, &team);
    MPI_Intercomm_create(team, 0, WORLD, is_second ? 0 : 2, 12, &between); /* teams made */
    MPI_Bcast(in, 2, wrong && rank == 1 ? MPI_FLOAT : MPI_INT, is_second ? 0 : MPI_ROOT, between); /* teams */
    MPI_Comm_free(&between);
    MPI_Comm_free(&team);
}

static void spawn(void) {
    MPI_Comm other;
    char *arguments[] = {"spawn", wrong ? NULL : "right", NULL};
    MPI_Comm_get_parent(&other);
    if (other == MPI_COMM_NULL) {
        MPI_Comm_spawn(self, arguments, 2, MPI_INFO_NULL, 1, WORLD, &other, MPI_ERRCODES_IGNORE);
        if (rank == 2) MPI_Send(out, 1, MPI_INT, 1, 13, other); /* spawn send */
    } else if (rank == 1) {
        MPI_Recv(in, 1, wrong ? MPI_FLOAT : MPI_INT, 2, 13, other, IGNORE); /* spawn receive */
    }
    MPI_Barrier(other);
    MPI_Comm_disconnect(&other);
}

static void large(void) {
#if MPI_VERSION >= 4
    if (rank == 0) MPI_Send_c(out, 1, MPI_INT, 2, 14, WORLD); /* large */
    if (rank == 2) MPI_Recv_c(in, 1, wrong ? MPI_FLOAT : MPI_INT, 0, 14, WORLD, IGNORE);
#endif
}

/* The others wait in a chain behind a rank that is only slow. */
static void slow(void) {
    if (rank == 0) sleep(2);
    if (rank > 0) MPI_Recv(in, 1, MPI_INT, rank == 1 ? MPI_ANY_SOURCE : 1, 15, WORLD, IGNORE);
    if (rank < 2) MPI_Ssend(out, 1, MPI_INT, rank + 1, 15, WORLD);
}

static int reply_late(MPI_Comm comm, int key, void *value, void *extra) {
    sleep(2);
    return MPI_Send(out, 1, MPI_INT, 1, 16, WORLD);
}

/* A rank that is in MPI_Finalize still sends, from a callback. */
static void callback(void) {
    int key;
    MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, reply_late, &key, NULL);
    if (rank == 0) MPI_Comm_set_attr(MPI_COMM_SELF, key, NULL);
    if (rank == 1) MPI_Recv(in, 1, MPI_INT, 0, 16, WORLD, IGNORE);
}

static void unfinished(void) {
    MPI_Barrier(WORLD); /* unfinished */
    if (wrong) exit(0);
}

static void crash(void) {
    MPI_Barrier(WORLD);
    if (rank == 2) raise(SIGKILL);
    MPI_Barrier(WORLD);
}

static void linger(void) {
    MPI_Barrier(WORLD);
    if (rank == 0) puts("lingering"), fflush(stdout), pause();
    MPI_Recv(in, 1, MPI_INT, 0, 17, WORLD, IGNORE); /* linger */
}

int main(int argc, char **argv) {
#define CASE(name) {#name, name}
    struct { const char *name; void (*run)(void); } cases[] = {
        CASE(operators), CASE(signatures), CASE(arrays), CASE(buried), CASE(roots), CASE(order), CASE(tags),
        CASE(sends), CASE(buffered), CASE(unreceived), CASE(types), CASE(changed), CASE(overlap), CASE(epoch),
        CASE(leaks), CASE(refused), CASE(teams), CASE(spawn), CASE(large), CASE(slow), CASE(callback), CASE(crash),
        CASE(linger), CASE(unfinished),
    };
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_size(WORLD, &size);
    self = argv[0];
    wrong = strcmp(argv[argc - 1], "right") != 0;
    for (int word = 1; word < argc; word++)
        for (size_t index = 0; index < sizeof cases / sizeof *cases; index++)
            if (strcmp(argv[word], cases[index].name) == 0) cases[index].run();
    MPI_Finalize(); /* finalize */
}
