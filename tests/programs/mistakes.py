"""mistakes.py SECONDS: both ranks wait for what a thread sends after that time, and then they deadlock."""

import sys
import threading
import time

from mpi4py import MPI

world = MPI.COMM_WORLD


def send_late() -> None:
    time.sleep(float(sys.argv[1]))
    world.send("late", dest=1, tag=1)
    print("the thread has sent", flush=True)
    threading.Event().wait()


def main() -> None:
    if world.rank == 0:
        threading.Thread(target=send_late).start()
        world.recv(source=1, tag=2)
    else:
        world.send(world.recv(source=0, tag=1), dest=0, tag=2)
    world.recv(source=1 - world.rank, tag=3)  # deadlock


main()
