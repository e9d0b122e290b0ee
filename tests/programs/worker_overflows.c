/* Has OpenMP start and end many threads, and then one of them outgrows a stack of 64 KB. */
#include <mpi.h>
#include <omp.h>
#include <pthread.h>
#include <sched.h>
#include <stdio.h>

static int mappings(void) {
    int count = 0;
    FILE *file = fopen("/proc/self/maps", "r");
    for (int letter; (letter = getc(file)) != EOF;) count += letter == '\n';
    fclose(file);
    return count;
}

/* A team ends with the thread that leads it. */
static void *lead_team(void *unused) {
#pragma omp parallel num_threads(2)
    sched_yield();
    return unused;
}

static double smooth(int level) {
    volatile double cells[256] = {level};
    return level == 0 ? 0 : cells[0] + smooth(level - 1);
}

int main(int argc, char **argv) {
    enum { TEAMS = 200 };
    int provided;
    MPI_Init_thread(&argc, &argv, MPI_THREAD_FUNNELED, &provided);
    int before = mappings();
    for (int team = 0; team < TEAMS; team++) {
        pthread_t leader;
        if (!pthread_create(&leader, NULL, lead_team, NULL)) pthread_join(leader, NULL);
    }
    if (mappings() - before < TEAMS) dprintf(1, "ended threads left nothing\n");
#pragma omp parallel num_threads(2)
    if (omp_get_thread_num() == 1) smooth(1000);
    return MPI_Finalize();
}
