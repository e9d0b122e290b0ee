/* An MPI job to look into while it runs. Its ranks sleep in short ticks, so that many fit on few cores.
 * On SIGUSR2 each prints the longest that a tick has taken since the last one, which bounds any pause. */
#include <mpi.h>
#include <signal.h>
#include <stdio.h>
#include <unistd.h>

enum { TICK_MICROSECONDS = 5000 };

int answer = 4711;
static volatile sig_atomic_t asked;

static void ask(int signal) { asked = signal; }

static void tick_for_ever(void) {
    for (double last = MPI_Wtime(), longest = 0;;) {
        usleep(TICK_MICROSECONDS);
        double now = MPI_Wtime();
        if (now - last > longest) longest = now - last;
        last = now;
        if (!asked) continue;
        printf("%f\n", longest);
        longest = asked = 0;
    }
}

int main(int argc, char **argv) {
    int rank;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    signal(SIGUSR2, ask);
    setlinebuf(stdout);
    printf("%d %d\n", rank, getpid());
    tick_for_ever();
}
