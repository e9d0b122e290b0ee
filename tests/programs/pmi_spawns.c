/* pmi_spawns COUNT BATCH: as spawn_loop.c, but speaks PMI-1 itself, so that a spawn takes about a millisecond. */
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

static int pmi;

static void await_reply(void) {
    char reply[1024];
    ssize_t length;
    do length = read(pmi, reply, sizeof reply);
    while (length > 0 && reply[length - 1] != '\n');
    if (length <= 0) exit(1);
}

static void ask(const char *request) {
    dprintf(pmi, "cmd=%s\n", request);
    await_reply();
}

static double milliseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1e3 + now.tv_nsec / 1e6;
}

static void spawn_all(const char *self, int count, int batch) {
    sigset_t signals;
    char line[16];
    int signal;
    sigemptyset(&signals);
    sigaddset(&signals, SIGUSR2);
    sigprocmask(SIG_BLOCK, &signals, NULL);
    double start = milliseconds();
    for (int done = 1; done <= count; done++) {
        dprintf(pmi, "mcmd=spawn\nnprocs=1\nexecname=%s\ntotspawns=1\nspawnssofar=1\nargcnt=1\narg1=%d\n"
                     "preput_num=1\npreput_key_0=port\npreput_val_0=%0500d\ninfo_num=0\nendcmd\n", self, getpid(), done);
        await_reply();
        sigwait(&signals, &signal);
        if (done % batch) continue;
        printf("%.1f ms each after %d, under %d\n", (milliseconds() - start) / batch, done, getppid());
        fflush(stdout);
        fgets(line, sizeof line, stdin);
        start = milliseconds();
    }
}

int main(int argc, char **argv) {
    pmi = atoi(getenv("PMI_FD"));
    ask("init pmi_version=1 pmi_subversion=1");
    ask("put kvsname=ignored key=card value=here");
    ask("barrier_in");
    if (argc == 3) spawn_all(argv[0], atoi(argv[1]), atoi(argv[2]));
    else fputs("a child was here\n", stderr);
    ask("finalize");
    if (argc == 2) kill(atoi(argv[1]), SIGUSR2);
    return 0;
}
