"""The last rank crashes or aborts, as the argument says."""

import ctypes
import sys

from mpi4py import MPI


def fail(how: str) -> None:
    if how == "abort":
        MPI.COMM_WORLD.Abort(4)
    ctypes.string_at(0)


if MPI.COMM_WORLD.rank == MPI.COMM_WORLD.size - 1:
    fail(sys.argv[1])
MPI.COMM_WORLD.Barrier()
