"""The rows for `--summary`: what it costs a real application, and each call."""

from __future__ import annotations

import statistics
from dataclasses import replace

import lammps
from real_programs import MPICH_5, OPEN_MPI_5, contenders, one_way
from tools import Tools


def summary_overhead(tools: Tools, repeats: int | None) -> bool:
    """LAMMPS on 2 ranks, with and without --summary"""
    return lammps.overhead(tools, repeats, ["--summary"], 1)


def summary_latency(tools: Tools, repeats: int | None) -> bool:
    """ping-pong of 8 bytes with and without --summary, which is its worst case; for comparison only"""
    for library in (MPICH_5, OPEN_MPI_5):
        plain = contenders(tools, library, 2, [tools.build("ping_pong", library.mpicc), "8", "200000"], "")[0]
        timed = replace(plain, words=["env", "RANKRUN_SUMMARY=1", *plain.words])
        runs = [(one_way(plain), one_way(timed)) for _ in range(repeats or 5)]
        alone, with_summary = (1000 * statistics.median(own) for own in zip(*runs))
        print(f"  {alone:.0f} ns one way, and {with_summary:.0f} ns with --summary")
    return True


ROWS = [summary_overhead, summary_latency]
