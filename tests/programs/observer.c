/* Rank 0 prints on stdout all that a program might notice of its launcher's doings, and on stderr whether rankrun's
 * library is in the process. With an argument it then waits for a line of input. */
#include <dlfcn.h>
#include <fenv.h>
#include <mpi.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static int file_has(const char *path, const char *text) {
    char line[1024];
    int found = 0;
    FILE *file = fopen(path, "r");
    while (file && fgets(line, sizeof line, file)) found |= strstr(line, text) != NULL;
    if (file) fclose(file);
    return found;
}

static void describe_signals(void) {
    sigset_t blocked, pending;
    sigprocmask(SIG_BLOCK, NULL, &blocked);
    sigpending(&pending);
    for (int number = 1; number < NSIG; number++) {
        struct sigaction action;
        if (sigaction(number, NULL, &action) != 0) continue;
        int handling = action.sa_handler == SIG_DFL ? 0 : action.sa_handler == SIG_IGN ? 1 : 2;
        printf("%d%d%d ", handling, sigismember(&blocked, number), sigismember(&pending, number));
    }
    puts("");
}

int main(int argc, char **argv) {
    int rank, interrupted = 0;
    fesetround(FE_UPWARD);
    MPI_Init(&argc, &argv);
    const char *loader_error = dlerror();
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    double sum = 1;
    for (int step = 0; step < 10; step++) {
        double mine = sum / (3 + rank + step);
        MPI_Allreduce(&mine, &sum, 1, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
        interrupted += poll(NULL, 0, 2) != 0;
    }
    if (rank == 0) {
        printf("sum %a, %d calls interrupted, rounds up: %d\n", sum, interrupted, fegetround() == FE_UPWARD);
        printf("loader: %s\ntraced: %d\n", loader_error, !file_has("/proc/self/status", "TracerPid:\t0"));
        describe_signals();
        fflush(stdout);
        /* A child's variables, and its descriptors that lead to our library. */
        if (system("env | cut -d= -f1 | sort; ls -l /proc/self/fd 2>&1 | grep -c memfd:rankrun; true") != 0) return 1;
        fprintf(stderr, "%s\n", file_has("/proc/self/maps", "memfd:rankrun") ? "with the library" : "left alone");
        if (argc > 1) {
            dprintf(1, "pid %d\n", getpid());
            getchar();
        }
    }
    MPI_Finalize();
}
