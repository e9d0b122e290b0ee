// The last rank throws an exception that nobody catches, or with "hang" skips a reduction.
#include <mpi.h>

#include <cstdio>
#include <vector>

namespace mesh {
struct Grid {
    std::vector<double> cells = std::vector<double>(4);

    __attribute__((noipa)) double cell(int index) const { return cells.at(index); }

    __attribute__((noipa)) double total() const {
        double sum;
        MPI_Allreduce(cells.data(), &sum, 1, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
        return sum;
    }
};
}  // namespace mesh

int main(int argc, char **argv) {
    int rank, size;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    std::printf("rank %d: ready\n", rank);
    mesh::Grid grid;
    if (rank < size - 1) grid.total();
    if (argc == 1) grid.cell(4);
    MPI_Finalize();
}
