"""In each step the last rank works, by sleeping, while the others wait for it. A second thread calls MPI too."""

import threading
import time

from mpi4py import MPI

world = MPI.COMM_WORLD


def refine() -> None:
    time.sleep(0.25)  # refine


def solve() -> None:
    for _ in range(5):
        if world.rank == world.size - 1:
            refine()
        world.Barrier()  # waits


def probe() -> None:
    for _ in range(1000):
        MPI.COMM_SELF.Iprobe()  # probes


helper = threading.Thread(target=probe)
helper.start()
solve()
helper.join()
