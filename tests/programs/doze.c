/* Preloaded into a rank that is to wait for long, so that it sleeps where it would spin. Its stack stays as it was. */
#include <poll.h>
#include <signal.h>
#include <stddef.h>
#include <sys/time.h>

static void doze(int number) { poll(NULL, 0, 100); }

__attribute__((constructor)) static void begin(void) {
    /* This clock counts the process's own work, of which MPI_Init needs less than the first interval. */
    struct itimerval timer = {.it_value = {.tv_sec = 2}, .it_interval = {.tv_usec = 10000}};
    signal(SIGPROF, doze);
    setitimer(ITIMER_PROF, &timer, NULL);
}
