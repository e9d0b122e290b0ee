"""On two ranks: the worker's task raises an exception, and the master polls for its result for ever."""

import time

from mpi4py import MPI

world = MPI.COMM_WORLD
print("ready", flush=True)
if world.rank == 0:
    world.send(0, 1)
    while not world.iprobe():
        time.sleep(0.05)
    world.recv()
else:
    world.send(1 / world.recv(source=0), 0)
