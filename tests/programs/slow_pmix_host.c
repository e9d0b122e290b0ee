/* Preloaded into rankrun, this holds up the proxy's thread each time it has woken the thread of libpmix.
 * On a busy machine the scheduler does the same, now and then. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

void event_active(void *event, int flags, short calls) {
    void (*next)(void *, int, short) = dlsym(RTLD_NEXT, "event_active");
    next(event, flags, calls);
    if (strcmp(program_invocation_short_name, "rankrun") == 0 && syscall(SYS_gettid) == getpid()) usleep(50000);
}
