/* Spawning, published names and ways of ending. The first argument chooses what to do. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static int rank, size;
static char *self;

/* Every process of both worlds adds one, which shows that they can all talk. */
static int count_and_part(MPI_Comm *link) {
    int one = 1, count;
    MPI_Allreduce(&one, &count, 1, MPI_INT, MPI_SUM, *link);
    MPI_Comm_disconnect(link);
    return count;
}

/* spawn COUNT HOST ARGUMENT...: "-" is any host. */
static void spawn(char **args) {
    MPI_Info info;
    MPI_Comm children;
    MPI_Info_create(&info);
    if (strcmp(args[1], "-")) MPI_Info_set(info, "host", args[1]);
    MPI_Comm_spawn(self, args + 2, atoi(args[0]), info, 0, MPI_COMM_WORLD, &children, MPI_ERRCODES_IGNORE);
    MPI_Info_free(&info);
    int count = count_and_part(&children);
    if (rank == 0) printf("%d spawned %d\n", size, count);
}

static void spawn_two_programs(void) {
    char *commands[] = {self, self}, *first[] = {"say", "a b=c;d\\e", NULL}, *second[] = {"say", "second", NULL};
    char **args[] = {first, second};
    MPI_Info infos[] = {MPI_INFO_NULL, MPI_INFO_NULL};
    MPI_Comm children;
    MPI_Comm_spawn_multiple(2, commands, args, (int[]){1, 1}, infos, 0, MPI_COMM_WORLD, &children, MPI_ERRCODES_IGNORE);
    int count = count_and_part(&children);
    if (rank == 0) printf("%d spawned %d\n", size, count);
}

static void spawn_missing_program(void) {
    MPI_Comm children;
    int error = MPI_Comm_spawn("./missing", MPI_ARGV_NULL, 1, MPI_INFO_NULL, 0, MPI_COMM_WORLD, &children,
                               MPI_ERRCODES_IGNORE);
    puts(error ? "refused" : "spawned");
}

static void say(const char *word) {
    int *appnum, found;
    MPI_Comm_get_attr(MPI_COMM_WORLD, MPI_APPNUM, &appnum, &found);
    printf("rank %d of %d, program %d, on %s: %s\n", rank, size, found ? *appnum : -1, getenv("PMI_HOSTNAME"), word);
}

static void look_up(const char *name) {
    char port[MPI_MAX_PORT_NAME];
    printf("%s is %s\n", name, MPI_Lookup_name(name, MPI_INFO_NULL, port) ? "unknown" : port);
}

/* The first rank publishes, and the last one looks. */
static void names(void) {
    if (rank == 0) MPI_Publish_name("ocean", MPI_INFO_NULL, "pacific");
    MPI_Barrier(MPI_COMM_WORLD);
    if (rank == size - 1) look_up("ocean");
    MPI_Barrier(MPI_COMM_WORLD);
    if (rank == 0) MPI_Unpublish_name("ocean", MPI_INFO_NULL, "pacific");
    MPI_Barrier(MPI_COMM_WORLD);
    if (rank == size - 1) look_up("ocean");
}

int main(int argc, char **argv) {
    MPI_Comm parent;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    MPI_Comm_get_parent(&parent);
    setvbuf(stdout, NULL, _IOLBF, 0);
    self = argv[0];
    const char *mode = argv[1];
    if (!strcmp(mode, "spawn")) spawn(argv + 2);
    if (!strcmp(mode, "multiple")) spawn_two_programs();
    if (!strcmp(mode, "say")) say(argv[2]);
    if (!strcmp(mode, "system") && rank == 0 && system(argv[2])) MPI_Abort(MPI_COMM_WORLD, 1);
    if (!strcmp(mode, "abort") && rank == size - 1) MPI_Abort(MPI_COMM_WORLD, 17);
    if (!strcmp(mode, "abort") || !strcmp(mode, "wait")) {
        printf("waiting as %d\n", getpid());
        for (;;) pause();
    }

    MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN);
    MPI_Comm_set_errhandler(MPI_COMM_SELF, MPI_ERRORS_RETURN);
    if (!strcmp(mode, "missing")) spawn_missing_program();
    if (!strcmp(mode, "names")) names();
    if (!strcmp(mode, "publish")) puts(MPI_Publish_name(argv[2], MPI_INFO_NULL, argv[3]) ? "refused" : "published");
    if (!strcmp(mode, "lookup")) look_up(argv[2]);
    if (parent != MPI_COMM_NULL) count_and_part(&parent);
    MPI_Finalize();
    return 0;
}
