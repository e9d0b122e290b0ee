/* A library that starts a thread as it is loaded, as OpenBLAS does. */
#include <pthread.h>

static void *rest(void *nothing) { return nothing; }

__attribute__((constructor)) static void start(void) {
    pthread_t thread;
    if (pthread_create(&thread, NULL, rest, NULL) == 0) pthread_join(thread, NULL);
}
