/* Something to debug without the cost of an MPI library: counts until a debugger sets `done`, or until the
 * working folder holds a file named "done". While a debugger has set `chatty`, it prints every tick. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

int rank, ticks, done, chatty;
const char *greeting = "hello";

static void *idle(void *unused) {
    for (;;) pause();
    return unused;
}

static int tick(int count) {
    ticks = count;
    return count + 1;
}

int main(void) {
    rank = atoi(getenv("PMI_RANK"));
    pthread_t helper;
    pthread_create(&helper, NULL, idle, NULL);
    setvbuf(stdout, NULL, _IOLBF, 0);
    printf("rank %d is pid %d\n", rank, getpid());
    for (int count = 0; !done && access("done", F_OK);) {
        count = tick(count);
        if (chatty) printf("tick %d\n", count);
        usleep(10000);
    }
    tick(-1);
    printf("rank %d is done\n", rank);
    return 0;
}
