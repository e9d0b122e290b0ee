/* Hangs in the way that the argument names. Each rank says "ready" first. */
#include <mpi.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#define APART __attribute__((noipa))

static int rank, size, value;
static MPI_Request request;

/* When optimised, this leaves the stack before MPI_Barrier returns. */
APART static void synchronise(void) { MPI_Barrier(MPI_COMM_WORLD); }

APART static void poll_for_message(void) {
    int done = 0;
    MPI_Irecv(&value, 1, MPI_INT, MPI_ANY_SOURCE, 0, MPI_COMM_WORLD, &request);
    while (!done) MPI_Test(&request, &done, MPI_STATUS_IGNORE);
}

APART static void *receive(void *unused) {
    MPI_Recv(&value, 1, MPI_INT, MPI_ANY_SOURCE, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    return unused;
}

/* Its frame is realigned, and larger than what is copied while a rank is stopped. */
APART static void receive_into_large_array(int count) {
    _Alignas(64) char header[64];
    char body[count];
    MPI_Irecv(header, 64, MPI_CHAR, MPI_ANY_SOURCE, 1, MPI_COMM_WORLD, &request);
    MPI_Recv(body, count, MPI_CHAR, MPI_ANY_SOURCE, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
}

static MPI_Comm spawn_receiver(void) {
    char program[4096] = "", *arguments[] = {"receive", NULL};
    MPI_Comm child;
    if (readlink("/proc/self/exe", program, sizeof program - 1) < 0) return MPI_COMM_NULL;
    MPI_Comm_spawn(program, arguments, 1, MPI_INFO_NULL, 0, MPI_COMM_WORLD, &child, MPI_ERRCODES_IGNORE);
    return child;
}

APART static void hang(const char *how) {
    pthread_t thread;
    MPI_Status status;
    if (!strcmp(how, "mismatch") && rank == 0) MPI_Bcast(&value, 1, MPI_INT, 1, MPI_COMM_WORLD);
    if (!strcmp(how, "sleep") && rank == 0) sleep(600);
    if (!strcmp(how, "send")) MPI_Ssend(&value, 1, MPI_INT, (rank + 1) % size, 0, MPI_COMM_WORLD);
    if (!strcmp(how, "poll")) poll_for_message();
    if (!strcmp(how, "thread") && !pthread_create(&thread, NULL, receive, NULL)) pthread_join(thread, NULL);
    if (!strcmp(how, "large")) receive_into_large_array(1 << 20);
    if (!strcmp(how, "waitall")) MPI_Irecv(&value, 1, MPI_INT, MPI_ANY_SOURCE, 0, MPI_COMM_WORLD, &request);
    if (!strcmp(how, "waitall")) MPI_Waitall(1, &request, &status);
    if (!strcmp(how, "spawn")) MPI_Barrier(spawn_receiver());
    if (!strcmp(how, "receive")) receive(NULL);
    synchronise();
    value = 0;
}

int main(int argc, char **argv) {
    int provided;
    MPI_Init_thread(&argc, &argv, MPI_THREAD_SERIALIZED, &provided);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    dprintf(STDOUT_FILENO, "rank %d: ready\n", rank);
    hang(argv[1]);
    MPI_Finalize();
    return 0;
}
