/* holds_memory MEGABYTES [wait | kill]
 *
 * The last rank grows to that resident size, and the others to a quarter of it. Then each gives the memory back and
 * ends. With "wait" they first say "ready" and wait for a file named "go"; with "kill" the last rank kills itself. */
#include <mpi.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

static size_t resident_bytes(void) {
    size_t pages = 0;
    FILE *statm = fopen("/proc/self/statm", "r");
    if (!statm || fscanf(statm, "%*u %zu", &pages) != 1) abort();
    fclose(statm);
    return pages * sysconf(_SC_PAGESIZE);
}

int main(int argc, char **argv) {
    int rank, size;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    const char *then = argc > 2 ? argv[2] : "";
    int is_last = rank == size - 1;
    MPI_Barrier(MPI_COMM_WORLD);

    size_t missing = ((size_t)atoi(argv[1]) << 20) / (is_last ? 1 : 4) - resident_bytes();
    char *block = mmap(NULL, missing, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
    if (block == MAP_FAILED) abort();
    if (strcmp(then, "wait") == 0) {
        puts("ready");
        fflush(stdout);
        while (access("go", F_OK) != 0) usleep(10000);
    }
    MPI_Barrier(MPI_COMM_WORLD);
    if (strcmp(then, "kill") == 0) {
        if (is_last) raise(SIGKILL);
        pause();
    }
    munmap(block, missing);
    MPI_Finalize();
    return 0;
}
