/* Runs cases: the first argument is "faulty" or "correct", and the others are their names. */
#include <stdio.h>
#include <string.h>

#include "case.h"

int rank, left, right;
int out[LARGE], in[LARGE];

static struct {
    const char *name;
    void (*run)(int bad);
} cases[512];
static int case_count;

void add_case(const char *name, void (*run)(int bad)) {
    cases[case_count].name = name;
    cases[case_count++].run = run;
}

MPI_Comm half(void) {
    MPI_Comm comm;
    MPI_Comm_split(WORLD, rank % 2, rank, &comm);
    return comm;
}

MPI_Comm bridge(void) {
    MPI_Comm local = half(), inter;
    MPI_Intercomm_create(local, 0, WORLD, 1 - rank % 2, 99, &inter);
    MPI_Comm_free(&local);
    return inter;
}

MPI_Datatype committed(MPI_Datatype type) {
    MPI_Type_commit(&type);
    return type;
}

MPI_Datatype pair_of(MPI_Datatype first, MPI_Datatype second) {
    MPI_Datatype type;
    MPI_Type_create_struct(2, (int[]){1, 1}, (MPI_Aint[]){0, 8}, (MPI_Datatype[]){first, second}, &type);
    return committed(type);
}

int main(int argc, char **argv) {
    int provided, level = MPI_THREAD_SINGLE, bad = argc > 1 && !strcmp(argv[1], "faulty");
    for (int word = 2; word < argc; word++)
        if (strstr(argv[word], "thread")) level = MPI_THREAD_MULTIPLE;
    MPI_Init_thread(&argc, &argv, level, &provided);
    MPI_Comm_rank(WORLD, &rank);
    left = (rank + RANKS - 1) % RANKS;
    right = (rank + 1) % RANKS;
    for (int word = 2; word < argc; word++) {
        int index = 0;
        while (index < case_count && strcmp(cases[index].name, argv[word])) index++;
        if (index == case_count) return fprintf(stderr, "there is no case %s\n", argv[word]), 2;
        if (word > 2) MPI_Barrier(WORLD);
        cases[index].run(bad);
    }
    MPI_Finalize();
    return 0;
}
