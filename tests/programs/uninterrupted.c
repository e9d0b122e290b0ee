/* Makes the system call that its rank chooses again and again, and fails if one ends early. It ends with 0 once
 * the file "stop" exists. A stop by a tracer cuts each of these calls short, unless the tracer takes care. */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/random.h>
#include <sys/socket.h>
#include <sys/uio.h>
#include <time.h>
#include <unistd.h>

#define SIZE (4 << 20)
static unsigned char bytes[SIZE], got[SIZE];

static void expect(const char *call, long result, long wanted) {
    if (result == wanted) return;
    printf("%s returned %ld, not %ld: %m\n", call, result, wanted);
    exit(1);
}

/* Returns a socket whose peer checks that no byte is lost or repeated, and then sends them all back. */
static int echoing_socket(void) {
    int ends[2];
    for (long i = 0; i < SIZE; i++) bytes[i] = i >> 12 & 0xff;
    expect("socketpair", socketpair(AF_UNIX, SOCK_STREAM, 0, ends), 0);
    if (fork() != 0) return close(ends[0]), ends[1];
    close(ends[1]);
    while (recv(ends[0], got, SIZE, MSG_WAITALL) == SIZE) {
        expect("memcmp", memcmp(got, bytes, SIZE), 0);
        expect("the peer's write", write(ends[0], got, SIZE), SIZE);
    }
    exit(0);
}

static void expect_echo(int peer, const char *call, long sent) {
    expect(call, sent, SIZE);
    expect("recv", recv(peer, got, SIZE, MSG_WAITALL), SIZE);
    expect("memcmp", memcmp(got, bytes, SIZE), 0);
}

int main(void) {
    int rank = atoi(getenv("PMI_RANK")), zero = open("/dev/zero", O_RDONLY), poller = epoll_create1(0);
    int peer = rank == 0 || rank == 3 ? echoing_socket() : -1;
    struct iovec parts[] = {{bytes, SIZE / 4}, {bytes, 0}, {bytes + SIZE / 4, SIZE / 2}, {bytes + SIZE / 4 * 3, SIZE / 4}};
    struct epoll_event event;
    printf("rank %d is ready\n", rank);
    fflush(stdout);
    while (access("stop", F_OK) != 0) {
        if (rank == 0) {
            expect_echo(peer, "write", write(peer, bytes, SIZE));
        } else if (rank == 3) {
            expect_echo(peer, "writev", writev(peer, parts, 4));
            expect_echo(peer, "sendmsg", sendmsg(peer, &(struct msghdr){.msg_iov = parts, .msg_iovlen = 4}, 0));
        } else if (rank == 1) {
            expect("read", read(zero, bytes, SIZE), SIZE);
            expect("getrandom", getrandom(bytes, SIZE / 16, 0), SIZE / 16);
        } else {
            expect("epoll_wait", epoll_wait(poller, &event, 1, 100), 0);
            expect("nanosleep", nanosleep(&(struct timespec){.tv_nsec = 100000000}, NULL), 0);
        }
    }
}
