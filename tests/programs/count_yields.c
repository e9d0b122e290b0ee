/* A preload that says at the end of a process whether it gave up the processor. UCX's calls are not counted, since it
 * yields while it starts under any launcher. A process that never loaded MPI says nothing. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <link.h>
#include <stdio.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

static int yields;

int sched_yield(void) {
    static void *last_caller;
    static int counts;
    void *caller = __builtin_return_address(0);
    if (caller != last_caller) {
        Dl_info place;
        counts = dladdr(caller, &place) && !strstr(place.dli_fname, "/libuc");
        last_caller = caller;
    }
    yields += counts;
    return syscall(SYS_sched_yield);
}

static int is_mpi(struct dl_phdr_info *object, size_t size, void *data) {
    return strstr(object->dlpi_name, "/libmpi") != NULL;
}

__attribute__((destructor)) static void report(void) {
    if (dl_iterate_phdr(is_mpi, NULL)) dprintf(1, "%s\n", yields >= 10 ? "yields" : "spins");
}
