/* Polls for a message that never comes, and says whether the MPI library gave up the processor meanwhile. */
#include <mpi.h>
#include <stdio.h>
#include <sys/syscall.h>
#include <unistd.h>

static int yields;

/* Takes the place of the C library's, when linked with -rdynamic. */
int sched_yield(void) {
    yields++;
    return syscall(SYS_sched_yield);
}

int main(int argc, char **argv) {
    int found;
    MPI_Init(&argc, &argv);
    yields = 0;
    for (int tries = 0; tries < 100; tries++) MPI_Iprobe(MPI_ANY_SOURCE, 1, MPI_COMM_WORLD, &found, MPI_STATUS_IGNORE);
    puts(yields >= 50 ? "yields" : "spins");
    MPI_Finalize();
}
