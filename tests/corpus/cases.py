"""Cases for mpi4py, with the arguments of main.c. A case's docstring is its class."""

import sys
from array import array

from mpi4py import MPI

world = MPI.COMM_WORLD
rank = world.rank
left, right = (rank - 1) % 4, (rank + 1) % 4


def only_root_broadcasts(bad: bool) -> None:
    """order"""
    if rank == 0 or not bad:
        world.bcast({"steps": 10})


def roots_differ(bad: bool) -> None:
    """arguments"""
    world.Bcast(array("d", [1.0]), root=rank if bad else 0)


def tags_differ(bad: bool) -> None:
    """deadlock"""
    world.sendrecv("halo", right, 1, source=left, recvtag=2 if bad else 1)


def both_send_first(bad: bool) -> None:
    """buffering"""
    sends_first = bad or rank % 2 == 0
    if sends_first:
        world.send(rank, rank ^ 1)
    world.recv(source=rank ^ 1)
    if not sends_first:
        world.send(rank, rank ^ 1)


def result_never_collected(bad: bool) -> None:
    """unreceived"""
    if rank != 0:
        world.send(rank, 0)
    else:
        for _ in range(2 if bad else 3):
            world.recv()


def integers_received_as_doubles(bad: bool) -> None:
    """types"""
    world.Sendrecv(array("l", [1, 2]), right, recvbuf=array("d" if bad else "l", [0, 0]), source=left)


def communicator_not_freed(bad: bool) -> None:
    """leak"""
    team = world.Split(rank % 2)
    if not bad:
        team.Free()


for name in sys.argv[2:]:
    globals()[name](sys.argv[1] == "faulty")
    if len(sys.argv) > 3:
        world.Barrier()
