"""Rank 0 waits for a message. The others sleep, or with "raise" fail before they send it."""

import sys
import threading
import time

from mpi4py import MPI


def collect(world: MPI.Comm) -> None:
    world.recv(source=1)


def contribute(world: MPI.Comm) -> None:
    if "raise" in sys.argv:
        raise KeyError("no such sample")
    time.sleep(600)
    world.send("sample", dest=0)


print(f"rank {MPI.COMM_WORLD.rank}: ready", flush=True)
if MPI.COMM_WORLD.rank:
    contribute(MPI.COMM_WORLD)
elif "thread" in sys.argv:
    threading.Thread(target=collect, args=[MPI.COMM_WORLD]).start()
else:
    collect(MPI.COMM_WORLD)
