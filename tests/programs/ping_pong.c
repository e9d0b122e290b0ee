/* ping_pong BYTES ROUNDS: ranks 0 and 1 pass one message back and forth. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

int main(int argc, char **argv) {
    int rank, bytes = atoi(argv[1]), rounds = atoi(argv[2]);
    char *message = calloc(1, bytes);
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    double began = MPI_Wtime();
    for (int turn = 0; turn < 2 * rounds; turn++) {
        if (turn % 2 == rank) MPI_Send(message, bytes, MPI_BYTE, !rank, 0, MPI_COMM_WORLD);
        else MPI_Recv(message, bytes, MPI_BYTE, !rank, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    }
    if (rank == 0) printf("one way: %.3f us\n", (MPI_Wtime() - began) / rounds * 5e5);
    MPI_Finalize();
}
