"""The ranks write one HDF5 file, each by itself and then collectively, and each reads what another wrote."""

import h5py
from mpi4py import MPI

world = MPI.COMM_WORLD
values = [100 * world.rank + index for index in range(16)]

with h5py.File("shared.h5", "w", driver="mpio", comm=world) as file:
    file.attrs["ranks"] = world.size
    file.create_dataset("rows", (world.size, 16), "i4")[world.rank] = values
    columns = file.create_dataset("columns", (16, world.size), "f8", chunks=(4, world.size), compression="gzip")
    with columns.collective:
        columns[:, world.rank] = values

with h5py.File("shared.h5", "r", driver="mpio", comm=world) as file:
    other = (world.rank + 1) % file.attrs["ranks"]
    sums = world.gather((int(file["rows"][other].sum()), float(file["columns"][:, other].sum())))
if world.rank == 0:
    print(sums)
