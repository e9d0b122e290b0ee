/* The nanoseconds that some MPI calls take. A rank sends its messages to itself, so that no peer holds it up. */
#include <mpi.h>
#include <stdio.h>

enum { BATCHES = 400, ROUNDS = 500 };
static double in, out;

static void reduce(void) { MPI_Allreduce(&out, &in, 1, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD); }

static void blocking(void) {
    MPI_Request request;
    MPI_Irecv(&in, 1, MPI_DOUBLE, 0, 0, MPI_COMM_SELF, &request);
    MPI_Send(&out, 1, MPI_DOUBLE, 0, 0, MPI_COMM_SELF);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
}

static void immediate(void) {
    MPI_Request requests[2];
    MPI_Status statuses[2];
    MPI_Irecv(&in, 1, MPI_DOUBLE, 0, 0, MPI_COMM_SELF, &requests[0]);
    MPI_Isend(&out, 1, MPI_DOUBLE, 0, 0, MPI_COMM_SELF, &requests[1]);
    MPI_Waitall(2, requests, statuses);
}

static void exchange(void) {
    MPI_Sendrecv(&out, 1, MPI_DOUBLE, 0, 0, &in, 1, MPI_DOUBLE, 0, 0, MPI_COMM_SELF, MPI_STATUS_IGNORE);
}

/* The fastest batch is the one that nothing else disturbed. */
static void measure(const char *name, int calls, void (*round)(void)) {
    double least = 1;
    int rank;
    for (int batch = 0; batch < BATCHES; batch++) {
        double began = MPI_Wtime();
        for (int turn = 0; turn < ROUNDS; turn++) round();
        double taken = MPI_Wtime() - began;
        if (taken < least) least = taken;
    }
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    if (rank == 0) printf("%s: %.1f ns\n", name, least * 1e9 / ROUNDS / calls);
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    measure("Irecv, Send, Wait", 3, blocking);
    measure("Irecv, Isend, Waitall", 3, immediate);
    measure("Sendrecv", 1, exchange);
    measure("Allreduce", 1, reduce);
    MPI_Finalize();
}
