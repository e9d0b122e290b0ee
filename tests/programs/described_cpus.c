/* Preloaded into another launcher, so that it binds ranks on a described machine of 16 CPUs.
 * Nothing is bound. Each mask is written to the file $MASKS/PID, where the rank finds it. */
#define _GNU_SOURCE
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

int sched_setaffinity(pid_t pid, size_t size, const cpu_set_t *set) {
    char path[4096];
    snprintf(path, sizeof path, "%s/%d", getenv("MASKS"), pid ? pid : getpid());
    FILE *file = fopen(path, "w");
    if (!file) return -1;
    for (size_t cpu = 0, written = 0; cpu < size * 8; cpu++)
        if (CPU_ISSET_S(cpu, size, set)) fprintf(file, written++ ? ",%zu" : "%zu", cpu);
    return fclose(file);
}

int sched_getaffinity(pid_t pid, size_t size, cpu_set_t *set) {
    memset(set, 0, size);
    for (int cpu = 0; cpu < 16; cpu++) CPU_SET_S(cpu, size, set);
    return 0;
}

int pthread_setaffinity_np(pthread_t thread, size_t size, const cpu_set_t *set) {
    return sched_setaffinity(0, size, set);
}

int pthread_getaffinity_np(pthread_t thread, size_t size, cpu_set_t *set) { return sched_getaffinity(0, size, set); }
