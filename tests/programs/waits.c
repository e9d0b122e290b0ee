/* Passes a token round all ranks, so that each has to wait. The argument says how: "block" or "test".
 * With "probe" it waits for ever. With -DSPAWNS it first adds one rank. */
#include <mpi.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

static void receive(int *token, int from, MPI_Comm ring, int polls) {
    MPI_Request request;
    if (!polls) {
        MPI_Recv(token, 1, MPI_INT, from, 0, ring, MPI_STATUS_IGNORE);
        return;
    }
    MPI_Irecv(token, 1, MPI_INT, from, 0, ring, &request);
    for (int done = 0; !done;) MPI_Test(&request, &done, MPI_STATUS_IGNORE);
}

int main(int argc, char **argv) {
    int rank, size, token = 0, polls = !strcmp(argv[1], "test");
    MPI_Comm ring = MPI_COMM_WORLD, relatives = MPI_COMM_NULL;
    MPI_Init(&argc, &argv);
#ifdef SPAWNS
    MPI_Comm_get_parent(&relatives);
    int is_child = relatives != MPI_COMM_NULL;
    if (!is_child) MPI_Comm_spawn(argv[0], argv + 1, 1, MPI_INFO_NULL, 0, ring, &relatives, MPI_ERRCODES_IGNORE);
    MPI_Intercomm_merge(relatives, is_child, &ring);
#endif
    if (!strcmp(argv[1], "probe")) {
        dprintf(1, "probing\n");
        for (int found = 0; !found;) MPI_Iprobe(MPI_ANY_SOURCE, 1, ring, &found, MPI_STATUS_IGNORE);
    }
    MPI_Comm_rank(ring, &rank);
    MPI_Comm_size(ring, &size);
    for (int round = 0; round < 40; round++) {
        if (rank > 0) receive(&token, rank - 1, ring, polls);
        token++;
        usleep(200); /* With a CPU each, the ranks could otherwise be too quick for any to wait. */
        MPI_Send(&token, 1, MPI_INT, (rank + 1) % size, 0, ring);
        if (rank == 0) receive(&token, size - 1, ring, polls);
    }
    if (relatives != MPI_COMM_NULL) {
        MPI_Comm_free(&ring);
        MPI_Comm_disconnect(&relatives);
    }
    MPI_Finalize();
    return rank == 0 && token != 40 * size;
}
