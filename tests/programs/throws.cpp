// The last rank throws an exception that nothing catches, by itself or from inside the standard library's headers.
#define OMPI_SKIP_MPICXX
#include <mpi.h>

#include <stdexcept>
#include <string>
#include <vector>

static double look_up(const std::string &how, std::size_t cell) {
    std::vector<double> cells(10);
    if (how == "throw") throw std::runtime_error("no such cell");
    return cells.at(cell);
}

int main(int argc, char **argv) {
    int rank, size;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    if (rank == size - 1) look_up(argv[1], 11);
    MPI_Barrier(MPI_COMM_WORLD);
    MPI_Finalize();
}
