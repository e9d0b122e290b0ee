"""Debian's LAMMPS, as the real application on which the cost of watching a job is measured."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from measure import medians, verdict
from real_programs import OPEN_MPI_4, contenders
from tools import ROOT, Tools, need


def words(steps: int, filled: float = 1) -> list[str]:
    """`filled` is the share of the box that has atoms. Below 1, the first ranks have most of the work."""
    variables = ["-var", "steps", str(steps), "-var", "filled", str(filled)]
    return [need("lmp"), "-log", "none", "-in", str(ROOT / "tests/programs/slab.lammps"), *variables]


def overhead(tools: Tools, repeats: int | None, options: Sequence[str], percent: float) -> bool:
    """Whether `options` make the whole job, on two ranks and two CPUs, slower by less than `percent`."""
    steps = 10_000
    plain = contenders(tools, OPEN_MPI_4, 2, words(steps), f"on 2 procs for {steps} steps")[0]
    after_binary = plain.words.index(str(tools.binary)) + 1
    watched = [*plain.words[:after_binary], *options, *plain.words[after_binary:]]
    commands = [plain, replace(plain, name=" ".join(options), words=watched)]
    alone, with_options = medians(commands, repeats or 5, warm=False)
    slowdown = 100 * (with_options / alone - 1)
    return verdict(f"{slowdown:.1f}% slower", f"under {percent:g}%", slowdown < percent)
