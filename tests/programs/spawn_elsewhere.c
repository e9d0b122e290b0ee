/* Spawns one rank of itself on the host that its argument names, and prints where both ran. */
#include <mpi.h>
#include <stdio.h>

int main(int argc, char **argv) {
    char here[MPI_MAX_PROCESSOR_NAME] = "", there[MPI_MAX_PROCESSOR_NAME];
    int length;
    MPI_Comm other;
    MPI_Init(&argc, &argv);
    MPI_Get_processor_name(here, &length);
    MPI_Comm_get_parent(&other);
    if (other != MPI_COMM_NULL) {
        MPI_Send(here, sizeof here, MPI_CHAR, 0, 0, other);
    } else {
        MPI_Info info;
        MPI_Info_create(&info);
        MPI_Info_set(info, "host", argv[1]);
        MPI_Comm_spawn(argv[0], MPI_ARGV_NULL, 1, info, 0, MPI_COMM_WORLD, &other, MPI_ERRCODES_IGNORE);
        MPI_Info_free(&info);
        MPI_Recv(there, sizeof there, MPI_CHAR, 0, 0, other, MPI_STATUS_IGNORE);
        printf("%s spawned a rank on %s\n", here, there);
    }
    MPI_Comm_disconnect(&other);
    MPI_Finalize();
}
