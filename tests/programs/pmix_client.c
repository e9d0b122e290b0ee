/* Uses libpmix directly, in the ways that an MPICH built against it does. Rank 0 prints what it is told.
 * With a host as its argument, it spawns two copies of itself there. With "stall", it waits to be killed. */
#include <pmix.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define CHECK(call) check(call, #call)

static pmix_proc_t me;

static void check(pmix_status_t status, const char *call) {
    if (status == PMIX_SUCCESS) return;
    fprintf(stderr, "%s: %s\n", call, PMIx_Error_string(status));
    exit(1);
}

static pmix_proc_t member(const char *space, pmix_rank_t rank) {
    pmix_proc_t proc;
    PMIX_LOAD_PROCID(&proc, space, rank);
    return proc;
}

static pmix_value_t *get(pmix_proc_t proc, const char *key) {
    pmix_value_t *value;
    check(PMIx_Get(&proc, key, NULL, 0, &value), key);
    return value;
}

static void put(const char *key, char *text) {
    pmix_value_t value = {.type = PMIX_STRING, .data.string = text};
    CHECK(PMIx_Put(PMIX_GLOBAL, key, &value));
    CHECK(PMIx_Commit());
}

static void fence(const pmix_proc_t *members, size_t count, bool with_data) {
    pmix_info_t collect;
    PMIx_Info_load(&collect, PMIX_COLLECT_DATA, &with_data, PMIX_BOOL);
    CHECK(PMIx_Fence(members, count, &collect, 1));
}

static void meet(const char *children, pmix_proc_t parent) {
    printf("%u children\n", get(member(children, PMIX_RANK_WILDCARD), PMIX_JOB_SIZE)->data.uint32);
    fence((pmix_proc_t[]){member(children, 0), member(children, 1), parent}, 3, true);
}

static void spawn(char *program, const char *host) {
    pmix_info_t where;
    pmix_nspace_t children;
    PMIx_Info_load(&where, PMIX_HOST, host, PMIX_STRING);
    pmix_app_t app = {.cmd = program, .maxprocs = 2, .info = &where, .ninfo = 1};
    put("greeting", "hello");
    CHECK(PMIx_Spawn(NULL, 0, &app, 1, children));
    meet(children, me);
}

static void print_nodes(void) {
    char *nodes;
    CHECK(PMIx_Resolve_nodes(me.nspace, &nodes));
    for (char *node; (node = strsep(&nodes, ","));) {
        pmix_proc_t *peers;
        size_t count;
        CHECK(PMIx_Resolve_peers(node, me.nspace, &peers, &count));
        printf("%s has", node);
        for (size_t i = 0; i < count; i++) printf(" %u", peers[i].rank);
        puts("");
    }
}

static void look_up(const char *name) {
    pmix_pdata_t entry = {0};
    strcpy(entry.key, name);
    printf("%s is %s\n", name, PMIx_Lookup(&entry, 1, NULL, 0) == PMIX_SUCCESS ? entry.value.data.string : "unknown");
}

static void names(void) {
    pmix_info_t entry = {.key = "ocean", .value = {.type = PMIX_STRING, .data.string = "pacific"}};
    CHECK(PMIx_Publish(&entry, 1));
    look_up("ocean");
    CHECK(PMIx_Unpublish((char *[]){"ocean", NULL}, NULL, 0));
    look_up("ocean");
}

static void ignore(pmix_status_t status, void *context) {}

/* Rank 0 is in a fence that rank 1 never enters. Rank 2 uses the server again once the file "go" exists. */
static void stall(void) {
    pmix_proc_t pair[] = {member(me.nspace, 0), member(me.nspace, 1)};
    if (me.rank == 0) CHECK(PMIx_Fence_nb(pair, 2, NULL, 0, ignore, NULL));
    /* Requests are served in order, so the server then has the fence. */
    look_up("nothing");
    printf("%u waits as %d\n", me.rank, getpid());
    fflush(stdout);
    while (access("go", F_OK)) usleep(10000);
    names();
}

static void exchange(void) {
    pmix_proc_t all = member(me.nspace, PMIX_RANK_WILDCARD), first = member(me.nspace, 0);
    pmix_value_t *value;
    /* Nobody has committed anything yet, so this must not wait for that. */
    if (PMIx_Get(&first, PMIX_FABRIC_COORDINATES, NULL, 0, &value) == PMIX_SUCCESS) exit(1);
    char card[32];
    sprintf(card, "card-%u", me.rank);
    put("card", card);
    fence(&all, 1, false);
    for (pmix_rank_t rank = 0; me.rank == 0 && rank < get(all, PMIX_JOB_SIZE)->data.uint32; rank++) {
        pmix_proc_t peer = member(me.nspace, rank);
        printf("%s is program %u on %s\n", get(peer, "card")->data.string, get(peer, PMIX_APPNUM)->data.uint32,
               get(peer, PMIX_HOSTNAME)->data.string);
    }
    if (me.rank == 0) print_nodes();
    if (me.rank == 0) names();
    fence(&all, 1, false);
}

int main(int argc, char **argv) {
    pmix_value_t *parent;
    CHECK(PMIx_Init(&me, NULL, 0));
    if (PMIx_Get(&me, PMIX_PARENT_ID, NULL, 0, &parent) == PMIX_SUCCESS) {
        printf("rank %u says %s\n", parent->data.proc->rank, get(*parent->data.proc, "greeting")->data.string);
        meet(me.nspace, *parent->data.proc);
    } else if (argc > 1 && !strcmp(argv[1], "stall")) {
        stall();
    } else if (argc > 1) {
        spawn(argv[0], argv[1]);
    } else {
        exchange();
    }
    CHECK(PMIx_Finalize(NULL, 0));
}
