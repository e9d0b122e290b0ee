/* Rank 1 receives an int as a float. With an argument, both ranks then wait until a debugger clears `waits`. */
#include <mpi.h>
#include <unistd.h>

volatile int waits;

int main(int argc, char **argv) {
    int rank, sent = 1;
    float received;
    waits = argc > 1;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    if (rank == 0) MPI_Send(&sent, 1, MPI_INT, 1, 0, MPI_COMM_WORLD);
    if (rank == 1) MPI_Recv(&received, 1, MPI_FLOAT, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    while (waits) usleep(10000);
    MPI_Finalize();
    return 0;
}
