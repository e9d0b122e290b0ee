/* The last rank crashes in the way that the argument names, while the others wait for it. */
#include <assert.h>
#include <mpi.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define APART __attribute__((noinline))

static int *volatile nowhere;
static void (*volatile no_function)(void);
static volatile int zero;

static inline void store(int value) { *nowhere = value; }

APART static void update(void) {
    store(1);
    zero = 0;
}

APART static void *work(void *unused) {
    update();
    zero = 0;
    return unused;
}

APART static int descend(int depth) {
    if (depth < 0) return 0;
    int below = descend(depth + 1);
    return zero = below;
}

static void on_alarm(int number) { *nowhere = number; }

static void leave_quietly(int number) { _exit(number); }

APART static void crash(const char *how) {
    pthread_t thread;
    if (!strcmp(how, "null")) update();
    if (!strcmp(how, "thread") && !pthread_create(&thread, NULL, work, NULL)) pthread_join(thread, NULL);
    if (!strcmp(how, "overflow")) descend(zero);
    if (!strcmp(how, "assert")) assert(zero == 1);
    if (!strcmp(how, "pointer")) no_function();
    if (!strcmp(how, "copy")) memcpy(nowhere, how, strlen(how) + zero);
    if (!strcmp(how, "handler") && signal(SIGALRM, on_alarm) != SIG_ERR) raise(SIGALRM);
    if (!strcmp(how, "caught") && signal(SIGSEGV, leave_quietly) != SIG_ERR) update();
    if (!strcmp(how, "exit")) exit(3);
    if (!strcmp(how, "abort")) MPI_Abort(MPI_COMM_WORLD, 4);
    if (!strcmp(how, "misuse")) MPI_Send(NULL, 0, MPI_INT, 99, 0, MPI_COMM_WORLD);
    if (!strcmp(how, "buffer")) MPI_Allgather(how, 4, MPI_CHAR, nowhere + 2, 4, MPI_CHAR, MPI_COMM_SELF);
    zero = 0;
}

int main(int argc, char **argv) {
    int rank, size;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    MPI_Barrier(MPI_COMM_WORLD);
    if (rank == size - 1) crash(argv[1]);
    MPI_Finalize();
    if (!strcmp(argv[1], "late")) *(volatile long *)(0x4141414141414141 + zero) = 1;
    return 0;
}
