"""The last rank aborts over its NumPy array, while the others wait for it."""

import numpy
from mpi4py import MPI


def exchange(world: MPI.Comm) -> None:
    grid = numpy.arange(6, dtype=numpy.float32).reshape(2, 3)[:, ::-1] + world.rank
    turned, total = grid.T, numpy.int16(-3)
    if world.rank == world.size - 1:
        world.Abort(4)
    world.Recv(grid, source=world.size - 1)
    print(turned, total)


MPI.COMM_WORLD.Barrier()
exchange(MPI.COMM_WORLD)
