/* Never ends, in the way that the argument names. Each rank says "ready" first. */
#include <mpi.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

static volatile int converged;

static void combine(void *in, void *out, int *count, MPI_Datatype *type) {
    while (!converged) continue;
}

int main(int argc, char **argv) {
    /* It puts every call of MPI far from the outer end of the stack. */
    double field[200000];
    int rank;
    MPI_Op operation;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Op_create(combine, 1, &operation);
    dprintf(STDOUT_FILENO, "rank %d: ready\n", rank);
    if (!strcmp(argv[1], "operation")) MPI_Reduce(&rank, field, 1, MPI_INT, operation, 0, MPI_COMM_WORLD);
    if (!strcmp(argv[1], "receive") && rank == 0) MPI_Recv(field, 1, MPI_INT, 1, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    /* Healthy, though no variable ever changes. */
    while (!strcmp(argv[1], "barriers")) {
        if (rank == 0) usleep(50000);
        MPI_Barrier(MPI_COMM_WORLD);
    }
    MPI_Finalize();
    return 0;
}
