/* The rank of tests/soak. It exchanges a value in PMI-1, prints LINES numbered lines with a barrier after each of
 * ROUNDS shares, waits until the file GATE exists, and prints one line more. All the while it has a child, which
 * only the launcher's clean-up ends if the rank dies. With -DWITH_MPI, a real MPI library does the talking.
 *
 *   mpiexec -n 4 ./soak_rank GATE LINES ROUNDS
 *
 * Each of these variables names a rank, or "all", that behaves awkwardly:
 *   SOAK_DESERTS  exits with 0 at the gate, while the others go on to a barrier
 *   SOAK_LEAVES   exits with 0 after the last barrier without finalizing, and the others work on for 6 s
 *   SOAK_DETACHES leaves all its printing to a process in a new session, which outlives it
 *   SOAK_SPAWNS   spawns a world in each round (without MPI only)
 *   SOAK_SPINS    keeps a processor busy at the gate, and with MPI sends messages to itself
 *   SOAK_CRASHES  writes through a null pointer after the gate
 *   SOAK_ABORTS   calls MPI_Abort with 7 after the gate (with MPI only)
 *   SOAK_STRAYS   waits after the gate for a message that nobody sends (with MPI only) */
#include <limits.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

/* The soak looks for these functions in stacks, and sets breakpoints on them. */
#define VISIBLE __attribute__((noinline))

static int rank;

#ifdef WITH_MPI
#include <mpi.h>

static void begin(void) {
    int size;
    MPI_Init(NULL, NULL);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    if (size != atoi(getenv("PMI_SIZE"))) MPI_Abort(MPI_COMM_WORLD, 3);
}

static void spawn(void) { abort(); }
static void barrier(void) { MPI_Barrier(MPI_COMM_WORLD); }
static void give_up(void) { MPI_Abort(MPI_COMM_WORLD, 7); }
static void stray(void) { MPI_Recv(NULL, 0, MPI_INT, !rank, 9, MPI_COMM_WORLD, MPI_STATUS_IGNORE); }
VISIBLE void end(void) { MPI_Finalize(); }

static void spin(void) {
    int copy;
    MPI_Sendrecv(&rank, 1, MPI_INT, rank, 0, &copy, 1, MPI_INT, rank, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
}
#else
static int fd;
static char reply[1024];

static void call(const char *expected, const char *format, ...) {
    va_list args;
    va_start(args, format);
    vdprintf(fd, format, args);
    va_end(args);
    size_t have = 0;
    do {
        ssize_t got = read(fd, reply + have, sizeof reply - 1 - have);
        /* Like a library that hangs: whoever closed the socket has to end us too. */
        while (got <= 0) pause();
        have += got;
    } while (reply[have - 1] != '\n');
    reply[have] = 0;
    if (!strstr(reply, expected)) {
        fprintf(stderr, "rank %d expected %s and got %s", rank, expected, reply);
        exit(1);
    }
}

static void barrier(void) { call("cmd=barrier_out", "cmd=barrier_in\n"); }

static void begin(void) {
    int next = (rank + 1) % atoi(getenv("PMI_SIZE"));
    char space[256], value[32];
    fd = atoi(getenv("PMI_FD"));
    call("rc=0", "cmd=init pmi_version=1 pmi_subversion=1\n");
    call("kvsname=", "cmd=get_my_kvsname\n");
    sscanf(strstr(reply, "kvsname="), "kvsname=%255s", space);
    call("rc=0", "cmd=put kvsname=%s key=card-%d value=<%d>\n", space, rank, rank);
    barrier();
    sprintf(value, "<%d>", next);
    call(value, "cmd=get kvsname=%s key=card-%d\n", space, next);
}

static void spawn(void) {
    call("rc=0", "mcmd=spawn\nnprocs=1\nexecname=true\ntotspawns=1\nspawnssofar=1\nargcnt=0\npreput_num=0\n"
                 "info_num=0\nendcmd\n");
}

static void give_up(void) { abort(); }
static void stray(void) { abort(); }
static void spin(void) {}
VISIBLE void end(void) { call("cmd=finalize_ack", "cmd=finalize\n"); }
#endif

/* Each write is whole lines and atomic, so a line that arrives in pieces was cut by the launcher. */
static void print(long from, long to) {
    char text[PIPE_BUF];
    while (from < to) {
        int length = 0;
        for (; from < to && length < PIPE_BUF - 200; from++)
            length += sprintf(text + length, "%d %0*ld\n", rank, (int)(from * 37 % 150), from);
        if (write(1, text, length) != length) exit(1);
    }
}

static int is_named_by(const char *variable) {
    const char *value = getenv(variable);
    return value && (strcmp(value, "all") == 0 || atoi(value) == rank);
}

VISIBLE void wait_a_little(void) {
    if (is_named_by("SOAK_SPINS")) spin();
    else usleep(10000);
}

VISIBLE void fail(int *nowhere) {
    if (is_named_by("SOAK_CRASHES")) *nowhere = 1;
    if (is_named_by("SOAK_STRAYS")) stray();
    if (is_named_by("SOAK_ABORTS")) give_up();
    /* From 4.1 on, MPICH may return from MPI_Abort. */
    while (is_named_by("SOAK_ABORTS")) pause();
}

int main(int argc, char **argv) {
    if (argc != 4 || !getenv("PMI_FD")) return 2;
    rank = atoi(getenv("PMI_RANK"));
    long lines = atol(argv[2]), rounds = atol(argv[3]);
    int detaches = is_named_by("SOAK_DETACHES");

    signal(SIGPIPE, SIG_IGN);
    pid_t child = fork();
    if (child < 0) return 1;
    while (child == 0) close(atoi(getenv("PMI_FD"))), close(1), close(2), pause();

    begin();
    for (long round = 0; round < rounds; round++) {
        if (!detaches) print(lines * round / rounds, lines * (round + 1) / rounds);
        if (is_named_by("SOAK_SPAWNS")) spawn();
        barrier();
    }
    while (access(argv[1], F_OK) != 0) wait_a_little();
    fail((int *)argv[argc]);
    if (is_named_by("SOAK_DESERTS")) return 0;
    barrier();
    if (!is_named_by("SOAK_LEAVES")) {
        if (getenv("SOAK_LEAVES")) sleep(6);
        end();
    }
    kill(child, SIGKILL);
    waitpid(child, NULL, 0);
    if (detaches) {
        if (fork() > 0) return 0;
        setsid();
    }
    print(detaches ? 0 : lines, lines + 1);
    fprintf(stderr, "last words of %d\n", rank);
    return 0;
}
