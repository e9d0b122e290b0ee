/* The least that serving pmi_exchange can cost: N children each make as many round trips to a bare epoll echo.
 *
 *   ./echo_floor 256 */
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

enum { OTHER_CALLS = 7, MESSAGE = 100, BATCH = 64 };

static char buffer[MESSAGE];

static int ask(int fd, int calls) {
    while (calls-- > 0)
        if (write(fd, buffer, MESSAGE) != MESSAGE || read(fd, buffer, MESSAGE) != MESSAGE) return 1;
    return 0;
}

int main(int argc, char **argv) {
    if (argc < 2) return 2;
    int count = atoi(argv[1]), poller = epoll_create1(0), status;
    for (int i = 0; i < count; i++) {
        int pair[2];
        if (socketpair(AF_UNIX, SOCK_STREAM, 0, pair)) return 1;
        if (fork() == 0) _exit(ask(pair[1], count + OTHER_CALLS));
        close(pair[1]);
        epoll_ctl(poller, EPOLL_CTL_ADD, pair[0], &(struct epoll_event){EPOLLIN, {.fd = pair[0]}});
    }
    for (int open = count; open > 0;) {
        struct epoll_event events[BATCH];
        for (int ready = epoll_wait(poller, events, BATCH, -1); ready-- > 0;) {
            int fd = events[ready].data.fd;
            if (read(fd, buffer, MESSAGE) > 0 && write(fd, buffer, MESSAGE) > 0) continue;
            epoll_ctl(poller, EPOLL_CTL_DEL, fd, NULL);
            open--;
        }
    }
    while (wait(&status) > 0)
        if (status) return 1;
    return 0;
}
