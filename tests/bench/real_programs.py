"""The rows for MPI programs on one host, each beside its library's own launcher. All run on two CPUs."""

from __future__ import annotations

import os
import re
import statistics
import subprocess
import sysconfig
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from measure import TIME_LIMIT, Command, Failed, Unavailable, medians, verdict
from tools import CACHE, Tools, need

# ScaLAPACK's test of its LU factorisation reads this: three problem sizes, on a grid of two by four ranks.
LU_INPUT = [
    "'LU'",
    "'rankrun'",
    "'LU.out'",
    "6",
    "3",
    "13 17 23",
    "13 17 23",
    *["1", "3"] * 3,
    "1",
    "2",
    "4",
    "1.0",
    # No estimate of the condition number. In it, Debian 12's build often hangs, under any launcher.
    "F",
]


@dataclass(frozen=True)
class Library:
    name: str
    mpicc: str
    mpiexec: str
    options: Sequence[str] = ()


def installed(name: str, folder: str, options: Sequence[str] = ()) -> Library:
    return Library(name, str(CACHE / folder / "bin/mpicc"), str(CACHE / folder / "bin/mpiexec"), options)


OPEN_MPI_OPTIONS = ("--allow-run-as-root", "--oversubscribe")
MPICH_3 = installed("MPICH 3.4.3", "mpich-3.4.3")
MPICH_4_0 = Library("MPICH 4.0.2", "mpicc.mpich", "mpiexec.hydra")
MPICH_4_2 = installed("MPICH 4.2.3", "mpich-4.2.3")
MPICH_5 = installed("MPICH 5.0.2", "mpich-5.0.2")
MVAPICH = installed("MVAPICH 4.1", "mvapich")
INTEL = installed("Intel MPI", "intel")
OPEN_MPI_4 = Library("Open MPI 4.1", "mpicc.openmpi", "mpirun.openmpi", OPEN_MPI_OPTIONS)
OPEN_MPI_5 = installed("Open MPI 5", "openmpi-5", OPEN_MPI_OPTIONS)


def contenders(tools: Tools, library: Library, ranks: int, program: Sequence[str], prints: str) -> list[Command]:
    """rankrun, and then the library's own launcher."""
    cpus = sorted(os.sched_getaffinity(0))[:2]
    if len(cpus) < 2:
        raise Unavailable("this machine has one CPU")
    confined, args = [need("taskset"), "-c", f"{cpus[0]},{cpus[1]}"], ["-n", str(ranks), *program]
    print(f"  {library.name}", flush=True)
    return [
        Command("rankrun", [*confined, str(tools.binary), *args], prints),
        Command("its launcher", [*confined, need(library.mpiexec), *library.options, *args], prints),
    ]


def compare(times: Sequence[float], target: float | None) -> bool:
    ours, theirs = times
    figure = f"{theirs / ours:.2f} times as fast"
    if target is None:
        print(f"  {figure}")
        return True
    return verdict(figure, f"{target:g}", theirs / ours >= target)


def against_spinning(commands: Sequence[Command], repeats: int | None) -> list[float]:
    """Ranks that spin take many seconds, which vary little, so their launcher runs once."""
    return medians(commands[:1], repeats or 7) + medians(commands[1:], 1, warm=False)


def crowded_loop(tools: Tools, library: Library) -> list[Command]:
    return contenders(tools, library, 8, [tools.build("crowded_loop", library.mpicc), "500"], "sum=28 ")


def crowded(tools: Tools, repeats: int | None) -> bool:
    """crowded_loop 500 on 8 ranks"""
    own, open_mpi = medians(crowded_loop(tools, OPEN_MPI_4), repeats or 5)
    held = compare([own, open_mpi], None)
    for library in (MPICH_4_0, MPICH_4_2, MPICH_5):
        times = against_spinning(crowded_loop(tools, library), repeats)
        ratio = times[0] / open_mpi
        held &= compare(times, 20) & verdict(f"{ratio:.2f} times as long as Open MPI", "at most 1.5", ratio <= 1.5)
    return held & compare(against_spinning(crowded_loop(tools, MPICH_3), repeats), 10)


