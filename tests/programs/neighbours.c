/* Prints which ranks share this rank's node, after passing a message round all of them. */
#include <mpi.h>
#include <stdio.h>

int main(int argc, char **argv) {
    int rank, size, count, left, members[64];
    MPI_Comm node;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    MPI_Sendrecv(&rank, 1, MPI_INT, (rank + 1) % size, 0, &left, 1, MPI_INT, (rank + size - 1) % size, 0,
                 MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    if (size > 64 || (left + 1) % size != rank) MPI_Abort(MPI_COMM_WORLD, 1);
    MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &node);
    MPI_Comm_size(node, &count);
    MPI_Allgather(&rank, 1, MPI_INT, members, 1, MPI_INT, node);
    char line[512];
    int length = sprintf(line, "%d:", rank);
    for (int i = 0; i < count; i++) length += sprintf(line + length, " %d", members[i]);
    puts(line);
    MPI_Comm_free(&node);
    MPI_Finalize();
    return 0;
}
