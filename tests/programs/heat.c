/* Heat spreads along a rod, of which each rank has a piece: a small program to try a debugger on.
 * With the argument "crash", the last rank follows a null pointer in its second step; with "abort", it calls MPI_Abort. */
#include <mpi.h>
#include <stdio.h>
#include <string.h>

enum { CELLS = 8, STEPS = 5 };

struct piece {
    int left, right;
    double heat[CELLS + 2];
};

static void exchange(struct piece *rod) {
    MPI_Sendrecv(&rod->heat[1], 1, MPI_DOUBLE, rod->left, 0, &rod->heat[CELLS + 1], 1, MPI_DOUBLE, rod->right, 0,
                 MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    MPI_Sendrecv(&rod->heat[CELLS], 1, MPI_DOUBLE, rod->right, 1, &rod->heat[0], 1, MPI_DOUBLE, rod->left, 1,
                 MPI_COMM_WORLD, MPI_STATUS_IGNORE);
}

static double relax(struct piece *rod) {
    struct piece old = *rod;
    double sum = 0;
    for (int i = 1; i <= CELLS; i++) sum += rod->heat[i] = (old.heat[i - 1] + 2 * old.heat[i] + old.heat[i + 1]) / 4;
    return sum;
}

int main(int argc, char **argv) {
    int rank = -1, size;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    struct piece rod = {rank > 0 ? rank - 1 : MPI_PROC_NULL, rank < size - 1 ? rank + 1 : MPI_PROC_NULL, {0}};
    if (rank == 0) rod.heat[CELLS] = 64;
    const char *fault = argc > 1 && rank == size - 1 ? argv[1] : "";
    printf("starting with %g degrees\n", rod.heat[CELLS]);

    double local = 0, total = 0;
    for (int step = 0; step < STEPS; step++) {
        exchange(&rod);
        local = relax(step == 1 && !strcmp(fault, "crash") ? NULL : &rod);
        if (step == 1 && !strcmp(fault, "abort")) MPI_Abort(MPI_COMM_WORLD, 3);
        MPI_Allreduce(&local, &total, 1, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
        if (rank == 0)
            printf("step %d: the rod holds %g\n", step, total);
    }
    MPI_Finalize();
    return 0;
}
