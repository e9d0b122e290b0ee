/* Programs whose stacks are easy to misread, chosen by the argument. Each rank says "ready" first. */
#include <mpi.h>
#include <omp.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

static int rank, *volatile nowhere;

/* Healthy and nearly always in one call, with no variable on the stack that changes. */
static void tight_loop(void) {
    static double mine[1 << 17], most[1 << 17];
    while (!most[0]) MPI_Allreduce(mine, most, 1 << 17, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
}

static void *loop_in_thread(void *unused) {
    tight_loop();
    return unused;
}

/* The main thread stays in one call, and only another thread's calls return. */
static void listener(void) {
    pthread_t thread;
    pthread_create(&thread, NULL, loop_in_thread, NULL);
    MPI_Recv(NULL, 0, MPI_INT, MPI_ANY_SOURCE, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
}

/* As PETSc does. */
static void give_up(int number) { MPI_Abort(MPI_COMM_WORLD, 48 + number); }

static void *crash(void *unused) {
    int value = 42;
    signal(SIGSEGV, give_up);
    *nowhere = value;
    return unused;
}

static void *call_abort(void *unused) {
    MPI_Abort(MPI_COMM_WORLD, 4);
    return unused;
}

static void in_thread(void *(*work)(void *)) {
    pthread_t thread;
    if (!pthread_create(&thread, NULL, work, NULL)) pthread_join(thread, NULL);
}

/* Two workers each hold the lock that the other wants, and the main thread waits for them. */
static void deadlock(void) {
    omp_lock_t first, second;
    omp_init_lock(&first);
    omp_init_lock(&second);
#pragma omp parallel num_threads(4)
    {
        int me = omp_get_thread_num();
        if (me == 1) omp_set_lock(&first);
        if (me == 2) omp_set_lock(&second);
#pragma omp barrier
        if (me == 1) omp_set_lock(&second);
        if (me == 2) omp_set_lock(&first);
    }
}

int main(int argc, char **argv) {
    int provided, size;
    MPI_Init_thread(&argc, &argv, MPI_THREAD_MULTIPLE, &provided);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    dprintf(STDOUT_FILENO, "rank %d: ready\n", rank);
    if (!strcmp(argv[1], "tight-loop")) tight_loop();
    if (!strcmp(argv[1], "listener")) listener();
    if (!strcmp(argv[1], "deadlock")) deadlock();
    if (!strcmp(argv[1], "handled-crash") && rank == size - 1) crash(NULL);
    if (!strcmp(argv[1], "handled-in-thread") && rank == size - 1) in_thread(crash);
    if (!strcmp(argv[1], "abort-in-thread") && rank == size - 1) in_thread(call_abort);
    MPI_Barrier(MPI_COMM_WORLD);
    MPI_Finalize();
    return 0;
}
