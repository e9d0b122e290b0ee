/* Prints how many ranks Open MPI finds on this rank's socket. */
#include <mpi.h>
#include <stdio.h>

int main(int argc, char **argv) {
    int size;
    MPI_Comm socket;
    MPI_Init(&argc, &argv);
    MPI_Comm_split_type(MPI_COMM_WORLD, OMPI_COMM_TYPE_SOCKET, 0, MPI_INFO_NULL, &socket);
    MPI_Comm_size(socket, &size);
    printf("%d\n", size);
    MPI_Comm_free(&socket);
    MPI_Finalize();
    return 0;
}
