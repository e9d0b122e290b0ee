"""Works through mpi4py's pool, whether the workers are spawned or were started beside it."""

import os

from mpi4py.futures import MPIPoolExecutor


def square(number: int) -> int:
    return number * number


def host() -> str:
    from mpi4py.futures import get_comm_workers

    return ",".join(get_comm_workers().allgather(os.environ["PMI_HOSTNAME"]))


if __name__ == "__main__":
    with MPIPoolExecutor() as pool:
        print("sum", sum(pool.map(square, range(10))))
        answers = [pool.submit(host) for _ in range(pool.num_workers)]
        print("workers on", answers[0].result())
