// The destructor of an object in `main` calls MPI after MPI_Finalize.
#include <mpi.h>

struct Grid {
    MPI_Comm comm;
    Grid() { MPI_Comm_dup(MPI_COMM_WORLD, &comm); }
    ~Grid() { MPI_Comm_free(&comm); }
};

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    Grid grid;
    MPI_Finalize();
}
