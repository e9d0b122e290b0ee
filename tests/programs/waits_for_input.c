/* An MPI job that stays up without spinning: after a barrier, rank 0 waits for a line and the others for a signal. */
#include <mpi.h>
#include <stdio.h>
#include <unistd.h>

int main(int argc, char **argv) {
    int rank;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Barrier(MPI_COMM_WORLD);
    printf("rank %d is pid %d\n", rank, getpid());
    fflush(stdout);
    if (rank != 0) pause();
    getchar();
    MPI_Abort(MPI_COMM_WORLD, 3);
}
