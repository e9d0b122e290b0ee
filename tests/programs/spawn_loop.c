/* spawn_loop COUNT BATCH: spawns one child after another. After each batch it prints the time for a spawn, and waits
   for a line on stdin or its end, so that a test can measure what the launcher has kept. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

int main(int argc, char **argv) {
    MPI_Comm other;
    char line[16];
    MPI_Init(&argc, &argv);
    MPI_Comm_get_parent(&other);
    if (other != MPI_COMM_NULL) {
        MPI_Comm_disconnect(&other);
    } else {
        int count = atoi(argv[1]), batch = atoi(argv[2]);
        double start = MPI_Wtime();
        for (int done = 1; done <= count; done++) {
            MPI_Comm_spawn(argv[0], MPI_ARGV_NULL, 1, MPI_INFO_NULL, 0, MPI_COMM_SELF, &other, MPI_ERRCODES_IGNORE);
            MPI_Comm_disconnect(&other);
            if (done % batch) continue;
            printf("%.1f ms each after %d, under %d\n", (MPI_Wtime() - start) * 1000 / batch, done, getppid());
            fflush(stdout);
            fgets(line, sizeof line, stdin);
            start = MPI_Wtime();
        }
    }
    MPI_Finalize();
    return 0;
}
