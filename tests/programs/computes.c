/* Spends nearly all its time computing, with one reduction after each of four long steps. */
#include <mpi.h>
#include <stdio.h>

int main(int argc, char **argv) {
    int rank;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    double sum = 0;
    for (int step = 0; step < 4; step++) {
        double x = 0.1 + 0.01 * (rank + step);
        for (long turn = 0; turn < 50000000; turn++) x = 3.9 * x * (1 - x);
        MPI_Allreduce(&x, &sum, 1, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
    }
    if (rank == 0) printf("sum=%a\n", sum);
    MPI_Finalize();
}
