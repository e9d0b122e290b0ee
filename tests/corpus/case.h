/* A case is a function that four ranks run. With `bad` it makes one mistake, and without it is that mistake's correct
 * twin. `run` finds the cases and their classes by reading the CASE lines. The labels are model-labelled. */
#include <mpi.h>
#include <stdlib.h>
#include <unistd.h>

#define CASE(name, class)                                                                                              \
    static void name(int bad);                                                                                         \
    __attribute__((constructor)) static void add_##name(void) { add_case(#name, name); }                               \
    static void name(int bad)

#define WORLD MPI_COMM_WORLD
#define IGNORE MPI_STATUS_IGNORE
/* Whether this is the rank that makes the mistake. */
#define BAD_ON(culprit) (bad && rank == (culprit))

/* No library buffers a message of this many integers. */
enum { RANKS = 4, LARGE = 1 << 18 };

extern int rank, left, right;
extern int out[LARGE], in[LARGE];

void add_case(const char *name, void (*run)(int bad));
/* The ranks of the same parity. */
MPI_Comm half(void);
/* The even ranks and the odd ones, as an intercommunicator. */
MPI_Comm bridge(void);
MPI_Datatype committed(MPI_Datatype type);
MPI_Datatype pair_of(MPI_Datatype first, MPI_Datatype second);
