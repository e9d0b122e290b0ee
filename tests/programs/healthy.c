/* Programs that nothing is wrong with, chosen by the argument. Most go on until a file "stop" appears. */
#include <mpi.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <unistd.h>

static int rank;
static char *page;
static volatile sig_atomic_t signals;

static int stopped(void) { return access("stop", F_OK) == 0; }

/* Nearly every sample finds each rank in the same call. */
static void reduce(void) {
    long rounds = 0;
    for (int stop = 0; !stop; rounds++) {
        stop = rank == 0 && rounds % 64 == 0 && stopped();
        MPI_Allreduce(MPI_IN_PLACE, &stop, 1, MPI_INT, MPI_MAX, MPI_COMM_WORLD);
    }
    printf("rank %d: %ld rounds\n", rank, rounds);
}

/* Rank 0 prepares each step slowly, so the others are in MPI_Bcast at every sample. */
static void serve(void) {
    for (int step = 0; step >= 0;) {
        if (rank == 0) step = usleep(300000) || stopped() ? -1 : step + 1;
        MPI_Bcast(&step, 1, MPI_INT, 0, MPI_COMM_WORLD);
    }
}

static void *compute(void *unused) {
    while (!stopped())
        for (volatile int step = 0; step < 1000000; step++) continue;
    return unused;
}

/* The main thread waits in MPI for another, which computes. */
static void *compute_and_send(void *unused) {
    compute(NULL);
    MPI_Send(NULL, 0, MPI_INT, rank, 0, MPI_COMM_WORLD);
    return unused;
}

static void overlap(void) {
    pthread_t thread;
    pthread_create(&thread, NULL, compute_and_send, NULL);
    MPI_Recv(NULL, 0, MPI_INT, rank, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    pthread_join(thread, NULL);
}

/* Any stop makes epoll_wait fail with EINTR, unless the tracer takes care. */
static void wait_unprepared(void) {
    struct epoll_event event;
    for (int nothing = epoll_create1(0); !stopped();)
        if (epoll_wait(nothing, &event, 1, 300) < 0) abort();
}

static void unprotect(int number) { signals += number == SIGSEGV && !mprotect(page, 1, PROT_WRITE); }

static void count(int number) { signals += number == SIGRTMIN; }

static void *touch(void *unused) {
    *page = 1;
    return unused;
}

/* All that a tracer could get wrong: a fault that is handled, a real-time signal, threads and a child. */
static void misbehave(void) {
    page = mmap(NULL, 1, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    signal(SIGSEGV, unprotect);
    signal(SIGRTMIN, count);
    for (int round = 0; round < 20; round++) {
        pthread_t thread;
        mprotect(page, 1, PROT_NONE);
        pthread_create(&thread, NULL, touch, NULL);
        raise(SIGRTMIN);
        pthread_join(thread, NULL);
        if (signals < 1) abort();
    }
    if (system("exit 7") != 7 << 8) abort();
}

int main(int argc, char **argv) {
    int provided;
    MPI_Init_thread(&argc, &argv, MPI_THREAD_MULTIPLE, &provided);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    dprintf(STDOUT_FILENO, "rank %d: ready\n", rank);
    if (!strcmp(argv[1], "reduce")) reduce();
    if (!strcmp(argv[1], "serve")) serve();
    if (!strcmp(argv[1], "compute")) compute(NULL);
    if (!strcmp(argv[1], "overlap")) overlap();
    if (!strcmp(argv[1], "epoll")) wait_unprepared();
    if (!strcmp(argv[1], "misbehave")) misbehave();
    if (strcmp(argv[1], "unfinalized")) MPI_Finalize();
    return 0;
}
