/* late_rank RANK [crash|hang]: in each step that rank works six times as long as the others. With -1 all do.
 * Work is sleep, so that a busy machine does not change it. Each rank prints the times that it has measured itself. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum { STEPS = 5, HALO = 1000 };

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

static double planned, working;

/* A sleep that ended late makes the next one shorter. */
static useconds_t plan(double seconds) {
    planned += seconds;
    return planned > working ? (planned - working) * 1e6 : 0;
}

static void relax(void) { usleep(plan(0.05)); }

static void refine(void) {
    usleep(plan(0.25)); /* refine */
}

static void work(void (*part)(void)) {
    double start = now();
    part();
    working += now() - start;
}

int main(int argc, char **argv) {
    int rank, size, sum;
    static double out[HALO], in[HALO];
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    double began = now();
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    int late = atoi(argv[1]);
    const char *ending = argc > 2 ? argv[2] : "";

    /* Ranks are numbered backwards here, so each sends to the one before it in MPI_COMM_WORLD. */
    MPI_Comm ring;
    MPI_Comm_split(MPI_COMM_WORLD, 0, -rank, &ring);
    int next = (size - rank) % size, previous = (2 * size - rank - 2) % size;
    MPI_Request send;
    MPI_Send_init(out, HALO, MPI_DOUBLE, next, 1, ring, &send);

    for (int step = 0; step < STEPS; step++) {
        work(relax);
        if (rank == late || late < 0) work(refine);
        MPI_Allreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD); /* waits */
        MPI_Sendrecv(out, HALO, MPI_DOUBLE, next, 0, in, HALO, MPI_DOUBLE, previous, 0, ring, MPI_STATUS_IGNORE);
        MPI_Start(&send);
        MPI_Recv(in, HALO, MPI_DOUBLE, previous, 1, ring, MPI_STATUS_IGNORE);
        MPI_Wait(&send, MPI_STATUS_IGNORE);
    }
    if (rank == late && !strcmp(ending, "crash")) abort();
    if (rank == late && !strcmp(ending, "hang")) {
        usleep(500000);
        printf("hanging\n");
        fflush(stdout);
        pause();
    }
    MPI_Barrier(MPI_COMM_WORLD); /* last */
    MPI_Request_free(&send);
    MPI_Comm_free(&ring);
    MPI_Finalize();
    double span = now() - began;
    printf("rank %d span %f mpi %f\n", rank, span, span - working);
    return 0;
}
