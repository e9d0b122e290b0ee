"""The rows for `--check`: what it costs a real application, and each call."""

from __future__ import annotations

import re
import subprocess

import lammps
from measure import TIME_LIMIT, Failed, verdict
from real_programs import MPICH_5, OPEN_MPI_5, contenders
from tools import Tools

MOST_NANOSECONDS = 100


def check_overhead(tools: Tools, repeats: int | None) -> bool:
    """LAMMPS on 2 ranks, with and without --check"""
    return lammps.overhead(tools, repeats, ["--check"], 3)


def call_costs(words: list[str], repeats: int) -> dict[str, float]:
    """The nanoseconds for each call, by the name of its pattern, from the run in which they were fewest."""
    least: dict[str, float] = {}
    for _ in range(repeats):
        done = subprocess.run(words, input="", capture_output=True, text=True, timeout=TIME_LIMIT, check=False)
        found = re.findall(r"(.+): ([\d.]+) ns", done.stdout)
        # A rank that is not checked would say so, and cost nothing.
        if done.returncode != 0 or not found or "rankrun" in done.stderr:
            raise Failed(f"{' '.join(words)}: status {done.returncode}\n{done.stdout}{done.stderr}")
        for name, figure in found:
            least[name] = min(float(figure), least.get(name, float("inf")))
    return least


def check_calls(tools: Tools, repeats: int | None) -> bool:
    """what --check adds to each call of 8 bytes, on 2 ranks"""
    held = True
    for library in (MPICH_5, OPEN_MPI_5):
        words = contenders(tools, library, 2, [tools.build("call_costs", library.mpicc)], "")[0].words
        plain, checked = (call_costs(own, repeats or 3) for own in (words, ["env", "RANKRUN_CHECK=1", *words]))
        for name, alone in plain.items():
            added = checked[name] - alone
            figure = f"{name}: {alone:.0f} ns, and {added:.0f} ns more"
            held &= verdict(figure, f"at most {MOST_NANOSECONDS}", added <= MOST_NANOSECONDS)
    return held


ROWS = [check_overhead, check_calls]
