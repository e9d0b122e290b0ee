/* Programs that deal with signals themselves, chosen by the argument. Each succeeds only if that worked as it should. */
#define _GNU_SOURCE
#include <errno.h>
#include <mpi.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

enum { THREADS = 4, FAULTS = 250, PAGE = 1 << 16 };

static char *pages;
static struct sigaction replaced;
static _Atomic int handled, passed_on;

/* As a garbage collector does. It needs the fault's address, and the mask that it asked for. */
static void unprotect(int number, siginfo_t *info, void *context) {
    sigset_t mask;
    pthread_sigmask(SIG_BLOCK, NULL, &mask);
    if (!sigismember(&mask, SIGUSR2) || mprotect(info->si_addr, 1, PROT_WRITE)) _exit(2);
    handled++;
}

static void pass_on(int number, siginfo_t *info, void *context) {
    passed_on++;
    replaced.sa_sigaction(number, info, context);
}

/* As ROOT does. */
static void run_debugger(int number, siginfo_t *info, void *context) {
    char command[64];
    snprintf(command, sizeof command, "gdb -batch -readnever -p %d", getpid());
    _exit(system(command) ? 3 : 0);
}

static void install(void (*handler)(int, siginfo_t *, void *), struct sigaction *old) {
    struct sigaction action = {.sa_sigaction = handler, .sa_flags = SA_SIGINFO};
    sigaddset(&action.sa_mask, SIGUSR2);
    sigaction(SIGSEGV, &action, old);
}

static void *fault(void *page) {
    for (int round = 0; round < FAULTS; round++) {
        mprotect(page, PAGE, PROT_NONE);
        errno = EDOM;
        *(volatile char *)page = 1;
        if (*(volatile int *)&errno != EDOM) _exit(4);
    }
    return NULL;
}

static void fault_in_threads(void) {
    pthread_t threads[THREADS];
    for (int i = 0; i < THREADS; i++) pthread_create(&threads[i], NULL, fault, pages + i * PAGE);
    for (int i = 0; i < THREADS; i++) pthread_join(threads[i], NULL);
}

static int is_traced(void) {
    char status[4096] = "";
    FILE *file = fopen("/proc/self/status", "r");
    fread(status, 1, sizeof status - 1, file);
    fclose(file);
    return !strstr(status, "TracerPid:\t0");
}

int main(int argc, char **argv) {
    int status;
    const char *how = argv[1];
    pages = mmap(NULL, THREADS * PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (strcmp(how, "child")) install(strcmp(how, "debugger") ? unprotect : run_debugger, NULL);
    MPI_Init(&argc, &argv);
    if (!strcmp(how, "chain")) install(pass_on, &replaced);
    if (!strcmp(how, "child")) {
        if (fork() == 0) fault(pages);
        if (wait(&status) < 0 || WTERMSIG(status) != SIGSEGV || is_traced()) return 5;
    } else if (!strcmp(how, "debugger")) {
        fault(pages);
    } else {
        fault_in_threads();
        printf("%d handled, %d passed on\n", handled, passed_on);
        while (is_traced()) usleep(10000);
    }
    if (!strcmp(how, "abort-later")) abort();
    return MPI_Finalize();
}