def crowded_others(tools: Tools, repeats: int | None) -> bool:
    """the same on MVAPICH and Intel MPI, for comparison only"""
    compare(against_spinning(crowded_loop(tools, MVAPICH), repeats), None)
    # Intel's launcher makes its ranks yield too.
    return compare(medians(crowded_loop(tools, INTEL), repeats or 3), None)


def scalapack(tools: Tools, repeats: int | None) -> bool:
    """ScaLAPACK's LU tests on 8 ranks"""
    program = Path("/usr/lib", sysconfig.get_config_var("MULTIARCH") or "", "scalapack/mpich-tests/xdlu")
    if not program.exists():
        raise Unavailable("Debian's scalapack-mpi-test is missing; run tests/setup")
    folder = Path(os.environ["CLUSTER"])
    (folder / "LU.dat").write_text("\n".join(LU_INPUT) + "\n")
    words = ["-wdir", str(folder), str(program)]
    commands = contenders(tools, MPICH_4_0, 8, words, " 3 tests completed and passed")
    return compare(against_spinning(commands, repeats), 5)


def computing(tools: Tools, repeats: int | None) -> bool:
    """a compute-bound program on 8 ranks"""
    commands = contenders(tools, MPICH_4_0, 8, [tools.build("computes", MPICH_4_0.mpicc)], "sum=")
    return compare(medians(commands, repeats or 3, warm=False), 0.98)


def one_way(command: Command) -> float:
    """The microseconds that ping_pong itself reports, which leave its start out."""
    done = subprocess.run(command.words, input="", capture_output=True, text=True, timeout=TIME_LIMIT, check=False)
    found = re.search(r"one way: ([\d.]+) us", done.stdout)
    if done.returncode != 0 or found is None:
        raise Failed(f"{' '.join(command.words)}: status {done.returncode}\n{done.stdout}{done.stderr}")
    return float(found[1])


def ping_pong(tools: Tools, repeats: int | None) -> bool:
    """ping-pong with a CPU for each rank: latency at 8 bytes, and bandwidth at 1 MB"""
    held = True
    # Open MPI's launcher binds two ranks unasked, and rankrun does not.
    unbound = [replace(it, options=[*it.options, "--bind-to", "none"]) for it in (OPEN_MPI_4, OPEN_MPI_5)]
    for library in (MPICH_5, *unbound):
        for size, rounds in ((8, 200_000), (1 << 20, 1000)):
            program = [tools.build("ping_pong", library.mpicc), str(size), str(rounds)]
            commands = contenders(tools, library, 2, program, "")
            runs = [[one_way(command) for command in commands] for _ in range(repeats or 5)]
            for command, own in zip(commands, zip(*runs)):
                spread = f"{min(own):.3f} to {max(own):.3f}"
                print(f"  {command.name:<16}{statistics.median(own):10.3f} us for {size} bytes  ({spread})")
            held &= compare([statistics.median(own) for own in zip(*runs)], 0.98)
    return held


def start_and_end(tools: Tools, repeats: int | None) -> bool:
    """a program that only starts and ends, on 2 ranks"""
    held = True
    for library, target in ((MPICH_5, 3), (OPEN_MPI_4, 2.5), (OPEN_MPI_5, 2.5)):
        commands = contenders(tools, library, 2, [tools.build("hello", library.mpicc)], "of 2, 2 on this node")
        held &= compare(medians(commands, repeats or 5), target)
    return held


def crash_handler(tools: Tools, repeats: int | None) -> bool:
    """what the handler for crashes adds to the start of a rank"""
    # This library starts quickest, and without tuning nothing else has our library loaded into a rank. One rank shows
    # the whole cost: more would share it among the CPUs, or drown it by spinning.
    words = ["--no-tuning", "-n", "1", tools.build("hello", MPICH_3.mpicc)]
    commands = [
        Command("with it", [str(tools.binary), *words], "of 1"),
        Command("--no-backtrace", [str(tools.binary), "--no-backtrace", *words], "of 1"),
    ]
    with_it, without = medians(commands, repeats or 201)
    return verdict(f"{with_it - without:.2f} ms a rank", "at most 1", with_it - without <= 1)


ROWS = [crowded, crowded_others, scalapack, computing, ping_pong, start_and_end, crash_handler]
