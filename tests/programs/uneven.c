/* uneven STEPS WORK SLOW_RANK FACTOR MEGABYTES LEAK
 * In each step every rank does WORK thousand additions, and then waits for the others. The slow rank does FACTOR times
 * that, holds MEGABYTES of memory, and leaks LEAK megabytes a second. At the end each rank says what it measured. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static volatile double sum;
static char *volatile kept;

static void refine(long additions) {
    for (long i = 0; i < additions; i++) sum += 1; /* work */
}

static void take(size_t megabytes) {
    if (megabytes > 0) memset(kept = malloc(megabytes << 20), 1, megabytes << 20);
}

int main(int argc, char **argv) {
    int rank;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    int is_slow = rank == atoi(argv[3]);
    long steps = atol(argv[1]), additions = 1000 * atol(argv[2]) * (is_slow ? atol(argv[4]) : 1), leaked = 0;
    take(is_slow ? atol(argv[5]) : 0);
    MPI_Barrier(MPI_COMM_WORLD);
    printf("rank %d is ready\n", rank);
    fflush(stdout);

    double start = MPI_Wtime(), waited = 0;
    for (long step = 0; step < steps; step++) {
        refine(additions);
        long due = is_slow ? (MPI_Wtime() - start) * atol(argv[6]) : 0;
        take(due - leaked);
        leaked = due;
        double mine = sum, total, before = MPI_Wtime();
        MPI_Allreduce(&mine, &total, 1, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD); /* wait */
        waited += MPI_Wtime() - before;
    }
    double time = MPI_Wtime() - start;
    printf("rank %d ran for %.4f s, %.1f%% of it in MPI\n", rank, time, 100 * waited / time);
    MPI_Finalize();
}
