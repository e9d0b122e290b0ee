/* Prints the rank, the size of the world and how many ranks share this node, after a collective that needs them all. */
#include <mpi.h>
#include <stdio.h>

int main(int argc, char **argv) {
    int rank, size, on_node, sum;
    MPI_Comm node;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &node);
    MPI_Comm_size(node, &on_node);
    MPI_Allreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    if (sum != size * (size - 1) / 2) MPI_Abort(MPI_COMM_WORLD, 1);
    printf("rank %d of %d, %d on this node\n", rank, size, on_node);
    MPI_Comm_free(&node);
    MPI_Finalize();
    return 0;
}
