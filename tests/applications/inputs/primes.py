"""Counts primes in mpi4py's pool."""

from mpi4py.futures import MPIPoolExecutor


def count(start: int) -> int:
    return sum(all(number % divisor for divisor in range(2, number)) for number in range(start, start + 100))


if __name__ == "__main__":
    with MPIPoolExecutor() as pool:
        print(list(pool.map(count, range(2, 2002, 100))))
