/* Fails or hangs, on two ranks, for a reason that is easy to mistake for another. The argument names which. */
#include <mpi.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

static int rank;

/* This is correct, and hangs only if the network is at fault. Open MPI spreads large messages over all interfaces. */
static void ping(void) {
    static char data[1 << 20];
    for (int turn = 0; turn < 4; turn++) {
        if (turn % 2 == rank) MPI_Send(data, sizeof data, MPI_CHAR, 1 - rank, 0, MPI_COMM_WORLD);
        else MPI_Recv(data, sizeof data, MPI_CHAR, 1 - rank, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    }
}

/* This is correct, if /dev/shm has room for 128 MB. */
static void fill_shared_window(void) {
    char *base;
    MPI_Win window;
    MPI_Aint bytes = rank == 0 ? 128 << 20 : 0;
    MPI_Win_allocate_shared(bytes, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &base, &window);
    memset(base, 1, bytes);
    MPI_Win_free(&window);
}

static void resize_file_alone(void) {
    MPI_File file;
    MPI_File_open(MPI_COMM_WORLD, "data", MPI_MODE_CREATE | MPI_MODE_RDWR, MPI_INFO_NULL, &file);
    dprintf(STDOUT_FILENO, "rank %d: ready\n", rank);
    if (rank == 0) MPI_File_set_size(file, 100);
    MPI_Barrier(MPI_COMM_WORLD);
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    if (!strcmp(argv[1], "file")) resize_file_alone();
    dprintf(STDOUT_FILENO, "rank %d: ready\n", rank);
    if (!strcmp(argv[1], "ping")) ping();
    if (!strcmp(argv[1], "window")) fill_shared_window();
    MPI_Finalize();
    if (!strcmp(argv[1], "late")) MPI_Barrier(MPI_COMM_WORLD);
    return 0;
}
