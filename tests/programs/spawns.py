"""Spawns two copies of itself, which say where they run."""

import os
import sys

from mpi4py import MPI

parent = MPI.Comm.Get_parent()
if parent == MPI.COMM_NULL:
    children = MPI.COMM_SELF.Spawn(sys.executable, [__file__], maxprocs=2)
    print("children on", ",".join(children.gather(None, root=MPI.ROOT) or []))
    children.Disconnect()
else:
    parent.gather(os.environ["PMI_HOSTNAME"], root=0)
    parent.Disconnect()
