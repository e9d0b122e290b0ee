/* Rank 1 leaves in the way that the argument names, and rank 0 goes on.
 * Rank 0 "works" outside MPI until the working directory has a file named `done`. */
#include <mpi.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static volatile sig_atomic_t signalled;

static void remember(int number) { signalled = number; }

static void await_file(const char *name) {
    while (access(name, F_OK)) usleep(10000);
}

static void work(void) {
    await_file("done");
    dprintf(STDOUT_FILENO, "results written\n");
}

static void receive_from_rank_1(void) {
    int word;
    MPI_Recv(&word, 1, MPI_INT, 1, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
}

int main(int argc, char **argv) {
    const char *how = argc > 1 ? argv[1] : "";
    int rank;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    signal(SIGUSR1, remember);
    signal(SIGTERM, remember);
    signal(SIGQUIT, SIG_IGN);
    MPI_Barrier(MPI_COMM_WORLD);
    dprintf(STDOUT_FILENO, "rank %d is pid %d\n", rank, getpid());

    if (!strcmp(how, "quick-exit")) {
        /* Correct, though it skips the exit handler from which newer MPICH tells the launcher. */
        MPI_Finalize();
        if (rank == 1) _exit(0);
        work();
        return 0;
    }
    if (!strcmp(how, "checkpoint")) {
        while (!signalled) usleep(10000);
        if (rank == 0) work();
        return 0;
    }
    if (!strcmp(how, "late-failure")) {
        await_file("fail");
        if (rank == 1) _exit(1);
        receive_from_rank_1();
    }
    if (!strcmp(how, "early-return")) {
        if (rank == 1) return 0;
        receive_from_rank_1();
    }
    if (!strcmp(how, "crash")) {
        MPI_Barrier(MPI_COMM_WORLD);
        if (rank == 1) *(volatile int *)8 = 1;
        receive_from_rank_1();
    }
    if (!strcmp(how, "unfinalized")) return 0;
    if (!strcmp(how, "abort")) MPI_Abort(MPI_COMM_WORLD, atoi(argv[2]));
    MPI_Finalize();
    if (!strcmp(how, "late-call")) MPI_Barrier(MPI_COMM_WORLD);
    return 0;
}
