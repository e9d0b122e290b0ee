"""Has ipyparallel start its engines with mpiexec, gives them work that needs MPI, and shuts them down."""

import logging
import os
import socket

import ipyparallel


def sum_of_ranks() -> tuple[int, int]:
    from mpi4py import MPI

    return MPI.COMM_WORLD.rank, MPI.COMM_WORLD.allreduce(MPI.COMM_WORLD.rank)


hosts = os.environ["HOSTS"]
# The engines call back, to an address that only the test cluster can reach.
address = "127.0.0.1" if hosts.startswith("127.") else socket.gethostbyname(socket.gethostname())
cluster = ipyparallel.Cluster(
    engines="mpi", n=3, controller_ip=address, controller_location=address, log_level=logging.WARNING
)
cluster.config.MPILauncher.mpi_args = ["-hosts", hosts]
cluster.start_cluster_sync()
client = cluster.connect_client_sync()
client.wait_for_engines(3, timeout=200, interactive=False)
print(sorted(client[:].apply_sync(sum_of_ranks)))
print(client.load_balanced_view().map_sync(abs, range(-5, 5)))
cluster.stop_cluster_sync()
