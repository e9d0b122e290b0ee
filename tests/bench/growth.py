"""At ten times the benchmark's work, time and memory must grow no faster than the work."""

from __future__ import annotations

from collections.abc import Callable

from measure import medians, peaks, verdict
from rows import Row
from tools import Tools, conda

FACTOR = 10
# Two timings of a busy machine differ by this much without a cause.
NOISE = 1.2


def compare(
    tools: Tools, size: int, args: Callable[[int], list[str]], repeats: int | None, memory: float = FACTOR
) -> bool:
    commands = [tools.rankrun(*args(own)) for own in (size, size * FACTOR)]
    commands[0].name, commands[1].name = str(size), str(size * FACTOR)
    small, large = (peaks(command, tools.binary) for command in commands)
    before, after = medians(commands, repeats or 3, warm=False)
    limit = FACTOR * NOISE
    held = verdict(
        f"{after / before:.1f} times the time", f"{FACTOR}, or {limit:g} with noise", after / before <= limit
    )
    for role, less, more in [("launcher", small.launcher, large.launcher), ("proxy", small.proxy, large.proxy)]:
        held &= verdict(f"{role}: {less:.1f} MB, then {more:.1f} MB", f"{memory:g} times", more <= less * memory)
    return held


def ranks(tools: Tools, repeats: int | None) -> bool:
    """ranks of true on one node"""
    return compare(tools, 512, lambda count: ["-n", str(count), "true"], repeats)


def hosts(tools: Tools, repeats: int | None) -> bool:
    """hosts, each a real proxy on this machine, with 4 ranks that exchange addresses with 2 neighbours"""
    job = [tools.build("pmi_exchange"), "2"]
    return compare(tools, 16, lambda count: ["-launcher", "fork", "-hosts", f"n[1-{count}]:4", *job], repeats)


def output(tools: Tools, repeats: int | None) -> bool:
    """labelled lines from each of 4 ranks"""
    first = 100_000_000  # All lines are then equally long.
    return compare(tools, 5_000_000, lambda count: ["-l", "-n", "4", "seq", str(first), str(first + count)], repeats)


def values(tools: Tools, repeats: int | None) -> bool:
    """values of 128 bytes that each of 16 ranks on 4 hosts puts before a fence"""
    job = ["-launcher", "fork", "-hosts", "n[1-4]:4", tools.build("pmi_exchange"), "16"]
    return compare(tools, 1000, lambda count: [*job, str(count)], repeats)


def spawns(tools: Tools, repeats: int | None) -> bool:
    """spawns over PMI, one after another; what each used is freed, so memory stays flat"""
    program = tools.build("pmi_spawns")
    return compare(tools, 1000, lambda count: [program, str(count), str(count)], repeats or 1, memory=NOISE)


def openmpi_spawns(tools: Tools, repeats: int | None) -> bool:
    """the same under Open MPI 5"""
    program = tools.build("spawn_loop", conda("openmpi-5", "mpicc"))
    return compare(tools, 30, lambda count: [program, str(count), str(count)], repeats or 1, memory=NOISE)


ROWS: dict[str, Row] = {row.__name__: row for row in [ranks, hosts, output, values, spawns, openmpi_spawns]}
