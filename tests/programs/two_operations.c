/* Two ranks reduce with different operations. With an argument, they then wait until a debugger clears `waits`. */
#include <mpi.h>
#include <unistd.h>

volatile int waits;

int main(int argc, char **argv) {
    int rank, result;
    waits = argc > 1;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    if (rank == 0) MPI_Reduce(&rank, &result, 1, MPI_INT, MPI_SUM, 0, MPI_COMM_WORLD);
    if (rank == 1) MPI_Reduce(&rank, &result, 1, MPI_INT, MPI_MAX, 0, MPI_COMM_WORLD);
    while (waits) usleep(10000);
    MPI_Finalize();
    return 0;
}
